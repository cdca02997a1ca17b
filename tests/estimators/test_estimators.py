import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from caffepg import estimators as e
from tests.helpers import refused

NUMBERS = st.floats(-100, 100)


def test_mask():
    mask = e.advantage_mask([0, 0, 2, 1], [1, 2, 3, 4], 3)
    assert_array_equal(mask, [[1, 0, 0], [2, 0, 0], [0, 0, 3], [0, 4, 0]])


@pytest.mark.parametrize(
    "rewards, gamma, expected",
    [
        ([1, 0, 2, 3], 0.9, [4.807, 4.23, 4.7, 3]),
        ([1, 0, 2, 3], 1, [6, 5, 5, 3]),
        ([0, 0, 1], 0.5, [0.25, 0.5, 1]),
        ([[0, 1], [1, 1]], 0.5, [[0.5, 1.5], [1, 1]]),
    ],
)
def test_reward_to_go(rewards, gamma, expected):
    assert_allclose(e.reward_to_go(rewards, gamma=gamma), expected)


@pytest.mark.parametrize(
    "gamma, lam, expected",
    [(1, 0.5, [0.25, 0.3, 0.4]), (1, 0, [0.1, 0.1, 0.4]), (0.9, 0.5, [0.149, 0.22, 0.4])],
)
def test_gae(gamma, lam, expected):
    flags = ([0, 0, 1], [0, 0, 0])
    assert_allclose(
        e.gae([0, 0, 1], [0.4, 0.5, 0.6], [0.5, 0.6, 9], *flags, gamma=gamma, lam=lam), expected
    )


@pytest.mark.parametrize("terminated, target", [(False, 6), (True, 1)])
def test_a_time_limit_bootstraps_from_the_final_observation(terminated, target):
    advantages = e.gae([1, 0], [0, 100], [10, 7], [terminated, 0], [1, 0], gamma=0.5, lam=1)
    assert advantages[0] == target


@given(
    arrays(float, (3, 7, 2), elements=NUMBERS),
    arrays(bool, (2, 7, 2)),
    st.floats(0, 1),
    st.floats(0, 1),
)
def test_gae_is_the_sum_that_defines_it(numbers, flags, gamma, lam):
    (rewards, values, following), (terminated, truncated) = numbers, flags
    deltas = rewards + gamma * following * ~terminated - values
    expected = np.zeros((7, 2))
    for t, slot in np.ndindex(7, 2):
        for k in range(t, 7):
            expected[t, slot] += (gamma * lam) ** (k - t) * deltas[k, slot]
            if flags[:, k, slot].any():
                break
    found = e.gae(rewards, values, following, terminated, truncated, gamma=gamma, lam=lam)
    assert_allclose(found, expected, atol=1e-9)


def test_reward_to_go_stops_at_each_end():
    assert_allclose(e.reward_to_go([1, 2, 4, 8], gamma=0.5, ended=[0, 1, 0, 0]), [2, 2, 8, 8])


@given(
    arrays(float, (2, 7, 2), elements=NUMBERS),
    arrays(bool, (2, 7, 2)),
    st.floats(0, 1),
    st.integers(1, 9),
)
def test_the_n_step_return_is_the_sum_that_defines_it(numbers, flags, gamma, n):
    (rewards, following), (terminated, truncated) = numbers, flags
    expected = np.zeros((7, 2))
    for t, slot in np.ndindex(7, 2):
        for k in range(t, min(t + n, 7)):
            expected[t, slot] += gamma ** (k - t) * rewards[k, slot]
            if flags[:, k, slot].any():
                break
        expected[t, slot] += gamma ** (k + 1 - t) * following[k, slot] * ~terminated[k, slot]
    found = e.n_step_returns(rewards, following, terminated, truncated, gamma=gamma, n=n)
    assert_allclose(found, expected, atol=1e-9)


