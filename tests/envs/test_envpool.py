"""Compares envpool's envs with the Gymnasium envs that they replace."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import caffepg
from caffepg import algorithms
from caffepg.cli import main
from caffepg.envs.source import EnvSource
from tests import toys
from tests.helpers import UNSCALED, refused, same_weights

PONG = "ALE/Pong-v5"
ATARI = {name: algorithms.preset("ppo", PONG)[name] for name in ("env_kwargs", "wrappers")}
STATES = {
    "CartPole-v1": lambda obs: obs.astype(float),
    "Pendulum-v1": lambda obs: np.array([np.arctan2(obs[1], obs[0]), obs[2]], float),
}


@pytest.mark.extended
@pytest.mark.parametrize("name", STATES)
def test_each_row_is_a_transition_of_the_gymnasium_env(name):
    options = {"n_envs": 3, "env_kwargs": {"max_episode_steps": 20}, **UNSCALED}
    with caffepg.Agent(name, envpool=True, **options) as agent:
        rollout = agent.collect(90)
    env, next_obs = gym.make(name).unwrapped, rollout.net_inputs["obs"][rollout.next_row]
    for row, (obs, action) in enumerate(zip(rollout.obs, rollout.actions)):
        env.reset()
        env.state = STATES[name](obs)
        expected, reward, terminated, _, _ = env.step(action)
        assert_allclose([*next_obs[row], rollout.rewards[row]], [*expected, reward], atol=1e-4)
        assert rollout.terminated[row] == terminated or rollout.truncated[row]
    is_cut = rollout.truncated[rollout.starts + rollout.lengths - 1] & rollout.finished
    assert is_cut.any() and set(rollout.lengths[is_cut]) == {20}


@pytest.mark.extended
@pytest.mark.parametrize(
    "name, kwargs, arguments, frames",
    [
        ("ALE/Breakout-v5", ATARI["env_kwargs"], {}, 4),
        (
            "PongNoFrameskip-v4",
            {"full_action_space": True},
            {"frame_skip": 3, "screen_size": 42},
            1,
        ),
    ],
)
def test_an_atari_game_has_the_same_pixels(name, kwargs, arguments, frames):
    env_source = EnvSource(
        name, kwargs, [{"AtariPreprocessing": {"noop_max": 1, **arguments}}], frames
    )
    vec_env, env = env_source.make_vec_env(1, envpool=True), env_source.make()
    assert vec_env.observation_space == env.observation_space
    assert vec_env.action_space == env.action_space
    assert_array_equal(vec_env.start([0])[0].squeeze(), env.reset(seed=0)[0])
    for action in np.random.default_rng(0).integers(env.action_space.n, size=300):
        obs, rewards, ended, _ = vec_env.step([0], [action])
        expected, reward, terminated, _, _ = env.step(action)
        assert (rewards[0], ended) == (reward, {0: True} if terminated else {})
        if terminated:
            break
        assert_array_equal(obs.squeeze(), expected)
    assert terminated == ("Breakout" in name)


@pytest.mark.extended
def test_the_atari_preset_trains_resumes_evaluates_and_exports():
    small = "--n-envs 2 --n-steps 4 --steps 8 --n-eval-episodes 0"
    for command in (
        f"train a2c {PONG} --envpool --out run {small}",
        "resume run --steps 16",
        "eval run --episodes 1 --max-steps 5",
        "export run --out deploy",
    ):
        assert not main(command.split()), command
    policy = caffepg.load("run")
    assert policy.model.observations.space == policy.env_source.make().observation_space


@pytest.mark.extended
def test_what_is_learnt_holds_on_the_gymnasium_env():
    run = caffepg.train("ppo", "CartPole-v1", 15_000, envpool=True)
    assert caffepg.evaluate(run.policy, "CartPole-v1", 5).mean() > 80  # A random policy gets 22.


@pytest.mark.extended
def test_the_seed_decides_the_run(train):
    one, again, other = (train(env="CartPole-v1", envpool=True, seed=n).policy for n in (1, 1, 2))
    assert same_weights(one, again) and not same_weights(one, other)


@pytest.mark.extended
def test_a_group_shares_its_start_and_each_rollout_has_new_ones():
    with caffepg.Agent("CartPole-v1", envpool=True, n_envs=4, group_size=2) as agent:
        rollouts = [agent.collect() for _ in range(2)]
    starts = np.concatenate([rollout.obs[rollout.starts] for rollout in rollouts])
    assert_array_equal(starts[::2], starts[1::2])
    assert len(np.unique(starts, axis=0)) == 4


@pytest.mark.extended
@pytest.mark.parametrize(
    "env, options, cause",
    [
        ("CartPole-v1", {"wrappers": ["TimeAwareObservation"]}, "wrappers, such as TimeAware"),
        ("CartPole-v1", {"frame_stack": 2}, "frame_stack"),
        ("CartPole-v1", {"env_kwargs": {"sutton_barto_reward": True}}, "not sutton_barto_reward"),
        ("CartPole-v1", {"workers": 2}, "no workers"),
        ("CartPole-v1", {"native_vector": True}, "no native_vector"),
        ("CartPol-v1", {}, "unknown env"),
        ("tests.toys:Sign-v0", {}, "Gymnasium's own envs"),
        ("Blackjack-v1", {}, "observations Box.*Tuple"),
        (toys.Sign, {}, "not a function"),
        (toys.Sign(), {}, "not an env object"),
        ("ALE/Pooyan-v5", ATARI, "crops the screen"),
        (PONG, {}, "need AtariPreprocessing"),
        (PONG, {**ATARI, "wrappers": [{"AtariPreprocessing": {"scale_obs": True}}]}, "scale_obs"),
        (PONG, {**ATARI, "wrappers": [{"AtariPreprocessing": {"noop_max": 0}}]}, "noop_max"),
        (PONG, {**ATARI, "env_kwargs": {"frameskip": 1, "mode": 1}}, "not mode"),
    ],
)
def test_what_envpool_cannot_do_is_refused(env, options, cause):
    with refused(cause):
        caffepg.Agent(env, envpool=True, **options)


@pytest.mark.binding
def test_without_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with refused(r"\.\[envpool\]" if sys.version_info >= (3, 11) else "Python 3.11"):
        caffepg.Agent("CartPole-v1", envpool=True)
