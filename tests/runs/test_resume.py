"""Tests that a run that was stopped by any means resumes to the parameters of an unbroken run."""

import errno
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import caffepg
from caffepg.runs import checkpoints
from tests import toys
from tests.helpers import (
    CAFFEPG,
    ROOT,
    refused,
    rows_written,
    same_weights,
    shell,
    start,
    untimed,
    wait_until,
    written,
)

EVERYTHING = {"normalize_obs": True, "normalize_reward": True, "learning_rate": "lin_1e-3"}


def warnings_but_advice(caplog):
    """Tiny runs get advice on their number of steps."""
    return [text for text in caplog.messages if not text.startswith("steps asks for")]


@pytest.mark.parametrize(
    "algorithm, env, options",
    [
        ("reinforce", "CartPole-v1", {}),
        ("qac", "Pendulum-v1", {}),
        pytest.param(
            "a2c", "tests.toys:Masked-v0", {"n_steps": 3, "fast": False}, marks=pytest.mark.binding
        ),
        pytest.param(
            "ppo",
            "CartPole-v1",
            {"tau": 0.1, "clip_range": "lin_0.2", "eval_freq": 100},
            marks=pytest.mark.binding,
        ),
        ("ppo", "Pendulum-v1", {"frame_stack": 2, "select": "gather"}),
        ("rloo", "tests.toys:Ragged-v0", {}),
        ("grpo", "tests.toys:Aim-v0", {"batch_size": 8}),
        ("c51", "CartPole-v1", {"target_update_interval": 150}),
        ("trpo", "tests.toys:Masked-v0", {}),
        ("dqn", "tests.toys:Masked-v0", {"n_steps": 3, "tau": 0.5, "target_update_interval": 30}),
        ("ddpg", "Pendulum-v1", {"action_noise": "ornstein-uhlenbeck", "workers": 2}),
        ("td3", "Pendulum-v1", {"gradient_steps": 1, "policy_delay": 3, "fast": False}),
        ("tqc", "Pendulum-v1", {"policy_delay": 2, "n_quantiles": 5}),
        ("sac", "Pendulum-v1", {"n_steps": 3, "target_update_interval": 2, "eval_freq": 300}),
    ],
    ids=str,
)
def test_resume_is_exact(train, algorithm, env, options, caplog):
    options = {"steps": 700, "preset": False, **EVERYTHING, **options}
    whole = train(algorithm, env, **options)
    part = train(algorithm, env, callback=lambda m: m["time/total_timesteps"] < 250, **options)
    moved = shutil.move(str(part.path), "some other place")
    middle = caffepg.resume(moved, callback=lambda _: False)
    resumed = caffepg.resume(moved)
    assert len(part.metrics) + 1 == len(middle.metrics) < len(whole.metrics)
    assert same_weights(resumed.policy, whole.policy)
    assert untimed(resumed.metrics) == untimed(whole.metrics)
    assert not warnings_but_advice(caplog)


def test_a_schedule_goes_on_from_halfway(train):
    part = train(steps=640, learning_rate="lin_1e-3", callback=lambda m: m["time/iterations"] < 5)
    assert caffepg.resume(part.path).metrics[5]["train/learning_rate"] == pytest.approx(5e-4)


def test_steps_extends_a_run_and_its_saved_settings(train):
    run = train()
    assert caffepg.resume(run.path).metrics == run.metrics
    assert same_weights(caffepg.resume(run.path, steps=256).policy, train(steps=256).policy)
    assert "steps: 256\n" in (run.path / "config.yaml").read_text()


def test_an_edited_config_is_neither_followed_nor_lost(train, caplog):
    config = train(out="run").path / "config.yaml"
    config.write_text(edited := config.read_text().replace("n_envs: 4", "n_envs: 3"))
    assert same_weights(caffepg.resume("run", steps=256).policy, train(steps=256).policy)
    assert Path("run/config.edited.yaml").read_text() == edited and "edited.yaml" in caplog.text


def test_a_run_on_an_env_function_needs_that_function_again(train):
    run = train(env=toys.Sign)
    with refused("env="):
        caffepg.resume(run.path, steps=256)
    with refused("has the space"):
        caffepg.resume(run.path, steps=256, env=toys.Aim)


