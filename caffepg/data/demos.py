"""Reads the transitions that the option `demos` names: an .npz file, or a Minari dataset."""

from __future__ import annotations

import io
import math
import zipfile
import zlib
from pathlib import Path
from typing import Any, Iterator, Mapping

import numpy as np

from caffepg import limits, machine
from caffepg.config.convert import is_minari_id
from caffepg.data.logs import NAMES
from caffepg.errors import CaffePGError, optional_import
from caffepg.spaces.structure import leaves

_COPIES = 4  # Reading, checking and storing the arrays takes about this many times their size.


def read(source: str) -> dict[str, Any]:
    """Return the arrays under NAMES. That of a Dict is a dict, and that of a Tuple is a tuple."""
    found = _flat_arrays(source)
    return {name: _nested(found, name) for name in NAMES}


def as_npz(source: str) -> bytes:
    """Return the transitions as an .npz file, which a run keeps."""
    file = io.BytesIO()
    np.savez(file, **_flat_arrays(source))
    return file.getvalue()


def _flat_arrays(source: str) -> dict[str, Any]:
    is_minari = is_minari_id(source) or Path(source).is_dir()
    return _of_minari(source) if is_minari else _of_npz(source)


def _nested(arrays: Mapping[str, np.ndarray], name: str) -> Any:
    if name in arrays:
        return arrays[name]
    keys = [x[len(name) + 1 :].partition("/")[0] for x in arrays if x.startswith(f"{name}/")]
    parts = {key: _nested(arrays, f"{name}/{key}") for key in keys}
    is_tuple = parts.keys() == set(map(str, range(len(parts))))
    return tuple(parts[str(index)] for index in range(len(parts))) if is_tuple else parts


def _check_size(source: str, size: int) -> None:
    limits.check(source, size, limits.LOGGED_BYTES, "bytes of transitions")
    machine.require_memory(_COPIES * size + 1, source, "use fewer demonstrations")


def _of_npz(path: str) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {x[: -len(".npy")]: x for x in archive.namelist() if x.endswith(".npy")}
            wanted = {x: member for x, member in members.items() if x.partition("/")[0] in NAMES}
            for name in NAMES:
                if not any(key.partition("/")[0] == name for key in wanted):
                    raise CaffePGError(
                        f"{path} has no array {name!r}. It needs {', '.join(NAMES)}, and it has "
                        f"{', '.join(members) or 'none':.200}"
                    )
            _check_size(path, sum(_stated_bytes(archive, x, path) for x in wanted.values()))
            return {x: np.lib.format.read_array(archive.open(wanted[x])) for x in wanted}
    except CaffePGError:
        raise
    except OSError as error:
        raise CaffePGError(f"cannot read {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        cause = f"is damaged, or is no file from numpy.savez ({error})"
        raise CaffePGError(f"{path} {cause}") from None


def _stated_bytes(archive: zipfile.ZipFile, member: str, path: str) -> int:
    """Return the size of an array from its header, and refuse one that would be unpickled."""
    npy = np.lib.format
    with archive.open(member) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = header(file)
    if dtype.hasobject:
        raise CaffePGError(
            f"{path}: {member[: -len('.npy')]} holds pickled objects, which are never loaded. Save "
            "arrays of numbers, with one named obs/KEY for each key of a Dict"
        )
    return math.prod(shape) * dtype.itemsize


def _of_minari(source: str) -> dict[str, np.ndarray]:
    minari = optional_import("minari", "minari")
    folder = Path(source)
    try:
        if folder.is_dir():
            dataset = minari.MinariDataset(
                folder / "data" if (folder / "data").is_dir() else folder
            )
        else:
            dataset = minari.load_dataset(source)
        spaces = [*leaves(dataset.observation_space)] * 2 + [*leaves(dataset.action_space)]
        row = sum(math.prod(x.shape or ()) * np.dtype(x.dtype).itemsize for x in spaces)
        _check_size(source, dataset.total_steps * row)
        episodes = [dict(_episode_arrays(episode)) for episode in dataset.iterate_episodes()]
    except CaffePGError:
        raise
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise CaffePGError(f"cannot read the Minari dataset {source}: {error}") from None
    if not episodes:
        raise CaffePGError(f"the Minari dataset {source} has no episodes")
    return {name: np.concatenate([arrays[name] for arrays in episodes]) for name in episodes[0]}


def _episode_arrays(episode: Any) -> Iterator[tuple[str, np.ndarray]]:
    for key, array in _by_path("", episode.observations):
        yield f"obs{key}", array[:-1]
        yield f"next_obs{key}", array[1:]
    yield from _by_path("actions", episode.actions)
    yield "rewards", episode.rewards
    yield "terminated", episode.terminations
    yield "truncated", np.append(episode.truncations[:-1], True)  # The log of it ends here.


def _by_path(path: str, values: Any) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(values, (dict, tuple)):
        for key, part in values.items() if isinstance(values, dict) else enumerate(values):
            yield from _by_path(f"{path}/{key}", part)
    else:
        yield path, np.asarray(values)
