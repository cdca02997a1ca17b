"""Tests that a run writes to the directory that it locked, and nowhere else."""

import os
import resource
import shutil
import subprocess
from pathlib import Path

import pytest

import caffepg
from caffepg.cli import main
from caffepg.config import sources
from tests import toys
from tests.helpers import CAFFEPG, ENVIRON, refused, rows_written, same_weights, shell, written


def test_a_change_of_the_working_directory_does_not_move_the_run(train, tmp_path):
    Path("elsewhere").mkdir()
    run = train(out="run", eval_freq=100, callback=lambda _: os.chdir(tmp_path / "elsewhere"))
    assert not os.listdir() and run.path == tmp_path / "run" and len(run.metrics) == 2
    assert same_weights(caffepg.load(run.path), run.policy)


@pytest.mark.parametrize("out", ["run", None])
def test_an_env_that_calls_chdir_does_not_move_the_run(train, tmp_path, out):
    Path("elsewhere").mkdir()
    run = train(env=lambda: os.chdir(tmp_path / "elsewhere") or toys.Sign(), out=out)
    assert not os.listdir() and tmp_path in run.path.parents


def replace(path):
    shutil.move(path, "moved")
    written("mine", f"{path}/.lock")


@pytest.mark.parametrize("mishap", [shutil.rmtree, lambda path: os.rename(path, "moved"), replace])
def test_a_run_stops_if_its_directory_is_deleted_moved_or_replaced(train, mishap):
    with refused("deleted, moved or replaced"):
        train(out="run", callback=lambda metrics: metrics["time/iterations"] > 1 or mishap("run"))
    assert not list(Path().glob("run/[!.]*"))
    if Path("moved").exists():
        assert same_weights(caffepg.resume("moved").policy, train().policy)


def test_a_start_that_failed_before_its_first_checkpoint_can_be_made_again():
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    command = "train ppo CartPole-v1 --steps 10 --out run"
    shell(*CAFFEPG, *command.split(), status=2, preexec_fn=small_disk)
    notes = written("mine", "run/notes.txt")
    assert main(command.split()) == 2 and notes.exists()
    notes.unlink()
    assert main(command.split()) == 0 and main(command.split()) == 2


def test_the_hint_to_resume_is_quoted(train):
    train(out="my run")
    with refused("caffepg resume 'my run'"):
        train(out="my run")


def test_training_goes_on_when_nobody_reads_its_progress():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*CAFFEPG, *"train a2c CartPole-v1 --steps 400 --out run".split()]
    subprocess.run(command, stderr=writer, stdout=subprocess.DEVNULL, env=ENVIRON)
    os.close(writer)
    assert rows_written("run") == 10 and Path("run/checkpoints/000000000400").is_dir()


def test_another_env_on_resume_is_recorded_and_evaluated(train, capsys):
    path = train(env="tests.toys:Counter-v0", env_kwargs={"length": 2}).path
    caffepg.resume(path, steps=192, env="tests.toys:Bandit-v0")
    assert sources.read(path).env == "tests.toys:Bandit-v0"
    assert main(["eval", str(path)]) == 0
    assert "evaluating on tests.toys:Bandit-v0" in capsys.readouterr().err
