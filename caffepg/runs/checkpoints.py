"""Reads and writes checkpoints. Each is a folder with SHA-256 sums that appears atomically."""

from __future__ import annotations

import hashlib
import io
import json
import shutil
from pathlib import Path
from typing import Any, Mapping, NamedTuple

import numpy as np

from caffepg import files
from caffepg.errors import CaffePGError, log

KEEP = 3
_SUMS = "checksums.json"


class Checkpoint(NamedTuple):
    """A checkpoint's folder, and the verified contents of its files by name."""

    path: Path
    files: dict[str, bytes]

    @property
    def source(self) -> Path:
        """The folder that holds the run's copies of the user's files."""
        return self.path.parent.parent / "source"

    def under(self, prefix: str) -> dict[str, bytes]:
        """Return the files whose names start with `prefix`, named without the prefix."""
        return {n[len(prefix) :]: data for n, data in self.files.items() if n.startswith(prefix)}


def save(folder: Path, step: int, contents: Mapping[str, bytes]) -> None:
    """Write a checkpoint into `folder`, and delete all but the newest `KEEP` checkpoints."""
    draft, final = folder / "draft", folder / f"{step:012d}"
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
    with files.writing(final):
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir(parents=True)
            for name, data in {**contents, _SUMS: json.dumps(sums, indent=1).encode()}.items():
                files.write_synced(draft / name, data)
            files.sync_folder(draft)
            draft.rename(final)
            files.sync_folder(folder)
            for old in _newest_first(folder)[KEEP:]:
                old.rename(draft)  # A reader must never see a half-deleted checkpoint.
                shutil.rmtree(draft)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def latest(folder: Path) -> Checkpoint:
    """Return the newest intact checkpoint, and warn of each newer one that is damaged."""
    damage = []
    for path in _newest_first(folder):
        try:
            return Checkpoint(path, _verified(path))
        except (OSError, ValueError, TypeError, AttributeError) as error:
            damage.append(f"the checkpoint {path} is damaged ({error})")
            log.warning("%s; trying the one before it", damage[-1])
    raise CaffePGError("; ".join([f"{folder.parent} has no whole checkpoint", *damage]))


def set_aside_after(kept: Path) -> None:
    """Rename the damaged checkpoints after `kept`, because training will reuse their names."""
    for path in _newest_first(kept.parent):
        if path.name > kept.name:
            aside = path.with_suffix(".damaged")
            with files.writing(aside):
                shutil.rmtree(aside, ignore_errors=True)
                path.rename(aside)


def _newest_first(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("*") if path.name.isdigit()), reverse=True)


def _verified(path: Path) -> dict[str, bytes]:
    """Return a checkpoint's files, or raise an error if one does not match its checksum."""
    try:
        sums = dict(json.loads((path / _SUMS).read_bytes()))
    except (ValueError, TypeError):
        raise ValueError(f"{_SUMS} cannot be read") from None
    if "state.json" not in sums:
        raise ValueError(f"{_SUMS} is incomplete")
    contents = {name: (path / Path(name).name).read_bytes() for name in sums}
    for name, data in contents.items():
        if hashlib.sha256(data).hexdigest() != sums[name]:
            raise ValueError(f"{name} does not match its checksum")
    return contents


def pack(state: Any) -> dict[str, bytes]:
    """Encode nested data as state.json, with its arrays and bytes in state.npz, without pickle."""
    arrays: dict[str, np.ndarray] = {}

    def refer(value: Any) -> dict[str, str]:
        key, raw = str(len(arrays)), isinstance(value, bytes)
        arrays[key] = np.frombuffer(value, np.uint8) if raw else value
        return {"$bytes" if raw else "$array": key}

    text, archive = json.dumps(state, default=refer), io.BytesIO()
    np.savez(archive, **arrays)
    return {"state.json": text.encode(), "state.npz": archive.getvalue()}


def unpack(contents: Mapping[str, bytes]) -> Any:
    """Return the data that `pack` has encoded."""
    arrays = np.load(io.BytesIO(contents["state.npz"]), allow_pickle=False)

    def resolve(node: dict[str, Any]) -> Any:
        if "$bytes" in node:
            return arrays[node["$bytes"]].tobytes()
        return arrays[node["$array"]] if "$array" in node else node

    return json.loads(contents["state.json"], object_hook=resolve)
