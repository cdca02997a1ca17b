"""The docs' examples run, and their links and lists are true."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import caffepg
from benchmarks.learning import baselines
from caffepg import algorithms, cli
from caffepg.backend.runtime import proto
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

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def without_numbers(text):
    """Another CPU rounds differently, and the columns of a table follow the widths of numbers."""
    return re.sub(r"[- ]*\d[\d,.:e+-]* *", " N ", text)


@pytest.mark.skipif(sys.version_info < (3, 10), reason="the export to C needs Python 3.10")
@pytest.mark.extended
def test_the_tutorial_prints_what_it_shows():
    import tutorial

    text = tutorial.PAGE.read_text()
    assert text.count("```sh") == text.count("```text")  # Each command has its output.
    followed = tutorial.with_outputs(text, Path.cwd())
    assert without_numbers(followed) == without_numbers(text)
    assert float(re.findall(r"ends at (\d+) mm", followed)[0]) == pytest.approx(5000, abs=100)
    assert Path("dock.py").read_text() == (ROOT / "examples" / "dock.py").read_text()


GUIDES = sorted(set((ROOT / "docs" / "how-to").glob("*.md")) - {ROOT / "docs/how-to/install.md"})
# What must hold once all of a guide's code has run.
CHECKS = {
    "callbacks": "run.metrics[-1]['curriculum/length'] < 0.3 and earlier_policy.params()",
    "from-sb3": "caffepg.load('runs/imported').env_source.id == 'CartPole-v1'",
    "goals-and-demos": (
        "min(np.mean(caffepg.evaluate(x, 'Reach-v0', 50) > -40) for x in"
        " (caffepg.load('runs/her'), taught.policy, tuned.policy)) > 0.5"
    ),
    "pettingzoo": "lost < 0.02",
    "jit": "metrics['loss'] < 0.01 and fit.recordings.by_owner[None].replays",
    "own-loss": (
        "abs(dq_da.item() - 1) < 0.2 and kl_gradient.any()"
        " and fit.recordings.by_owner[None].replays"
        " and np.allclose(quantiles, [-1.28, 0, 1.28], atol=0.15)"
    ),
    "own-algorithm": "float(capsys.readouterr().out.split()[0]) > 150",
    "recurrent": "state.any()",
}
NEEDS = {"from-sb3": "stable_baselines3", "export": "emx_onnx_cgen", "pettingzoo": "pettingzoo"}
# These need JAX, ffmpeg or PettingZoo, or they train for long or several times.
EXTENDED = ("autodiff", "goals-and-demos", "nets", "pettingzoo", "scale", "train", "tune")


def run_commands(script, environ):
    """Run a block of shell commands. caffepg's own run in this process, which is quicker."""
    for command in script.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(command)
        if program == "caffepg":
            assert cli.main(arguments) == 0, command
        else:
            shell("bash", "-ec", command, env=environ)


@pytest.mark.parametrize(
    "page",
    [pytest.param(x, marks=[pytest.mark.extended] * (x.stem in EXTENDED)) for x in GUIDES],
    ids=lambda page: page.stem,
)
def test_a_guides_commands_and_code_run(page, capsys, monkeypatch):
    """The blocks marked `console` or `bash` are not run, since they need more than the checkout."""
    pytest.importorskip(NEEDS.get(page.stem, "caffepg"))
    for folder in ("examples", "prototxt", "scripts"):
        Path(folder).symlink_to(ROOT / folder)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "mine", raising=False)  # Other tests have such a module.
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    environ = {**ENVIRON, "PATH": f"{Path(sys.executable).parent}:{ENVIRON['PATH']}"}
    names = {"capsys": capsys}
    pattern = r"(?:as\s`(\w+\.py)`:\n\n)?```(sh|python)\n(.*?)```"
    found = re.findall(pattern, page.read_text(), re.DOTALL)
    assert found
    for file, language, code in found:
        if file:
            written(code, file)
        elif language == "python":
            exec(code, names)
        elif "run_export.cpp" not in code:  # The tests of the export build that program.
            run_commands(code, environ)
    assert eval(CHECKS.get(page.stem, "True"), names)


def test_the_generated_pages_are_current():
    import reference

    for path, text in reference.pages().items():
        assert path.read_text() == text, "run scripts/docs/reference.py"


