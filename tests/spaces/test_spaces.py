"""Every supported space can be encoded, stored and trained on. Other spaces are refused."""

import copy
import functools
import inspect
import json

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import caffepg
from caffepg.interop.export import export
from caffepg.spaces.actions import BoxActions
from caffepg.spaces.observations import Observations, input_shape
from caffepg.spaces.structure import describe, rebuild
from caffepg.training.opening import in_memory
from tests import toys
from tests.helpers import examples, refused, same_weights

SHAPES = st.lists(st.integers(1, 3), max_size=2).map(tuple)
LEAVES = st.one_of(
    st.builds(lambda shape: spaces.Box(-np.inf, 2, shape), SHAPES),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.builds(
        lambda n: spaces.MultiDiscrete([[2, n], [3, 2]], start=[[1, 0], [-1, 0]]), st.integers(1, 3)
    ),
    st.builds(lambda n: spaces.MultiBinary([n]), st.integers(1, 3)),
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, min_size=1, max_size=3).flatmap(
        lambda parts: st.sampled_from([spaces.Tuple(parts), spaces.Dict(list(zip("zab", parts)))])
    ),
    max_leaves=5,
)


def encoder(space):
    return Observations(space, {"obs": input_shape(space, (1,))}, False)


@given(SPACES)
def test_observations_are_flattened_as_gymnasium_does(space):
    space.seed(0)
    batch, observations = [space.sample() for _ in range(3)], encoder(space)
    expected = np.array([spaces.flatten(space, obs) for obs in batch], np.float32)
    stacked = concatenate(space, batch, create_empty_array(space, 3))
    for given_as, rows in [(batch, 3), (stacked, 3), (batch[0], 1)]:
        items, single = observations.unbatch(given_as)
        assert single == (rows == 1)
        assert_array_equal(observations.encode(items)["obs"], expected[:rows])


@given(SPACES)
def test_spaces_survive_json_in_their_order(space):
    restored = rebuild(json.loads(json.dumps(describe(space))))
    assert restored == space and repr(restored) == repr(space)


@pytest.mark.parametrize(
    "shape, axes",
    [((9, 8), None), ((3, 9, 8), (0, 1, 2)), ((9, 8, 3), (2, 0, 1)), ((2, 9, 8, 3), (0, 3, 1, 2))],
)
def test_images_stay_uint8_and_go_channels_first(shape, axes):
    space = spaces.Box(0, 255, shape, np.uint8)
    image = space.sample()
    encoded = encoder(space).encode([image])["obs"]
    assert encoded.dtype == np.uint8
    assert_array_equal(encoded[0], image.transpose(axes or (0, 1)).reshape(-1, 9, 8))


def test_large_images_get_the_nature_trunk_and_uint8_buffers():
    env = lambda: toys.Random(observation_space=spaces.Box(0, 255, (40, 36, 3), np.uint8))  # noqa: E731
    with in_memory("a2c", env, n_envs=2, frame_stack=2, normalize_obs=True) as trainer:
        assert trainer.agent.model.params["conv1.0"].shape == (32, 6, 8, 8)
        assert trainer.agent.collect(5).inputs["obs"].dtype == np.uint8


ACTION_SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 1], [0, -5]]),
    spaces.MultiBinary([2, 2]),
    spaces.Box(np.array([[0, -3], [5, -np.inf]]), np.array([[0.1, -1], [6, 0]]), dtype=float),
    spaces.Box(-1, 1, ()),
]


@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
def test_every_action_space_trains_and_acts_inside_itself(train, space):
    policy = caffepg.load(train(env=lambda: toys.Random(action_space=space)).path)
    for deterministic in (True, False):
        assert space.contains(policy.act([0.3], deterministic))
        assert batch_space(space, 300).contains(policy.act(np.ones((300, 1)), deterministic))


