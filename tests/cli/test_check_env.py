"""The advice on an env, from `caffepg check-env` and from the first rollouts of `train`."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from caffepg import cli
from tests import toys


class Odd(toys.Toy):
    observation_space, length = spaces.Box(-np.inf, np.inf, (1,)), 50
    size = pay = 1.0

    def __init__(self, bounds=None, codes=False, **attributes):
        super().__init__(**attributes)
        if bounds:
            self.action_space = spaces.Box(*bounds, (1,))
        if codes:
            self.observation_space = spaces.Box(0, 255, (7, 7, 3), np.uint8)

    def observe(self):
        if self.observation_space.dtype == np.uint8:
            return self.np_random.integers(6, size=(7, 7, 3), dtype=np.uint8)
        return (self.size * self.np_random.normal(size=1)).astype(np.float32)

    def reward(self, action):
        return self.pay


gym.register("Odd-v0", Odd)


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "Acrobot-v1", "Blackjack-v1", "Odd-v0"]
)
def test_an_ordinary_env_gets_no_warning(env, capsys):
    assert cli.main(["check-env", env]) == 0
    shown = capsys.readouterr()
    assert "steps/s" in shown.out and "warning" not in shown.out and not shown.err


@pytest.mark.parametrize(
    "kwargs, remedy",
    [
        ("size=1000", "--normalize-obs"),
        ("size=0.0001", "--normalize-obs"),
        ("pay=-500", "--normalize-reward"),
        ("pay=0.00001", "--normalize-reward"),
        ("bounds=[0,100]", "--squash"),
        ("bounds=[-0.01,0.01]", "--squash"),
        ("length=1000000", "--env-kwargs max_episode_steps="),
        ("codes=true", "--wrappers FlattenObservation"),
    ],
)
def test_each_warning_names_an_option_that_silences_it(kwargs, remedy, capsys):
    words = ["Odd-v0", "--env-kwargs", kwargs, "--steps", "200"]
    assert cli.main(["check-env", *words]) == 1
    (warning,) = [x for x in capsys.readouterr().out.splitlines() if x.startswith("warning: ")]
    assert remedy in warning
    followed = (remedy + "20" * remedy.endswith("=")).split()
    assert cli.main(["check-env", *words, *followed]) == 0
    assert cli.main(["train", "a2c", *words, "--n-envs", "1", "--n-eval-episodes", "0"]) == 0
    assert capsys.readouterr().err.count(remedy) == 1


class Unseeded(Odd):
    def observe(self):
        return np.random.default_rng().normal(size=1)


gym.register("Unseeded-v0", Unseeded)


def test_gymnasiums_checker_and_trainings_refusals_are_reported(capsys):
    assert cli.main("check-env Unseeded-v0 --steps 10".split()) == 1
    assert "Gymnasium's checker says" in capsys.readouterr().out
    assert cli.main("check-env tests.toys:Failing-v0 --env-kwargs how=reward at=50".split()) == 1
    assert "training would refuse this env" in capsys.readouterr().out
    assert cli.main("check-env Nowhere-v0".split()) == 2
