"""Tests that a user's settings class gives the right flags, and survives a config file."""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

import pytest

import caffepg
from caffepg.cli import arguments, training_flags
from caffepg.config import config_file, options
from caffepg.config.resolve import OptionSources
from tests.helpers import refused, written

CLASS = """
from dataclasses import dataclass, field
from pathlib import Path
from typing import Dict, List, Literal, Optional, Tuple
import caffepg

class Mine(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.Settings):
        beta: float = 1
        limit: {optional} = None
        loud: bool = False
        label: str = ""
        kind: Literal["none", "soft", 3] = "soft"
        clip: caffepg.Schedule = 0.2
        widths: {ints} = caffepg.option([8], "each layer's", at_least=1)
        pair: {pair} = (0.9, 0.99)
        scales: {mapping} = field(default_factory=dict)
        data: Optional[Path] = None
        gamma: float = 0.5

    def update(self, agent): ...
"""
OLD = {"optional": "Optional[int]", "ints": "List[int]", "pair": "Tuple[float, float]"}
NEW = {"optional": "None | int", "ints": "list[int]", "pair": "tuple[float, float]"}
FUTURE = "from __future__ import annotations"
SPELLINGS = {
    "real_types": CLASS.format(**OLD, mapping="Dict[str, float]"),
    "future_old": FUTURE + CLASS.format(**OLD, mapping="Dict[str, float]"),
    "future_new": FUTURE + CLASS.format(**NEW, mapping="dict[str, float]"),
}


@pytest.fixture(params=SPELLINGS)
def module(request, monkeypatch, tmp_path):
    written(SPELLINGS[request.param], f"{request.param}.py")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(request.param)
    del sys.modules[request.param]


def from_flags(module, flags):
    args = arguments.parse(["train", f"{module.__name__}:Mine", "CartPole-v1", *flags.split()])
    return OptionSources(module.Mine.Settings, training_flags.given(args)).resolve()


@pytest.mark.binding  # Python 3.8 reads annotations through a backport.
def test_flags_become_the_annotated_types_and_survive_the_config_file(module):
    flags = "--beta 3 --limit 1e3 --loud --label 010 --kind 3 --clip lin_0.1 --widths 4 5"
    settings = from_flags(module, f"{flags} --pair 0 1 --scales a=2 --scales b=3 --data /d.npz")
    expected = {"beta": 3.0, "limit": 1000, "loud": True, "label": "010", "kind": 3}
    expected.update(clip="lin_0.1", widths=[4, 5], pair=(0.0, 1.0), scales={"a": 2.0, "b": 3.0})
    expected.update(data=Path("/d.npz"), gamma=0.5)
    assert repr({name: getattr(settings, name) for name in expected}) == repr(expected)
    for before in (settings, from_flags(module, "--kind none --limit none")):
        saved = config_file.parse(config_file.dump("mine:Mine", None, before), Path("config.yaml"))
        assert repr(OptionSources(type(before), {}, config=saved).resolve()) == repr(before)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--beta x", "beta must be a finite number"),
        ("--limit 1.5", "whole number"),
        ("--kind sof", "did you mean 'soft'"),
        ("--widths 4 0", "widths must be at least 1"),
        ("--pair 1", "a list of 2"),
        ("--scales a=x", "finite number"),
        ("--gamma 2", "at most 1"),
    ],
)
def test_bad_values(module, flags, cause):
    with refused(cause):
        from_flags(module, flags)


class Undecorated(caffepg.Settings):
    beta: float = 1.0


@dataclass
class Untyped(caffepg.Settings):
    n_envs = 4


@dataclass
class UntypedOption(caffepg.Settings):
    beta = 1.0


@dataclass
class Unreadable(caffepg.Settings):
    loss: Callable = print


@dataclass
class Undefined(caffepg.Settings):
    size: "Nowhere" = 1  # noqa: F821


@dataclass
class Reserved(caffepg.Settings):
    out: str = "x"


@dataclass
class HidesAMethod(caffepg.Settings):
    check: bool = True


@dataclass
class OtherChoices(caffepg.Settings):
    update: str = caffepg.option("hard", choices=("hard", "soft"))


@pytest.mark.parametrize(
    "kind, cause",
    [
        (HidesAMethod, "check.*choose another"),
        (OtherChoices, "update.*other choices"),
        (Undecorated, "needs @dataclass"),
        (Untyped, "n_envs needs a type"),
        (UntypedOption, "beta needs a type"),
        (Unreadable, "Unreadable.loss.*an option cannot be"),
        (Undefined, "Undefined.size.*Nowhere"),
        (Reserved, "Reserved.out.*choose another"),
    ],
)
def test_a_declaration_that_would_set_nothing_is_refused(kind, cause):
    with refused(cause):
        options.declared(kind)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="older Pythons evaluate annotations at once")
def test_an_annotation_may_name_a_type_that_is_defined_later():
    @dataclass
    class Early(caffepg.Settings):
        size: Later | None = 1  # noqa: F821

    @dataclass
    class Never(caffepg.Settings):
        size: Nowhere = 1  # noqa: F821

    Later = int  # noqa: F841
    assert options.declared(Early)["size"].convert("3") == 3
    with refused("Never.size.*Nowhere.*not defined"):
        options.declared(Never)
