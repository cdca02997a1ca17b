"""The defaults give the same run in any units, and whatever has its own units keeps them."""

import json
import logging
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import caffepg
from caffepg import algorithms
from caffepg.config import config_file
from caffepg.envs.normalizers import RunningMeanStd
from tests import toys
from tests.helpers import (
    INPUT,
    dense,
    examples,
    flat,
    layer,
    refused,
    same_weights,
    settings_of,
    written,
)

CHOSEN = ("normalize_obs", "normalize_reward", "rescale_actions", "flatten_grids")
OBS = np.linspace(-1, 1, 10).reshape(5, 2)


class InUnits(gym.Env):
    """Pays for an action near the first entry. Each number x is shown as factor × x + offset."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, factor=1.0, offset=0.0, is_discrete=False):
        self.factor, self.offset, self.is_discrete = factor, offset, is_discrete
        bounds = (factor * (offset - 1), factor * (offset + 1))
        self.action_space = spaces.Discrete(3) if is_discrete else spaces.Box(*bounds, (1,), float)

    def shown(self, x):
        return (x + self.offset) * [self.factor, 1 / self.factor]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x = 0, self.np_random.uniform(-1, 1, 2)
        return self.shown(self.x), {}

    def step(self, action):
        assert self.action_space.contains(action)
        plain = action - 1 if self.is_discrete else action[0] / self.factor - self.offset
        reward = -abs(plain - self.x[0]) * self.factor
        self.t, self.x = self.t + 1, self.np_random.uniform(-1, 1, 2)
        return self.shown(self.x), reward, self.t == 4, False, {}


def stored(run):
    options = config_file.read(run.path).options
    return [options[name] for name in CHOSEN]


@pytest.mark.parametrize("algorithm", algorithms.NAMES)
def test_every_algorithm_learns_the_same_in_other_units(train, algorithm):
    is_discrete = algorithm in ("dqn", "c51")
    plain = train(algorithm, lambda: InUnits(is_discrete=is_discrete)).policy
    for factor, offset in [(1e-6, 300), (1e5, -1e7)]:
        env = InUnits(factor, offset, is_discrete)
        policy = caffepg.load(train(algorithm, lambda: InUnits(factor, offset, is_discrete)))  # noqa: B023
        actions = policy.act(env.shown(OBS))
        assert_allclose(
            actions if is_discrete else actions / factor - offset, plain.act(OBS), 0, 0.02
        )
        if algorithm in ("ppo", "a2c", "dqn", "c51"):
            assert_allclose(policy.value(env.shown(OBS)) / factor, plain.value(OBS), 0.05, 0.02)


@settings(max_examples=examples(50))
@given(st.integers(-15, 15), st.sampled_from([0, 1, -1e3, 1e9]))
def test_an_entry_of_any_size_gets_a_deviation_near_one(exponent, offset):
    rows = (np.random.default_rng(0).normal(size=(200, 1)) + offset) * 10.0**exponent
    moments = RunningMeanStd(1)
    moments.origin = rows[0]
    moments.add(rows)
    mean, scale = moments.mean_and_scale(has_fixed_epsilon=False)
    assert abs(((rows - mean) * scale).mean()) < 1e-3 and 0.999 < rows.std() * scale[0] <= 1.001


def test_float64_keeps_its_differences_and_a_float32_copy_of_the_policy_is_refused():
    with caffepg.Agent(lambda: InUnits(1, 1.7e9), n_envs=1) as agent:
        replay, rollout = agent.replay_buffer(100), agent.collect(100)
        replay.add(rollout)
        drawn = replay.sample(indices=range(100)).samples
    assert_array_equal(drawn.obs, rollout.obs)
    assert_allclose(
        drawn.inputs["obs"], (drawn.obs - drawn.obs.mean(0)) / drawn.obs.std(0), 0, 1e-4
    )
    with refused("float32", "subtract a constant"):
        caffepg.export(agent.policy, "out")


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_an_export_is_in_the_envs_units(train, algorithm):
    cv2 = pytest.importorskip("cv2")
    env = InUnits(50, 2000, algorithm == "dqn")
    policy = train(algorithm, lambda: InUnits(50, 2000, env.is_discrete)).policy
    caffepg.export(policy, "out")
    net = cv2.dnn.readNetFromCaffe("out/deploy.prototxt", "out/deploy.caffemodel")
    obs = np.float32(env.shown(OBS))
    net.setInput(obs)
    if env.is_discrete:
        assert_allclose(net.forward().max(1), policy.value(obs), rtol=2e-3)
    else:
        assert_allclose(net.forward(), policy.act(obs), atol=0.02)


def test_the_choices_are_said_once_and_stored_and_an_explicit_option_wins(train, caplog):
    caplog.set_level(logging.INFO, "caffepg")
    assert stored(train(env=toys.Aim)) == [True, "return_rms", True, False]
    (line,) = caplog.messages
    assert all(f"{name}=" in line for name in CHOSEN[:3])
    off = dict.fromkeys(CHOSEN, False)
    assert stored(train(env=toys.Aim, **off)) == [False] * 4 and len(caplog.messages) == 1


@pytest.mark.parametrize(
    "algorithm, options",
    [
        ("ppo", {"reward_scale": 2}),
        ("ppo", {"clip_reward": 1}),
        ("sac", {"ent_coef": 0.2}),
        ("c51", {"v_max": 100}),
    ],
)
def test_an_option_in_the_units_of_the_rewards_leaves_them_as_they_are(train, algorithm, options):
    env = toys.Sign if algorithm == "c51" else toys.Aim
    assert stored(train(algorithm, env, steps=8, **options))[1] is False
    saved = train(algorithm, env, steps=8).path
    assert stored(train(algorithm, env, steps=8, config=saved, **options))[1] is False


def test_a_preset_and_a_zoo_file_keep_their_meaning():
    zoo = written("Pendulum-v1: {n_timesteps: 100, policy: MlpPolicy}", "td3.yml")
    for found in (settings_of("td3", "Pendulum-v1", {}, x) for x in (None, zoo)):
        assert [getattr(found, name) for name in CHOSEN] == [False] * 4
    assert found.action_noise is None
    assert settings_of("td3", "Other-v0", {}).action_noise == "normal"


def test_a_net_that_scales_for_itself_keeps_the_envs_units(train):
    text = INPUT + layer("small", "Power", "obs", more="power_param { scale: 0.1 }")
    text += dense("raw", "small", 1) + dense("value", "small")
    text += layer("mean", "Power", "raw", more="power_param { shift: 2 }")
    normalizes, _, rescales, _ = stored(train(env=toys.Aim, net=written(text)))
    assert not normalizes and not rescales


def test_weights_bring_their_own_scaling(train):
    run = train(env=toys.Aim)
    obs, weights = OBS[:, :1], run.path / "model.caffemodel"
    with caffepg.Agent(toys.Aim, weights=weights) as agent:
        assert_array_equal(agent.policy.act(obs), run.policy.act(obs))
        assert_array_equal(agent.policy.value(obs), run.policy.value(obs))
    for name, value in [("normalize_obs", False), ("rescale_actions", False), ("squash", True)]:
        with refused(f"trained with {name}"):
            caffepg.Agent(toys.Aim, weights=weights, **{name: value})
    first = train(env=toys.Aim, weights=weights)
    assert same_weights(first.policy, train(env=toys.Aim, config=first.path).policy)
    alone = written(weights.read_bytes(), "other.caffemodel")
    assert stored(train(env=toys.Aim, weights=alone)) == [False] * 4


@pytest.mark.parametrize("highest, is_flat", [(0, True), (10, True), (200, False)])
@pytest.mark.parametrize("in_dict", [False, True])
def test_a_small_grid_of_codes_gets_the_mlp(train, highest, is_flat, in_dict):
    grid = spaces.Box(0, 255, (9, 9, 3), np.uint8)
    seen = grid.low + highest
    space, obs = (spaces.Dict(grid=grid), {"grid": seen}) if in_dict else (grid, seen)

    def make():
        return toys.Toy(observation_space=space, observe=lambda: obs)

    run = train(env=make, steps=8)
    assert ("Convolution" not in (run.path / "net.prototxt").read_text()) == is_flat
    assert stored(train(env=make, steps=8, start_from=run)) == stored(run)


@pytest.mark.parametrize("algorithm, workers", [("ppo", 2), ("td3", 0), ("c51", 0)])
def test_a_resume_is_exact(train, algorithm, workers):
    def make():
        return InUnits(1e-3, 1e9, algorithm == "c51")

    options = {"workers": workers, "steps": 192}
    whole = train(algorithm, make, **options)
    part = train(algorithm, make, callback=lambda metrics: False, **options)
    resumed = caffepg.resume(part, env=make).policy
    assert same_weights(resumed, whole.policy)
    files = [json.loads(x.model.to_files()["model.json"]) for x in (resumed, whole.policy)]
    assert files[0] == files[1]


@pytest.mark.parametrize("log_std", [-200, 200])
def test_sac_clips_its_log_std_while_it_acts_and_learns(train, log_std):
    class Extreme(caffepg.Callback):
        def on_start(self, agent):
            agent.policy.set_params({"log_std.1": [log_std]})

    run = train("sac", toys.Aim, callback=Extreme())
    policy = caffepg.load(run)
    assert np.isfinite(flat(policy.params())).all()
    density = policy.log_prob([0.0], policy.act([0.0]))
    assert np.isfinite(density) and (log_std < 0 or density == pytest.approx(-2.919, abs=1e-3))
    assert run.metrics[-1]["train/std"] == pytest.approx(np.exp(np.clip(log_std, -20, 2)), 1e-4)


def test_bounds_that_mean_no_bound_are_not_scaled_to():
    top = np.finfo(np.float32).max
    space = spaces.Box(np.float32([-top, 100, 3]), np.float32([top, np.inf, 5]))
    with caffepg.Agent(lambda: toys.Random(action_space=space)) as agent:
        actions = agent.collect(100).actions
    assert_allclose([actions.mean(0), actions.std(0)], [[0, 100, 4], [1, 1, 1]], atol=0.15)
    with refused("no bound"):
        caffepg.train("sac", lambda: toys.Random(action_space=spaces.Box(-top, top)))
    assert not Path("runs").exists()


def test_the_baseline_of_q_actor_critic_is_the_expected_q():
    with caffepg.Agent(toys.Masked, outputs=("policy", "q")) as agent:
        rollout = agent.collect(5)
        outputs, found = agent.forward(rollout), agent.state_values(rollout)
    odds = np.exp(outputs["logits"]) * rollout.action_masks
    assert_allclose(found, (odds * outputs["q"]).sum(1) / odds.sum(1), atol=1e-5)


@pytest.mark.parametrize(
    "statistic, rewards, divisor",
    [
        ("reward_rms", [0, 3, 0, -4], np.sqrt(12.5)),
        ("return_rms", [0, 4, 0, -1], np.sqrt(20 / 2)),
        ("balanced_rms", [-2, -2, -2, -2], 2 * 5),
        ("balanced_rms", [5, 7, 5, 7], np.sqrt(37) * 3),
        ("balanced_rms", [0, 3, 0, -4], np.sqrt(12.5) / 5),
    ],
)
def test_each_statistic_of_the_rewards(statistic, rewards, divisor):
    given = iter(rewards)
    env = toys.Toy(length=9, reward=lambda action: next(given))
    with caffepg.Agent(env, gamma=0.5, normalize_reward=statistic) as agent:
        assert_allclose(agent.collect(4).rewards, np.divide(rewards, divisor))
