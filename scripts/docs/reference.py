"""Write the manual's pages on options, commands and the Python interface from the source.

python scripts/docs/reference.py
"""

from __future__ import annotations

import argparse
import collections
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence

import api_page

import caffepg
from caffepg import algorithms
from caffepg.cli import arguments
from caffepg.config import options
from caffepg.config.settings import GROUPS, Settings

FOLDER = Path(__file__).resolve().parents[2] / "docs" / "reference"
_GENERATED = "<!-- scripts/docs/reference.py writes this page. -->"
_OF_OPTIONS = """\
An option has one name everywhere. For example, `n_envs` is the flag `--n-envs 16`, the line
`n_envs: 16` in a config file, and the argument `n_envs=16` of `caffepg.train`. An option that is
true or false has two flags, such as `--squash` and `--no-squash`.

All algorithms have the options of the first seven tables. An empty default means that the option is
not set. [A preset](../how-to/train.md#choose-settings) may override any default, and
`caffepg train ALGO --help` lists one algorithm's options."""
_OF_COMMANDS = """\
`train`, `tune` and `check` take all of [the options](options.md), and some other commands take a
few of them. `caffepg --version` shows the version and the Caffe that is in use."""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _value(value: Any) -> str:
    return "" if value in (None, [], {}) else f"`{str(value).lower()}`"


def _meaning(option: options.Option) -> str:
    text = option.rules["help"]
    if any(f"`{choice}`" not in text for choice in option.choices or ()):
        text += f" The choices are {', '.join(map(_value, option.choices))}."
    return text


def _family_table(family: dict[str, dict[str, options.Option]]) -> str:
    """Return a table that has each option of these algorithms once, with who has which default."""
    found: dict[tuple[str, str], dict[str, list[str]]] = collections.defaultdict(dict)
    for algorithm, declared in family.items():
        for name, option in declared.items():
            default = _value(option.default) or "not set"
            found[name, _meaning(option)].setdefault(default, []).append(algorithm)
    rows = [
        [
            f"`{name}`",
            "; ".join(
                f"{'all' if len(who) == len(family) else ', '.join(who)}: {default}"
                for default, who in defaults.items()
            ),
            meaning,
        ]
        for (name, meaning), defaults in sorted(found.items())
    ]
    return _table(["Option", "Algorithms and defaults", "Meaning"], rows)


def _option_sections() -> Iterator[str]:
    yield from ("# Options", _GENERATED, _OF_OPTIONS)
    common = options.declared(Settings)
    groups: dict[str, list[list[str]]] = {}
    for name, option in common.items():
        if name in GROUPS:
            rows = groups[GROUPS[name]] = []
        rows.append([f"`{name}`", _value(option.default), _meaning(option)])
    for title, rows in groups.items():
        yield from (f"## {title.capitalize()}", _table(["Option", "Default", "Meaning"], rows))

    families: dict[str, Any] = collections.defaultdict(dict)
    changed = collections.defaultdict(list)
    for algorithm in algorithms.NAMES:
        kind = algorithms.find(algorithm).Settings
        declared = options.declared(kind)
        replays = issubclass(kind, caffepg.ReplaySettings)
        family = families["Algorithms with a replay buffer" if replays else "On-policy algorithms"]
        family[algorithm] = {name: x for name, x in declared.items() if name not in common}
        defaults = [
            f"`{name}={str(declared[name].default).lower()}`"
            for name, option in common.items()
            if declared[name].default != option.default
        ]
        changed[", ".join(defaults)].append(algorithm)
    for title, family in families.items():
        yield from (f"## {title}", _family_table(family))
    yield "## Other defaults for the common options"
    yield _table(["Algorithms", "Defaults"], [[", ".join(x), y] for y, x in changed.items()])


def _flags(parser: Any) -> Iterator[tuple[str, str]]:
    """Yield the usage and the help of each of a command's arguments."""
    for action in parser._actions:
        if action.help != argparse.SUPPRESS and action.dest != "help":
            value = action.metavar or "|".join(action.choices or []) or action.dest.upper()
            words = [*action.option_strings[:1], *([str(value)] if action.nargs != 0 else [])]
            usage = " ".join(words).replace("|", ", ") + " ..." * (action.nargs == "+")
            yield usage, str(action.help)


def _command_sections() -> Iterator[str]:
    yield from ("# Commands", _GENERATED, _OF_COMMANDS)
    parsers = arguments.parsers()[1]
    of_options = {option.rules["help"] for option in options.declared(Settings).values()}
    counts = collections.Counter(flag for parser in parsers.values() for flag in _flags(parser))
    shared = [flag for flag, count in counts.items() if count > 1 and flag[1] not in of_options]
    header = ["Argument", "Meaning"]
    yield "## Arguments of several commands"
    yield _table(header, [[f"`{usage}`", text] for usage, text in shared])
    for name, parser in parsers.items():
        flags = list(_flags(parser))
        known = [flag for flag in flags if flag in shared or flag[1] in of_options]
        names = ", ".join(f"`{usage.split()[0]}`" for usage, _ in known)
        yield f"## `caffepg {name}`"
        yield f"{parser.description}{f' It takes {names}.' if known else ''}"
        if rows := [[f"`{usage}`", text] for usage, text in flags if (usage, text) not in known]:
            yield _table(header, rows)


def pages() -> dict[Path, str]:
    """Return the text that each generated page should have."""
    sections = {
        "options.md": _option_sections(),
        "commands.md": _command_sections(),
        "api.md": ["# The Python interface", _GENERATED, *api_page.sections()],
    }
    return {FOLDER / name: "\n\n".join(parts) + "\n" for name, parts in sections.items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for path, text in pages().items():
        path.write_text(text)


if __name__ == "__main__":
    main()
