"""Evaluation during training: on which envs, in which processes, and which model is the best."""

import functools
import json
import logging
import os
from pathlib import Path

import gymnasium as gym
import pytest

import caffepg
from caffepg import cli
from tests import toys
from tests.helpers import refused, same_weights, untimed

COUNTER, REPORTING = "tests.toys:Counter-v0", "tests.toys:Reporting-v0"
EVERY = {"eval_freq": 64, "n_eval_episodes": 3}


def scores(run, key="eval/mean_reward"):
    return [row[key] for row in run.metrics if key in row]


def test_other_arguments_go_on_top_of_the_runs_own(train, capsys):
    kwargs = {"env_kwargs": {"length": 9, "max_episode_steps": 7}, "eval_env_kwargs": {"length": 8}}
    run = train(env=COUNTER, final_evaluation=True, **kwargs, **EVERY)
    assert scores(run) == [7, 7] and run.evaluation["returns"] == [7] * 3
    run = train(env=COUNTER, eval_env_kwargs={"length": 5}, **EVERY)
    assert (
        scores(caffepg.resume(run, 192)) == [5] * 3 and scores(run, "rollout/ep_len_mean")[0] == 3
    )
    assert cli.main(["eval", str(run.path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean"] == 5


@pytest.mark.parametrize(
    "eval_env", ["tests.toys:Bandit-v0", lambda: toys.Toy(length=1), toys.Toy()]
)
def test_another_env_of_any_form(train, eval_env):
    run = train(env=toys.Counter(), n_envs=1, steps=64, eval_env=eval_env, **EVERY)
    assert scores(run)[0] <= 1
    if not isinstance(eval_env, str):
        with refused("eval_env=..."):
            caffepg.resume(run, 128, toys.Counter())
        assert scores(caffepg.resume(run, 128, toys.Counter(), eval_env=eval_env)) == [1, 1]


def test_what_cannot_work_is_refused_before_training(train, tmp_path):
    for options, cause in [
        ({"eval_env": "CartPole-v1"}, "the env for evaluation has the space"),
        ({"best_by": "succes_rate", **EVERY}, "did you mean 'success_rate'"),
        ({"best_by": "success_rate"}, "eval_freq"),
    ]:
        with refused(cause):
            train(**options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "best_by, best", [("mean_reward", 0), ("success_rate", 1), ("-eval/fuel", 2)]
)
def test_any_metric_picks_the_best_model_across_a_resume(train, best_by, best):
    script = [(3.0, False, 5), (1.0, True, 5), (2.0, False, 4), (0.0, True, 6)]
    policies = []

    class Scripted(toys.Toy):
        def reward(self, action):
            return script[len(policies)][0]

        def info(self):
            return dict(zip(("is_success", "fuel"), script[len(policies)][1:]))

    class Keeping(caffepg.Callback):
        def on_evaluation(self, agent, metrics):
            policies.append(agent.policy.params())

    options = {"eval_env": Scripted, "callback": Keeping}
    run = train(env=REPORTING, best_by=best_by, info_keys=["fuel"], **options, **EVERY)
    caffepg.resume(run, 256, **options)
    found = caffepg.load(run, best=True).params()
    assert [all((found[x] == params[x]).all() for x in found) for params in policies].index(
        True
    ) == best


class Traced(toys.Ragged):
    def reset(self, **arguments):
        with open("resets", "a") as file:
            print(os.getpid(), file=file)
        return super().reset(**arguments)


def test_workers_share_an_evaluation_and_give_the_same_scores(train):
    options = {"env": Traced, "eval_freq": 64, "n_eval_episodes": 5, "final_evaluation": True}
    spread = train(workers=2, **options)
    pids = set(Path("resets").read_text().split())
    assert len(pids) == 2 * 3 and str(os.getpid()) not in pids
    alone = train(**options)
    assert (
        untimed(spread.metrics) == untimed(alone.metrics) and spread.evaluation == alone.evaluation
    )


class Sole(toys.Ragged):
    is_open = False

    def __init__(self):
        if Sole.is_open:
            raise RuntimeError("the simulator is in use")
        super().__init__()
        Sole.is_open = True

    def close(self):
        Sole.is_open = False


def test_an_env_that_allows_one_instance_is_borrowed_and_gives_the_same_run(train, caplog):
    options = {"n_envs": 1, "eval_freq": 32, "n_eval_episodes": 2, "final_evaluation": True}
    plain = train(env=toys.Ragged, **options)
    the_only_one = toys.Ragged()
    for env in (Sole, lambda: the_only_one):
        caplog.clear()
        run = train(env=env, **options)
        assert same_weights(run.policy, plain.policy) and scores(run) == scores(plain)
        assert caplog.text.count("uses the training envs") == 1
    assert not Sole.is_open


def test_a_warning_comes_once_and_a_reached_target_is_named(train, caplog):
    with caplog.at_level(logging.INFO):
        train(info_keys=["missing"], target_score=0, steps=640, **EVERY)
    assert caplog.text.count("has no 'missing'") == caplog.text.count("reached the target 0") == 1


class Counted(toys.Toy):
    length, steps = 10**9, 0

    def step(self, action):
        Counted.steps += 1
        return super().step(action)


def test_the_real_number_of_steps_is_said_up_front(train, caplog):
    def make():
        return gym.wrappers.TimeLimit(Counted(observe=lambda: [0.0]), 100)

    Counted.steps = 0
    train(env=make, steps=50, n_steps=64, final_evaluation=True, **EVERY)
    assert Counted.steps == 256 + 2 * 3 * 100
    assert "may take 856" in caplog.text and "n_steps or n_eval_episodes" in caplog.text
    caplog.clear()
    train(env=make, steps=2000, final_evaluation=True)
    train("c51", make, steps=50, n_envs=8)  # Its rollouts are short, and not whole episodes.
    assert not caplog.messages


@pytest.mark.parametrize("replay", [True, False])
def test_a_resume_says_what_it_replays_and_can_skip_that(train, caplog, replay):
    env = functools.partial(Counted, observe=lambda: [0.0])
    run = train(env=env)
    Counted.steps = 0
    with caplog.at_level(logging.INFO):
        caffepg.resume(run, 192, env, replay=replay)
    assert Counted.steps == 64 + 128 * replay
    assert ("replaying the 128 env steps" in caplog.text) == replay
