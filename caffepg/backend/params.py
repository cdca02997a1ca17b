"""Starting weights, and caffemodel files. These go through protobuf: Caffe's own reader aborts on
a bad file and skips unknown layers in silence, and its writer can leave half a file."""

from __future__ import annotations

from typing import Any, Dict, Iterator, Mapping

import numpy as np
from google.protobuf.message import DecodeError

from caffepg.backend import hdf5
from caffepg.backend.prototxt import legacy
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.runtime import proto
from caffepg.errors import CaffePGError

Params = Dict[str, np.ndarray]  # "layer.index" to that blob's values

_MATRICES = ("InnerProduct", "Convolution", "Deconvolution")
# What is often given in place of a caffemodel, by its first bytes.
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive, as PyTorch, NumPy and Stable-Baselines3 write",
    b"\x1f\x8b": "compressed with gzip",
    b"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the file itself",
}


def make_orthogonal(
    graph: Graph, params: Params, gains: Mapping[str, float], rng: np.random.Generator
) -> None:
    """Caffe has no orthogonal filler. `gains` is by output, and hidden layers get √2."""
    by_layer = {graph.producer(output).name: gain for output, gain in gains.items()}
    for layer in graph.layers:
        if layer.type in _MATRICES:
            weights = params[f"{layer.name}.0"]
            rows, columns = len(weights), weights[0].size
            q, r = np.linalg.qr(rng.normal(size=(max(rows, columns), min(rows, columns))))
            q *= np.sign(np.diag(r)) * by_layer.get(layer.name, np.sqrt(2))
            weights[:] = (q.T if rows < columns else q).reshape(weights.shape)


def fill_as_pytorch(graph: Graph, params: Params, rng: np.random.Generator) -> None:
    """Weights and biases are uniform within 1/√fan_in, which no filler gives a bias."""
    for layer in graph.layers:
        if layer.type in _MATRICES:
            blobs = of_layer(params, layer.name)
            fan_in = len(blobs[0]) if layer.inner_product_param.transpose else blobs[0][0].size
            for blob in blobs:
                blob[...] = rng.uniform(-1, 1, blob.shape) / np.sqrt(fan_in)


def dead_layers(graph: Graph, params: Params, outputs: list[str]) -> Iterator[str]:
    """Why these starting weights cannot learn."""
    last = {graph.producer(output).name for output in outputs}
    for layer in graph.layers:
        where = graph.where(layer.name)
        if layer.type in _MATRICES and not params[f"{layer.name}.0"].any():
            dense = layer.type == "InnerProduct"
            settings = layer.inner_product_param if dense else layer.convolution_param
            if not (layer.name in last and settings.HasField("weight_filler")):
                yield (
                    f"{where}: its weights are all zero, so its units would never differ. Add "
                    'weight_filler { type: "xavier" }, or set ortho_init'
                )
        if layer.type in ("LSTM", "RNN") and not params[f"{layer.name}.0"].any():
            yield (
                f"{where}: its weights are all zero, so its units would never differ. Add "
                'weight_filler { type: "xavier" } to its recurrent_param'
            )
        if layer.type == "BatchNorm" and not params[f"{layer.name}.2"].any():
            yield f"{where}: it has no statistics to normalise with; load them with `weights`"
    if not any(
        index >= len(layer.param) or layer.param[index].lr_mult
        for layer in graph.layers
        if layer.type != "BatchNorm"
        for index, _ in enumerate(of_layer(params, layer.name))
    ):
        yield f"{graph.origin} has nothing to learn: no layer has weights with an lr_mult above 0"


def of_layer(params: Params, layer: str) -> list[np.ndarray]:
    arrays: list[np.ndarray] = []
    while f"{layer}.{len(arrays)}" in params:
        arrays.append(params[f"{layer}.{len(arrays)}"])
    return arrays


def to_caffemodel(graph: Graph, params: Params) -> bytes:
    net = graph.copy().net
    for layer in net.layer:
        for array in of_layer(params, layer.name):
            # The wire form of packed floats, field 5: a hundred times faster than data.extend.
            blob = layer.blobs.add()
            blob.MergeFromString(b"\x2a" + _varint(4 * array.size) + array.astype("<f4").tobytes())
            blob.shape.dim[:] = array.shape
    return net.SerializeToString()


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def load_caffemodel(
    graph: Graph, params: Params, data: bytes, origin: str
) -> tuple[list[str], list[str]]:
    """Copy in the layers whose names match. Returns those, and the layers left as they were."""
    in_hdf5 = data.startswith(hdf5.SIGNATURE)
    stored: Mapping[str, Mapping[int, Any]]
    stored = hdf5.weights(data, origin) if in_hdf5 else _stored_blobs(data, origin)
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
    through_sharing = [name for name in wanted if loaded & {spec.name for spec in specs[name]}]
    matched = [name for name in wanted if name in stored or name in through_sharing]
    return matched, [name for name in wanted if name not in matched]


def _copy_in(blob: Any, target: np.ndarray, where: str) -> None:
    """`blob` is an array or a BlobProto."""
    expected = target.shape
    if isinstance(blob, np.ndarray):
        values, shape = blob, blob.shape
    else:
        values = np.array(blob.data[:] or blob.double_data[:], np.float32)
        shape = tuple(blob.shape.dim)
        if blob.HasField("num"):  # old files pad every shape to four axes
            shape = (blob.num, blob.channels, blob.height, blob.width)
            expected = (1,) * (4 - target.ndim) + target.shape
    if shape != expected or values.size != target.size:
        raise CaffePGError(
            f"{where}: its shape is {shape}, and the net needs {target.shape}. Rename the layer "
            "in the net to start it afresh"
        )
    if not np.isfinite(values).all():
        raise CaffePGError(f"{where}: its weights hold NaN or infinity")
    target[...] = values.reshape(target.shape)


def _stored_blobs(data: bytes, origin: str) -> dict[str, dict[int, Any]]:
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