def test_an_overflowed_ratio_counts_only_where_the_clip_leaves_it():
    assert_array_equal(e.ppo_weights([np.inf, 0], [1, -1], clip_range=0.2), [0, 0])
    with refused("ratio or advantages hold"):
        e.ppo_weights([np.inf], [-1], clip_range=0.2)


def test_groups():
    assert_allclose(e.group_centred([1, 0, 1, 0]), [0.5, -0.5] * 2)
    assert_allclose(e.leave_one_out([1, 0, 1, 0]), [2 / 3, -2 / 3] * 2)
    assert_allclose(e.leave_one_out([1, 2, 3]), [-1.5, 0, 1.5])
    assert_allclose(e.group_normalized([1, 0, 1, 0]), [1, -1] * 2)
    for function in (e.leave_one_out, e.group_normalized):
        assert not function([[1, 1], [5, 5]]).any()
        assert not function([0.1] * 3).any()
        with refused("at least 2"):
            function([1])


def test_ppo_weights_and_diagnostics():
    ratio, advantages = np.array([0.75, 1, 1.3, 1.1, 0.85]), np.array([1.0, 1, 1, -1, -1])
    assert_allclose(e.ppo_weights(ratio, advantages, clip_range=0.2), [0.75, 1, 0, -1.1, -0.85])
    figures = e.ppo_diagnostics(ratio, advantages, clip_range=0.2)
    assert (figures["train/clip_fraction"], figures["train/zeroed_fraction"]) == (0.4, 0.2)
    assert figures["train/approx_kl"] == pytest.approx(0.018505, abs=1e-6)
    assert e.kl_terms([0.8, 1, 1.25]).mean() == pytest.approx(0.016667, abs=1e-6)


def test_explained_variance():
    targets = np.array([0.0, 2, 4])
    assert e.explained_variance(targets + 5, targets) == 1
    assert e.explained_variance(targets / 2, targets) == 0.75


def test_projection_of_a_terminal_reward():
    probs = [[0.2, 0.3, 0.5]] * 3
    projected = e.project_categorical(probs, [0, 5, 0.25], [1] * 3, support=[-1, 0, 1], gamma=0.9)
    assert_allclose(projected, [[0, 1, 0], [0, 0, 1], [0, 0.75, 0.25]], atol=1e-12)


@given(
    arrays(float, (4, 11), elements=st.floats(0, 1)),
    arrays(float, 4, elements=st.floats(-1e300, 1e300) | st.integers(-6, 6)),
    arrays(bool, 4),
    st.floats(0, 1),
)
def test_the_projection_keeps_its_mass_and_its_mean(probs, rewards, terminated, gamma):
    support = np.linspace(-5, 5, 11)
    projected = e.project_categorical(probs, rewards, terminated, support=support, gamma=gamma)
    moved = np.clip(rewards[:, None] + gamma * ~terminated[:, None] * support, -5, 5)
    assert (projected >= 0).all()
    assert_allclose(projected.sum(1), probs.sum(1), atol=1e-12)
    assert_allclose(projected @ support, (probs * moved).sum(1), atol=1e-9)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: e.reward_to_go([1, np.nan], gamma=1), "NaN"),
        (lambda: e.reward_to_go([1], gamma=1.5), "gamma"),
        (
            lambda: e.gae([1, 1], [[0], [0]], [0, 0], [0, 0], [0, 0], gamma=1, lam=1),
            "values has shape",
        ),
        (lambda: e.n_step_returns([1], [1], [0], [0], gamma=1, n=0), "n must be"),
        (lambda: e.ppo_weights([1, 1], [[1], [1]], clip_range=0.2), "advantages has shape"),
        (lambda: e.kl_terms([-0.1]), "not its log"),
        (lambda: e.advantage_mask([-1], [1], 2), "from 0 to 1"),
        (lambda: e.project_categorical([[1, 0]], [0], [0], support=[1, 0], gamma=1), "increasing"),
    ],
)
def test_bad_arguments(call, cause):
    with refused(cause):
        call()
