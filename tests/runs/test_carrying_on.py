"""A resume carries on all of a run, or refuses and leaves the run as it was."""

import builtins
import errno
import io
import itertools
import struct
import tracemalloc
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import caffepg
from caffepg.data import large_array
from caffepg.runs import checkpoints
from caffepg.training import api
from tests import toys
from tests.helpers import examples, refused, same_weights


def wide():
    return toys.Random(observation_space=spaces.Box(-1, 1, (2048,)))


def contents(run):
    return {path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file()}


class Loaded(Exception):
    """The resume has loaded everything, and would now begin to change the run."""


@pytest.mark.parametrize(
    "targets, error",
    [
        ([(io, "open"), (builtins, "open"), (Path, "read_bytes")], OSError(errno.EIO, "I/O error")),
        ([(np, "fromfile"), (np, "load")], MemoryError()),
        ([(np, "zeros")], MemoryError()),
    ],
    ids=["reads", "arrays", "allocations"],
)
def test_a_resume_that_fails_at_any_point_leaves_the_run_unchanged(train, targets, error):
    run = train("dqn", wide, steps=160).path
    before = contents(run)
    assert any(path.name.startswith("replay.") for path in before)
    np_zeros, np_load = np.zeros, np.load
    for failing in itertools.count():
        calls = itertools.count()

        def breakable(original, failing=failing, calls=calls):
            def call(*arguments, **more):
                is_ours = original is np_zeros or "run0" in str(arguments[0]) or original is np_load
                if is_ours and next(calls) == failing:
                    raise error
                return original(*arguments, **more)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for owner, name in targets:
                patch.setattr(owner, name, breakable(getattr(owner, name)))
            patch.setattr(api.checkpoints, "set_aside_after", mock.Mock(side_effect=Loaded))
            with pytest.raises((caffepg.CaffePGError, Loaded)):
                caffepg.resume(run, steps=200, env=wide)
        assert contents(run) == before
        if next(calls) <= failing:
            break
    assert failing >= 3


def test_a_resume_holds_the_buffer_only_once(train):
    run = train("dqn", wide, steps=1000, buffer_size=1000, train_freq=50)
    tracemalloc.start()
    caffepg.resume(run, env=wide)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 < peak / (1000 * 2 * 2048 * 4) < 1.4


SPACES = [
    spaces.Discrete(500, start=-3),
    spaces.Box(0, 10, (4, 4, 5), np.uint8),
    spaces.Box(0, 255, (40, 40, 1), np.uint8),
    spaces.Box(-(2**40), 2**40, (2,), np.int64),
    spaces.MultiBinary(6),
    spaces.Tuple([spaces.Discrete(300), spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])]),
]


@settings(max_examples=examples(12))
@given(st.sampled_from(SPACES), st.integers(1, 3), st.integers(1, 3), st.integers(3, 30))
def test_any_ranks_share_all_transitions_as_the_env_gave_them(space, before, after, steps):
    with caffepg.Agent(lambda: toys.Random(observation_space=space), n_envs=1) as agent:

        def empty(ranks, rank=0):
            replay, comm = agent.replay_buffer(60), mock.Mock(size=ranks, rank=rank)
            return type(replay)(60, False, replay._context._replace(comm=comm))

        states, expected = [], []
        for _ in range(before):
            replay, rollout = empty(before), agent.collect(steps)
            replay.add(rollout)
            states.append(checkpoints.unpack(checkpoints.pack(replay.state())))
            expected += list(rollout.raw_inputs["obs"][:steps][-len(replay) :])
        found = []
        with mock.patch.object(large_array, "_CHUNK_BYTES", 100):
            for rank in range(after):
                replay = empty(after, rank)
                replay.restore(states)
                if len(replay):
                    drawn = replay.sample(indices=range(len(replay)), n_steps=3)
                    found += list(drawn.samples.raw_inputs["obs"])
    assert sorted(x.tobytes() for x in found) == sorted(x.tobytes() for x in expected)


