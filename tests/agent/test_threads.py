"""Threads get the results of one thread, and a policy can be copied."""

import copy
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import caffepg
from caffepg.backend import runtime
from caffepg.backend.sandbox import isolated
from tests import toys
from tests.helpers import ENVIRON, randomize, same_weights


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


def test_probing_leaves_the_users_warning_filters(in_threads):
    before = list(warnings.filters)
    assert in_threads(lambda n: isolated(lambda _: n, ""), range(40)) == list(range(40))
    assert warnings.filters == before


LOADING_LIBRARIES = """
import _ctypes, os, sys, threading
from caffepg.backend import blas

def load_and_unload():  # with the GIL held, as an import or a C++ exception takes the loader's lock
    while True:
        _ctypes.dlclose(_ctypes.dlopen("libresolv.so.2"))

sys.setswitchinterval(1e-5)
threading.Thread(target=load_and_unload, daemon=True).start()
for _ in range(20):
    with blas.threads(1):
        pass
os._exit(0)
"""


def test_limiting_the_blas_beside_a_thread_that_loads_libraries_does_not_deadlock():
    subprocess.run([sys.executable, "-c", LOADING_LIBRARIES], env=ENVIRON, check=True, timeout=60)


def test_agents_that_close_in_any_order_leave_the_blas_as_it_was():
    def counts():
        return [each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"]

    runtime.caffe()
    with threadpool_limits(2, "blas"):
        before = counts()  # OpenCV's BLAS has no threads, and stays at 1
        first, second = (caffepg.Agent(toys.Aim, n_envs=2) for _ in range(2))
        first.close()
        assert max(counts()) == 1
        second.close()
        assert sorted(counts()) == sorted(before)
        assert max(before) == 2


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_a_copy_acts_alike_and_has_its_own_weights(train, copied):
    policy = train(env="Pendulum-v1", normalize_obs=True, frame_stack=2).policy
    other = copied(policy)
    assert_array_equal(*(caffepg.evaluate(p, "Pendulum-v1", 1) for p in (policy, other)))
    randomize(other)
    assert not same_weights(policy, other)


def test_calls_of_one_agent_take_turns(in_threads):
    with caffepg.Agent(toys.Counter, n_envs=2) as agent:
        replay = agent.replay_buffer(1000)

        def work(_):
            rollout = agent.collect(3)
            replay.add(rollout)
            return rollout.obs.ravel().tolist(), len(replay.sample(4).rewards)

        assert in_threads(work, range(40)) == [([0, 1, 2] * 2, 4)] * 40
        assert agent.steps == len(replay) == 240


FIRST_USE = """
import sys, threading
import caffepg

sys.setswitchinterval(1e-5)
runs, barrier = [], threading.Barrier(3)

def work(seed):
    barrier.wait()
    runs.append(caffepg.train("a2c", "CartPole-v1", 40, seed, out=str(seed)))

threads = [threading.Thread(target=work, args=[seed]) for seed in range(3)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
sys.exit(len(runs) != 3)
"""


@pytest.mark.binding
def test_the_first_use_in_a_process_may_come_from_several_threads():
    subprocess.run([sys.executable, "-c", FIRST_USE], env=ENVIRON, check=True, timeout=120)
