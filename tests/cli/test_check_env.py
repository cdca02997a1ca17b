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
    "kwargs, choice",
    [
        ("size=1000", "normalize_obs=true"),
        ("pay=0.00001", "normalize_reward=reward_rms"),
        ("bounds=[0,100]", "rescale_actions=true"),
        ("codes=true", "flatten_grids=true"),
    ],
)
def test_what_training_handles_itself_is_named_and_is_no_problem(kwargs, choice, capsys):
    assert cli.main(["check-env", "Odd-v0", "--env-kwargs", kwargs, "--steps", "200"]) == 0
    assert choice in capsys.readouterr().out


def test_the_warning_of_endless_episodes_names_an_option_that_silences_it(capsys):
    words = ["Odd-v0", "--env-kwargs", "length=1000000", "--steps", "200"]
    remedy = "--env-kwargs max_episode_steps="
    assert cli.main(["check-env", *words]) == 1
    (warning,) = [x for x in capsys.readouterr().out.splitlines() if x.startswith("warning: ")]
    assert remedy in warning
    assert cli.main(["check-env", *words, *f"{remedy}20".split()]) == 0
    assert cli.main(["train", "a2c", *words, "--n-envs", "1", "--n-eval-episodes", "0"]) == 0
    assert capsys.readouterr().err.count(remedy) == 1


def test_a_large_grid_of_codes_is_left_to_the_user(train, caplog):
    space = spaces.Box(0, 255, (40, 40, 1), np.uint8)
    train(env=lambda: toys.Toy(observation_space=space, observe=lambda: space.low + 3))
    assert "values are at most 3" in caplog.text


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
