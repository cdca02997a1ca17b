"""Converts and checks the options of one source, and tells users' files from shipped ones."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Mapping

from caffepg.backend.prototxt import spec
from caffepg.config import kinds, options, sb3_names
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError

_SHIPPED_KINDS = {"net": "nets", "critic_net": "nets", "solver": "solvers"}


def is_own_file(name: str, value: Any) -> bool:
    """Return whether a value of the File option `name` is a path, not a shipped file's name."""
    if name == "demos" and is_minari_id(value):
        return False
    kind = _SHIPPED_KINDS.get(name)
    return value is not None and not (kind and value in spec.shipped(kind))


def is_minari_id(value: Any) -> bool:
    """Return whether a value looks like the id of a Minari dataset, and is no path that exists."""
    return bool(re.fullmatch(r"[\w/-]+-v\d+", str(value))) and not os.path.exists(value)


def own_files(settings: AgentSettings) -> dict[str, Any]:
    """Return the options whose values are paths of the user's files."""
    declared = options.declared(type(settings))
    paths = {name: getattr(settings, name) for name in declared if is_path(declared[name])}
    return {name: value for name, value in paths.items() if is_own_file(name, value)}


def is_path(option: options.Option) -> bool:
    return option.kind in (kinds.FILE, kinds.PATH)


def converted(kind: type, given: Mapping[str, Any], base: Path = Path()) -> dict[str, Any]:
    """Convert and check each given option. Relative paths are taken to start from `base`."""
    declared, values = options.declared(kind), {}
    for name, value in given.items():
        if name not in declared:
            raise CaffePGError(sb3_names.unknown_option(name, declared))
        value = declared[name].convert(value)
        if is_path(declared[name]) and is_own_file(name, value):
            path = str(base / os.path.expanduser(value))
            # A file in the working directory must not be taken for a shipped file of that name.
            if is_own_file(name, path):
                value = declared[name].convert(path)
        values[name] = value
    return values
