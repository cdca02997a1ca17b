"""What imports what."""

import ast
import sys

import pytest

from tests.helpers import ROOT, shell

# A module may import from its own line and from those below it.
LEVELS = [
    "__main__",
    "cli",
    "training export",
    "algorithms",
    "runs",
    "agent",
    "data",
    "envs",
    "backend estimators",
    "settings comm",
    "files options signals yamltext",
    "limits",
    "errors",
]
LEVEL = {name: index for index, line in enumerate(LEVELS) for name in line.split()}
MODULES = [p for p in (ROOT / "caffepg").rglob("*.py") if p != ROOT / "caffepg" / "__init__.py"]


def part_of(path):
    return path.relative_to(ROOT / "caffepg").parts[0].replace(".py", "")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


def test_imports_run_one_way():
    for path in MODULES:
        for top, *rest in imports(path):
            if top == "caffepg" and rest and rest[0] != part_of(path):
                assert LEVEL[rest[0]] > LEVEL[part_of(path)], f"{path} imports {rest[0]}"


def test_estimators_need_only_the_error_class_and_algorithms_know_neither_caffe_nor_mpi():
    used = {part: set() for part in LEVEL}
    for path in MODULES:
        used[part_of(path)] |= {
            name[1] for name in imports(path) if name[0] == "caffepg" and name[1:]
        }
    assert used["estimators"] == {"estimators", "errors"}
    assert not used["algorithms"] & {"backend", "comm"}


@pytest.mark.parametrize(
    "code, absent",
    [
        ("import caffepg.estimators", "caffe gymnasium"),
        ("from caffepg.cli import main; main(['--help'])", "caffe numpy"),
        ("from caffepg.cli import main; main(['train', 'grpo', '--help'])", "caffe"),
        ("import caffepg; caffepg.train('a2c', 'CartPole-v1', steps=1)", "mpi4py skimage"),
    ],
)
def test_what_is_not_imported(code, absent):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
    loaded = set(shell(sys.executable, "-c", report + code).stdout.splitlines()[-1].split())
    assert "caffepg" in loaded and not loaded & set(absent.split())


def test_without_pycaffe_it_says_how_to_get_one():
    code = "import sys; sys.modules['caffe'] = None; from caffepg.cli import main; sys.exit(main())"
    errors = shell(sys.executable, "-c", code, "train", "ppo", "CartPole-v1", status=2).stderr
    assert "cannot import pycaffe" in errors and "scripts/run" in errors


def test_caffe_io_still_works_for_a_program_that_uses_it():
    code = "from caffepg.backend.runtime import caffe; print(caffe().io.Transformer)"
    assert "Transformer" in shell(sys.executable, "-c", code).stdout
