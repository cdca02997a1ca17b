"""Reads and writes checkpoints. Each is a folder with SHA-256 sums that appears atomically."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import io
import json
import os
import shutil
from pathlib import Path
from typing import Any, Iterable, Mapping, NamedTuple

import numpy as np

from caffepg import files
from caffepg.data.large_array import LargeArray, StoredArray
from caffepg.errors import CaffePGError, log

KEEP = 3
_SUMS = "checksums.json"
# The columns of a large replay buffer have files of their own, which only a resume reads.
_LARGE, _LARGE_BYTES = "replay.", 2**20
_MODEL = ("net.prototxt", "model.caffemodel", "model.json")
_REQUIRED = {"config.yaml", "state.json", "state.npz", *_MODEL}
_OPTIONAL = (
    "solver.prototxt",
    "solver.solverstate",
    "replay.*.bin",
    *(f"best.{x}" for x in _MODEL),
)
_DAMAGE = (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError)


class Checkpoint(NamedTuple):
    """A checkpoint's folder, and the verified contents of its files by name."""

    path: Path
    files: dict[str, Any]  # The values are bytes, or StoredArrays for a replay buffer's files.

    @property
    def source(self) -> Path:
        """The folder that holds the run's copies of the user's files."""
        return self.path.parent.parent / "source"

    def in_memory(self) -> Checkpoint:
        """Return the checkpoint with all of its files read, for a rank that cannot reach them."""
        large = {n: x for n, x in self.files.items() if isinstance(x, StoredArray)}
        read = {name: np.fromfile(stored.path, np.uint8) for name, stored in large.items()}
        return Checkpoint(self.path, {**self.files, **read})

    def under(self, prefix: str) -> dict[str, bytes]:
        """Return the files whose names start with `prefix`, named without the prefix."""
        return {n[len(prefix) :]: data for n, data in self.files.items() if n.startswith(prefix)}


def save(folder: Path, step: int, contents: Mapping[str, bytes | LargeArray]) -> None:
    """Write a checkpoint into `folder`, and delete all but the newest `KEEP` checkpoints."""
    draft, final = folder / "draft", folder / f"{step:012d}"
    parts = {name: x.parts if isinstance(x, LargeArray) else [x] for name, x in contents.items()}
    sums = {name: _checksum(own) for name, own in parts.items()}
    with files.writing(final):
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir(parents=True)
            for name, own in {**parts, _SUMS: [json.dumps(sums, indent=1).encode()]}.items():
                files.write_synced(draft / name, *own)
            files.sync_folder(draft)
            draft.rename(final)
            files.sync_folder(folder)
            for old in _newest_first(folder)[KEEP:]:
                if set(os.listdir(old)) <= {_SUMS, *_sums_if_readable(old)}:
                    old.rename(draft)  # A reader must never see a half-deleted checkpoint.
                    shutil.rmtree(draft)
                else:
                    aside = files.set_aside(old, "kept")
                    log.warning("an old checkpoint may hold your files, so it stays as %s", aside)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def latest(folder: Path, to_resume: bool = False) -> Checkpoint:
    """Return the newest intact checkpoint, and warn of each newer one that is damaged.

    The files of a large replay buffer are read and checked only with `to_resume`.

    Only missing or wrong contents count as damage. Any other failure, such as too little memory,
    says nothing about the checkpoint, and falling back would discard the training since the last.

    Raises:
        CaffePGError: No checkpoint is intact, or this process cannot read one.
    """
    damage = []
    for path in _newest_first(folder):
        try:
            return Checkpoint(path, _verified(path, to_resume))
        except _DAMAGE as error:
            damage.append(f"the checkpoint {path} is damaged ({error})")
            log.warning("%s; trying the one before it", damage[-1])
        except (OSError, MemoryError) as error:
            cause = getattr(error, "strerror", None) or os.strerror(errno.ENOMEM)
            raise CaffePGError(f"cannot read {path}: {cause}. The run is unchanged") from None
    raise CaffePGError("; ".join([f"{folder.parent} has no intact checkpoint", *damage]))


