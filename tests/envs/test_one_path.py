"""Masks, scores and infos reach the agent alike, however they are given and the envs step."""

import contextlib
import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import caffepg
from caffepg.distributions import for_space
from caffepg.spaces.masks import ObservedMasks
from tests import toys
from tests.helpers import dense, examples, refused, written

X = spaces.Box(0, 9, (2,))
LENGTH = 6


class Game(gym.Env):
    """Allows one action of three, and pays 1 only for that one. It reuses its info and its mask."""

    action_space = spaces.Discrete(3)

    def __init__(self, how):
        self.how, self.info, self.mask = how, {}, np.zeros(3, np.int8)
        has_key = how == "observation"
        self.observation_space = (
            spaces.Dict(x=X, action_mask=spaces.MultiBinary(3)) if has_key else X
        )
        if how in ("method", "attribute"):
            self.action_masks = (lambda: self.mask) if how == "method" else self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.info.clear()
        return self.observe(), self.info

    def observe(self):
        self.mask[:] = np.arange(3) == self.np_random.integers(3)
        if self.how == "info":
            self.info["action_mask"] = self.mask
        x = np.full(2, self.t, np.float32)
        return {"x": x, "action_mask": self.mask.copy()} if self.how == "observation" else x

    def step(self, action):
        assert self.mask[action], "a masked action was taken"
        self.t += 1
        self.info.update(is_success=True, fuel=float(self.t))
        return self.observe(), 1.0, self.t == LENGTH, False, self.info


class Lives(gym.Wrapper):
    """Shrinks the rewards, and ends an episode at every second step without a real reset."""

    over = True

    def step(self, action):
        self.obs, reward, self.over, _, info = self.env.step(action)
        self.info = dict(info)
        return self.obs, reward / 8, self.over or self.unwrapped.t % 2 == 0, False, dict(info)

    def reset(self, **arguments):
        return self.env.reset(**arguments) if self.over else (self.obs, self.info)


class MasksOfAll(VectorWrapper):
    def action_masks(self):
        return np.array(self.unwrapped.call("mask"))


def game(how, scoring):
    env = Game(how)
    if scoring in ("clipped", "lives"):
        env = gym.wrappers.RecordEpisodeStatistics(env)
        return Lives(env) if scoring == "lives" else gym.wrappers.ClipReward(env, max_reward=0.1)
    return env


def check_agent(env, to_evaluate, has_final_infos=True, **options):
    with caffepg.Agent(env, net_arch=[2], **options) as agent:
        for _ in range(2):
            rollout = agent.collect(4 * LENGTH, info_keys=["fuel"] if has_final_infos else ())
            assert rollout.action_masks[np.arange(len(rollout)), rollout.actions].all()
            assert (rollout.action_masks.sum(axis=1) == 1).all()
        stats = agent._stats
        assert set(stats.episode_means.values()) == {LENGTH}
        if has_final_infos:
            assert stats.info_means == {"rollout/success_rate": 1}
            assert set(rollout.infos["fuel"]) == set(range(1, LENGTH + 1))
        agent.collect()
    workers = options.get("workers", 0)
    returns = caffepg.evaluate(agent.policy, to_evaluate, 3, deterministic=False, workers=workers)
    assert_allclose(returns, [LENGTH] * 3)


HOWS = ["method", "attribute", "info", "observation"]
SCORINGS = ["plain", "clipped", "lives"]
WRAPPERS = [
    [],
    ["FlattenObservation"],
    ["TimeLimit", "TimeAwareObservation"],
    ["FilterObservation"],
]


