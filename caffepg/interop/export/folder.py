"""Writes an export's folder, which holds one policy and may hold the user's own files too."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Mapping

from caffepg import files, own_files
from caffepg.errors import CaffePGError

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

    A file that has never been an export's is the user's, and is not even moved.
    """
    with files.writing(out):
        present = [name for name in _SIGNATURES if os.path.lexists(out / name)]
        earlier = [name for name in present if _is_exported(out / name)]
    for name in present:
        if name in contents and name not in earlier:
            raise CaffePGError(
                f"{out / name} is not from an earlier export, so nothing was written. Move that "
                "file, or export into another folder"
            )
    return own_files.write(out, contents, outdated=earlier)


def _is_exported(path: Path) -> bool:
    return path.is_file() and bool(re.search(_SIGNATURES[path.name], path.read_bytes()))