def test_replay_stores_small_values_small_until_one_leaves_its_space():
    env = toys.Toy(observation_space=spaces.Box(0, 9, (1,), np.uint8), observe=lambda: [7])
    with caffepg.Agent(env) as agent:
        replay = agent.replay_buffer(10)
        replay.add(agent.collect(2))
        assert replay.state()["columns"]["obs/obs"].nbytes == 2
        env.observe = lambda: [300.5]
        replay.add(agent.collect(2))
    assert_array_equal(
        replay.sample(indices=range(4)).samples.raw_inputs["obs"].T, [[7, 7, 7, 300.5]]
    )


class Device(toys.Toy):
    """From its step `drift` on, it no longer repeats what it did."""

    length, observation_space = 1000, spaces.Box(-np.inf, np.inf, (1,), float)
    drift, made, sent = 0, 0, 0

    def __init__(self):
        super().__init__()
        Device.made += 1

    def observe(self):
        return np.array([1e9 + self.t + self.made * (self.t >= self.drift)])

    def reward(self, action):
        Device.sent += 1
        return 0.0


@pytest.mark.parametrize("drift", [0, 10])
def test_no_action_is_replayed_once_an_observation_differs_nor_ever_again(
    train, monkeypatch, drift
):
    monkeypatch.setattr(Device, "drift", drift)
    run = train(env=Device, n_envs=1, steps=64)
    for steps, replayed in [(80, drift), (96, 0)]:
        Device.sent = 0
        caffepg.resume(run, steps, Device)
        assert Device.sent == 16 + replayed


class Shop(toys.Sign):
    def __init__(self):
        super().__init__()
        self.items, self.level = [0.0, 0.0], 0

    def set_item(self, index, table):
        self.items[index] = float(table[0])

    def next_level(self):
        self.level += 1
        return self.level

    def reward(self, action):
        return action * (sum(self.items) + self.level % 3) - 1.5


class Keeper(caffepg.Callback):
    def __init__(self, stop=None):
        self.stop = stop

    def on_update(self, agent, metrics):
        agent.envs.call("set_item", int(agent.steps > 20), np.ones(4000))
        agent.envs.call("next_level")
        return agent.steps != self.stop


def test_every_call_to_the_envs_is_carried_on(train):
    options = {"steps": 1800, "reward_scale": 2, "net_arch": [2]}
    whole = train("a2c", Shop, callback=Keeper(), **options)
    part = train("a2c", Shop, callback=Keeper(1600), **options)
    assert same_weights(caffepg.resume(part, env=Shop, callback=Keeper()).policy, whole.policy)
    assert (part.path / "checkpoints" / "000000001600" / "state.npz").stat().st_size < 200_000


class Counting(caffepg.Callback):
    def on_update(self, agent, metrics):
        agent.envs.set_attr("reward", lambda action: 1.0)

    def state(self):
        return 1

    def restore(self, state):
        pass


def test_what_cannot_be_carried_on_is_refused_with_the_way_to_go_on(train):
    run = train(callback=Counting()).path
    before = contents(run)
    for without, words in [([], "--without Counting"), (["Counting"], "--without reward")]:
        with refused(words):
            caffepg.resume(run, steps=192, without=without)
    assert contents(run) == before
    caffepg.resume(run, steps=192, without=["Counting", "reward"])
    assert caffepg.resume(run, steps=256).metrics[-1]["time/total_timesteps"] == 256


def test_tensorboard_keeps_every_stage(train):
    event = pytest.importorskip("tensorboardX.proto.event_pb2").Event
    run = train("a2c", steps=40, tensorboard=True)
    for steps in (80, 120):
        run = caffepg.resume(run, steps)
    found = []
    for file in sorted((run.path / "tensorboard").iterdir()):
        data = file.read_bytes()
        while data:
            (size,) = struct.unpack_from("<Q", data)
            found.append(event.FromString(data[12 : 12 + size]))
            data = data[size + 16 :]
    assert [x.step for x in found if x.HasField("summary")] == list(range(20, 121, 20))


def test_a_checkpoint_whose_checksums_lack_a_file_is_damaged(train, caplog):
    run = train(env=lambda: gym.make("CartPole-v1")).path
    sums = run / "checkpoints" / "000000000128" / "checksums.json"
    sums.write_text(sums.read_text().replace('"solver.solverstate"', '"config.yaml"'))
    caffepg.load(run)
    assert "incomplete" in caplog.text
