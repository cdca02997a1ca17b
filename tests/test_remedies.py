"""Runs remedies that the manual gives on the cases that it gives them for."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import caffepg
from tests import toys
from tests.helpers import INPUT, UNSCALED, dense, layer, refused, written


def test_a_large_grid_with_its_real_upper_bound_is_no_image(train, caplog):
    space = spaces.Box(0, 3, (40, 40, 1), np.uint8)
    run = train(env=lambda: toys.Toy(observation_space=space, observe=space.sample))
    assert "at most" not in caplog.text
    assert "Convolution" not in (run.path / "net.prototxt").read_text()


def test_fewer_envs_steps_and_episodes_keep_a_run_within_its_steps(caplog):
    taken = []

    def env():
        return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda r: taken.append(r) or r)

    caffepg.train("ppo", env, steps=100, final_evaluation=True)
    assert len(taken) > 2048 and "may take" in caplog.text
    taken.clear()
    caffepg.train("ppo", env, 100, n_envs=1, n_steps=100, n_eval_episodes=0, final_evaluation=True)
    assert len(taken) == 100


def test_accumulating_does_what_iter_size_would(train):
    solver = 'type: "SGD" base_lr: 0.1 lr_policy: "fixed"'
    with refused("iter_size", "accumulate"):
        train(solver=written(f"{solver} iter_size: 4", "solver.prototxt"))
    options = {"solver": written(solver, "solver.prototxt"), "n_envs": 4, "n_steps": 8, "steps": 32}
    whole = train("a2c", batch_size=32, **options).policy.params()
    parts = train("a2c", batch_size=8, update="accumulate", **options).policy.params()
    for name, array in whole.items():
        np.testing.assert_allclose(parts[name], array, atol=1e-6)


def test_the_test_phase_lets_a_net_with_dropout_train(train):
    net = INPUT + dense("fc", "obs") + layer("drop", "Dropout", "fc", "drop")
    net += dense("logits", "drop")
    with refused("phase: TEST"):
        train("reinforce", net=written(net))
    policy = train("reinforce", net=written(f"state {{ phase: TEST }}\n{net}")).policy
    assert (policy.probs([1.0]) == policy.probs([1.0])).all()


@pytest.mark.parametrize("overrides, expected", [(False, 1), (True, 1000)])
def test_an_algorithm_can_ask_for_rewards_in_the_envs_units(overrides, expected):
    class Mine(caffepg.Algorithm):
        @dataclasses.dataclass
        class Settings(caffepg.Settings):
            def suited_reward_normalization(self):
                return False if overrides else super().suited_reward_normalization()

        def update(self, agent):
            return {"train/reward": agent.collect(4).rewards.mean()}

    run = caffepg.train(Mine, lambda: toys.Toy(reward=lambda _: 1000.0), steps=1)
    assert run.metrics[0]["train/reward"] == pytest.approx(expected)


@pytest.mark.parametrize("length, reaches_the_start", [(2, False), (4, True)])
def test_a_sequence_as_long_as_the_memory_lets_the_gradient_reach_it(length, reaches_the_start):
    class Cue(toys.Toy):
        length = 4

        def observe(self):
            return np.array([self.t == 0], np.float32)

    with caffepg.Agent(Cue, net="lstm", n_envs=1, sequence_length=length, **UNSCALED) as agent:
        for batch in agent.batches(agent.collect(4)):
            batch.backward(1.0 * (batch.rows == 3))
        of_inputs = next(x for x in agent.gradients().values() if x.shape == (256, 1))
    assert of_inputs.any() == reaches_the_start
