"""The tuned path: compiling tuned/ for this CPU, and registering it with Caffe."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import Callable

from caffepg import process
from caffepg.backend.install import compiler
from caffepg.backend.runtime import caffe
from caffepg.backend.sandbox import isolated
from caffepg.errors import CaffePGError, log

_SOURCE = Path(__file__).with_name("library.cpp")
_SOLVERS = {"Adam": "TunedAdam", "RMSProp": "TunedRMSProp"}
# The CPU flags that each needs, the widest first.
_INSTRUCTION_SETS = {
    "AVX-512": ["avx512f", "avx512dq", "avx512vl", "avx2", "fma"],
    "AVX2": ["avx2", "fma"],
    "SSE2": ["sse2"],
}


def available() -> bool:
    return _library() is not None


def instruction_sets() -> list[str]:
    """Those that this CPU can run. The first is used."""
    found = set(Path("/proc/cpuinfo").read_text().split())
    names = [name for name, flags in _INSTRUCTION_SETS.items() if found.issuperset(flags)]
    if not names:
        raise CaffePGError("the tuned layers are for x86-64")
    return names


def compiler_flags() -> list[str]:
    return [f"-m{flag}" for flag in _INSTRUCTION_SETS[instruction_sets()[0]]]


def tuned_solver(kind: str) -> str | None:
    """The solver type that takes the place of this one, if there is one."""
    return _SOLVERS.get(kind) if available() else None


def newest_updater() -> Callable[[float], None]:
    """For the tuned solver that this thread made last: a function that applies the gradients in
    its net, at a factor of its learning rate, and clears them."""
    library = _library()
    assert library is not None
    return functools.partial(library.apply_update, library.newest_solver())


@functools.lru_cache(maxsize=None)
def _library() -> ctypes.PyDLL | None:
    with process.global_lock():  # Caffe aborts if two threads both register the layers.
        return _loaded()


@functools.lru_cache(maxsize=None)
def _loaded() -> ctypes.PyDLL | None:
    binding = caffe()
    try:
        what = f"the tuned layers for {instruction_sets()[0]}"
        path = compiler.compiled(_SOURCE, what, binding.libcaffe(), binding.home, compiler_flags())
        isolated(lambda _: bool(_registered(path)), str(path))
        return _registered(path)
    except (OSError, CaffePGError) as error:
        log.warning("using stock layers, which are slower (fast=False hides this): %s", error)
        return None


def _registered(path: Path) -> ctypes.PyDLL:
    library = ctypes.PyDLL(str(path))
    library.newest_solver.restype = ctypes.c_void_p
    library.apply_update.argtypes = [ctypes.c_void_p, ctypes.c_float]
    library.register_with_caffe()
    if "TunedTanH" not in caffe().layer_types():
        raise CaffePGError("this Caffe does not share its layer registry with other libraries")
    return library
