"""What imports what."""

import ast
import inspect
import sys
from pathlib import Path

import pytest

import caffepg
from caffepg import algorithms
from caffepg.agent.batch import Batch
from caffepg.agent.env_access import EnvAccess
from caffepg.agent.policy import Policy
from caffepg.data.replay import ReplayBuffer
from caffepg.training.api import Run
from tests.helpers import ROOT, needs_pycaffe, shell


def test_imports_run_one_way():
    """The order is in pyproject.toml."""
    shell(Path(sys.executable).with_name("lint-imports"), "--no-cache", cwd=ROOT)


@pytest.mark.parametrize("name", algorithms.NAMES)
def test_an_algorithm_uses_public_names_alone(name):
    public = {"caffepg": caffepg.__all__, "estimators": caffepg.estimators.__all__}
    for node in ast.walk(ast.parse((ROOT / "caffepg" / "algorithms" / f"{name}.py").read_text())):
        if isinstance(node, ast.Import):
            assert {alias.name for alias in node.names} <= {"caffepg", "math", "numpy"}
        if isinstance(node, ast.ImportFrom) and "caffepg" in node.module:
            assert node.module == "caffepg"
            assert {alias.name for alias in node.names} <= set(caffepg.__all__)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in public:
            assert node.attr in public[node.value.id]


def test_every_public_name_can_be_reached_from_a_bare_import():
    shell(sys.executable, "-c", "import caffepg; [getattr(caffepg, n) for n in caffepg.__all__]")


def public_functions():
    found = [getattr(caffepg, name) for name in caffepg.__all__]
    found += [getattr(caffepg.estimators, name) for name in caffepg.estimators.__all__]
    for owner in filter(inspect.isclass, [*found, Batch, EnvAccess, Policy, ReplayBuffer, Run]):
        found += [member for name, member in vars(owner).items() if not name.startswith("_")]
    return [function for function in found if inspect.isfunction(function)]


@pytest.mark.parametrize("function", public_functions(), ids=lambda function: function.__qualname__)
def test_a_public_function_documents_its_arguments_and_its_result(function):
    """Ruff checks the sections that a docstring has, but it lets a docstring leave them out."""
    text, signature = inspect.getdoc(function), inspect.signature(function)
    assert [name for name in signature.parameters if f"{name}: " not in text] in ([], ["self"])
    assert signature.return_annotation == "None" or "Returns:" in text or "Yields:" in text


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
