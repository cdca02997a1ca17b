"""Tests that each algorithm learns a task whose best score is known."""

import numpy as np
import pytest
from gymnasium import spaces

import caffepg
from tests import toys
from tests.helpers import UNSCALED

POLICY_GRADIENTS = {
    "reinforce": {},
    "qac": {"normalize_advantage": True, "gamma": 0.1, "n_steps": 2},
    "a2c": {},
    "ppo": {},
    "rloo": {"n_envs": 16},
    "grpo": {"n_envs": 16},
}
VARIANTS = [
    *POLICY_GRADIENTS.items(),
    ("reinforce", {"returns": "episode", "baseline": "none"}),
    (
        "reinforce",
        {"baseline": "value", "select": "gather", "update": "sequential", "batch_size": 20},
    ),
    ("a2c", {"advantage": "td"}),
    ("a2c", {"advantage": "monte_carlo", "net": "shared"}),
    ("ppo", {"tau": 0.5, "normalize_value_loss": True, "reward_scale": 8, "clip_range_vf": 1}),
    ("rloo", {"baseline": "mean", "n_envs": 16}),
    ("c51", {"v_min": 0, "v_max": 4}),
]


@pytest.mark.parametrize("algorithm, options", VARIANTS, ids=str)
def test_discrete_actions(train, algorithm, options):
    run = train(
        algorithm, toys.Sign, **{"steps": 4000, "n_envs": 8, "learning_rate": 3e-3, **options}
    )
    assert caffepg.evaluate(run.policy, toys.Sign).mean() == 4


@pytest.mark.parametrize(
    "algorithm, options", [*POLICY_GRADIENTS.items(), ("ppo", {"squash": True})], ids=str
)
def test_continuous_actions(train, algorithm, options):
    options = {"steps": 12_000, "n_envs": 8, "learning_rate": "lin_5e-3", **options}
    run = train(algorithm, toys.Aim, **options, **UNSCALED)
    # No constant action does better than -2.6.
    assert caffepg.evaluate(run.policy, toys.Aim).mean() > -1.3
    assert run.metrics[-1]["train/std"] < 0.95


@pytest.mark.parametrize(
    "space, best",
    [(spaces.MultiDiscrete([2, 4], start=[1, 0]), [2, 3]), (spaces.MultiBinary(3), [1] * 3)],
)
def test_several_choices_at_once(train, space, best):
    run = train(env=lambda: toys.Random(action_space=space), steps=3000, learning_rate=3e-3)
    assert np.array_equal(run.policy.act([0.0]), best)


def test_pixels(train):
    run = train(env=toys.Square, steps=1024, learning_rate=1e-3)
    assert "conv1.0" in run.policy.params()
    assert caffepg.evaluate(run.policy, toys.Square).mean() == 1


def test_cartpole_with_its_preset():
    run = caffepg.train("ppo", "CartPole-v1", steps=40_000)
    assert caffepg.evaluate(run.policy, "CartPole-v1", episodes=5).mean() > 150  # Random play: 22.
