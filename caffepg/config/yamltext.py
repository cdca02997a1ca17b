"""Reads and writes YAML that holds only plain data, and reads 1e-3 and 010 as decimal numbers.

A YAML 1.2 parser would read those numbers in the same way, but it would change the meaning of saved
files, because in YAML 1.2 `no` is text and `08` is a number.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import yaml

from caffepg import files, limits
from caffepg.errors import CaffePGError, log

_EXPONENT = re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")  # text in YAML 1.1
_TAB = re.compile(f"({files.COMMENT_OR_STRING})|\t")
_INDENT = re.compile(r"[ \t]+(?=[^\s#])")
_TAB_ADVICE = "is indented with a tab, which is read as four spaces. Indent with spaces only"


def _error_at(problem: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


class _Loader(yaml.SafeLoader):
    """A safe loader that refuses duplicate keys, and limits nesting and the use of aliases."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.depth > limits.NESTING:
            raise _error_at(
                f"nesting is deeper than the limit of {limits.NESTING}", self.peek_event()
            )
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and (key.tag, key.value) in seen:
                raise _error_at(f"{key.value!r} is set twice", key)
            seen.add((key.tag, key.value) if isinstance(key, yaml.ScalarNode) else None)
        return node

    def compose_document(self) -> Any:
        """Refuse aliases that are recursive, or that would expand a few lines to gigabytes."""
        root = super().compose_document()
        waiting, count = [(root, 0)], 0
        while waiting:
            (node, depth), count = waiting.pop(), count + 1
            if count > limits.TEXT_BYTES or depth > limits.NESTING:
                raise _error_at("its aliases (*name) expand past the limits of a file", node)
            if isinstance(node, yaml.MappingNode):
                waiting += [(part, depth + 1) for pair in node.value for part in pair]
            elif isinstance(node, yaml.SequenceNode):
                waiting += [(part, depth + 1) for part in node.value]
        return root

    def construct_decimal(self, node: Any) -> Any:
        """Read 010 as ten and 1:30 as text. YAML 1.1 would read them in base 8 and base 60."""
        text = node.value.replace("_", "")
        return node.value if ":" in text else int(text, 10 if text.lstrip("+-").isdigit() else 0)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
# Some env and wrapper arguments have to be tuples.
_Loader.add_constructor("!tuple", lambda loader, node: tuple(loader.construct_sequence(node, True)))  # type: ignore[arg-type]
# The Zoo saves its settings with these tags. They are read as plain data, and nothing is imported.
_PYTHON = "tag:yaml.org,2002:python/"
_Loader.add_constructor(f"{_PYTHON}tuple", _Loader.yaml_constructors["!tuple"])
_Loader.add_multi_constructor(f"{_PYTHON}name:torch.nn.", lambda loader, name, node: name)
_Loader.add_constructor(
    f"{_PYTHON}object/apply:collections.OrderedDict",
    lambda loader, node: dict(*loader.construct_sequence(node, True)),  # type: ignore[arg-type]
)
_Dumper.add_representer(tuple, lambda dumper, data: dumper.represent_sequence("!tuple", data, True))
_Dumper.add_multi_representer(Path, lambda dumper, path: dumper.represent_str(str(path)))


def parse(text: str, origin: str) -> Any:
    """Return the data in `text`. Error messages name `origin` as the source of the text.

    YAML forbids tabs. Outside strings, each tab is read as four spaces.
    """
    indents = {n: m[0] for n, m in enumerate(map(_INDENT.match, text.split("\n")), 1) if m}
    tabbed = [line for line, indent in indents.items() if "\t" in indent]
    try:
        data = yaml.load(_TAB.sub(lambda m: m[1] or "    ", text), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise CaffePGError(f"{origin}{line}: {error.problem}{_tab_hint(error, tabbed)}") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise CaffePGError(f"{origin} is not valid YAML: {error}") from None
    if tabbed and any(" " in indent for indent in indents.values()):
        _warn_of_mixed_indents(origin, tabbed[0])
    return data


def _tab_hint(error: Any, tabbed: list[int]) -> str:
    """Return a note for a syntax error, if one of the lines `tabbed` may have caused it."""
    is_syntax = isinstance(error, (yaml.scanner.ScannerError, yaml.parser.ParserError))
    if not is_syntax:
        return ""
    last = error.problem_mark.line + 1
    first = error.context_mark.line + 1 if error.context_mark else last - 1
    near = [line for line in tabbed if first <= line <= last]
    return f"; line {near[-1]} {_TAB_ADVICE}" if near else ""


@functools.lru_cache(maxsize=None)  # A command reads its config file several times.
def _warn_of_mixed_indents(origin: str, line: int) -> None:
    """Warn of a file whose nesting may look different in an editor with another tab width."""
    log.warning("%s has tabs and spaces as indents: line %d %s", origin, line, _TAB_ADVICE)


def read(path: Path) -> Any:
    return parse(files.read_text(path), str(path))


def dump(data: Any) -> str:
    """Return `data` as YAML, and refuse data that `parse` could not read back."""
    try:
        text = yaml.dump(data, Dumper=_Dumper, sort_keys=False)
    except yaml.representer.RepresenterError as error:
        raise CaffePGError(f"{error.args[-1]!r} is not plain data that a run can save") from None
    parse(text, "the settings that would be saved")
    return text
