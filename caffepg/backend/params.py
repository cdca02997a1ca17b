"""Reads and writes caffemodel files through protobuf.

Caffe's own reader aborts on a bad file and silently skips unknown layers, and its writer can leave
half a file.
"""

from __future__ import annotations

import functools
import io
from typing import Any, Dict, Mapping

import numpy as np
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from caffepg import limits
from caffepg.backend.prototxt import legacy
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.runtime import proto
from caffepg.backend.sandbox import isolated
from caffepg.errors import CaffePGError, optional_import

Params = Dict[str, np.ndarray]  # The keys have the form LAYER.INDEX.

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# NVCaffe's types of raw_data, by their number. OpenCV's shrinkCaffeModel writes that field too.
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}
# Users often give these files in place of a caffemodel. The keys are their first bytes.
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive, as PyTorch, NumPy and Stable-Baselines3 write",
    b"\x1f\x8b": "compressed with gzip",
    b"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the file itself",
}


def of_layer(params: Params, layer: str) -> list[np.ndarray]:
    """Return the parameter arrays of one layer, in Caffe's order."""
    arrays: list[np.ndarray] = []
    while f"{layer}.{len(arrays)}" in params:
        arrays.append(params[f"{layer}.{len(arrays)}"])
    return arrays


def to_caffemodel(graph: Graph, params: Params) -> bytes:
    net = graph.copy().net
    for layer in net.layer:
        for array in of_layer(params, layer.name):
            # Field 5 is merged as packed floats, which is a hundred times faster than data.extend.
            blob = layer.blobs.add()
            blob.MergeFromString(b"\x2a" + _varint(4 * array.size) + array.astype("<f4").tobytes())
            blob.shape.dim[:] = array.shape
    return net.SerializeToString()


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def load_caffemodel(
    graph: Graph, params: Params, data: bytes, origin: str
) -> tuple[list[str], list[str]]:
    """Copy into `params` the layers of a caffemodel whose names match layers of `graph`.

    Returns:
        The names of the layers that were loaded, and of the layers that were left as they were.
    """
    stored = stored_blobs(data, origin)
    specs = {layer.name: layer.param for layer in graph.layers}
    wanted = [layer.name for layer in graph.layers if f"{layer.name}.0" in params]
    matched = [name for name in wanted if name in stored]
    if not matched:
        raise CaffePGError(
            f"{origin} matches no layer of {graph.origin}. It has weights for {list(stored)}, "
            f"and the net needs {wanted}"
        )
    # An HDF5 file has a shared blob under its first layer only.
    loaded = {specs[n][i].name for n in matched for i in stored[n] if i < len(specs[n])} - {""}
    for name in matched:
        where, targets = f"{origin}, layer {name!r}", of_layer(params, name)
        shared = {index for index, spec in enumerate(specs[name]) if spec.name in loaded}
        if stored[name].keys() | shared != set(range(len(targets))):
            raise CaffePGError(f"{where}: it has {len(stored[name])} blobs, not {len(targets)}")
        for index, blob in stored[name].items():
            _copy_in(blob, targets[index], where)
    matched = [n for n in wanted if n in stored or loaded & {spec.name for spec in specs[n]}]
    return matched, [name for name in wanted if name not in matched]


def stored_blobs(data: bytes, origin: str) -> Mapping[str, Any]:
    """Return the blobs of each layer in a caffemodel, which may be in HDF5."""
    if not data.startswith(_HDF5_SIGNATURE):
        return _stored_blobs(data, origin)
    h5py = optional_import("h5py", "hdf5")
    # A damaged file can crash the HDF5 library, so a child process tries it first.
    isolated(lambda _: bool(_hdf5_blobs(h5py, data, origin)), origin)
    return _hdf5_blobs(h5py, data, origin)


def read_caffemodel(data: bytes, origin: str) -> Params:
    """Return all parameters of a caffemodel that `to_caffemodel` has written."""
    return {
        f"{layer}.{index}": np.array(blob.data, np.float32).reshape(blob.shape.dim)
        for layer, blobs in _stored_blobs(data, origin).items()
        for index, blob in blobs.items()
    }