class Unseeded(toys.Sign):
    length = 7

    def reset(self, *, seed=None, options=None):
        return super().reset()


@pytest.mark.parametrize(
    "make", [lambda: Unseeded, lambda: VectorWrapper(SyncVectorEnv([toys.Sign] * 4))]
)
def test_an_env_that_cannot_be_replayed_starts_its_episodes_again(train, caplog, make):
    resumed = caffepg.resume(train(env=make()).path, steps=256, env=make())
    assert "cannot be replayed" in caplog.text
    assert resumed.metrics[-1]["time/total_timesteps"] >= 256


COMMAND = "train ppo CartPole-v1 --steps 12000 --n-epochs 2 --normalize-obs"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    options = {"steps": 12_000, "n_epochs": 2, "normalize_obs": True}
    return caffepg.train("ppo", "CartPole-v1", out=tmp_path_factory.mktemp("unbroken"), **options)


def check_ends_as(unbroken):
    resumed = caffepg.resume("run")
    assert same_weights(resumed.policy, unbroken.policy)
    assert untimed(resumed.metrics) == untimed(unbroken.metrics)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits(unbroken, number):
    with start(*CAFFEPG, *COMMAND.split(), "--out", "run") as process:
        wait_until(lambda: rows_written("run") > 1)
        process.send_signal(number)
        errors = process.communicate()[1]
    assert process.returncode == 128 + number and "Traceback" not in errors
    assert f"saved at step {256 * rows_written('run')};" in errors
    check_ends_as(unbroken)


@pytest.mark.extended
def test_kills_at_random_moments(unbroken):
    """Saving after every update takes most of the time, so most kills interrupt a save."""
    rng, command = random.Random(0), [*COMMAND.split(), "--out", "run", "--checkpoint-freq", 1]
    for _ in range(6):
        before = rows_written("run")
        with start(*CAFFEPG, *command) as process:
            wait_until(lambda: rows_written("run") > before)  # noqa: B023
            time.sleep(rng.uniform(0, 0.06))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        caffepg.load("run")
        command = ["resume", "run"]
    check_ends_as(unbroken)


