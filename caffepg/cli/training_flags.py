"""The flags of `caffepg train`, which come from the algorithm's settings."""

from __future__ import annotations

import argparse
from typing import Any, Sequence

from caffepg import algorithms
from caffepg.config import kinds, options
from caffepg.errors import CaffePGError

_OPTION = "option:"  # starts the names of the parsed arguments that are settings


def add(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    """`words` are the arguments after `train`."""
    add = parser.add_argument
    names = ", ".join(algorithms.NAMES)
    add("algorithm", metavar="ALGO", nargs="?", help=f"{names}; or your own, as module:Class")
    add("env", metavar="ENV", nargs="?", help="a Gymnasium id, or module:Id")
    add("--out", metavar="DIR", help="the run directory (default: a new one under runs/)")
    add("--config", metavar="FILE", help="settings in YAML, such as a run's config.yaml")
    add("--no-preset", action="store_true", help="skip the tuned settings for this env")
    add("--seeds", metavar="S", nargs="+", help="one run for each seed, in parallel, inside --out")

    # With no algorithm in sight, all shipped ones' flags are taken, and the common ones shown.
    chosen = _algorithm_in(words)
    candidates = [chosen] if chosen else algorithms.NAMES
    tables = [options.declared(algorithms.find(name).Settings) for name in candidates]
    group = parser.add_argument_group("options (a preset for ENV may change these defaults)")
    for name, option in {
        name: option for table in tables for name, option in table.items()
    }.items():
        text = option.rules.get("help", "")
        if chosen and option.default not in (None, [], {}):
            text += f" (default: {option.default})"
        is_common = all(name in table for table in tables)
        _add_option(
            group, option, text.strip().replace("%", "%%") if is_common else argparse.SUPPRESS
        )


def _algorithm_in(words: Sequence[str]) -> str | None:
    """A user's algorithm must come first: further on, module:Name could be an env or a wrapper."""
    if words and not words[0].startswith("-"):
        return words[0]
    shipped = [word for word in words if word in algorithms.NAMES]
    if shipped:
        return shipped[0]
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", nargs="?")
    path = finder.parse_known_args(words)[0].config
    if path is None:
        return None
    from caffepg.config import sources  # only here, since it imports numpy

    return sources.read(path).algorithm


def _add_option(group: Any, option: options.Option, text: str) -> None:
    flag, form = option.name.replace("_", "-"), option.kind.form
    common: dict[str, Any] = {"dest": _OPTION + option.name, "default": argparse.SUPPRESS}
    if form == "switch":
        group.add_argument(f"--no-{flag}", action="store_false", help=argparse.SUPPRESS, **common)
        common.update(nargs="?", const=True)
    elif form == "mapping":
        common.update(nargs="+", action=_Merge, type=pairs)
    elif form == "list":
        is_yaml = option.kind.items in (None, kinds.ANY)  # typed items convert their own text
        common.update(nargs="+", action=_Extend, type=_data if is_yaml else str)
    metavar = "|".join(map(str, option.choices)) or option.kind.metavar
    group.add_argument(f"--{flag}", metavar=metavar, help=text, **common)


class _Merge(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, mappings: Any, flag: Any = None) -> None:
        for mapping in mappings:
            vars(namespace).setdefault(self.dest, {}).update(mapping)


class _Extend(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        for value in values:
            items = value if isinstance(value, list) else [value]
            vars(namespace).setdefault(self.dest, []).extend(items)


def given(args: argparse.Namespace) -> dict[str, Any]:
    """The settings among the parsed arguments."""
    found = vars(args).items()
    return {key[len(_OPTION) :]: value for key, value in found if key.startswith(_OPTION)}


def pairs(word: str) -> dict[str, Any]:
    """KEY=VALUE, or a whole mapping in JSON or YAML."""
    key, equals, value = word.partition("=")
    data = {key: _data(value)} if equals and word[0] != "{" else _data(word)
    if not isinstance(data, dict):
        raise argparse.ArgumentTypeError(f"{word!r} is neither KEY=VALUE nor a mapping")
    return data


def _data(word: str) -> Any:
    from caffepg.config import yamltext

    try:
        return None if word == "None" else yamltext.parse(word, repr(word))
    except CaffePGError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
