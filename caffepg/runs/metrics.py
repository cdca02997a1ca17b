"""Reads and writes metrics.csv, which has a row for each update and a column for each metric.

A cell is empty if the update did not report that metric.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import Any, Mapping

from caffepg import files, own_files
from caffepg.errors import CaffePGError
from caffepg.estimators.checks import is_scalar
from caffepg.runs.directory import RunWriter

_NAME = re.compile(r'(?!time/)[^,"\x00-\x1f\x85\u2028\u2029\ud800-\udfff]+')
_is_name = functools.lru_cache(maxsize=1024)(_NAME.fullmatch)


class MetricsFile:
    """Appends rows to a run's metrics.csv.

    Opening the file drops the rows after `last_step`, and any row that was only partly written.
    A file that another program has saved in its own way is kept under another name.
    """

    def __init__(self, writer: RunWriter, last_step: int) -> None:
        self._writer = writer
        path = self._path
        header, *rows = _whole_lines(path.read_bytes() if path.exists() else b"") or [""]
        self._columns = _names(header) if header.split(",")[0] == "time/total_timesteps" else []
        steps = [row.partition(",")[0] for row in rows]
        if header and not (self._columns and all(n.isdecimal() for n in steps)):
            own_files.keep(path)
        kept = [row for row, n in zip(rows, steps) if n.isdecimal() and int(n) <= last_step]
        self._rewrite(kept if self._columns else [])

    @property
    def _path(self) -> Path:
        return self._writer.path / "metrics.csv"

    def _rewrite(self, rows: list[str]) -> None:
        lines = [",".join(map(files.to_cell, self._columns)), *rows] if self._columns else []
        files.write_atomic(self._path, "".join(f"{line}\n" for line in lines))
        self._file = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        self._known = set(self._columns)

    def add(self, metrics: Mapping[str, float]) -> None:
        """Append a row, with a column for each new key. The first key is time/total_timesteps."""
        if not self._known.issuperset(metrics):
            new = [key for key in metrics if key not in self._known]
            rows = _whole_lines(self._path.read_bytes())[1:]
            self._columns += new
            stale = self._file
            self._rewrite([row + "," * len(new) for row in rows])
            os.close(stale)
        line = (",".join([str(metrics.get(key, "")) for key in self._columns]) + "\n").encode()
        written = 0
        try:
            while written < len(line):
                written += os.write(self._file, line[written:])
        except OSError as error:
            with contextlib.suppress(OSError):
                os.ftruncate(self._file, os.fstat(self._file).st_size - written)
            raise CaffePGError(f"cannot write {self._path}: {error.strerror}") from None

    def sync(self) -> None:
        with files.writing(self._path):
            os.fsync(self._file)

    def close(self) -> None:
        os.close(self._file)


def problem_with(name: Any, value: Any) -> str | None:
    """Return why the file cannot hold a metric from a user's code, or None if it can."""
    if not (isinstance(name, str) and _is_name(name)):
        return (
            f"{name!r} cannot name a metric. Use one line of text, without commas or quotes, that "
            "does not start with time/"
        )
    if not (type(value) is float or is_scalar(value)):
        return f"the metric {name} must be a number, not {value!r:.80}"
    return None


def parse(data: bytes, origin: Path) -> list[dict[str, float]]:
    """Return a dict for each complete row, without the empty cells."""
    header, *lines = _whole_lines(data) or [""]
    names, rows = _names(header), (line.split(",") for line in lines)
    try:
        return [{key: _number(cell) for key, cell in zip(names, row) if cell} for row in rows]
    except ValueError as error:
        raise CaffePGError(f"{origin} is damaged: {error}") from None


def _names(header: str) -> list[str]:
    return [files.from_cell(cell) for cell in header.split(",")]


def _whole_lines(data: bytes) -> list[str]:
    return data[: data.rfind(b"\n") + 1].decode("utf-8-sig", "replace").splitlines()


def _number(cell: str) -> float:
    return int(cell) if cell.isdigit() else float(cell)