def files_of_at_most(size):
    """Return a function that limits file sizes, so that a write fails as on a full disk."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_disk_that_fills_in_a_checkpoint(unbroken):
    options = {"steps": 12_000, "n_epochs": 2, "normalize_obs": True, "out": "run"}
    caffepg.train("ppo", "CartPole-v1", callback=lambda _: False, **options)
    for size in (0, 30_000, 60_000):
        limit = files_of_at_most(size)
        errors = shell(*CAFFEPG, "resume", "run", status=2, preexec_fn=limit).stderr
        assert "cannot write" in errors and "Traceback" not in errors
    check_ends_as(unbroken)


def test_a_disk_that_fills_in_a_row_of_metrics():
    command = [*CAFFEPG, "train", "a2c", "CartPole-v1", "--out", "run", "--checkpoint-freq", "1e6"]
    errors = shell(*command, status=2, preexec_fn=files_of_at_most(50_001)).stderr
    assert "cannot write run/metrics.csv" in errors
    assert Path("run/metrics.csv").read_text().endswith("\n")
    assert len(caffepg.resume("run", steps=400).metrics) == 10


def test_damage_to_any_file_is_named_and_the_checkpoint_before_is_used(train, caplog):
    run, earlier = train(steps=192, checkpoint_freq=1), train(steps=128).policy
    last = max((run.path / "checkpoints").iterdir())
    for path in list(last.iterdir()):
        data = path.read_bytes()
        for damaged in (data[: len(data) // 2], None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            caplog.clear()
            assert same_weights(caffepg.load(run.path), earlier)
            assert str(last) in caplog.text and path.name in caplog.text
        path.write_bytes(data)
    (last / "state.npz").write_bytes(b"")
    with open(run.path / "metrics.csv", "a") as file:
        file.write("25")
    resumed = caffepg.resume(run.path)
    assert same_weights(resumed.policy, run.policy)
    assert untimed(resumed.metrics) == untimed(run.metrics)

    for path in run.path.glob("checkpoints/*/model.caffemodel"):
        path.write_bytes(b"")
    with refused("no intact checkpoint"):
        caffepg.load(run.path)


@pytest.mark.parametrize(
    "error", [MemoryError(), *(OSError(n, os.strerror(n)) for n in (errno.ENOMEM, errno.EMFILE))]
)
def test_a_checkpoint_that_cannot_be_read_now_is_not_called_damaged(train, monkeypatch, error):
    def contents():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    def env():
        return toys.Random(observation_space=Box(-1, 1, (4096,)))

    train("dqn", env, out="run")  # Its replay buffer has files of its own, which a resume streams.
    before = contents()
    monkeypatch.setattr(checkpoints, "open", mock.Mock(side_effect=error), raising=False)
    with refused("cannot read", "(memory|open files)"):
        caffepg.resume("run", steps=256, env=env)
    assert contents() == before


def test_two_processes_cannot_write_one_run(train):
    def meanwhile(_):
        assert "in use" in shell(*CAFFEPG, "resume", "run", status=2).stderr
        assert caffepg.load("run").params()
        return False

    assert len(train(out="run", callback=meanwhile).metrics) == 1


def test_nothing_is_overwritten(train):
    run = train(out="run")
    for out in ("run", written("notes", "mine/notes.txt").parent, "mine/notes.txt"):
        with refused("already exists"):
            train(out=out, seed=1)
    assert same_weights(caffepg.load("run"), run.policy)
    assert train(out=None).path != train(out=None).path


def test_what_is_not_a_run_and_a_run_from_a_later_release(train, tmp_path):
    for path in ("nowhere", tmp_path):
        for function in (caffepg.load, caffepg.resume):
            with refused("not a run directory"):
                function(path)
    config = train(out="run").path / "config.yaml"
    config.write_text(config.read_text().replace("format_version: 4", "format_version: 5"))
    with refused("version 5", "upgrade"):
        caffepg.load("run")


class WithNetwork(caffepg.Algorithm):
    """A stored run names this class. It has a greedy policy, an extra output and a Network."""

    outputs = ("q", "vf_fc1")

    def begin(self, agent):
        self.other = agent.network("value", outputs=["vf_fc1"], shapes={"vf_fc1": 8})

    def update(self, agent):
        for batch in agent.batches(agent.collect(8, epsilon=0.2)):
            errors = batch.outputs["vf_fc1"] - self.other.forward(batch.inputs)["vf_fc1"]
            batch.backward(targets=np.ones(len(batch)), grads={"vf_fc1": errors})
            self.other.backward({"vf_fc1": -errors})
            agent.step()
            self.other.step()

    def state(self):
        return self.other

    def restore(self, state):
        self.other = state


STORED = sorted((ROOT / "tests" / "fixtures").glob("v*/*.npz"))


@pytest.mark.binding
@pytest.mark.parametrize("file", STORED, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_run_of_each_format_version_loads_and_resumes(file, caplog):
    """The stored runs never change. A new format version adds runs of its own."""
    path, expected = shutil.copytree(file.with_suffix(""), "run"), np.load(file)
    for best in (False, True):
        actions, _ = caffepg.load(path, best=best).step(expected["obs"])
        if isinstance(actions, dict):
            actions = np.column_stack(list(actions.values()))
        assert np.allclose(actions, expected["best" if best else "actions"], atol=1e-5)
    before = rows_written(path)
    caffepg.resume(path, callback=lambda _: False)  # This saves the run in the current format.
    resumed = caffepg.resume(path)
    assert len(resumed.metrics) > before > 0 and not warnings_but_advice(caplog)
    for key, array in resumed.policy.params().items():  # Another CPU rounds differently.
        assert np.allclose(array, expected[key], atol=1e-4)


def test_the_stored_scaling_of_weights_is_read():
    run = ROOT / "tests" / "fixtures" / "v4" / "ppo_from_weights"
    weights = run / "source" / "weights.caffemodel"
    with caffepg.Agent("tests.toys:Aim-v0", net_arch=[4], weights=weights) as agent:
        assert agent.policy.model.normalizer.count == 160
