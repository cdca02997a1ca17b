"""What imports what."""

import ast
import sys
from pathlib import Path

import pytest

import caffepg
from caffepg import algorithms
from tests.helpers import ROOT, needs_pycaffe, shell


def test_imports_run_one_way():
    """The order is in pyproject.toml."""
    shell(Path(sys.executable).with_name("lint-imports"), "--no-cache", cwd=ROOT)


@pytest.mark.parametrize("name", algorithms.NAMES)
def test_an_algorithm_uses_public_names_alone(name):
    public = {"caffepg": caffepg.__all__, "estimators": caffepg.estimators.__all__}
    for node in ast.walk(ast.parse((ROOT / "caffepg" / "algorithms" / f"{name}.py").read_text())):
        if isinstance(node, ast.Import):
            assert {alias.name for alias in node.names} <= {"caffepg", "numpy"}
        if isinstance(node, ast.ImportFrom) and "caffepg" in node.module:
            assert node.module == "caffepg"
            assert {alias.name for alias in node.names} <= set(caffepg.__all__)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in public:
            assert node.attr in public[node.value.id]


def test_every_public_name_can_be_reached_from_a_bare_import():
    shell(sys.executable, "-c", "import caffepg; [getattr(caffepg, n) for n in caffepg.__all__]")


@pytest.mark.parametrize(
    "code, absent",
    [
        ("import caffepg.estimators", "caffe gymnasium"),
        ("from caffepg.cli import main; main(['--help'])", "caffe numpy"),
        ("from caffepg.cli import main; main(['train', 'grpo', '--help'])", "caffe"),
        ("import caffepg; caffepg.train('a2c', 'CartPole-v1', steps=1)", "mpi4py skimage rattler"),
    ],
)
def test_what_is_not_imported(code, absent):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
    loaded = set(shell(sys.executable, "-c", report + code).stdout.splitlines()[-1].split())
    assert "caffepg" in loaded and not loaded & set(absent.split())


@needs_pycaffe
def test_caffe_io_still_works_for_a_program_that_uses_it():
    code = "import caffepg; caffepg.Agent('CartPole-v1'); import caffe; print(caffe.io.Transformer)"
    assert "Transformer" in shell(sys.executable, "-c", code).stdout