def test_the_api_reference_has_every_public_name():
    text = (ROOT / "docs/reference/api.md").read_text()
    names = [*caffepg.__all__, *(f"estimators.{name}" for name in caffepg.estimators.__all__)]
    assert [name for name in names if not re.search(rf"caffepg\.{name}\b", text)] == []


@pytest.mark.extended
def test_the_readmes_python():
    (code,) = blocks("README.md", "python")
    assert float(shell(sys.executable, "-c", code, timeout=300).stdout) > 400


@needs_pycaffe
def test_the_posts_walk_through_learns():
    output = shell(sys.executable, ROOT / "scripts/post.py").stdout
    returns = np.array(re.findall(r"return +(\S+), accumulated +(\S+)", output), float)
    assert (returns[0] < -6).all() and (returns[-1] > -2.5).all()
    assert (returns[:, 0] != returns[:, 1]).any()


@pytest.mark.extended
def test_the_adaptive_kl_example_learns_and_adapts():
    shutil.copy(ROOT / "examples" / "kl_ppo.py", ".")
    flags = "--steps 20000 --beta 8 --out run"
    result = shell(*CAFFEPG, "train", "kl_ppo:KLPenaltyPPO", "CartPole-v1", *flags.split())
    assert float(result.stdout.split()[2]) > 150  # random: 22
    betas = {row["train/beta"] for row in metrics.parse(Path("run/metrics.csv").read_bytes(), "")}
    assert len(betas) > 2 and betas <= {8 * 2.0**n for n in range(-40, 40)}


@pytest.mark.extended
def test_the_cloning_example_scores_as_its_teacher():
    output = shell(sys.executable, ROOT / "examples" / "cloning.py").stdout
    assert float(output.split()[-1]) > 475
    assert caffepg.load("runs/clone").params()


@pytest.mark.extended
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


@pytest.mark.extended
def test_the_sphere_example_beats_a_random_search():
    env, config = "examples.sphere:Sphere-v0", ROOT / "examples" / "sphere.yaml"
    run = caffepg.train("reinforce", env, steps=15_000, config=config)
    assert caffepg.evaluate(run.policy, env, 100).mean() > baselines.sphere(100)[1] + 0.1


def test_the_recipe_for_the_authors_agents_takes_a_step_for_each_batch_of_40():
    (recipe,) = [x for x in blocks("docs/explanation/post.md", "console") if "von_mises" in x]
    flags = recipe[recipe.index("--baseline") :].replace("\\", "").split()
    assert (
        cli.main(["train", "reinforce", "Pendulum-v1", "--steps", "1", "--out", "run", *flags]) == 0
    )
    (row,) = metrics.parse(Path("run/metrics.csv").read_bytes(), "")
    assert row["time/total_timesteps"] == 5 * 200
    (solver,) = Path("run").glob("checkpoints/*1000/solver.solverstate")
    assert proto().SolverState.FromString(solver.read_bytes()).iter == 1000 // 40


def test_the_notebook_runs():
    cells = json.loads((ROOT / "examples" / "mask.ipynb").read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    check = "assert len(plt.gcf().axes[0].images) == 1 and difference < 1e-6"
    shell(sys.executable, "-c", "\n".join([*code, check]), env={**ENVIRON, "MPLBACKEND": "agg"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_tables_are_filled(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    folders = "benchmarks|caffepg|docs|examples|prototxt|scripts|tests"
    for path in re.findall(rf"`((?:{folders})/[\w./-]*)`", text):
        assert "NAME" in path or (ROOT / path).exists(), path
    assert not re.search(r"<!-- (?!end)[^>]*-->\s*<!-- end -->", text)


def test_the_docs_name_no_flag_that_does_not_exist():
    source = "".join(
        path.read_text()
        for folder in ("caffepg/cli", "scripts", "benchmarks")
        for path in (ROOT / folder).rglob("*.py")
    )
    known = {
        "help",
        "beta",
        "temperature",
        "version",
        "strict",
        "hypothesis-profile",
        "check",
        *re.findall(r'"--([\w-]+)"', source),
    }
    for name in algorithms.NAMES:
        flags = [key.replace("_", "-") for key in options.declared(algorithms.find(name).Settings)]
        known.update(flags, (f"no-{flag}" for flag in flags))
    for page in PAGES:
        lines = [line for line in page.read_text().splitlines() if not line.startswith("#SBATCH")]
        assert set(re.findall(r"(?<![\w!,-])--([a-z][\w-]*)", "\n".join(lines))) <= known, page
