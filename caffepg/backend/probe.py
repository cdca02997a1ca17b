"""Trying a net in a child process before this process loads it."""

from __future__ import annotations

import functools
import math
from typing import Any, Mapping, NamedTuple

import numpy as np

from caffepg import limits
from caffepg.backend.binding import NetHandle
from caffepg.backend.prototxt import adapt, embeddings, heads
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.runtime import as_file, caffe, proto
from caffepg.backend.sandbox import Mark, isolated
from caffepg.errors import CaffePGError


class Shapes(NamedTuple):
    blobs: dict[str, list[int]]
    params: dict[str, list[list[int]]]  # by layer


def build(graph: Graph) -> NetHandle:
    """Caffe's net. This aborts the process if anything is wrong with `graph`."""
    with as_file(graph.text()) as path:
        return caffe().net(path)


def shapes(graph: Graph, running: Graph | None = None) -> Shapes:
    """The shapes in `graph`, or an error that names the layer which Caffe cannot set up.
    `running` is the form in which this process will load it, if that is another."""
    running = running or graph
    key = running.net.SerializeToString()
    if key not in _tried:
        if len(_tried) >= 256:
            _tried.clear()
        _tried[key] = Shapes(*isolated(functools.partial(_set_up, graph, running), graph.origin))
    return _tried[key]


_tried: dict[bytes, Shapes] = {}


def _set_up(graph: Graph, running: Graph, mark: Mark) -> Shapes:
    # One layer at a time: Caffe's own errors do not say which layer they are about, and a size
    # can be checked before the next layer allocates for it.
    found, values, weights = Shapes({}, {}), 0, 0
    for layer in graph.layers:
        where = graph.where(layer.name)
        mark(where)
        if layer.type == "Input":
            found.blobs[layer.top[0]] = list(layer.input_param.shape[0].dim)
        else:
            expected = _weights_needed(layer, found) + weights
            limits.check(f"{where}: the net up to here", expected, limits.BLOB_VALUES, "weights")
            alone = Graph(proto().NetParameter(), graph.origin)
            for name in dict.fromkeys(layer.bottom):
                alone.add_input(name, tuple(found.blobs[name]))
            alone.add(layer)
            net = build(alone)
            found.blobs.update({name: list(net.blob(name).shape) for name in layer.top})
            found.params[layer.name] = [
                list(blob.shape) for blob in net.params(len(net.layer_names) - 1)
            ]
            weights += sum(map(math.prod, found.params[layer.name]))
        for name in layer.top:
            size, advice = math.prod(found.blobs[name]), "use a smaller batch_size or n_envs"
            if min(found.blobs[name], default=1) < 1:
                raise CaffePGError(f"{where}: its top has the shape {found.blobs[name]}")
            limits.check(f"{where}: its top", size, limits.BLOB_VALUES, "values", advice)
            values += size
        limits.check(f"{where}: the net up to here", values, limits.NET_VALUES, "values")
    mark(graph.origin)
    build(running)
    return found


