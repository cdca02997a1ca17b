"""`caffepg runs`, and the commands that Python has too."""

import json
import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest

import caffepg
from caffepg import cli
from tests import toys
from tests.helpers import ROOT, refused

SIGN = "tests.toys:Sign-v0"


def listed(capsys, *paths):
    capsys.readouterr()
    assert cli.main(["runs", *paths, "--json"]) == 0
    runs = json.loads(capsys.readouterr().out)
    assert cli.main(["runs", *paths]) == 0
    return {run["path"]: run for run in runs}, capsys.readouterr().out.splitlines()[1:]


def test_seeds_share_a_row_and_the_score_is_that_of_the_latest_evaluation(train, capsys):
    seeds = [train(seed=n, out=f"all/seeds/{n}", final_evaluation=True) for n in range(2)]
    other = train(gamma=0.5, eval_freq=64, out="all/other")
    train(gamma=0.25, out="all/unscored")
    runs, rows = listed(capsys, "all")
    expected = [caffepg.evaluate(run.policy, SIGN, 10).mean() for run in seeds]
    assert [runs[f"all/seeds/{n}"]["score"] for n in range(2)] == expected
    assert runs["all/other"]["score"] == other.metrics[-1]["eval/mean_reward"]
    assert runs["all/unscored"]["score"] is None
    assert {(x["algorithm"], x["env"], x["steps"]) for x in runs.values()} == {("ppo", SIGN, 128)}
    assert all(x["caffepg_version"] == caffepg.__version__ and x["started"] for x in runs.values())
    assert len(rows) == 3 and "gamma=0.5" in rows[0] and "and 1 more" in rows[1]
    assert f"{np.mean(expected):.2f} +/- {np.std(expected):.2f}" in rows[1]


def test_a_resume_replaces_the_stored_evaluation(capsys):
    assert cli.main(f"train a2c {SIGN} --steps 40 --out run".split()) == 0
    started = listed(capsys, "run")[0]["run"]["started"]
    assert cli.main("resume run --steps 400".split()) == 0
    printed = float(capsys.readouterr().out.split()[2])
    run = listed(capsys, "run")[0]["run"]
    assert (run["steps"], run["started"]) == (400, started)
    assert run["score"] == pytest.approx(printed, abs=0.006)


def test_runs_of_every_format_are_read(capsys):
    runs, _ = listed(capsys, *(str(ROOT / f"tests/fixtures/v{n}") for n in (1, 2, 3, 4)))
    assert len(runs) > 9 and all(run["steps"] > 0 and not run["error"] for run in runs.values())


@pytest.mark.parametrize(
    "pattern, data",
    [
        ("config.yaml", b"steps: ["),
        ("metrics.csv", b"time/total_timesteps\nmany\n"),
        ("run.json", b"[]"),
        ("run.json", b'{"format_version": 1, "evaluation": 3}'),
        ("checkpoints/*/model.caffemodel", b""),
    ],
)
def test_a_damaged_run_is_one_marked_row(train, capsys, pattern, data):
    shutil.copytree(train(out="all/good").path, "all/bad")
    for path in Path("all/bad").glob(pattern):
        path.write_bytes(data)
    runs, rows = listed(capsys, "all")
    assert runs["all/bad"]["error"] and runs["all/good"]["steps"] == 128
    assert ["DAMAGED" in row for row in rows] == [True, False]


def test_plot_returns_the_figure_and_writes_only_when_asked(train):
    runs = [train(seed=seed) for seed in range(2)]
    figure = caffepg.plot(runs)
    assert "2 seeds" in figure.axes[0].get_legend_handles_labels()[1][0]
    assert figure._repr_png_().startswith(b"\x89PNG") and not list(Path().rglob("*.png"))
    caffepg.plot(str(runs[0].path), "one.png")
    assert Path("one.png").stat().st_size


class Painted(toys.Counter):
    metadata = {"render_modes": ["rgb_array"]}

    def render(self):
        return np.full((16, 16, 3), 80 * self.t, np.uint8)


gym.register("Painted-v0", Painted)


@pytest.mark.extended
@pytest.mark.parametrize("env", ["Painted-v0", lambda: Painted(render_mode="rgb_array")])
def test_evaluate_films_the_first_episode(train, env):
    policy, ffmpeg = train().policy, pytest.importorskip("imageio_ffmpeg")
    assert caffepg.evaluate(policy, env, 2, video="a.gif").tolist() == [3, 3]
    _, *frames = ffmpeg.read_frames("a.gif")
    assert sorted({round(frame[0] / 80) for frame in frames}) == [0, 1, 2, 3]
    with refused("render_mode"):
        caffepg.evaluate(policy, Painted, video="b.gif")


def test_a_notebook_gets_one_output_that_is_replaced(train, monkeypatch, capsys):
    shell, display = types.SimpleNamespace(kernel=None), mock.Mock()
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    train(verbose=True)
    shown = capsys.readouterr()
    assert display.call_count == 1 and not shown.err and "training" in shown.out
    assert '<progress value="128" max="128">' in display().update.call_args[0][0]["text/html"]