@settings(max_examples=examples(13))
@given(
    *(
        st.sampled_from(HOWS + ["observation"] * 2),
        st.sampled_from(SCORINGS),
        st.sampled_from(WRAPPERS),
    ),
    *(st.sampled_from([1, 3]), st.booleans(), st.sampled_from([0, 0, 2])),
)
def test_plain_envs_and_workers_with_every_option(how, scoring, names, stack, normalize, workers):
    arguments = {
        "TimeLimit": {"max_episode_steps": 99},
        "FilterObservation": {"filter_keys": ["x"]},
    }
    names = [x for x in names if x != "FilterObservation" or how == "observation"]
    wrappers = [{name: arguments.get(name, {})} for name in names]
    make = functools.partial(game, how, scoring)
    options = {"frame_stack": stack, "normalize_obs": normalize, "workers": workers}
    check_agent(make, make, n_envs=3, wrappers=wrappers, **options)


@settings(max_examples=examples(13))
@given(
    *(st.sampled_from([*HOWS, "vector"]), st.sampled_from([*SCORINGS, "vector"])),
    *(
        st.sampled_from([SyncVectorEnv] * 2 + [AsyncVectorEnv]),
        st.sampled_from(AutoresetMode),
        st.booleans(),
    ),
)
def test_vector_envs_in_every_mode(how, scoring, kind, mode, is_wrapped):
    context = {"context": "fork"} if kind is AsyncVectorEnv else {}
    env = kind([functools.partial(game, how, scoring)] * 2, autoreset_mode=mode, **context)
    if scoring == "vector":
        env = gym.wrappers.vector.ClipReward(
            gym.wrappers.vector.RecordEpisodeStatistics(env), 0, 0.1
        )
    env = MasksOfAll(env) if how == "vector" else VectorWrapper(env) if is_wrapped else env
    # Gymnasium itself loses a reused info there, and with it a record.
    loses_infos = kind is AsyncVectorEnv and mode is AutoresetMode.SAME_STEP and scoring != "lives"
    with contextlib.closing(env):
        if not (loses_infos and scoring == "clipped"):
            check_agent(env, env, not loses_infos)


def test_a_record_that_has_missed_steps_gives_way_to_the_real_count():
    env = functools.partial(toys.Toy, length=4, info=lambda: {"episode": {"r": 1.0, "l": 3}})
    with caffepg.Agent(env) as agent:
        assert caffepg.evaluate(agent.policy, env, 1) == 4


def test_a_reset_that_reaches_the_recorder_ends_the_evaluated_episode():
    class GivesUp(gym.Wrapper):
        def step(self, action):
            obs, reward, _, _, info = self.env.step(action)
            return obs, reward, obs[0] == 2, False, info

    def make():
        return GivesUp(gym.wrappers.RecordEpisodeStatistics(toys.Toy(length=9)))

    with caffepg.Agent(make) as agent:
        for env in (make, VectorWrapper(SyncVectorEnv([make] * 2))):
            assert caffepg.evaluate(agent.policy, env, 3).tolist() == [2] * 3


def test_the_masks_of_a_native_vector_env_and_of_only_some_plain_envs():
    class OnlyLeft(CartPoleVectorEnv):
        action_masks = np.array([[1, 0], [1, 0]])

    with caffepg.Agent(OnlyLeft(num_envs=2)) as agent:
        assert not agent.collect(50).actions.any()
    with refused("a mask for each of its 3 envs"):
        caffepg.Agent(OnlyLeft(num_envs=3))
    some = [lambda: toys.Random(action_space=spaces.Discrete(3)), toys.MaskedByMethod]
    with caffepg.Agent(SyncVectorEnv(some)) as agent:
        assert agent.collect(40).action_masks.sum() == 40 * 3 + 40 * 2
    with refused("only some envs"):
        caffepg.Agent(VectorWrapper(SyncVectorEnv(some)))


