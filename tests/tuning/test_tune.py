"""Tests `caffepg tune`: its search, its results, and continuing a study."""

import csv
import os
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import pytest

import caffepg
from caffepg import algorithms, cli
from caffepg.config import config_file, options
from caffepg.tuning.jobs import JobReport
from caffepg.tuning.plan import Plan, shipped_space
from caffepg.tuning.search import Search
from tests import toys
from tests.helpers import (
    CAFFEPG,
    ROOT,
    children_of,
    is_alive,
    net_text,
    refused,
    start,
    wait_until,
    written,
)

SIGN, AIM = "tests.toys:Sign-v0", "tests.toys:Aim-v0"
COMMAND = f"tune a2c {SIGN} --steps 400 --seeds 1 --confirm 1 --out study --space space.yaml"


def trials():
    return list(csv.DictReader(Path("study/trials.csv").read_text().splitlines()))


@pytest.mark.extended
def test_a_study_prunes_beats_the_initial_settings_and_its_best_trial_repeats(capsys):
    written(
        "learning_rate: {low: 3e-4, high: 0.03, log: true}\nnet_arch: [[4], [4, 4]]", "space.yaml"
    )
    written("learning_rate: 0\nsolver: adam\nsquash: true", "before.yaml")
    command = COMMAND.replace(SIGN, AIM) + " --trials 12 --jobs 1 --confirm 2 --config before.yaml"
    assert cli.main(command.split()) == 0
    rows, printed = trials(), capsys.readouterr().out
    assert len(rows) == 12 and {row["state"] for row in rows} == {"complete", "pruned"}
    assert "On 2 fresh seeds" in printed and "nothing better" not in printed
    assert Path("study/trials.png").stat().st_size

    assert cli.main("train --config study/best.yaml --out best".split()) == 0
    best = max(
        (row for row in rows if row["state"] == "complete"), key=lambda row: float(row["score"])
    )
    assert config_file.read("best").options["learning_rate"] == float(best["learning_rate"])
    assert caffepg.evaluate(caffepg.load("best"), AIM, 10, 10**6).mean() == float(best["score"])


@pytest.mark.extended
def test_a_killed_study_goes_on_and_another_plan_does_not(capsys):
    written("gamma: {low: 0, high: 1}", "space.yaml")
    command = [*COMMAND.replace("400", "4000").split(), "--trials", "5", "--jobs", "2"]
    with start(*CAFFEPG, *command) as process:
        while "1 of 5" not in process.stderr.readline():
            assert process.poll() is None
        wait_until(lambda: children_of(process.pid))
        children = children_of(process.pid)
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, children)))
    assert cli.main(command) == 0
    assert "1 of 5" not in capsys.readouterr().err
    assert len({row["gamma"] for row in trials()}) == len(trials()) == 5
    assert cli.main([*command, "--n-steps", "3"]) == 2
    assert "a study with another n_steps" in capsys.readouterr().err


@pytest.mark.binding  # pycaffe's environment has an older Optuna.
@pytest.mark.parametrize("version", [1, 2])
def test_a_study_of_each_format_version_goes_on(version):
    """The fixture must never change. A new format gets a fixture of its own."""
    shutil.copytree(ROOT / "tests" / "fixtures" / f"study_v{version}", "study")
    written("gamma: {low: 0, high: 1}\nnet_arch: [[2], [2, 2]]", "space.yaml")
    before = trials()
    assert cli.main([*COMMAND.split(), "--trials", "3"]) == 0
    assert trials()[:2] == before and len(trials()) == 3
    assert bool(list(Path("study").glob("*.edited.*"))) == (version == 1)  # It has no checksums.
    assert ("normalize_obs: false" in Path("study/best.yaml").read_text()) == (version == 1)