def test_squashing_reaches_for_asymmetric_bounds():
    actions = BoxActions(spaces.Box(np.float32([1, -8]), np.float32([3, 0])), squash=True)
    decoded = actions.decode(np.array([[0, 0], [50, -50], [np.arctanh(0.5)] * 2]))
    assert_allclose(decoded, [[2, -4], [3, -8], [2.5, -2]])
    with refused("finite bounds"):
        BoxActions(spaces.Box(0, np.inf), squash=True)


@pytest.mark.parametrize(
    "attributes",
    [
        {"observation_space": spaces.Text(5)},
        {"observation_space": spaces.Dict(a=spaces.Sequence(spaces.Discrete(2)))},
        {"action_space": spaces.Tuple([])},
        {"action_space": spaces.Box(0, 5, (1,), int)},
    ],
)
def test_unsupported_spaces(train, attributes):
    with refused("not supported; use a"):
        train(env=lambda: toys.Toy(**attributes))


@pytest.mark.parametrize(
    "space, obs, cause",
    [
        (spaces.Box(0, 1, (4,)), [1, 2, 3], r"shape is \(3,\)"),
        (spaces.Box(0, 1, (4,)), 1, "shape"),
        (spaces.Discrete(3, start=1), 0, "0 is not a value"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 1}, "no key 'a'"),
        (spaces.Box(0, 255, (4, 4), np.uint8), np.full((4, 4), 0.5), "whole numbers"),
    ],
)
def test_an_observation_outside_its_space(space, obs, cause):
    with refused(cause):
        encoder(space).encode([obs])


@pytest.mark.skipif(
    "dtype" not in inspect.signature(spaces.Discrete).parameters, reason="an older Gymnasium"
)
def test_a_discrete_space_keeps_its_dtype(train):
    space = spaces.Discrete(3, start=1, dtype=np.int8)
    env = functools.partial(toys.Random, observation_space=space, action_space=space)
    path = train(env=env).path
    assert space.contains(caffepg.load(path).act(np.int8(2)))
    assert len(caffepg.resume(path, steps=256, env=env).metrics) == 4


def test_a_run_with_a_multi_binary_of_one_axis_reopens(train):
    space = spaces.MultiBinary(3)
    env = functools.partial(toys.Random, observation_space=space, action_space=space)
    assert len(caffepg.evaluate(caffepg.load(train(env=env).path), env)) == 20


def test_an_observation_past_the_limit_is_refused_before_a_net_is_built(train):
    with refused("an observation has", "limit"):
        train(env=lambda: toys.Toy(observation_space=spaces.Discrete(2**24 + 1)))


SIMPLE = st.sampled_from(
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 2]),
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [-2, 5]], dtype=np.int32),
        spaces.Box(-1, 2, (2, 2)),
        spaces.Box(np.float64([0, -3]), np.float64([1, 7]), dtype=np.float64),
    ]
)
PICTURES = st.sampled_from([spaces.Box(0, 255, (8, 9, 3), np.uint8), spaces.Box(0, 1, (8, 9, 3))])
ANY_OBSERVATION = st.recursive(
    SIMPLE | PICTURES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["z", "obs", "ä b", 7, (1, "a")]), inner, min_size=1).map(
            lambda parts: spaces.Dict(list(parts.items()))
        )
    ),
    max_leaves=3,
)


@pytest.mark.extended
@settings(max_examples=examples(7))
@given(ANY_OBSERVATION, SIMPLE, st.booleans())
def test_any_space_survives_train_load_evaluate_resume_and_export(observations, actions, normalize):
    def env():
        return toys.Random(observation_space=copy.deepcopy(observations), action_space=actions)

    options = {"n_envs": 2, "n_steps": 3, "normalize_obs": normalize}
    run, whole = (caffepg.train("a2c", env, steps, **options) for steps in (6, 12))
    loaded = caffepg.load(run.path)
    assert_array_equal(*(caffepg.evaluate(policy, env, 2) for policy in (loaded, run.policy)))
    assert same_weights(caffepg.resume(run.path, 12, env).policy, whole.policy)
    assert export(loaded, run.path / "deploy")  # `export` compares its net with the policy.