@pytest.mark.parametrize("frame_stack", [1, 2])
def test_a_rollouts_observations_keep_a_mask_that_the_net_does_not_read(frame_stack):
    net = written('input: "x" input_shape { dim: 1 dim: 2 }' + dense("logits", "x"))
    env = functools.partial(Game, "observation")
    with caffepg.Agent(env, outputs=["policy"], net=net, frame_stack=frame_stack) as agent:
        rollout = agent.collect(8)
        assert_array_equal(agent.policy.act(rollout.obs), rollout.actions)
        assert_allclose(agent.log_probs(agent.samples(rollout.obs, rollout.actions)), 0, atol=1e-6)
        assert rollout.next_obs["action_mask"].shape == rollout.obs["action_mask"].shape


BITS = spaces.MultiBinary
PAIR = spaces.Dict([("b", spaces.Discrete(2)), ("push", X), ("a", spaces.MultiDiscrete([2, 3]))])


@pytest.mark.parametrize(
    "carried, action_space",
    [
        (BITS((2, 3)), spaces.MultiDiscrete([3, 3])),
        (spaces.Tuple([BITS(2), BITS(3)]), spaces.MultiDiscrete([2, 3])),
        (BITS(7), PAIR),
        (spaces.Dict(a=spaces.Tuple([BITS(2), BITS(3)]), b=BITS(2)), PAIR),
        (spaces.Dict(a=BITS((4, 5)), b=BITS((4, 2))), PAIR),
    ],
)
def test_a_mask_goes_into_an_observation_of_any_form_and_back(carried, action_space):
    actions = for_space(action_space, {}).actions
    space = spaces.Dict(action_mask=carried)
    observed = ObservedMasks(space, actions)
    table = np.random.default_rng(0).random((5, actions.mask_width)) < 0.5
    batch = {"action_mask": observed.as_observed(table)}
    rows = list(gym.vector.utils.iterate(gym.vector.utils.batch_space(space, 5), batch))
    assert all(map(space.contains, rows))
    assert_array_equal(actions.encode_masks(observed.of(rows)), table)


def test_a_key_that_cannot_be_a_mask_gets_a_warning(caplog):
    space = spaces.Dict(action_mask=BITS(5))
    caffepg.Agent(lambda: toys.Random(observation_space=space)).close()
    assert "not used as a mask" in caplog.text


def test_a_mask_in_the_place_of_deterministic_is_refused(train):
    policy = train(env=toys.Masked).policy
    for mask in ([0, 1, 0], np.array([0, 1, 0]), (0, 1, 0)):
        with refused("action_mask="):
            policy.act([0], mask)
    assert policy.act([0], np.True_) == policy.act([0], 1)


@pytest.mark.parametrize("has_own_dict", [True, False])
def test_a_vector_wrappers_autoreset_mode_decides(has_own_dict):
    class Counter(toys.Counter):
        metadata = {}

    class SameStep(VectorWrapper):
        def step(self, actions):
            obs, rewards, terminated, truncated, info = self.env.step(actions)
            if terminated.any():
                info = {"final_obs": obs, "_final_obs": terminated}
                obs = self.env.reset(options={"reset_mask": terminated.copy()})[0]
            return obs, rewards, terminated, truncated, info

    env = SameStep(SyncVectorEnv([Counter] * 2))
    if has_own_dict:
        env.metadata = dict(env.metadata)
    env.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP
    with caffepg.Agent(env) as agent:
        assert agent.collect(9).obs.ravel().tolist() == [0, 1, 2] * 6


gym.register(
    "Heedless-v0",
    toys.Toy,
    vector_entry_point=lambda num_envs, **_: CartPoleVectorEnv(num_envs, max_episode_steps=10**9),
)


def test_a_native_vector_env_has_the_time_limit_of_a_plain_env():
    def lengths(env, limit):
        kwargs = {"max_episode_steps": limit}
        with caffepg.Agent(env, native_vector=True, env_kwargs=kwargs) as agent:
            return agent.collect(100).episode_returns

    assert set(lengths("CartPole-v1", 5)) == {5}
    assert lengths("CartPole-v1", -1).min() > 5 < lengths("CartPole-v1", None).min()
    with refused("ignores max_episode_steps"):
        lengths("Heedless-v0", 5)
