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


def test_a_score_has_three_digits():
    scores = [350.2, 3340.7, -77.44, 0.7812, 99.96, 0]
    assert report.each_of(scores) == "350 / 3,340 / -77.4 / 0.781 / 100 / 0.00"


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
