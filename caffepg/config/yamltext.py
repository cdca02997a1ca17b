"""YAML for settings: plain data only, with numbers read the way people mean them.

A YAML 1.2 parser would read the numbers so too, but it would change what saved files mean: there,
`no` is text and `08` is a number.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from caffepg import limits
from caffepg.errors import CaffePGError

_EXPONENT = re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")  # a string in YAML 1.1


def _fault(problem: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


class _Loader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.depth > limits.NESTING:
            raise _fault(f"nesting is deeper than the limit of {limits.NESTING}", self.peek_event())
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise _fault(f"{key.value!r} is set twice", key)
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        return node

    def compose_document(self) -> Any:
        """A few lines of aliases can expand to gigabytes, or hold themselves."""
        root = super().compose_document()
        waiting, count = [(root, 0)], 0
        while waiting:
            (node, depth), count = waiting.pop(), count + 1
            if count > limits.TEXT_BYTES or depth > limits.NESTING:
                raise _fault("its aliases (*name) expand past the limits of a file", node)
            if isinstance(node, yaml.MappingNode):
                waiting += [(part, depth + 1) for pair in node.value for part in pair]
            elif isinstance(node, yaml.SequenceNode):
                waiting += [(part, depth + 1) for part in node.value]
        return root

    def construct_decimal(self, node: Any) -> Any:
        """010 is ten, not octal, and 1:30 is text, not ninety."""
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
_Dumper.add_representer(tuple, lambda dumper, data: dumper.represent_sequence("!tuple", data, True))
_Dumper.add_multi_representer(Path, lambda dumper, path: dumper.represent_str(str(path)))


def parse(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise CaffePGError(f"{origin}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise CaffePGError(f"{origin} is not valid YAML: {error}") from None


def dump(data: Any) -> str:
    try:
        return yaml.dump(data, Dumper=_Dumper, sort_keys=False)
    except yaml.representer.RepresenterError as error:
        raise CaffePGError(f"{error.args[-1]!r} is not plain data that a run can save") from None
