"""Callbacks that act, and `agent.envs`, through which they change the envs."""

import copy
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

import caffepg
from caffepg import cli
from caffepg.runs import checkpoints
from tests import toys
from tests.helpers import ROOT, UNSCALED, refused, same_weights, shell, untimed, written


class Levels(toys.Ragged):
    """Its level changes each observation and each reward at once."""

    level = 0.0

    def observe(self):
        return super().observe() + np.float32(self.level)

    def reward(self, action):
        return super().reward(action) + self.level

    def raise_level(self, by=0.25):
        self.level += by

    def get_level(self):
        return self.level


gym.register("Levels-v0", Levels)
LEVELS = f"{__name__}:Levels-v0"


class Curriculum(caffepg.Callback):
    def __init__(self, way="set_attr"):
        self.way, self.updates = way, 0

    def on_start(self, agent):
        if not self.updates:
            agent.envs.set_attr("level", 0.5)

    def on_update(self, agent, metrics):
        self.updates += 1
        if self.way == "set_attr":
            agent.envs.set_attr("level", [self.updates + i for i in range(agent.envs.num_envs)])
        else:
            agent.envs.call("raise_level", *([0.5] if self.way == "argument" else []))
        metrics["own/level"] = agent.envs.call("get_level")[0]

    def state(self):
        return self.updates

    def restore(self, state):
        self.updates = state


def stop_at(steps):
    return lambda metrics: metrics["time/total_timesteps"] < steps


@pytest.mark.parametrize(
    "way, algorithm, workers",
    [
        *[(way, "a2c", 0) for way in ("set_attr", "argument", "no argument")],
        *[("set_attr", "a2c", 2), ("argument", "reinforce", 0)],
    ],
)
def test_a_curriculum_resumes_exactly_from_the_middle_of_episodes(
    train, way, algorithm, workers, caplog
):
    options = {"steps": 240, "workers": workers, **({"n_steps": 3} if algorithm == "a2c" else {})}
    whole = train(algorithm, LEVELS, callback=Curriculum(way), **options)
    part = train(algorithm, LEVELS, callback=[Curriculum(way), stop_at(60)], **options)
    caffepg.resume(part, callback=[Curriculum(way), stop_at(130)])
    resumed = caffepg.resume(part, callback=Curriculum(way))
    assert same_weights(resumed.policy, whole.policy) and "replayed" not in caplog.text
    assert untimed(resumed.metrics) == untimed(whole.metrics)
    assert whole.metrics[-1]["own/level"] > 2


