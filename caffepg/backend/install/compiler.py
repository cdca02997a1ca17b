"""Compiles caffepg's C++ against a libcaffe, and keeps the result for later processes."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Sequence

from caffepg import files
from caffepg.backend.install import cache
from caffepg.errors import CaffePGError, log

_BACKEND = Path(__file__).resolve().parent.parent
_FLAGS = ["-std=c++17", "-O3", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]
_FLAGS += ["-shared", "-fPIC", "-pthread", "-DCPU_ONLY", "-DNDEBUG", "-w"]


def compiled(
    source: Path, what: str, libcaffe: Path, home: Path, flags: Sequence[str] = ()
) -> Path:
    """Return the path of the library that `source` compiles to. `what` names it in a notice.

    The library is kept in `home`, so that it is deleted together with that Caffe. If `home` cannot
    be written to, it is kept in the user's cache.
    """
    texts = [path.read_bytes() for path in sorted(_BACKEND.glob("*/*.?pp"))]
    flags = [*_FLAGS, *flags]
    # The folders of headers differ in each venv, so another flag has to name their versions.
    key = repr(
        (
            texts,
            [flag for flag in flags if not flag.startswith(("-I", "-idirafter"))],
            libcaffe,
            libcaffe.stat().st_size,
        )
    )
    name = f"{source.stem}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    at_home, in_cache = home / "var" / "caffepg" / name, cache.root() / name
    for path in (at_home, in_cache):
        if path.is_file():
            return path
    path = at_home if os.access(home, os.W_OK) else in_cache
    with cache.locked(path.parent), files.writing(path):
        if not path.is_file():  # Another process may have compiled it in the meantime.
            log.info("compiling %s (once)", what)
            _compile(source, flags, libcaffe, path)
    return path


def _compile(source: Path, flags: list[str], libcaffe: Path, target: Path) -> None:
    prefix = libcaffe.parent.parent
    names = [*map(str, prefix.glob("bin/*-linux-gnu-g++")), os.environ.get("CXX", "g++")]
    compiler = next(filter(shutil.which, names), None)
    if compiler is None:
        raise CaffePGError("found no C++ compiler")
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        # The second folder is where a build from source keeps its headers.
        includes = [f"-I{prefix / 'include'}", f"-I{prefix.parent / 'include'}"]
        command = [compiler, *flags, *includes, str(source), str(libcaffe), "-o", str(draft)]
        if compiler != names[-1]:
            # conda's specs file adds the run path without quotes, which fails if the path has a
            # space. GCC's built-in specs take its place, and the run path is given here. An empty
            # file would not do, because the library could then not catch its own exceptions.
            specs = subprocess.run([compiler, "-dumpspecs"], capture_output=True).stdout
            Path(folder, "specs").write_bytes(specs)
            command += [f"-B{folder}", "-Xlinker", f"-rpath={libcaffe.parent}"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            raise CaffePGError(f"{compiler} failed: {(errors or [result.stderr])[0][:300]}")
        draft.replace(target)
