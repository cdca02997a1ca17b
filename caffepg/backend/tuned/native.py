"""Compiles the C++ in this folder, and makes its layers, solvers and kernels available."""

from __future__ import annotations

import ctypes
import functools
import sys
import sysconfig
from pathlib import Path
from typing import Any, Callable

import numpy as np

from caffepg import kernels, process
from caffepg.backend.install import compiler
from caffepg.backend.runtime import caffe
from caffepg.backend.sandbox import isolated
from caffepg.errors import CaffePGError, log

_SOLVERS = {"Adam": "TunedAdam", "RMSProp": "TunedRMSProp"}
# These are the CPU flags that each instruction set needs. The widest set comes first.
_INSTRUCTION_SETS = {
    "AVX-512": ["avx512f", "avx512dq", "avx512vl", "avx2", "fma"],
    "AVX2": ["avx2", "fma"],
    "SSE2": ["sse2"],
}


def available() -> bool:
    """Load the tuned path if that has not been tried, and return whether it has loaded."""
    return _library() is not None


def instruction_sets() -> list[str]:
    """Return the instruction sets that this CPU can run. The layers use the first of them."""
    found = set(Path("/proc/cpuinfo").read_text().split())
    names = [name for name, flags in _INSTRUCTION_SETS.items() if found.issuperset(flags)]
    if not names:
        raise CaffePGError("the tuned layers are for x86-64")
    return names


def _flags() -> list[str]:
    return [f"-m{flag}" for flag in _INSTRUCTION_SETS[instruction_sets()[0]]]


def compiled_layers(home: Path) -> Path:
    """Return the library with the layers and the solvers, which is compiled once into `home`."""
    name = instruction_sets()[0]
    source = Path(__file__).with_name("library.cpp")
    return compiler.compiled(
        source, f"the tuned layers for {name}", caffe().libcaffe(), home, _flags()
    )


def compiled_kernels(home: Path) -> Path:
    """Return the library with the kernels, which is compiled once for each Python and numpy."""
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").is_file():
        raise CaffePGError(f"{headers} has no Python.h, which Debian's python3-dev brings")
    # Debian keeps one of Python's headers under the parent folder. The versions only name the file.
    flags = [f"-I{headers}", f"-I{np.get_include()}", f"-idirafter{headers.parent}"]
    flags += [*_flags(), "-ffp-contract=off", f"-DFOR_NUMPY={np.__version__}"]
    flags.append(f"-DFOR_PYTHON={sys.hexversion}{sys.abiflags}")
    source = Path(__file__).with_name("kernels.cpp")
    return compiler.compiled(source, "the array kernels", caffe().libcaffe(), home, flags)


def tuned_solver(kind: str) -> str | None:
    """Return the solver type that takes the place of the stock type `kind`, if there is one."""
    return _SOLVERS.get(kind) if available() else None


def newest_updater() -> Callable[[float], None]:
    """Return the update of the tuned solver that this thread has made last.

    The function applies the gradients in the solver's net, at a given factor of the solver's
    learning rate, and clears them.
    """
    library = _library()
    assert library is not None
    return functools.partial(library.apply_update, library.newest_solver())


@functools.lru_cache(maxsize=None)
def _library() -> ctypes.PyDLL | None:
    with process.global_lock():  # Caffe aborts if two threads both register the layers.
        return _loaded()


@functools.lru_cache(maxsize=None)
def _loaded() -> ctypes.PyDLL | None:
    home = caffe().home
    try:
        path = compiled_layers(home)
        isolated(lambda _: bool(_registered(path)), str(path))
        library = _registered(path)
    except (OSError, CaffePGError) as error:
        log.warning("using stock layers, which are slower (fast=False hides this): %s", error)
        return None
    found = _kernels()
    if isinstance(found, Exception):
        log.warning("using numpy around each pass, which is slower for small nets: %s", found)
    return library


def replay_compiler() -> Callable[[Any], Callable[..., Any]]:
    """Return the function that turns the steps of a recording into its replay."""
    with process.global_lock():
        found = _kernels()
    if isinstance(found, Exception):
        raise CaffePGError(str(found))
    return found.compile_replay


@functools.lru_cache(maxsize=None)
def _kernels() -> ctypes.PyDLL | Exception:
    """Put the C++ kernels in place, and return their library or the reason why there is none."""
    try:
        library = ctypes.PyDLL(str(compiled_kernels(caffe().home)))
        library.replace_kernels(ctypes.py_object(kernels))
    except (OSError, ImportError, CaffePGError) as error:
        return error
    library.compile_replay.argtypes = [ctypes.py_object]
    library.compile_replay.restype = ctypes.py_object
    return library


def _registered(path: Path) -> ctypes.PyDLL:
    library = ctypes.PyDLL(str(path))
    library.newest_solver.restype = ctypes.c_void_p
    library.apply_update.argtypes = [ctypes.c_void_p, ctypes.c_float]
    library.register_with_caffe()
    if "TunedTanH" not in caffe().layer_types():
        raise CaffePGError("this Caffe does not share its layer registry with other libraries")
    return library
