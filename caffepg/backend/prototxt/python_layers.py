"""Imports the modules of users' Python layers.

Caffe imports a layer's module by name, and Python keeps only one module for each name. Two nets may
each have a different module of the same name beside them. So while a net is in memory, the name of
such a module ends in a hash of its source.
"""

from __future__ import annotations

import hashlib
import importlib.abc
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

from caffepg import files, limits, trust
from caffepg.backend.prototxt.graph import Graph

_SUFFIX = re.compile(r"__[0-9a-f]{16}$")


class _Sources(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports each module from the text that it had when its net was read."""

    def __init__(self) -> None:
        self.by_name: dict[str, tuple[Path, bytes]] = {}

    def find_spec(self, name: str, *_: Any) -> Any:
        return importlib.util.spec_from_loader(name, self) if name in self.by_name else None

    def exec_module(self, module: Any) -> None:
        path, text = self.by_name[module.__name__]
        module.__file__ = str(path)
        exec(compile(text, str(path), "exec"), vars(module))


_sources = _Sources()


def take_modules_from(folder: Path, graph: Graph) -> None:
    """Make the Python layers of `graph` use the modules in `folder`, where such files exist."""
    for layer in graph.layers:
        name = layer.python_param.module
        path = folder / f"{name}.py"
        if layer.type != "Python":
            continue
        if not (name.isidentifier() and path.is_file()):
            trust.check_import(name)
        else:
            text = files.read_bytes(path, limits.MODEL_BYTES)
            if not _is_imported(name, text):
                trust.check_file(path, text)
                own_name = f"{name}__{hashlib.sha256(text).hexdigest()[:16]}"
                _sources.by_name[own_name] = (path.resolve(), text)
                layer.python_param.module = own_name
                if _sources not in sys.meta_path:
                    sys.meta_path.append(_sources)


def _is_imported(name: str, text: bytes) -> bool:
    """Return whether the program has imported this very module, and so may have configured it."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return file is not None and Path(file).is_file() and Path(file).read_bytes() == text


def as_written(graph: Graph) -> Graph:
    """Return a copy whose modules have their original names, to be written to a file."""
    graph = graph.copy()
    for layer in graph.layers:
        if layer.python_param.module in _sources.by_name:
            layer.python_param.module = _SUFFIX.sub("", layer.python_param.module)
    return graph
