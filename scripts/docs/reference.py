"""Write the manual's pages on options and commands from their declarations.

python scripts/docs/reference.py
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence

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

The first tables list the options that all algorithms have. Each algorithm's section then lists its
own options, and the common options for which it has another default.
[A preset](../how-to/train.md#choose-settings) may override any default."""
_OF_COMMANDS = """\
`caffepg COMMAND --help` shows the same text as this page. `train`, `tune` and `check` also take all
of [the options](options.md). `caffepg --version` shows the version and the Caffe that is in use."""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _value(value: Any) -> str:
    return "not set" if value in (None, [], {}) else f"`{str(value).lower()}`"


def _option_table(found: Iterable[options.Option]) -> str:
    rows = []
    for option in found:
        text = option.rules["help"]
        if option.choices:
            text += f" The choices are {', '.join(map(_value, option.choices))}."
        rows.append([f"`{option.name}`", _value(option.default), text])
    return _table(["Option", "Default", "Meaning"], rows)


def _option_sections() -> Iterator[str]:
    yield from ("# Options", _GENERATED, _OF_OPTIONS)
    common = options.declared(Settings)
    groups: dict[str, list[options.Option]] = {}
    for name, option in common.items():
        if name in GROUPS:
            group = groups[GROUPS[name]] = []
        group.append(option)
    for title, group in groups.items():
        yield from (f"## {title.capitalize()}", _option_table(group))

    for algorithm in algorithms.NAMES:
        declared = options.declared(algorithms.find(algorithm).Settings)
        yield f"## `{algorithm}`"
        yield _option_table(option for name, option in declared.items() if name not in common)
        changed = [
            f"`{name}` is {_value(declared[name].default)}"
            for name, option in common.items()
            if declared[name].default != option.default
        ]
        if changed:
            yield f"These common options have another default: {', '.join(changed)}."


def _command_sections() -> Iterator[str]:
    yield from ("# Commands", _GENERATED, _OF_COMMANDS)
    for name, parser in arguments.parsers()[1].items():
        rows = []
        for action in parser._actions:
            if action.help != argparse.SUPPRESS and action.dest != "help":
                value = action.metavar or "|".join(action.choices or []) or action.dest.upper()
                words = [*action.option_strings[:1], *([str(value)] if action.nargs != 0 else [])]
                usage = " ".join(words).replace("|", ", ") + " ..." * (action.nargs == "+")
                rows.append([f"`{usage}`", str(action.help)])
        yield from (f"## `caffepg {name}`", str(parser.description))
        if rows:
            yield _table(["Argument", "Meaning"], rows)


def pages() -> dict[Path, str]:
    """Return the text that each generated page should have."""
    sections = {"options.md": _option_sections(), "commands.md": _command_sections()}
    return {FOLDER / name: "\n\n".join(parts) + "\n" for name, parts in sections.items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for path, text in pages().items():
        path.write_text(text)


if __name__ == "__main__":
    main()
