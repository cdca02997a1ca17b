"""The docs' examples run, and their links and lists are true."""

import contextlib
import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import caffepg
from caffepg import algorithms
from caffepg.config import options
from caffepg.runs import metrics
from tests.helpers import (
    CAFFEPG,
    ENVIRON,
    ROOT,
    needs_pycaffe,
    same_weights,
    shell,
    untimed,
    written,
)

BENCHMARKS = ROOT / "scripts" / "benchmarks"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_worked_example():
    shutil.copytree(ROOT / "examples", "examples")
    written('#!/bin/sh\nexec "$@"\n', "scripts/run").chmod(0o755)  # The tests run in it already.
    environ = {**ENVIRON, "PATH": f"{Path(sys.executable).parent}:{ENVIRON['PATH']}"}
    # A busy machine may need more than the page's seconds to get to its first checkpoint.
    patient = """timeout() {
        shift 3; "$@" &
        until [ -s runs/dock/metrics.csv ] || ! kill -0 $!; do sleep 0.1; done
        kill -INT $!; wait $!
    }
    """
    script = patient + "".join(blocks("docs/example.md", "sh"))
    result = shell("bash", "-ec", script, env=environ, timeout=300)
    assert "saved at step" in result.stderr
    assert result.stdout.endswith(blocks("docs/example.md", "text")[0])
    assert Path("runs/dock.png").exists() and Path("runs/dock-deploy/policy.onnx").exists()


def test_the_readmes_python():
    (code,) = blocks("README.md", "python")
    assert float(shell(sys.executable, "-c", code, timeout=300).stdout) > 400


@needs_pycaffe
def test_the_posts_walk_through_learns():
    output = shell(sys.executable, ROOT / "scripts/post.py").stdout
    returns = np.array(re.findall(r"return +(\S+), accumulated +(\S+)", output), float)
    assert (returns[0] < -6).all() and (returns[-1] > -2.5).all()
    assert (returns[:, 0] != returns[:, 1]).any()


@pytest.mark.parametrize("script", sorted(BENCHMARKS.glob("*.py")), ids=lambda path: path.name)
def test_a_benchmarks_help_runs_nothing(script, monkeypatch, capsys):
    def written_at():
        return {path: path.stat().st_mtime_ns for path in (ROOT / "docs").rglob("*")}

    before = written_at()
    monkeypatch.setattr(sys, "argv", [str(script), "--help"])
    with contextlib.suppress(SystemExit):
        runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.startswith("usage:") == ('"__main__"' in script.read_text())
    assert written_at() == before


def test_the_adaptive_kl_example_learns_and_adapts():
    shutil.copy(ROOT / "examples" / "kl_ppo.py", ".")
    flags = "--steps 20000 --beta 8 --out run"
    result = shell(*CAFFEPG, "train", "kl_ppo:KLPenaltyPPO", "CartPole-v1", *flags.split())
    assert float(result.stdout.split()[2]) > 150  # random: 22
    betas = {row["train/beta"] for row in metrics.parse(Path("run/metrics.csv").read_bytes(), "")}
    assert len(betas) > 2 and betas <= {8 * 2.0**n for n in range(-40, 40)}


def test_the_cloning_example_scores_as_its_teacher():
    output = shell(sys.executable, ROOT / "examples" / "cloning.py").stdout
    assert float(output.split()[-1]) > 475
    assert caffepg.load("runs/clone").params()


def test_the_auxiliary_loss_example_learns_to_act_and_to_predict():
    runs = [
        caffepg.train("examples.aux_ppo:AuxiliaryPPO", "CartPole-v1", 15_000, aux_coef=coef)
        for coef in (1, 0)
    ]
    assert caffepg.evaluate(runs[0].policy, "CartPole-v1", 5).mean() > 100  # random: 22
    with_loss, without = (run.metrics[-1]["train/prediction_loss"] for run in runs)
    assert with_loss < without / 20


@pytest.mark.parametrize("options", [{"learning_rate": "lin_1e-3"}, {"net": "lstm"}], ids=str)
def test_the_distillation_example_learns_its_target_and_resumes_exactly(options):
    task = ("examples.rnd_ppo:RNDPPO", "MountainCar-v0", 3072)
    whole = caffepg.train(*task, n_steps=64, **options)
    caffepg.train(*task, n_steps=64, out="run", callback=lambda _: False, **options)
    resumed = caffepg.resume("run")
    assert same_weights(resumed.policy, whole.policy)
    assert untimed(resumed.metrics) == untimed(whole.metrics)
    assert whole.metrics[-1]["train/novelty"] < whole.metrics[0]["train/novelty"] / 2


