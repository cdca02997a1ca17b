"""A score is of whole episodes, and of the policy and the env that it stands beside."""

import gymnasium as gym
import pytest

import caffepg
from caffepg import limits
from caffepg.report import run_table
from tests import toys


@pytest.mark.parametrize("truncates", [False, True])
def test_episodes_that_were_seen_to_end_are_not_cut_and_a_cut_is_marked(
    train, monkeypatch, truncates
):
    monkeypatch.setattr(limits, "STUCK_STEPS", 20)

    def make():
        return toys.Toy(length=100, truncates=truncates, observe=lambda: [0], reward=lambda _: 1)

    options = {"n_envs": 1, "n_eval_episodes": 2, "final_evaluation": True}
    whole, early = train(env=make, **options), train(env=make, steps=16, **options)
    assert whole.evaluation["returns"] == [100, 100] and not whole.evaluation["metrics"]
    assert caffepg.evaluate(caffepg.load(whole), make, 1)[0] == 100
    assert early.evaluation["metrics"] == {"cut_episodes": 2}
    assert "(cut off)" in run_table.table(run_table.summaries([early.path]))


def test_the_table_has_no_score_of_another_step_or_env(train):
    run = train(final_evaluation=True, eval_freq=64)

    def summary():
        return run_table.summaries([run.path])[0]

    assert summary()["score"] == run.evaluation["mean"]
    gym.register("Dear-v0", lambda: toys.Sign(reward=lambda action: -100.0))
    caffepg.resume(run, env="Dear-v0")
    assert summary()["evaluation"] is None
    moved = caffepg.resume(run, 192, env="Dear-v0")
    assert summary()["score"] == -400
    assert (
        caffepg.load(run, best=True).params()["logits.0"].tolist()
        == moved.policy.params()["logits.0"].tolist()
    )

    run = train(final_evaluation=True)
    caffepg.resume(run, 192)
    assert summary()["score"] is None and summary()["evaluation"]["steps"] == 128


def test_a_fine_tunes_start_competes_for_the_best(train):
    start = train(steps=192, learning_rate=2e-3)

    def reversed_rewards():
        return gym.wrappers.TransformReward(toys.Sign(), lambda reward: -reward)

    run = train(
        env=reversed_rewards,
        start_from=start,
        eval_env=toys.Sign,
        eval_freq=1500,
        steps=1500,
        learning_rate=2e-3,
    )
    best, last = (caffepg.evaluate(caffepg.load(run, x), toys.Sign).mean() for x in (True, False))
    assert best == caffepg.evaluate(start.policy, toys.Sign).mean() > last