def _weights_needed(layer: Any, found: Shapes) -> int:
    bottom = found.blobs[layer.bottom[0]] if layer.bottom else []
    if layer.type == "InnerProduct":
        product = layer.inner_product_param
        return int(product.num_output * math.prod(bottom[product.axis :]))
    if layer.type == "Embed":
        return int(layer.embed_param.input_dim * layer.embed_param.num_output)
    if layer.type in ("LSTM", "RNN"):  # an RNN has fewer
        units = layer.recurrent_param.num_output
        return int(4 * units * (math.prod(bottom[2:]) + units))
    if layer.type in ("Convolution", "Deconvolution"):
        conv = layer.convolution_param
        kernel = list(conv.kernel_size) or [conv.kernel_h, conv.kernel_w]
        area = math.prod(kernel) ** (max(len(bottom) - 2, 1) if len(kernel) == 1 else 1)
        return int(conv.num_output * math.prod(bottom[1:2]) * area // max(conv.group, 1))
    return 0


def check_behaviour(graph: Graph, outputs: Mapping[str, int]) -> None:
    """Refuse a net that aborts in a pass, is random, mixes its rows or has wrong gradients."""
    graph = graph.bind(3)
    sizes, weights = shapes(graph)
    for name, single in shapes(graph.bind(1)).params.items():
        if single != weights[name]:  # nets of several batch sizes could not share them
            cause = "the shape of its weights follows the batch size; see to its `axis`"
            raise CaffePGError(f"{graph.where(name)}: {cause}")
    for index, name in enumerate(outputs):  # a loss, so that Caffe runs the backward pass
        if sizes[name][:1] != [3] or math.prod(sizes[name][1:]) != outputs[name]:
            where = graph.where(graph.producer(name).name)
            raise CaffePGError(f"{where}: the shape of {name!r} does not follow the batch size")
        mask = f"{heads.MASK}{index}"
        graph.add_input(mask, tuple(sizes[name]))
        heads.attach(graph, "mask", str(index), terms=name, mask=mask)
    isolated(functools.partial(_exercise, graph), graph.origin)


def _exercise(graph: Graph, mark: Mark) -> None:
    apart = _out_of_place(graph)
    net, gradients = _gradients(apart, mark)
    _check_rows(apart, net)
    if all(map(_agree, _gradients(graph, mark)[1], gradients)):
        return
    suspects = [layer.name for layer in graph.layers if set(layer.top) & set(layer.bottom)]
    for name in suspects:
        if not all(map(_agree, _gradients(_out_of_place(graph, keep=name), mark)[1], gradients)):
            suspects = [name]
            break
    raise CaffePGError(
        f"{graph.where(suspects[-1])}: working in place, it overwrites values that the backward "
        "pass needs, so the gradients would be wrong. Give it a top of its own"
    )


def _out_of_place(graph: Graph, keep: str | None = None) -> Graph:
    graph = graph.copy()
    latest: dict[str, str] = {}
    for index, layer in enumerate(graph.layers):
        overwritten = set(layer.top) & set(layer.bottom)
        layer.bottom[:] = [latest.get(name, name) for name in layer.bottom]
        if layer.name != keep:
            latest.update({name: f"{heads.SCOPE}{index}/{name}" for name in overwritten})
        layer.top[:] = [latest.get(name, name) for name in layer.top]
    return adapt.with_clean_stops(graph)


def _gradients(graph: Graph, mark: Mark) -> tuple[NetHandle, list[np.ndarray]]:
    """One pass each way, on weights and inputs that are random but the same in every call."""
    net, rng = build(graph), np.random.default_rng(0)
    batch_norms = {layer.name for layer in graph.layers if layer.type == "BatchNorm"}
    layers, params = list(enumerate(net.layer_names)), []
    for index, name in layers:
        for blob in net.params(index):
            noise = rng.normal(size=blob.data.shape) / math.sqrt(math.prod(blob.data.shape[1:]))
            blob.data[...] = 1 if name in batch_norms else noise
            params.append(blob)
    for name in graph.inputs:
        net.blob(name).data[...] = rng.uniform(0.1, 1, net.blob(name).data.shape)
    for index, name in layers:
        mark(graph.where(name))
        net.forward(index, index)
    for index, name in reversed(layers):
        mark(f"{graph.where(name)}, in the backward pass")
        net.backward(index, index)
    return net, [blob.diff.copy() for blob in params]


def _agree(ours: np.ndarray, reference: np.ndarray) -> bool:
    ours, reference = np.nan_to_num(ours).astype(float), np.nan_to_num(reference).astype(float)
    return bool(np.linalg.norm(ours - reference) <= 1e-4 * np.linalg.norm(reference))


def _check_rows(graph: Graph, net: NetHandle) -> None:
    """Each slot is a trajectory of its own, so a row must depend on that row's input alone."""
    layers = [layer for layer in graph.layers if not layer.name.startswith(heads.SCOPE)]

    def first_rows() -> dict[str, np.ndarray]:
        net.forward(0, len(net.layer_names) - 1)
        tops = {layer.name: net.blob(layer.top[0]).data for layer in layers}
        return {name: top[0].copy() for name, top in tops.items() if top.shape[:1] == (3,)}

    def refuse_changes(before: dict[str, np.ndarray], cause: str) -> None:
        for name, row in first_rows().items():
            if not _agree(row, before[name]):
                raise CaffePGError(f"{graph.where(name)}: {cause}")

    rows = first_rows()
    refuse_changes(rows, "it is random, so an update would not see the policy that acted")
    for name in graph.inputs.keys() - embeddings.inputs(
        graph
    ):  # whose index 0 is the only safe one
        net.blob(name).data[1:] *= 2.5
    refuse_changes(rows, "it mixes the rows of a batch, and each row is a different trajectory")
