"""Writes an export's folder, which holds one policy and may hold the user's own files too."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path
from typing import Mapping

from caffepg import files
from caffepg.errors import CaffePGError, log

# Each file that an export can have, and a pattern that every release has written into that file.
_SIGNATURES = {
    "deploy.prototxt": rb'"pg/reshape|name: "action"\n  type: "Reshape"\n',
    "deploy.caffemodel": rb"pg/reshape|\n\x06action\x12\x07Reshape",
    "manifest.json": b'"wrappers_not_inside"',
    "policy.onnx": rb"caffepg\.manifest",
    "policy.h": rb"\A/\* Written by `caffepg export`",
    "policy.c": rb"\A/\* Written by `caffepg export`",
}


def write(out: Path, contents: Mapping[str, bytes]) -> list[Path]:
    """Put the files `contents` in the place of any earlier export in `out`, and return their paths.

    A file that no export has made is neither replaced nor removed.
    """
    with files.writing(out):
        present = [name for name in _SIGNATURES if os.path.lexists(out / name)]
        earlier = [name for name in present if _is_exported(out / name)]
        for name in present:
            if name in contents and name not in earlier:
                raise CaffePGError(
                    f"{out / name} is not from an earlier export, so nothing was written. Move "
                    "that file, or export into another folder"
                )
        out.mkdir(parents=True, exist_ok=True)
        # All files are drafted first, so that a full disk leaves the earlier export whole.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out) as drafts:
            for name, data in contents.items():
                files.write_synced(Path(drafts, name), data)
            for name in earlier:
                (out / name).unlink()
                if name not in contents:
                    log.warning("removed %s, which was part of an earlier export", out / name)
            for name in contents:
                Path(drafts, name).replace(out / name)
    return [out / name for name in contents]


def _is_exported(path: Path) -> bool:
    return path.is_file() and bool(re.search(_SIGNATURES[path.name], path.read_bytes()))