def _copy_in(blob: Any, target: np.ndarray, where: str) -> None:
    """Copy an array or a BlobProto into `target`, after checking its shape and its values."""
    expected = target.shape
    if isinstance(blob, np.ndarray):
        values, shape = blob, blob.shape
    else:
        values = np.array(blob.data[:] or blob.double_data[:] or _raw_data(blob, where), np.float32)
        shape = tuple(blob.shape.dim)
        if blob.HasField("num"):  # Old files pad every shape to four axes.
            shape = (blob.num, blob.channels, blob.height, blob.width)
            expected = (1,) * (4 - target.ndim) + target.shape
    if shape != expected:
        raise CaffePGError(
            f"{where}: its shape is {shape}, and the net needs {target.shape}. Rename the layer "
            "in the net to start it afresh"
        )
    if values.size != target.size:
        raise CaffePGError(f"{where}: a blob of the shape {shape} holds {values.size} values")
    if not np.isfinite(values).all():
        raise CaffePGError(f"{where}: its weights hold NaN or infinity")
    target[...] = values.reshape(target.shape)


def _raw_data(blob: Any, where: str) -> np.ndarray:
    """Return the values in a blob's `raw_data`, which protobuf has kept as an unknown field."""
    raw = _raw_blob_class().FromString(blob.SerializeToString())
    dtype = _RAW_TYPES.get(raw.raw_data_type)
    if dtype is None or len(raw.raw_data) % np.dtype(dtype).itemsize:
        raise CaffePGError(f"{where}: its raw_data, as NVCaffe writes it, does not hold floats")
    return np.frombuffer(raw.raw_data, dtype)


@functools.lru_cache(maxsize=None)
def _raw_blob_class() -> Any:
    """Return a message class with the two fields that NVCaffe has added to BlobProto."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="caffepg_raw_blob.proto", package="caffepg")
    add = functools.partial(file.message_type.add(name="Raw").field.add, label=field.LABEL_OPTIONAL)
    add(name="raw_data_type", number=10, type=field.TYPE_INT32)
    add(name="raw_data", number=12, type=field.TYPE_BYTES)
    return message_factory.GetMessages([file])["caffepg.Raw"]


def _hdf5_blobs(h5py: Any, data: bytes, origin: str) -> dict[str, dict[int, Any]]:
    """Read a .caffemodel.h5, which has each blob as the dataset /data/LAYER/INDEX."""
    datasets: dict[str, Any] = {}
    stored: dict[str, dict[int, Any]] = {}
    try:
        with h5py.File(io.BytesIO(data), "r") as file:
            if not isinstance(file.get("data"), h5py.Group):
                cause = "but not Caffe's weights: it has no /data"
                raise CaffePGError(f"{origin} is an HDF5 file, {cause}")
            file["data"].visititems(datasets.__setitem__)
            datasets = {name: x for name, x in datasets.items() if isinstance(x, h5py.Dataset)}
            size = sum(dataset.size for dataset in datasets.values())
            limits.check(origin, size, limits.BLOB_VALUES, "weights")
            for name, dataset in datasets.items():
                layer, _, index = name.rpartition("/")
                stored.setdefault(layer, {})[int(index)] = np.asarray(dataset[()], np.float32)
    except CaffePGError:
        raise
    except (OSError, RuntimeError, KeyError, ValueError, TypeError):
        raise CaffePGError(f"{origin} is an HDF5 file that is damaged or cut short") from None
    return stored


def _stored_blobs(data: bytes, origin: str) -> dict[str, dict[int, Any]]:
    """Read a binary caffemodel, and return its blobs by layer and index."""
    for start, kind in _OTHER_FILES.items():
        if data.startswith(start):
            raise CaffePGError(f"{origin} is not a caffemodel: it is {kind}")
    net = _parsed(proto().NetParameter, data)
    layers = legacy.layers_of(net, origin) if net else []
    stored = {layer.name: dict(enumerate(layer.blobs)) for layer in layers if layer.blobs}
    if not stored:
        state = _parsed(proto().SolverState, data)
        if state and state.HasField("iter") and state.history:
            raise CaffePGError(f"{origin} is a solverstate; the weights are in its caffemodel")
        if not net:
            raise CaffePGError(f"{origin} is not a caffemodel, or is cut short")
    return stored


def _parsed(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except (DecodeError, RuntimeWarning, UnicodeDecodeError):
        return None
