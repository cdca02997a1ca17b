"""Tests the options of an evaluation, and its messages about wrappers."""

import json

import gymnasium as gym
import numpy as np
import pytest

import caffepg
from caffepg.cli import main
from tests import toys
from tests.helpers import refused

ENV = "tests.toys:Reporting-v0"


class Watched(toys.Counter):
    metadata = {"render_modes": ["human"]}
    modes = []

    def reset(self, **arguments):
        self.modes.append(self.render_mode)
        return super().reset(**arguments)


gym.register("Watched-v0", Watched)


def test_sampled_episodes_follow_the_policy_and_their_own_seeds(train):
    policy = train(env=toys.Bandit, steps=1).policy
    policy.set_params({"logits.1": [0, 1]})
    assert caffepg.evaluate(policy, toys.Bandit).mean() == 1
    returns = caffepg.evaluate(policy, toys.Bandit, 500, deterministic=False)
    assert returns.mean() == pytest.approx(policy.probs([0])[1], abs=0.06)
    later = caffepg.evaluate(policy, toys.Bandit, 20, 7, deterministic=False)
    assert np.array_equal(later, returns[7:27])


def test_max_steps_env_kwargs_and_render(train, caplog):
    policy = train(env="tests.toys:Counter-v0", env_kwargs={"length": 9, "truncates": True}).policy
    env = policy.env_source.id
    assert caffepg.evaluate(policy, env, 1, max_steps=4) == 4 and not caplog.messages
    assert caffepg.evaluate(policy, env, 1, env_kwargs={"length": 6}) == 6
    assert caffepg.evaluate(policy, env, 1, env_kwargs={"truncates": False}) == 9
    assert caffepg.evaluate(policy, "Watched-v0", 1, render=True) == 3
    assert Watched.modes == ["human"]
    for words, options in [
        ("render_mode", {"render": True}),
        ("not an env object", {"env_kwargs": {"a": 1}}),
    ]:
        with refused(words):
            caffepg.evaluate(policy, toys.Counter(), **options)


def test_the_command_line_shows_small_scores_and_metrics_from_info(capsys):
    command = f"train a2c {ENV} --steps 40 --out run --n-eval-episodes 3 --info-keys fuel"
    assert main(command.split()) == 0
    summary = capsys.readouterr().out.splitlines()[0]
    assert " over 3 episodes, fuel 40.0, success rate " in summary
    assert 0 < float(summary.split()[2]) < 0.005
    assert main("eval run --json --stochastic --reset-options length=2".split()) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["fuel"] == 20 and 0 < found["success_rate"] < 1
    assert main("eval run --json --max-steps 1".split()) == 0
    assert json.loads(capsys.readouterr().out)["fuel"] == 10
    assert main(f"train a2c {ENV} --steps 40 --out quiet --n-eval-episodes 0".split()) == 0
    assert capsys.readouterr().out == "run saved in quiet\n"


def test_a_stacked_run_says_what_it_expects(train):
    policy = train(env="CartPole-v1", frame_stack=3).policy
    for misuse in [
        lambda: policy.act(np.zeros(4)),
        lambda: caffepg.evaluate(policy, gym.make("CartPole-v1")),
        lambda: caffepg.evaluate(
            policy, lambda: gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 3)
        ),
    ]:
        with refused("takes observations after frame_stack=3"):
            misuse()


def test_a_wrapper_is_neither_doubled_nor_missed_in_silence(train, caplog):
    policy = train(wrappers=[{"ClipReward": {"max_reward": 0.5}}]).policy

    def wrapped():
        return gym.wrappers.ClipReward(toys.Sign(), max_reward=0.5)

    for env, words in [
        (toys.Sign, ""),
        (wrapped(), ""),
        (wrapped, "again"),
        (toys.Sign(), "lacks"),
    ]:
        caplog.clear()
        caffepg.evaluate(policy, env, 1)
        assert words in caplog.text and bool(caplog.messages) == bool(words)
