"""Tests how scripts/compare.py times and summarises runs, and what it refuses."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from caffepg.interop.compare import comparison, intervals, peer_options, race
from caffepg.report import plots
from tests.helpers import ROOT, refused, shell, written


def test_the_steady_speed_leaves_out_the_steps_before_learning():
    options = {"steps": 700, "learning_starts": 300}
    result = race.run(race.CAFFEPG, "dqn", "CartPole-v1", options)
    seconds = dict(zip(result["steps"], result["seconds"]))
    assert result["first"] == seconds[400]
    assert result["steady"] == pytest.approx(200 / (seconds[700] - seconds[500]))


@pytest.mark.parametrize(
    "algorithm, options",
    [
        ("dqn", {"double_q": True}),
        ("trpo", {"max_grad_norm": 1}),
        ("sac", {"target_update_interval": 2}),
        ("td3", {"train_freq": "episode", "n_envs": 2}),
    ],
)
def test_a_comparison_refuses_what_the_peer_cannot_match(algorithm, options):
    with pytest.raises(SystemExit, match=next(iter(options))):
        peer_options.for_peers(algorithm, options)


def test_the_interquartile_mean_and_its_interval():
    assert intervals.iqm(np.array([100, 1, 2, 3, 4, 5, 6, -100])) == 3.5
    mean, low, high = intervals.interval(np.random.default_rng(0).normal(size=400))
    assert low < mean < high and high - low == pytest.approx(2 * 1.96 * 1.09 / 20, rel=0.2)


def test_a_band_starts_where_all_seeds_have_and_one_seed_has_no_interval():
    axes = plots.figure(2, 2).add_subplot()
    early, late = (
        (np.array([1, 5, 9]), np.array([-90, -90, -80])),
        (np.array([5]), np.array([-500])),
    )
    plots.band(axes, [early, late, late], "", "C0")
    assert axes.lines[0].get_xydata().tolist() == [[5, -500], [9, -500]]
    assert intervals.shown([3.0]) == "3.00"


def test_the_probability_of_improvement_and_the_area_under_a_curve():
    # Of the six pairs, the first side wins four and ties one. It loses the second task.
    first_task, second_task = ([1, 3, 4], [1, 2]), ([0, 0], [1, 1])
    assert intervals.improvement([first_task]).startswith("0.75 [")
    assert intervals.improvement([first_task, second_task]).startswith("0.38 [")
    assert intervals.improvement([second_task]) == "0.00 [0.00, 0.00]"
    assert intervals.area([10, 50, 100], [None, 2, 6]) == pytest.approx(0.5 * 2 + 0.5 * 4)


@pytest.mark.extended
def test_compare_takes_a_users_net_and_env_from_the_working_directory():
    pytest.importorskip("stable_baselines3")
    script = shutil.copy(ROOT / "scripts" / "compare.py", ".")  # It needs no file beside it.
    for name in ("dock.py", "dock.prototxt"):
        written((ROOT / "examples" / name).read_text(), name)
    flags = "ppo dock:Dock-v0 --net dock.prototxt --seeds 1 --steps 1024 --out out --set n_steps=32"
    more = ["blobs={logits: ip2}", "critic_net=value", "normalize_obs=true", "n_epochs=2"]
    shell(sys.executable, script, *flags.split(), *more)
    table = Path("out/table.md").read_text()
    assert "PyTorch copy" in table and "[" not in table and Path("out/curves.png").exists()


def test_both_sides_of_a_comparison_read_a_schedule_at_the_same_moment(train):
    pytest.importorskip("stable_baselines3")
    from caffepg.interop.compare import train_sb3

    options = {"steps": 200, "n_envs": 4, "n_steps": 16, "n_epochs": 1, "learning_rate": "lin_0.01"}
    job = {"algorithm": "ppo", "env": "CartPole-v1"}
    model = train_sb3.make_model({**job, "options": peer_options.for_peers("ppo", options)})
    theirs = []
    step = model.policy.optimizer.register_step_post_hook
    step(lambda optimizer, *_: theirs.append(optimizer.param_groups[0]["lr"]))
    model.learn(200)
    ours = train("ppo", "CartPole-v1", batch_size=64, **options).metrics
    assert [row["train/learning_rate"] for row in ours] == pytest.approx(theirs)


def test_a_missing_peer_runs_through_the_launcher():
    launcher = written("#!/bin/sh\ntouch built\n", "launcher")
    launcher.chmod(0o755)
    missing = race.SB3._replace(package="not_installed")
    assert race.python_for(missing, launcher) == [str(launcher), "python"]
    assert Path("built").exists()


def test_without_a_launcher_a_missing_peer_is_refused_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    monkeypatch.delattr(race, "run")
    with refused("stable_baselines3", "pip install"):
        comparison.compare("ppo", "CartPole-v1", {}, seeds=1, jobs=1)


def test_the_process_that_compares_imports_no_peer():
    code = "import sys, caffepg.interop.compare.comparison; print(*sys.modules)"
    loaded = set(shell(sys.executable, "-c", code).stdout.split())
    assert not loaded & {"torch", "stable_baselines3", "jax", "benchmarks"}


def test_the_help_of_caffepgs_side_trains_nothing():
    assert shell(sys.executable, "-m", race.CAFFEPG.program, "--help").stdout.startswith("usage:")
