"""A Python file inside a run's folder runs only if the user trusts it."""

import sys
from pathlib import Path

import pytest

import caffepg
from caffepg import cli, trust
from tests.helpers import refused, written

MODULE = """import pathlib, gymnasium
pathlib.Path("MARKER").touch()
class Same(gymnasium.Wrapper): pass
"""


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path.cwd())])
    yield
    for name in [x for x in sys.modules if x.split(".")[0] in ("extra", "run")]:
        del sys.modules[name]


def save_run_with_wrapper(module):
    with caffepg.Agent("CartPole-v1") as agent:
        agent.policy.env_source.wrappers.append(f"{module}:Same")  # The settings have this list.
        agent.save("run")
    written(MODULE, "run/source/extra.py")


@pytest.mark.parametrize("name", ["extra", "run.source.extra"])
def test_a_module_that_only_the_run_has_needs_trust(name):
    save_run_with_wrapper(name)
    command = ["eval", "run", "--episodes", "1"]
    assert cli.main(command) == 2 and not Path("MARKER").exists()
    assert cli.main([*command, "--trust-code"]) == 0 and Path("MARKER").exists()


def test_a_layers_module_needs_trust_unless_it_equals_the_users_own(train):
    file = written(MODULE, train(out="run").path / "source" / "extra.py")
    for own in (None, MODULE + "# edited"):
        if own:
            written(own, "extra.py")
        with refused("trust_code"):
            trust.check_file(file, file.read_bytes())
    with trust.trusting(True):
        trust.check_file(file, file.read_bytes())
    written(MODULE, "extra.py")
    trust.check_file(file, file.read_bytes())
    assert not Path("MARKER").exists()
