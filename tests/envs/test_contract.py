"""Tests envs that bend or break Gymnasium's API in the ways that users' envs do."""

import functools
import multiprocessing
import random
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from numpy.testing import assert_array_equal

import caffepg
from caffepg import limits
from caffepg.interop.export import export
from caffepg.training.opening import in_memory
from tests import toys
from tests.helpers import dense, refused, same_weights, untimed, written

OBS = np.zeros(1, np.float32)


@pytest.mark.parametrize(
    "parts, cause",
    [
        ({"reset": lambda: OBS}, "first reset raised.*seed=None"),
        ({"reset": lambda seed: OBS}, r"reset must return \(obs, info\)"),
        ({"step": lambda action: (OBS, 0, False, {})}, "terminated, truncated, info"),
        ({"step": lambda action: None}, "step must return"),
        ({"step": lambda action: (OBS, 0, {"a": False}, False, {})}, "terminated as a bool"),
        ({"step": lambda action: (OBS, 0, False, [0, 0], {})}, "truncated as a bool"),
        ({"step": lambda action: (OBS, 0, False, False, "info")}, "info as a dict"),
        ({"reward": lambda action: 1 < "0.5"}, "first step raised TypeError.*test_contract.py"),
        ({"action_space": None}, "action_space must be one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_part_that_is_wrong_is_named(train, parts, cause):
    with refused(cause):
        train(env=lambda: toys.Toy(**parts))


class ByAttribute(toys.MaskedByMethod):
    def observe(self):
        obs = super().observe()
        self.action_masks = self.mask()
        return obs


class ByObservation(toys.Masked):
    observation_space = spaces.Dict(
        observation=spaces.Box(0, 1, (1,)), action_mask=spaces.MultiBinary(3)
    )

    def observe(self):
        self.masked = int(self.np_random.integers(3))
        return {"observation": OBS, "action_mask": self.mask()}

    def info(self):
        return {}


@pytest.mark.parametrize(
    "make",
    [
        lambda: ByAttribute,
        lambda: ByObservation,
        lambda: gym.wrappers.vector.DictInfoToList(SyncVectorEnv([toys.Masked] * 4)),
    ],
)
def test_a_mask_is_obeyed_wherever_it_is(train, make):
    """The toy envs raise an error if a masked action is taken."""
    assert len(caffepg.evaluate(train(env=make()).policy, make())) == 20


def test_a_policy_obeys_the_mask_in_its_observation(train):
    policy = train(env=ByObservation).policy
    assert policy.probs({"observation": OBS, "action_mask": [0, 1, 0]}).tolist() == [0, 1, 0]
    assert np.isfinite(policy.value({"observation": OBS, "action_mask": [0, 0, 0]}))


@pytest.mark.parametrize("toy", [toys.Masked, toys.MaskedByMethod])
@pytest.mark.parametrize("as_list", [False, True])
def test_a_truncated_episodes_last_observation_keeps_its_mask(toy, as_list):
    def make():
        return toy(truncates=True, length=3, mask=lambda: np.int8([1, 0, 0]), reward=float)

    env = gym.vector.VectorWrapper(SyncVectorEnv([make] * 2, autoreset_mode="SameStep"))
    with caffepg.Agent(gym.wrappers.vector.DictInfoToList(env) if as_list else env) as agent:
        assert agent.collect(3).action_mask.tolist() == [[1, 0, 0]] * 8


def test_whole_episodes_without_shared_memory_have_real_steps_only():
    env = AsyncVectorEnv([toys.Counter] * 2, shared_memory=False)
    with caffepg.Agent(env) as agent:
        assert [agent.collect().rewards.tolist() for _ in range(2)] == [[1] * 6] * 2
    env.close()


class Agents(gym.vector.VectorEnv):
    """Acts like SuperSuit's PettingZoo envs: it has one agent's spaces, info lists and no mode."""

    num_envs, observation_space, action_space = 2, spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, same_step):
        self.same_step = same_step

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.zeros((2, 1)), [{}, {}]

    def step(self, actions):
        self.t = (self.t + 1) % 5
        obs, over, infos = np.full((2, 1), self.t), self.t == 4, [{}, {}]
        if over and self.same_step:
            infos, obs = [{"terminal_observation": row} for row in obs], self.reset()[0]
        return obs, [1, 1], [over] * 2, [False] * 2, infos


@pytest.mark.parametrize("same_step", [True, False])
def test_a_vector_env_that_names_no_mode(same_step, caplog):
    with caffepg.Agent(Agents(same_step)) as agent:
        assert set(agent.collect(20).episode_returns) == {4}
    assert ("autoreset_mode" in caplog.text) != same_step


class Lives(gym.Wrapper):
    """Ends an episode at every second step, and resets the inner env only once that has ended."""

    over = True

    def step(self, action):
        self.obs, reward, self.over, _, info = self.env.step(action)
        return self.obs, reward / 2, self.over or self.obs[0] % 2 == 0, False, info

    def reset(self, **arguments):
        return self.env.reset(**arguments) if self.over else (self.obs, {})


@pytest.mark.parametrize("workers", [0, 2])
def test_a_recorded_episode_is_scored_whole(train, workers):
    def make():
        return Lives(gym.wrappers.RecordEpisodeStatistics(toys.Toy(length=6)))

    run = train(env=make, workers=workers)
    assert run.metrics[-1]["rollout/ep_rew_mean"] == run.metrics[-1]["rollout/ep_len_mean"] == 6
    assert caffepg.evaluate(run.policy, make, 3).tolist() == [6] * 3


def test_a_recorder_alone_changes_no_score_and_resumes(train):
    options = {"env": "tests.toys:Ragged-v0", "steps": 256}
    plain = train(**options)
    part = train(wrappers=["RecordEpisodeStatistics"], callback=lambda _: False, **options)
    assert untimed(caffepg.resume(part.path).metrics) == untimed(plain.metrics)


def test_evaluation_cuts_off_an_episode_that_goes_nowhere(train, caplog):
    policy = train(env=toys.Toy).policy
    endless = functools.partial(toys.Toy, length=np.inf, observe=lambda: OBS)
    assert caffepg.evaluate(policy, endless, 2).tolist() == [limits.STUCK_STEPS + 1] * 2
    assert "2 episode(s) were cut off" in caplog.text
    assert caffepg.evaluate(policy, gym.wrappers.TimeLimit(endless(), 3000), 1) == 3000


def test_a_long_evaluation_gives_way_to_a_signal():
    with in_memory("a2c", lambda: toys.Toy(length=np.inf), eval_freq=1) as trainer:
        assert "eval/mean_reward" not in trainer.update([signal.SIGTERM])


def test_text_that_no_input_takes(train):
    space = spaces.Dict(x=spaces.Box(0, 1, (2,)), mission=spaces.Text(9), turn=spaces.Discrete(2))
    env = functools.partial(toys.Random, observation_space=space)
    with refused("'mission' is a Text", "FilterObservation"):
        train(env=env)
    net = 'input: "x" input_shape { dim: 1 dim: 2 }' + dense("logits", "x") + dense("value", "x")
    run = train(env=env, net=written(net))
    resumed = caffepg.resume(run.path, steps=256, env=env).policy
    assert same_weights(resumed, train(env=env, net=written(net), steps=256).policy)
    assert resumed.act(space.sample()) in (0, 1) and export(resumed, Path("deploy"))


def test_workers_draw_apart_from_the_global_generators_and_follow_their_seed():
    def starts():
        np.random.seed(0)
        env = functools.partial(toys.Toy, observe=lambda: np.random.random(1) + random.random())
        with caffepg.Agent(env, n_envs=4, workers=2) as agent:
            return agent.collect(1).obs[:, 0]

    assert len(set(starts())) == 4
    assert_array_equal(starts(), starts())


class WithSimulator(toys.Toy):
    def close(self):
        with subprocess.Popen(["sleep", "100"]) as simulator:
            simulator.terminate()
        time.sleep(2.2)
        Path("closed").touch()


def test_an_env_in_a_worker_can_end_its_programs_and_take_its_time_to_close():
    caffepg.Agent(WithSimulator, n_envs=1, workers=1).close()
    assert Path("closed").exists()


def test_workers_inside_a_multiprocessing_pool_are_refused():
    with multiprocessing.get_context("fork").Pool(1) as pool, refused("workers=0"):
        pool.apply(caffepg.Agent, [toys.Toy], {"workers": 1})
