"""Tests the benchmarks' command lines, their rounding and what they refuse to give a peer."""

import contextlib
import runpy
import sys

import pytest

from benchmarks import report
from benchmarks.peers import libraries
from tests.helpers import ROOT

BENCHMARKS = ROOT / "benchmarks"
# A peer's program takes a job instead of flags, and it needs that peer to be installed.
MODULES = sorted(set(BENCHMARKS.rglob("*.py")) - set(BENCHMARKS.glob("peers/train_*.py")))


@pytest.mark.parametrize("script", MODULES, ids=lambda path: str(path.relative_to(BENCHMARKS)))
def test_a_benchmarks_help_runs_nothing(script, monkeypatch, capsys):
    def written_at():
        return {path: path.stat().st_mtime_ns for path in (ROOT / "docs").rglob("*")}

    before = written_at()
    monkeypatch.setattr(sys, "argv", [str(script), "--help"])
    with contextlib.suppress(SystemExit):
        runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.startswith("usage:") == ('"__main__"' in script.read_text())
    assert written_at() == before


def test_a_score_is_rounded_to_what_its_seeds_support():
    assert report.median_of([3328, 3340.7, 3526]) == "3,300"
    assert report.median_of([-74, -82, -77.4]) == "-77"
    assert report.median_of([0.72, 0.781, 0.81]) == "0.78"
    assert report.median_of([500, 500]) == "500"


@pytest.mark.parametrize(
    "name, algorithm, options, message",
    [
        ("rejax", "dqn", {}, "Rejax runs only ppo"),
        ("rltools", "ppo", {"use_sde": True}, "RLtools runs ppo only with"),
    ],
)
def test_a_peer_is_not_given_what_it_lacks(name, algorithm, options, message):
    with pytest.raises(SystemExit, match=message):
        libraries.run(name, algorithm, "Pendulum-v1", options)
