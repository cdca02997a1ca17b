"""Makes the flags of `caffepg train` and `caffepg tune` from an algorithm's settings."""

from __future__ import annotations

import argparse
from typing import Any, Sequence

from caffepg import algorithms
from caffepg.config import kinds, options
from caffepg.config.settings import GROUPS, AgentSettings, Settings
from caffepg.errors import CaffePGError

_OPTION = "option:"  # This prefix tells options from the other parsed arguments.
_OTHER_NAMES = {"start_from": ["--from"], "callbacks": ["--callback"]}


def add_task(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that choose the algorithm, the env, the config file and the preset."""
    flag, names = parser.add_argument, ", ".join(algorithms.NAMES)
    flag(
        "algorithm", metavar="ALGO", nargs="?", help=f"One of {names}, or your own as module:Class."
    )
    flag(
        "env",
        metavar="ENV",
        nargs="?",
        help="A Gymnasium id, or module:Id to import a module first.",
    )
    add_sources(parser)


def add_sources(parser: argparse.ArgumentParser) -> None:
    """Add the flags that choose the config file and the preset."""
    flag = parser.add_argument
    text = "A YAML file of settings, such as a run's config.yaml or a file of RL Baselines3 Zoo."
    flag("--config", metavar="FILE", help=text)
    flag(
        "--no-preset",
        action="store_true",
        help="Ignore the tuned settings that caffepg has for this env.",
    )


def add_options(parser: argparse.ArgumentParser, algorithm: str | None) -> None:
    """Add a flag for each of an algorithm's options.

    If the algorithm is not known, the flags of all shipped algorithms are accepted, and the help
    shows the flags that they have in common.
    """
    candidates = [algorithm] if algorithm else algorithms.NAMES
    tables = [options.declared(algorithms.find(name).Settings) for name in candidates]
    merged = {name: option for table in tables for name, option in table.items()}
    common, groups = options.declared(Settings), {}
    own = parser.add_argument_group("the algorithm", "A preset for ENV may change any default.")
    group = own
    for name in common:
        group = groups[name] = parser.add_argument_group(GROUPS[name]) if name in GROUPS else group
    for name, option in merged.items():
        text = option.rules.get("help", "")
        if algorithm and option.default not in (None, [], {}):
            text = f"{text} (default: {option.default})".strip()
        if not all(name in table for table in tables):
            text = argparse.SUPPRESS
        _add_option(groups.get(name, own), option, text, can_negate=f"no_{name}" not in merged)


def add_some(parser: argparse.ArgumentParser, names: Sequence[str], text: str = "") -> None:
    """Add flags for the named options of `AgentSettings` to a command that does not train."""
    declared = options.declared(AgentSettings)
    for name in names:
        _add_option(parser, declared[name], text or declared[name].rules["help"], can_negate=True)


def _add_option(group: Any, option: options.Option, text: str, can_negate: bool) -> None:
    """Add an option's flag. With `can_negate`, a boolean option also gets --no-NAME."""
    flag, form = option.name.replace("_", "-"), option.kind.form
    common: dict[str, Any] = {"dest": _OPTION + option.name, "default": argparse.SUPPRESS}
    if form == "switch":
        if can_negate:
            negated = f"--no-{flag}"
            group.add_argument(negated, action="store_false", help=argparse.SUPPRESS, **common)
        common.update(nargs="?", const=True)
    elif form == "mapping":
        common.update(nargs="+", action=Merge, type=pairs)
    elif form == "list":
        is_yaml = option.kind.items in (None, kinds.ANY)  # A typed item converts its own text.
        common.update(nargs="+", action=_Extend, type=_data if is_yaml else str)
    metavar = "|".join(map(str, option.choices)) or option.kind.metavar
    names = [*_OTHER_NAMES.get(option.name, ()), f"--{flag}"]
    group.add_argument(*names, metavar=metavar, help=text.replace("%", "%%"), **common)


class Merge(argparse.Action):
    """Merges the mappings from every use of a flag into one dict."""

    def __call__(self, parser: Any, namespace: Any, mappings: Any, flag: Any = None) -> None:
        for mapping in mappings:
            vars(namespace)[self.dest] = {**(vars(namespace).get(self.dest) or {}), **mapping}


class _Extend(argparse.Action):
    """Joins the values from every use of a flag into one list, and flattens lists among them."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        for value in values:
            items = value if isinstance(value, list) else [value]
            vars(namespace).setdefault(self.dest, []).extend(items)


def given(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options that were given as flags, by name."""
    found = vars(args).items()
    return {key[len(_OPTION) :]: value for key, value in found if key.startswith(_OPTION)}


def pairs(word: str) -> dict[str, Any]:
    """Parse KEY=VALUE, or a whole mapping in JSON or YAML, into a dict."""
    key, equals, value = word.partition("=")
    data = {key: _data(value)} if equals and word[0] != "{" else _data(word)
    if not isinstance(data, dict):
        raise argparse.ArgumentTypeError(f"{word!r} is neither KEY=VALUE nor a mapping")
    return data


def _data(word: str) -> Any:
    """Parse a word of the command line as YAML. Python's spelling of None is accepted too."""
    from caffepg.config import yamltext

    try:
        return None if word == "None" else yamltext.parse(word, repr(word))
    except CaffePGError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