def test_a_long_journal_drops_overwritten_values_and_still_resumes(train):
    class Curriculum(caffepg.Callback):
        def on_update(self, agent, metrics):
            agent.envs.set_attr("level", agent.steps // 100)

    options = {"algorithm": "a2c", "env": LEVELS, "n_steps": 3, "steps": 1200}
    whole = train(callback=Curriculum(), **options)
    part = train(callback=[Curriculum(), stop_at(1000)], **options)
    saved = checkpoints.unpack(checkpoints.latest(part.path / "checkpoints").files)
    assert len(saved["ranks"][0]["env_changes"]) < 30
    assert same_weights(caffepg.resume(part, callback=Curriculum()).policy, whole.policy)


def test_a_callback_that_is_named_comes_back_by_itself():
    words = (
        f"train a2c {LEVELS} --callback {__name__}:Curriculum --n-eval-episodes 0 --steps".split()
    )
    assert (
        cli.main([*words, "80", "--out", "part"])
        == cli.main([*words, "200", "--out", "whole"])
        == 0
    )
    assert cli.main("resume part --steps 200".split()) == 0
    assert same_weights(caffepg.load("part"), caffepg.load("whole"))


class Recording(caffepg.Callback):
    def __init__(self, stops_in=None):
        self.calls, self.stops_in = [], stops_in

    def note(self, name, agent):
        self.calls.append((name, agent.steps))
        return name != self.stops_in

    def on_start(self, agent):
        return self.note("start", agent)

    def on_update(self, agent, metrics):
        return self.note("update", agent)

    def on_evaluation(self, agent, metrics):
        agent.save(f"snapshot{agent.steps}-{self.stops_in}")
        return self.note("evaluation", agent) and "eval/mean_reward" in metrics

    def on_end(self, agent):
        self.note("end", agent)


@pytest.mark.parametrize(
    "stops_in, between",
    [
        (
            None,
            [
                ("update", 64),
                ("evaluation", 128),
                ("update", 128),
                ("evaluation", 192),
                ("update", 192),
            ],
        ),
        ("start", []),
        ("update", [("update", 64)]),
        ("evaluation", [("update", 64), ("evaluation", 128), ("update", 128)]),
    ],
)
def test_the_order_of_the_calls_and_stopping_in_each(train, stops_in, between):
    callback = Recording(stops_in)
    run = train(steps=192, eval_freq=128, n_eval_episodes=1, callback=callback)
    assert callback.calls == [("start", 0), *between, ("end", between[-1][1] if between else 0)]
    assert caffepg.resume(run).metrics[-1]["time/total_timesteps"] == 192


def test_self_play_against_a_snapshot_resumes_exactly(train):
    class Duel(toys.Sign):
        opponent = None

        def reward(self, action):
            return super().reward(action) + float(self.opponent.value([self.x]))

    class SelfPlay(caffepg.Callback):
        def on_update(self, agent, metrics):
            agent.envs.set_attr("opponent", copy.deepcopy(agent.policy))

        def on_start(self, agent):
            if not agent.steps:
                self.on_update(agent, {})

    options = {"algorithm": "a2c", "env": Duel, "n_steps": 3, "n_envs": 1, "steps": 12}
    part = train(callback=[SelfPlay, stop_at(6)], **options)
    resumed = caffepg.resume(part, env=Duel, callback=SelfPlay)
    assert same_weights(resumed.policy, train(callback=SelfPlay, **options).policy)


def test_bad_callbacks_are_refused_before_anything_is_written(train, tmp_path):
    class Forgetful(caffepg.Callback):
        def state(self):
            return 1

    class Needy(caffepg.Callback):
        def __init__(self, size):
            self.size = size

    for callback, cause in [
        (Forgetful(), "no restore"),
        (Needy, "without arguments"),
        ([print, 3], "must be a function"),
        ("nowhere:Nothing", "cannot import"),
    ]:
        with refused(cause):
            train(callback=callback)
    assert not list(tmp_path.iterdir())


def wrapped():
    return gym.wrappers.ClipReward(Levels(), 0, 9)


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"env": wrapped, "n_envs": 3},
        lambda: {"env": wrapped, "n_envs": 3, "workers": 2},
        lambda: {"env": VectorWrapper(SyncVectorEnv([wrapped] * 3))},
        lambda: {"env": AsyncVectorEnv([wrapped] * 3, context="fork")},
    ],
    ids=["plain", "workers", "sync", "async"],
)
def test_attributes_are_reached_through_wrappers_and_processes(make, caplog):
    options = make()
    with caffepg.Agent(**options) as agent:
        envs = agent.envs
        envs.set_attr("level", [10, 20, 30])
        assert envs.call("raise_level", by=1) == (None,) * 3
        assert envs.get_attr("level") == envs.call("get_level") == (11, 21, 31)
        assert np.round(agent.collect(1).obs.ravel(), -1).tolist() == [10, 20, 30]
        with refused("no attribute 'levle'"):
            envs.get_attr("levle")
        with refused("each of the 3 envs"):
            envs.set_attr("level", [1, 2])
        envs.set_attr("new", "text")
        assert envs.get_attr("new") == ("text",) * 3 and "creates the attribute" in caplog.text
    if not callable(options["env"]):
        options["env"].close()


def test_the_attributes_of_a_native_vector_env():
    with caffepg.Agent("CartPole-v1", native_vector=True, n_envs=2) as agent:
        agent.envs.set_attr("gravity", 1.0)
        assert agent.envs.get_attr("gravity") == (1, 1)
        with refused("one gravity for all"):
            agent.envs.set_attr("gravity", [1, 2])


def test_a_failed_call_leaves_the_workers_usable():
    with caffepg.Agent(Levels, n_envs=2, workers=2, **UNSCALED) as agent:
        with refused("TypeError"):
            agent.envs.call("raise_level", "much")
        agent.envs.set_attr("reward", lambda action: 7.0)
        assert agent.collect(2).rewards.tolist() == [7] * 4


def test_a_change_at_the_start_keeps_the_first_seeds(train):
    class Same(caffepg.Callback):
        def on_start(self, agent):
            agent.envs.set_attr("level", 0.0)

    assert same_weights(train(env=LEVELS, callback=Same).policy, train(env=LEVELS).policy)


def test_the_curriculum_example_raises_the_difficulty():
    example = written((ROOT / "examples/curriculum.py").read_text(), "curriculum.py")
    assert "reached level 0" not in shell(sys.executable, example, "12000").stdout
