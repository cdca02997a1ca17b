import os
import signal

import pytest

import caffepg
from tests import toys
from tests.helpers import (
    CAFFEPG,
    children_of,
    is_alive,
    refused,
    rows_written,
    same_weights,
    start,
    wait_until,
)


@pytest.mark.parametrize(
    "algorithm, env",
    [("ppo", toys.Ragged), ("reinforce", toys.Ragged), ("a2c", toys.MaskedByMethod)],
)
def test_workers_give_the_results_of_one_process_through_a_resume(train, algorithm, env):
    half = train(algorithm, env, n_envs=5, workers=2, steps=100)
    resumed = caffepg.resume(half.path, steps=300, env=env)
    assert same_weights(resumed.policy, train(algorithm, env, n_envs=5, steps=300).policy)
    assert not children_of(os.getpid())


@pytest.mark.parametrize(
    "how, cause",
    [("raise", "Traceback.*toys.py.*the toy broke"), ("kill", "worker . died .SIGKILL")],
)
def test_a_worker_that_fails_ends_the_run(train, how, cause):
    with refused(cause):
        train(env=lambda: toys.Failing(how=how), workers=2)
    assert not children_of(os.getpid())


def test_an_error_in_making_the_env_is_the_usual_one(train):
    with refused("did you mean 'CartPole-v1'"):
        train(env="CartPol-v1", workers=2)


def test_no_worker_outlives_a_killed_run():
    command = "train a2c CartPole-v1 --steps 1e9 --workers 2 --out run"
    with start(*CAFFEPG, *command.split()) as process:
        wait_until(lambda: rows_written("run") > 0)
        workers = children_of(process.pid)
        process.send_signal(signal.SIGKILL)
    assert len(workers) >= 2
    wait_until(lambda: not any(map(is_alive, workers)))
