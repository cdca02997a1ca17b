"""The docs' examples run, and their links and lists are true."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from caffepg import algorithms, options
from tests.helpers import ENVIRON, ROOT, shell, written

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_worked_example():
    shutil.copytree(ROOT / "examples", "examples")
    written('#!/bin/sh\nexec "$@"\n', "scripts/run").chmod(0o755)  # this is that environment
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


def test_the_posts_walk_through_learns():
    returns = re.findall(r"return (\S+)", shell(sys.executable, ROOT / "scripts/post.py").stdout)
    assert float(returns[0]) < -6 and float(returns[-1]) > -2.5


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
        for folder in ("caffepg/cli", "scripts")
        for path in (ROOT / folder).glob("*.py")
    )
    known = {"help", *re.findall(r'"--([\w-]+)"', source)}
    for name in algorithms.NAMES:
        flags = [
            key.replace("_", "-") for key in options.declared(algorithms.named(name).settings_type)
        ]
        known.update(flags, (f"no-{flag}" for flag in flags))
    for page in PAGES:
        lines = [line for line in page.read_text().splitlines() if not line.startswith("#SBATCH")]
        assert set(re.findall(r"(?<![\w!-])--([a-z][\w-]*)", "\n".join(lines))) <= known, page
