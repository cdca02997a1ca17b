"""Tests envs in worker processes."""

import os
import signal
import sys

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
    shell,
    start,
    wait_until,
    written,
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


BESIDE_JAX = """
import os, sys, types
import gymnasium as gym
import caffepg
from tests import toys

print("the script runs")
PARENT = os.getpid()

class Local(toys.Sign):
    def reward(self, action):  # a forked worker would have the module too
        assert ("jax" in sys.modules) == (os.getpid() == PARENT)
        return super().reward(action)

class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

sys.modules["jax"] = types.ModuleType("jax")
gym.register("Local-v0", Local)
for workers in (0, 2):
    caffepg.train("a2c", "Local-v0", 200, wrappers=[Doubled], workers=workers, out=str(workers))
"""


@pytest.mark.binding
def test_beside_jax_a_worker_is_a_new_interpreter_that_still_has_the_scripts_env():
    assert shell(sys.executable, written(BESIDE_JAX, "script.py")).stdout == "the script runs\n"
    assert same_weights(caffepg.load("0"), caffepg.load("2"))


def test_an_interrupted_rollout_leaves_no_stale_replies():
    parent = os.getpid()

    class Echo(toys.Toy):
        def reward(self, action):
            if len(self.received) == 3:
                os.kill(parent, signal.SIGINT)
                wait_until(lambda: os.path.exists("interrupted"))
            return float(action)

    with caffepg.Agent(Echo, n_envs=1, workers=1) as agent:
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            agent.collect(9)
        signal.signal(signal.SIGINT, before)
        written("", "interrupted")
        try:
            rollout = agent.collect(20)
        except caffepg.CaffePGError as error:  # The signal may come in the middle of a message.
            assert "interrupt" in str(error)
        else:
            assert rollout.rewards.tolist() == rollout.actions.tolist()
