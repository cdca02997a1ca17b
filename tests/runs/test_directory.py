"""Tests that a run writes to the directory that it locked, and nowhere else."""

import os
import resource
import shutil
import subprocess
from pathlib import Path

import pytest

import caffepg
from caffepg import files
from caffepg.cli import main
from caffepg.config import config_file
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
    assert config_file.read(path).env == "tests.toys:Bandit-v0"
    assert main(["eval", str(path)]) == 0
    assert "evaluating on tests.toys:Bandit-v0" in capsys.readouterr().err


def test_a_failed_start_with_a_users_file_in_one_of_its_folders_is_left_alone(train):
    for name in (".starting", "metrics.csv", "source/net.prototxt", "checkpoints/draft/state.npz"):
        written("", f"run/{name}")
    for folder in ("source", "tensorboard", "checkpoints"):
        own = written("mine", f"run/{folder}/notes.txt")
        with refused("already exists"):
            train(out="run")
        own.unlink()
    assert not (train(out="run").path / "source/net.prototxt").exists()


def test_nothing_that_a_user_has_put_into_a_run_is_lost(train):
    run = train(out="run", checkpoint_freq=1).path
    names = ["checkpoints/000000000064/notes.txt", "checkpoints/000/notes.txt"]
    names += ["config.yaml", "config.edited.yaml", "model.caffemodel", "metrics.csv"]
    texts = {f"mine: {name}\n" for name in names}
    for name in names:
        written(f"mine: {name}\n", run / name)
    caffepg.resume(run, steps=448)
    assert {text.encode() for text in texts} <= {
        x.read_bytes() for x in run.rglob("*.*") if x.is_file()
    }
    kept = ["000", "000000000064.kept", "000000000320", "000000000384", "000000000448"]
    assert sorted(os.listdir(run / "checkpoints")) == kept
    assert len(list(run.glob("*.edited*"))) == 4 and config_file.read(run).options["steps"] == 448


def test_only_a_regular_file_is_replaced():
    os.mkfifo("pipe")
    with refused("not a regular file"):
        files.write_atomic(Path("pipe"), "text")
    assert Path("pipe").is_fifo()


def test_a_metric_named_like_a_formula_stays_text_and_keeps_its_name(train):
    added = dict.fromkeys(["=SUM(A2:A9)", "+a", "-loss", " @b", "'=c", "d;=1", "'e", "f-g"], 2.0)
    path = train(callback=lambda metrics: metrics.update(added)).path
    resumed = caffepg.resume(path, steps=192, callback=lambda metrics: metrics.update(added))
    assert len(resumed.metrics) == 3 and all(added.items() <= r.items() for r in resumed.metrics)
    header = (path / "metrics.csv").read_text().splitlines()[0]
    assert header.endswith(",'=SUM(A2:A9),'+a,'-loss,' @b,''=c,d;'=1,'e,f-g")
