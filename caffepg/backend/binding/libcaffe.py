"""Calls Caffe from any version of Python, through the C functions of interface.cpp."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import types
import weakref
from ctypes import c_char_p, c_int, c_uint, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from caffepg.backend.install import compiler
from caffepg.errors import CaffePGError

# Each signature has the type of the result, and then the types of the arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "prepare": (None,),
    "schema": (c_void_p, ctypes.POINTER(c_int)),
    "layer_types": (c_char_p,),
    "set_random_seed": (None, c_uint),
    "net_new": (c_void_p, c_char_p),
    "net_delete": (None, c_void_p),
    "net_layer_name": (c_char_p, c_void_p, c_int),
    "net_param": (c_void_p, c_void_p, c_int, c_int),
    "net_blob": (c_void_p, c_void_p, c_char_p),
    "net_forward": (None,),  # It takes a pointer and two ints. `argtypes` would double its cost.
    "net_backward": (None,),
    "net_clear_param_diffs": (None, c_void_p),
    "net_share_with": (None, c_void_p, c_void_p),
    "blob_dim": (c_int, c_void_p, c_int),
    "blob_data": (c_void_p, c_void_p),
    "blob_diff": (c_void_p, c_void_p),
    "blob_set_data": (None, c_void_p, c_void_p),
    "solver_new": (c_void_p, c_char_p),
    "solver_delete": (None, c_void_p),
    "solver_net": (c_void_p, c_void_p),
    "solver_iteration": (c_int, c_void_p),
    "solver_step": (None, c_void_p),
    "solver_snapshot": (None, c_void_p),
    "solver_state": (c_void_p, c_void_p, ctypes.POINTER(ctypes.c_size_t)),
    "solver_restore": (None, c_void_p, c_char_p),
}


class Libcaffe:
    def __init__(self, home: Path) -> None:
        """Load the Caffe in `home`, which also has the libraries that it needs and a compiler."""
        self.home = home
        self._open(self.libcaffe())
        source = Path(__file__).with_name("interface.cpp")
        library = self._open(compiler.compiled(source, "the C interface", self.libcaffe(), home))
        self._c = types.SimpleNamespace()
        for name, (result, *arguments) in _SIGNATURES.items():
            function = library[f"caffepg_{name}"]
            function.restype = result
            if arguments:
                function.argtypes = arguments
            setattr(self._c, name, function)
        self._c.prepare()
        self.proto = self._messages()

    def _open(self, path: Path) -> ctypes.PyDLL:
        """Load a library whose calls keep the GIL, so that no thread is inside Caffe at a fork."""
        try:
            return ctypes.PyDLL(str(path))
        except OSError as error:
            if "GLIBCXX_" in str(error) or "CXXABI_" in str(error):
                raise CaffePGError(
                    f"this process has loaded a libstdc++ that is too old for Caffe ({error}). "
                    f"Start Python with LD_PRELOAD={self.home}/lib/libstdc++.so.6"
                ) from None
            raise CaffePGError(
                f"cannot load Caffe ({error}). If its files are damaged, delete {self.home}, and "
                "they are fetched again"
            ) from None

    def _messages(self) -> Any:
        """Make classes for this Python's protobuf from the copy of caffe.proto in libcaffe."""
        size = c_int()
        address = self._c.schema(ctypes.byref(size))
        schema = ctypes.string_at(address, size.value)
        classes = message_factory.GetMessages([FileDescriptorProto.FromString(schema)])
        names = {name.rpartition(".")[2]: message for name, message in classes.items()}
        return types.SimpleNamespace(**names, TRAIN=0, TEST=1)

    def libcaffe(self) -> Path:
        return self.home / "lib" / "libcaffe.so"

    def layer_types(self) -> list[str]:
        return self._c.layer_types().decode().split()

    def set_random_seed(self, seed: int) -> None:
        self._c.set_random_seed(seed)

    def set_data(self, blob: Any, array: np.ndarray) -> bool:
        self._c.blob_set_data(blob.address, array.ctypes.data)
        return True

    def net(self, path: str) -> _Net:
        address = self._c.net_new(os.fsencode(path))
        return _Net(self._c, address, _Owner(self._c.net_delete, address))

    def solver(self, path: str) -> _Solver:
        return _Solver(self._c, self._c.solver_new(os.fsencode(path)))


class _Owner:
    """Deletes a C++ object once no handle and no view refers to it."""

    def __init__(self, delete: Any, address: int) -> None:
        weakref.finalize(self, delete, address).atexit = False


class _Blob:
    def __init__(self, c: Any, address: int, owner: _Owner) -> None:
        self._c, self.address, self._owner = c, address, owner
        self.shape: list[int] = []
        while (dim := c.blob_dim(address, len(self.shape))) >= 0:
            self.shape.append(dim)

    @property
    def data(self) -> np.ndarray:
        return self._view(self._c.blob_data(self.address))

    @property
    def diff(self) -> np.ndarray:
        return self._view(self._c.blob_diff(self.address))

    def _view(self, address: int) -> np.ndarray:
        memory = types.SimpleNamespace(owner=self._owner)  # The array keeps this as its base.
        memory.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": "<f4",
            "shape": (math.prod(self.shape),),
        }
        return np.asarray(memory).reshape(self.shape)


class _Net:
    def __init__(self, c: Any, address: int, owner: _Owner) -> None:
        self._c, self.address, self._owner = c, address, owner
        self.forward = functools.partial(c.net_forward, c_void_p(address))
        self.backward = functools.partial(c.net_backward, c_void_p(address))
        self.clear_param_diffs = functools.partial(c.net_clear_param_diffs, address)
        for function in (self.forward, self.backward, self.clear_param_diffs):
            vars(function)["owner"] = owner  # The function may outlive this handle.
        self.layer_names: list[str] = []
        while (name := c.net_layer_name(address, len(self.layer_names))) is not None:
            self.layer_names.append(name.decode())

    def blob(self, name: str) -> _Blob:
        address = self._c.net_blob(self.address, name.encode())
        if address is None:
            raise KeyError(name)
        return _Blob(self._c, address, self._owner)

    def params(self, layer: int) -> list[Any]:
        blobs: list[_Blob] = []
        while address := self._c.net_param(self.address, layer, len(blobs)):
            blobs.append(_Blob(self._c, address, self._owner))
        return blobs

    def share_with(self, owner: _Net) -> None:
        self._c.net_share_with(self.address, owner.address)


class _Solver:
    def __init__(self, c: Any, address: int) -> None:
        self._c, self._address = c, address
        self.net = _Net(c, c.solver_net(address), _Owner(c.solver_delete, address))

    @property
    def iteration(self) -> int:
        return self._c.solver_iteration(self._address)

    def step(self) -> None:
        self._c.solver_step(self._address)

    def snapshot(self) -> None:
        self._c.solver_snapshot(self._address)

    def state(self) -> bytes:
        size = ctypes.c_size_t()
        address = self._c.solver_state(self._address, ctypes.byref(size))
        return ctypes.string_at(address, size.value)

    def restore(self, path: str) -> None:
        self._c.solver_restore(self._address, os.fsencode(path))
