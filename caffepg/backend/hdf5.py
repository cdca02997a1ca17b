"""Reading a .caffemodel.h5, in a child process, through the HDF5 library that libcaffe links to."""

from __future__ import annotations

import ctypes
import itertools
import math
import os
import tempfile
from ctypes import c_int64, c_size_t, c_uint64
from pathlib import Path
from typing import Iterator

import numpy as np

from caffepg import files, limits
from caffepg.backend.runtime import as_file, caffe
from caffepg.backend.sandbox import isolated
from caffepg.errors import CaffePGError

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_DEFAULT = c_int64(0)  # H5P_DEFAULT
_MAX_AXES = 32


def weights(data: bytes, origin: str) -> dict[str, dict[int, np.ndarray]]:
    """By layer, and by the blob's index. Caffe writes a shared blob under its first layer only."""

    def unpack(_: object) -> list[tuple[str, int]]:
        found: list[tuple[str, int]] = []
        for layer, index, array in _blobs(path, origin):
            np.save(Path(folder, f"{len(found)}.npy"), array)
            found.append((layer, index))
        return found

    stored: dict[str, dict[int, np.ndarray]] = {}
    with files.writing(Path("a temporary folder")), tempfile.TemporaryDirectory() as folder:
        with as_file(data) as path:
            found = isolated(unpack, origin)
        for number, (layer, index) in enumerate(found):
            stored.setdefault(layer, {})[index] = np.load(Path(folder, f"{number}.npy"))
    return stored


def _blobs(path: str, origin: str) -> Iterator[tuple[str, int, np.ndarray]]:
    library = ctypes.PyDLL(str(caffe().libcaffe()))
    if not hasattr(library, "H5LTread_dataset_float"):
        raise CaffePGError(f"{origin} is an HDF5 file, and this Caffe was built without HDF5")
    library.H5Fopen.restype = library.H5Lget_name_by_idx.restype = c_int64
    file = c_int64(library.H5Fopen(os.fsencode(path), 0, _DEFAULT))
    damaged = CaffePGError(f"{origin} is an HDF5 file that is damaged or cut short")
    if file.value < 0:
        raise damaged

    def members(group: bytes) -> Iterator[bytes]:
        name = ctypes.create_string_buffer(4096)
        for index in itertools.count():
            into = (c_uint64(index), name, c_size_t(len(name)), _DEFAULT)
            if library.H5Lget_name_by_idx(file, group, 0, 0, *into) < 0:
                return
            yield name.value

    if b"data" not in members(b"/"):
        raise CaffePGError(f"{origin} is an HDF5 file, but not Caffe's weights: it has no /data")
    total = 0
    for layer in members(b"/data"):
        for index in filter(bytes.isdigit, members(b"/data/" + layer)):
            dataset = b"/data/%s/%s" % (layer, index)
            axes, dims = ctypes.c_int(), (c_uint64 * _MAX_AXES)()
            if (
                library.H5LTget_dataset_ndims(file, dataset, ctypes.byref(axes)) < 0
                or library.H5LTget_dataset_info(file, dataset, dims, None, None) < 0
            ):
                raise damaged
            total += math.prod(dims[: axes.value])
            limits.check(origin, total, limits.BLOB_VALUES, "weights")
            array = np.zeros(dims[: axes.value], np.float32)
            address = ctypes.c_void_p(array.ctypes.data)
            if library.H5LTread_dataset_float(file, dataset, address) < 0:
                raise damaged
            yield layer.decode(errors="replace"), int(index), array
