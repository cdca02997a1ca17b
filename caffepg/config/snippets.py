"""The Python in a file of the Zoo's, such as "dict(net_arch=[64], activation_fn=nn.ReLU)". It is
parsed, and never run."""

from __future__ import annotations

import ast
from typing import Any

from caffepg.errors import CaffePGError


def parse(text: str) -> Any:
    """Plain data, in which a name such as nn.ReLU is its last word, as text."""
    try:
        return _data(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        shown = " ".join(text.split())[:120]
        raise CaffePGError(f"{shown!r} is more than dicts, lists, numbers and names") from None


def _data(node: Any) -> Any:
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "dict" and not node.args:
        if not all(keyword.arg for keyword in node.keywords):
            raise ValueError("**")
        return {keyword.arg: _data(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Dict):
        return dict(zip(map(_data, node.keys), map(_data, node.values)))
    if isinstance(node, (ast.List, ast.Tuple)):
        return [_data(item) for item in node.elts]
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and isinstance(node.value, (ast.Name, ast.Attribute)):
        _data(node.value)
        return node.attr
    return ast.literal_eval(node)