def set_aside_after(kept: Path) -> None:
    """Rename the damaged checkpoints after `kept`, because training will reuse their names."""
    for path in _newest_first(kept.parent):
        if path.name > kept.name:
            files.set_aside(path, "damaged")


def with_copy(folder: Path, name: str, data: bytes) -> Path | None:
    """Return the newest checkpoint in `folder`, damaged or not, saved with `data` as `name`."""
    wanted = _checksum([data])
    paths = sorted(folder.glob("*"), reverse=True)
    return next((path for path in paths if _sums_if_readable(path).get(name) == wanted), None)


def _newest_first(folder: Path) -> list[Path]:
    """Return the checkpoints in `folder`, without the copies that a user has named otherwise."""
    return sorted(folder.glob("[0-9]" * 12), reverse=True)


def _sums(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads((path / _SUMS).read_bytes()).items())
    except (ValueError, AttributeError):
        raise ValueError(f"{_SUMS} cannot be read") from None


def _sums_if_readable(path: Path) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError):
        return _sums(path)
    return {}


def _checksum(parts: Iterable[Any]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part)
    return total.hexdigest()


def _verified(path: Path, with_large: bool) -> dict[str, Any]:
    """Return a checkpoint's files, or raise an error if one does not match its checksum."""
    sums = _sums(path)
    if not sums.keys() >= _REQUIRED or any(x.name not in sums for x in _optional_files(path)):
        raise ValueError(f"{_SUMS} is incomplete")
    contents: dict[str, Any] = {}
    for name in sums:
        file = path / Path(name).name
        if not name.startswith(_LARGE):
            contents[name] = file.read_bytes()
            checksum = _checksum([contents[name]])
        elif with_large:
            contents[name] = StoredArray(file.absolute())
            with open(file, "rb") as stream:
                checksum = _checksum(iter(functools.partial(stream.read, _LARGE_BYTES), b""))
        else:
            continue
        if checksum != sums[name]:
            raise ValueError(f"{name} does not match its checksum")
    return contents


def _optional_files(path: Path) -> list[Path]:
    """Return those of a checkpoint's own files that only some checkpoints have."""
    return [file for pattern in _OPTIONAL for file in path.glob(pattern)]


def pack(state: Any) -> dict[str, Any]:
    """Encode nested data as state.json, with its arrays and bytes in state.npz, without pickle."""
    arrays: dict[str, np.ndarray] = {}
    large: dict[str, LargeArray] = {}
    keys: dict[int, str] = {}  # An array that occurs several times is stored once.

    def refer(value: Any) -> dict[str, Any]:
        if isinstance(value, LargeArray) and value.nbytes >= _LARGE_BYTES:
            name = f"{_LARGE}{len(large)}.bin"
            large[name] = value
            return {"$file": name, "dtype": value.dtype, "shape": value.shape}
        key, raw = keys.setdefault(id(value), str(len(arrays))), isinstance(value, bytes)
        arrays[key] = np.frombuffer(value, np.uint8) if raw else np.asarray(value)
        return {"$bytes" if raw else "$array": key}

    text, archive = json.dumps(state, default=refer), io.BytesIO()
    np.savez(archive, **arrays)
    return {"state.json": text.encode(), "state.npz": archive.getvalue(), **large}


def unpack(contents: Mapping[str, Any]) -> Any:
    """Return the data that `pack` has encoded. A large array is None if its file was not read."""
    arrays = np.load(io.BytesIO(contents["state.npz"]), allow_pickle=False)

    def resolve(node: dict[str, Any]) -> Any:
        if "$file" in node:
            data = contents.get(node["$file"])
            if isinstance(data, StoredArray):
                return StoredArray(data.path, np.dtype(node["dtype"]), tuple(node["shape"]))
            return None if data is None else data.view(node["dtype"]).reshape(node["shape"])
        if "$bytes" in node:
            return arrays[node["$bytes"]].tobytes()
        return arrays[node["$array"]] if "$array" in node else node

    return json.loads(contents["state.json"], object_hook=resolve)
