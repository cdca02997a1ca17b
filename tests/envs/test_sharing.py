"""What an env gets and what is kept of it are copies, and an env's wrappers lose nothing."""

import json
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import caffepg
from tests import toys
from tests.helpers import refused, same_weights, settings_of, written


class Reusing(toys.Toy):
    """All instances write their observations into one array."""

    observation_space, length, shared = spaces.Box(0, 1000, (2,)), 9, np.zeros(2, np.float32)

    def observe(self):
        self.shared[:] = self.t, id(self) % 997
        return self.shared


@pytest.mark.parametrize(
    "options", [{"frame_stack": 3}, {"wrappers": [{"FrameStackObservation": {"stack_size": 3}}]}]
)
def test_a_reused_array_leaves_the_frames_apart(options):
    with caffepg.Agent(Reusing, n_envs=1, **options) as agent:
        assert agent.collect(6).obs[4, :, 0].tolist() == [2, 3, 4]


def test_an_array_that_envs_share_leaves_the_slots_apart():
    envs = [Reusing(), Reusing(), Reusing()]
    with caffepg.Agent(iter(envs).__next__, n_envs=3) as agent:
        assert agent.collect(4).obs[:, 1].tolist() == [id(x) % 997 for x in envs for _ in range(4)]


def test_each_env_gets_its_own_arguments_and_values():
    given = {"config": {"gain": 3}}

    def make(config):
        return toys.Toy(gain=config.pop("gain", 0), table=None)

    with caffepg.Agent(make, n_envs=2, env_kwargs=given) as agent:
        agent.envs.set_attr("table", {"a": [1]})
        one, other = agent.envs.get_attr("table")
        assert agent.envs.get_attr("gain") == (3, 3) and one["a"] is not other["a"]
    assert given == {"config": {"gain": 3}}


def test_env_arguments_merge_and_an_empty_mapping_drops_them():
    file = written("env_kwargs: {a: 1, b: 2}", "c.yaml")
    for given, expected in [({"b": 3, "c": 4}, {"a": 1, "b": 3, "c": 4}), ({}, {})]:
        assert settings_of("ppo", "Id", {"env_kwargs": given}, file).env_kwargs == expected


def test_the_seed_reaches_the_global_generators_and_the_program_gets_them_back(train):
    def make():
        return toys.Toy(observe=lambda: np.random.rand(1), reward=lambda a: a * random.random())

    runs, draws = [], []
    for _ in range(2):
        runs.append(train(env=make))
        draws.append((np.random.rand(), random.random()))
    assert same_weights(runs[0].policy, runs[1].policy)
    assert caffepg.evaluate(runs[0].policy, make).tolist() == list(
        caffepg.evaluate(runs[0].policy, make)
    )
    part = train("reinforce", make, callback=lambda _: False)
    assert same_weights(caffepg.resume(part, env=make).policy, train("reinforce", make).policy)
    assert draws[0][0] != draws[1][0] and draws[0][1] != draws[1][1]


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
def test_a_wrapper_with_statistics_is_refused_wherever_it_is(train, name):
    vector = getattr(gym.wrappers.vector, name)(gym.make_vec("CartPole-v1", 4, "sync"))
    for options in ({"wrappers": [name]}, {"wrappers": [name], "workers": 1}, {"env": vector}):
        with refused(name, "normalize_"):
            train(**options)


def valve():
    return toys.Toy(action_space=spaces.Box(100, 200), observe=lambda: np.zeros(1, np.float32))


gym.register("Valve-v0", valve)


@pytest.mark.parametrize("env", ["Valve-v0", valve])
def test_an_export_undoes_rescale_action(train, env):
    cv2 = pytest.importorskip("cv2")
    wrappers = [{"RescaleAction": {"min_action": -1.0, "max_action": 3.0}}]
    run = train(env=env, wrappers=wrappers)
    caffepg.export(run.path, "out")
    net = cv2.dnn.readNetFromCaffe("out/deploy.prototxt", "out/deploy.caffemodel")
    obs = np.float32([[-0.5], [0.5]])
    net.setInput(obs)
    assert_allclose(net.forward(), 100 + 25 * (run.policy.act(obs) + 1), atol=1e-4)
    assert not json.loads(Path("out/manifest.json").read_text())["wrappers_not_inside"]


def test_action_masks_can_be_ignored(train):
    def make():
        return toys.Toy(action_masks=lambda: [True, False], reward=float)

    policy = train(env=make, action_masks=False, learning_rate=0.05).policy
    assert caffepg.evaluate(policy, make, 1)[0] == toys.Toy.length


def test_sde_holds_its_noise_across_short_rollouts():
    env = toys.Toy(action_space=spaces.Box(-9, 9), observe=lambda: np.ones(1))
    with caffepg.Agent(env, use_sde=True, sde_sample_freq=8) as agent:
        actions = np.concatenate([agent.collect(3).actions for _ in range(8)]).reshape(3, 8)
    assert not np.ptp(actions, axis=1).any() and len(set(actions[:, 0])) == 3