@pytest.mark.extended
def test_given_options_and_a_users_net_stay_and_a_failed_trial_ends_only_itself(capsys):
    flags = f"--net {written(net_text())} --gamma 0.5 --trials 2 --steps 64 --confirm 1 --out study"
    assert cli.main(f"tune a2c {SIGN} {flags}".split()) == 0
    assert "learning_rate" in trials()[0] and not {"gamma", "net_arch"} & trials()[0].keys()
    written("return_steps: [2, 99]", "space.yaml")
    command = COMMAND.replace("study", "other") + " --advantage n_step --trials 4 --jobs 1"
    assert cli.main(command.split()) == 0
    assert "failed: return_steps (99) is above" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text, words",
    [
        ("gama: [1]", "did you mean 'gamma'"),
        ("gamma: {low: 0.5, high: 2}", "at most 1"),
        ("gamma: {low: 0, high: 1, log: true}", "if low is above 0"),
        ("gamma: 0.9", "a list of choices"),
        ("seed: [1, 2]", "the same seed"),
    ],
)
def test_a_bad_space_is_refused_before_anything_is_written(capsys, text, words):
    written(text, "space.yaml")
    assert cli.main(COMMAND.split()) == 2
    assert words in capsys.readouterr().err and not Path("study").exists()


@pytest.mark.parametrize("name", algorithms.NAMES)
def test_each_shipped_space_holds_values_of_its_algorithms_options(name):
    declared = options.declared(algorithms.find(name).Settings)
    for option, values in shipped_space(name).items():
        for value in values if isinstance(values, list) else (values["low"], values["high"]):
            assert declared[option].convert(value) == value


class Lived(toys.Ragged):
    """Allows one instance in a process, and notes when it is made and closed."""

    is_open = False

    def __init__(self):
        assert not Lived.is_open
        super().__init__()
        Lived.is_open = True
        self.note("made")

    def close(self):
        Lived.is_open = False
        self.note("closed")

    def note(self, word):
        with open("lives", "a") as file:
            print(word, file=file)


gym.register("Lived-v0", Lived)
SMALL = {
    "steps": 40,
    "n_envs": 1,
    "n_eval_episodes": 1,
    "confirm": 1,
    "space": {"gamma": (0.5, 0.9)},
}


@pytest.mark.extended
def test_from_python_each_env_lives_alone_and_is_closed_in_any_folder():
    study = caffepg.tune("a2c", "Lived-v0", trials=2, seeds=2, out="why?100%", **SMALL)
    assert [trial.state for trial in study.trials] == ["complete"] * 2
    lives = Path("lives").read_text().split()
    assert lives.count("made") == lives.count("closed") > 6
    assert {path.name for path in Path().iterdir()} == {"lives", "why?100%"}
    run = caffepg.train("a2c", "Lived-v0", config=study.config)
    assert config_file.read(run.path).options["gamma"] == study.best.options["gamma"]


@pytest.mark.parametrize("size", [0, 20_000])
def test_a_damaged_database_is_named_and_the_results_stay(size):
    shutil.copytree(ROOT / "tests" / "fixtures" / "study_v1", "study")
    space, before = {"gamma": {"low": 0, "high": 1}, "net_arch": [[2], [2, 2]]}, trials()
    os.truncate("study/study.db", size)
    with refused("study.db"):
        caffepg.tune("a2c", SIGN, steps=400, seeds=1, out="study", space=space)
    assert trials() == before


def test_a_trial_that_collapses_is_pruned_by_its_latest_score():
    search = Search(Plan("a2c", SIGN, 1, {}, {"seed": 0}), None, Path("study.db"))

    def outcome(scores):
        trial = search._study.ask()
        reports = (JobReport(0, stage, score) for stage, score in enumerate(scores, 1))
        return next(filter(None, (search._record(trial, report) for report in reports)))

    assert [outcome([5, 5, 5, 5]) for _ in range(4)] == ["scores 5.00"] * 4
    assert outcome([9, 1, 1, 1]) == "is pruned at 1.00" and outcome([0, 5, 6, 2]) == "scores 2.00"
