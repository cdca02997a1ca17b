"""Importing Caffe, and handing it files."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import tempfile
import types
import warnings
from pathlib import Path
from typing import Any, Iterator

from caffepg import files
from caffepg.errors import CaffePGError


@functools.lru_cache(maxsize=None)
def caffe() -> Any:
    """pycaffe, with its log silent unless GLOG_minloglevel says otherwise."""
    os.environ.setdefault("GLOG_minloglevel", "2")  # read once, at the import
    if "caffe" not in sys.modules:
        sys.modules["caffe.io"] = _deferred("caffe.io")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = importlib.import_module("caffe")
            importlib.import_module("caffe.proto.caffe_pb2")
    except ImportError as error:
        sys.modules.pop("caffe.io", None)
        raise CaffePGError(
            f"cannot import pycaffe ({error}). Run your command through scripts/run in a caffepg "
            "checkout, which installs it from conda-forge, or put the python folder of a Caffe "
            "1.0 build on PYTHONPATH"
        ) from None
    module.set_mode_cpu()
    return module


def proto() -> Any:
    """Caffe's protobuf messages."""
    return caffe().proto.caffe_pb2


def _deferred(name: str) -> types.ModuleType:
    """A module that is imported when first used: caffe.io loads scikit-image, for 0.6 s."""

    def attribute(key: str) -> Any:
        if key.startswith("__"):
            raise AttributeError(key)
        if sys.modules.get(name) is module:
            del sys.modules[name]
        return getattr(importlib.import_module(name), key)

    module = types.ModuleType(name)
    module.__dict__["__getattr__"] = attribute
    return module


@contextlib.contextmanager
def as_file(data: str | bytes) -> Iterator[str]:
    """A path that holds `data` for a moment. pycaffe reads only files, and only `str` paths."""
    with files.writing(Path(tempfile.tempdir or "a temporary file")):
        file = tempfile.NamedTemporaryFile(prefix="caffepg-")  # noqa: SIM115
        file.write(data.encode() if isinstance(data, str) else data)
        file.flush()
    with file:
        yield file.name


def find_modules_in(folder: Path) -> None:
    """Let Caffe import Python layers from `folder`, after every other place."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
