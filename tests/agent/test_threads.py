"""Threads get the results of one thread, and a policy can be copied."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffepg
from tests import toys
from tests.helpers import randomize, same_weights


@pytest.fixture
def in_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        yield lambda function, items: list(pool.map(function, items))
    sys.setswitchinterval(before)


def test_acting_and_evaluating(train, in_threads):
    policy = train(env=toys.Aim).policy
    randomize(policy)

    def work(seed):
        actions = [policy.act(obs) for obs in np.random.default_rng(seed).normal(size=(500, 1))]
        return [*np.ravel(actions), *caffepg.evaluate(policy, toys.Aim, 50, seed)]

    assert_array_equal(in_threads(work, range(4)), [work(seed) for seed in range(4)])


def test_training(train, in_threads):
    def work(seed, folder="threads"):
        return train(seed=seed, ortho_init=False, out=f"{folder}/{seed}").policy

    for seed, policy in enumerate(in_threads(work, range(4))):
        assert same_weights(policy, work(seed, "alone"))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_a_copy_acts_alike_and_has_its_own_weights(train, copied):
    policy = train(env="Pendulum-v1", normalize_obs=True, frame_stack=2).policy
    other = copied(policy)
    assert_array_equal(*(caffepg.evaluate(p, "Pendulum-v1", 1) for p in (policy, other)))
    randomize(other)
    assert not same_weights(policy, other)