@pytest.mark.parametrize(
    "name, limit", [("kl_ppo", 60), ("cloning", 60), ("aux_ppo", 70), ("rnd_ppo", 70)]
)
def test_an_example_is_short(name, limit):
    assert len((ROOT / "examples" / f"{name}.py").read_text().splitlines()) < limit


def test_the_page_on_policies_and_its_examples_run():
    shutil.copytree(ROOT / "examples", "examples")
    commands = [*blocks("docs/policies.md", "sh"), "caffepg train --config examples/sphere.yaml"]
    for command in commands:
        shell(*CAFFEPG, *command.partition("#")[0].split()[1:], "--steps", 500)
    (code,) = blocks("docs/policies.md", "python")
    shell(sys.executable, "-c", code + "assert state.any()")


def test_the_sphere_example_beats_a_random_search():
    import baselines

    env, config = "examples.sphere:Sphere-v0", ROOT / "examples" / "sphere.yaml"
    run = caffepg.train("reinforce", env, steps=15_000, config=config)
    assert caffepg.evaluate(run.policy, env, 100).mean() > baselines.sphere(100)[1] + 0.1


def test_the_python_of_the_page_on_other_frameworks():
    for library in ("jax", "stable_baselines3"):
        pytest.importorskip(library)
    for code in blocks("docs/comparison.md", "python"):
        exec(code, {})
    assert caffepg.load("runs/imported").env_factory.id == "CartPole-v1"


def test_the_notebook_runs():
    cells = json.loads((ROOT / "examples" / "mask.ipynb").read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    check = "assert len(plt.gcf().axes[0].images) == 1 and difference < 1e-6"
    shell(sys.executable, "-c", "\n".join([*code, check]), env={**ENVIRON, "MPLBACKEND": "agg"})


def test_the_python_of_the_page_on_own_algorithms():
    step_by_step, own_file, *_ = blocks("docs/own-algorithm.md", "python")
    assert float(shell(sys.executable, "-c", step_by_step).stdout) > 150
    written(own_file, "mine.py")
    environ = {**ENVIRON, "PATH": f"{Path(sys.executable).parent}:{ENVIRON['PATH']}"}
    commands = blocks("docs/own-algorithm.md", "sh")[0]
    assert shell("bash", "-ec", commands, env=environ).stdout.count("run saved in") == 2


def test_the_python_of_the_page_on_networks():
    critic, exact_kl = blocks("docs/network.md", "python")
    exec(critic, found := {})
    assert found["dq_da"].item() == pytest.approx(1, abs=0.2)
    exec(exact_kl, found)
    assert found["kl_gradient"].any()


def test_the_interquartile_mean_and_its_interval():
    import intervals

    assert intervals.iqm(np.array([100, 1, 2, 3, 4, 5, 6, -100])) == 3.5
    mean, low, high = intervals.interval(np.random.default_rng(0).normal(size=400))
    assert low < mean < high and high - low == pytest.approx(2 * 1.96 * 1.09 / 20, rel=0.2)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_tables_are_filled(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    assert not re.search(r"<!-- (?!end)[^>]*-->\n<!-- end -->", text)


def test_the_docs_name_no_flag_that_does_not_exist():
    source = "".join(
        path.read_text()
        for folder in ("caffepg/cli", "scripts", "scripts/benchmarks")
        for path in (ROOT / folder).glob("*.py")
    )
    known = {"help", "beta", "temperature", "version", *re.findall(r'"--([\w-]+)"', source)}
    for name in algorithms.NAMES:
        flags = [key.replace("_", "-") for key in options.declared(algorithms.find(name).Settings)]
        known.update(flags, (f"no-{flag}" for flag in flags))
    for page in PAGES:
        lines = [line for line in page.read_text().splitlines() if not line.startswith("#SBATCH")]
        assert set(re.findall(r"(?<![\w!,-])--([a-z][\w-]*)", "\n".join(lines))) <= known, page


def test_a_band_starts_where_all_seeds_have_and_one_seed_has_no_interval():
    import intervals

    from caffepg.report import plots

    axes = plots.figure(2, 2).add_subplot()
    early, late = (
        (np.array([1, 5, 9]), np.array([-90, -90, -80])),
        (np.array([5]), np.array([-500])),
    )
    plots.band(axes, [early, late, late], "", "C0")
    assert axes.lines[0].get_xydata().tolist() == [[5, -500], [9, -500]]
    assert intervals.shown([3.0]) == "3"
