"""Writes the files that a command produces, and knows which files in a folder are ours.

A file is ours while it has the checksum that the folder's record has for it. Any other file is the
user's work, and is never replaced or deleted. A path that the user has named needs no such care,
and a run's checkpoints are the record of its own files.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Iterable, Mapping

from caffepg import files
from caffepg.errors import log

RECORD = ".caffepg.json"
FORMAT_VERSION = 1


def write(folder: Path, contents: Mapping[str, bytes], outdated: Iterable[str] = ()) -> list[Path]:
    """Write `contents` into `folder` by name, remove the files `outdated`, and return the paths."""
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        earlier = _recorded(folder)
        written = {name: _checksum(data) for name, data in contents.items()}
        removed = [name for name in outdated if name not in contents]
        kept = {name: checksum for name, checksum in earlier.items() if name not in removed}
        record = json.dumps({"format_version": FORMAT_VERSION, "files": {**kept, **written}})
        # All files are drafted first, so that a full disk leaves the earlier ones whole.
        with tempfile.TemporaryDirectory(prefix=".drafts-", dir=folder) as drafts:
            for name, data in {**contents, RECORD: record.encode()}.items():
                files.write_synced(Path(drafts, name), data)
            for name in (*removed, *contents):
                path = folder / name
                if not os.path.lexists(path):
                    continue
                if not _has_checksum(path, (earlier.get(name), written.get(name))):
                    keep(path)
                elif name in removed:
                    path.unlink()
                    log.warning("removed %s, which was part of an earlier export", path)
            for name in (*contents, RECORD):
                Path(drafts, name).replace(folder / name)
    return [folder / name for name in contents]


def keep(path: Path) -> None:
    """Move a file that may hold the user's work out of the way, and say so."""
    aside = files.set_aside(path, "edited")
    log.warning("%s may hold your own work, so it is kept as %s", path, aside)


def _recorded(folder: Path) -> dict[str, str]:
    """Return the checksum of each of our files. Without a readable record, no file is ours."""
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError):
        return dict(json.loads((folder / RECORD).read_bytes())["files"])
    return {}


def _has_checksum(path: Path, checksums: tuple[str | None, ...]) -> bool:
    return path.is_file() and _checksum(path.read_bytes()) in checksums


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
