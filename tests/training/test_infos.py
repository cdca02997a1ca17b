"""Tests the metrics that come from an env's `info` and from a callback."""

import gymnasium as gym
import numpy as np
import pytest

import caffepg
from tests import toys
from tests.helpers import refused, untimed

ENV = "tests.toys:Reporting-v0"


@pytest.mark.parametrize("way", ["serial", "workers", "NextStep", "SameStep"])
def test_each_episodes_last_info_counts(train, way):
    env, options = ENV, {"workers": 2 * (way == "workers"), "n_envs": 4}
    if way.endswith("Step"):
        vector = gym.vector.SyncVectorEnv([toys.Reporting] * 4, autoreset_mode=way)
        env = gym.vector.VectorWrapper(vector)
    found = []

    class Looking(caffepg.Algorithm):
        def update(self, agent):
            rollout = agent.collect(15)
            found.extend(rollout.rewards[rollout.terminated] > 0)

    last = train(Looking, env, info_keys=["fuel"], **options).metrics[-1]
    assert last["rollout/fuel"] == 40
    assert 0 < last["rollout/success_rate"] == pytest.approx(np.mean(found))


def test_info_metrics_are_in_evaluation_and_survive_a_resume(train):
    options = {"info_keys": ["odd"], "eval_freq": 64, "n_eval_episodes": 5, "steps": 192}
    whole, part = train(env=ENV, **options), train(env=ENV, callback=lambda _: False, **options)
    assert untimed(caffepg.resume(part.path).metrics) == untimed(whole.metrics)
    assert whole.metrics[0]["eval/odd"] == 2 / 5 and "eval/success_rate" in whole.metrics[0]


def test_a_key_that_is_missing_or_no_number_is_named(train, caplog):
    assert "rollout/feul" not in train(env=ENV, info_keys=["feul"]).metrics[0]
    assert caplog.text.count("has no 'feul'") == 1
    with refused(r"info\['name'\] is 'toy'"):
        train(env=ENV, info_keys=["name"])
    with refused("cannot name a metric"):
        train(env=ENV, info_keys=["a,b"])


def test_the_numbers_that_a_callback_adds_are_written(train, caplog):
    def callback(metrics):
        metrics.update({"own/twice": 2 * metrics.pop("time/total_timesteps"), "own/text": "a"})

    rows = train(callback=callback).metrics
    found = [(row["time/total_timesteps"], row["own/twice"]) for row in rows]
    assert found == [(64, 128), (128, 256)]
    assert caplog.text.count("own/text must be a number") == 1
