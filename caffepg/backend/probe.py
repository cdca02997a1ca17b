"""Tries a net in a child process before this process loads it, since Caffe aborts on errors.

A fork takes longer than building a small net. So a shipped MLP, which cannot abort, needs none.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Hashable, NamedTuple, Sequence

import numpy as np

from caffepg import limits
from caffepg.backend.binding import NetHandle
from caffepg.backend.prototxt import adapt, embeddings, heads, recurrent
from caffepg.backend.prototxt.graph import Graph, uses_batch_statistics
from caffepg.backend.runtime import as_file, caffe, proto
from caffepg.backend.sandbox import Mark, isolated
from caffepg.errors import CaffePGError

_SMALL_VALUES = 2**30  # No blob has more values than the rows times the square of all widths.
_REMEMBERED = 1024
_results: dict[Hashable, Any] = {}


class Shapes(NamedTuple):
    blobs: dict[str, list[int]]
    params: dict[str, list[list[int]]]  # It has the shapes of each layer's parameters.


def build(graph: Graph) -> NetHandle:
    """Return Caffe's net. This aborts the process if anything is wrong with `graph`."""
    with as_file(graph.text()) as path:
        return caffe().net(path)


def check(graph: Graph, running: Graph) -> None:
    """Refuse a graph that Caffe cannot set up. `running` is the form that this process loads."""
    if not _is_small_shipped_mlp(graph):
        _shapes_in_child(graph, running)


def covers(whole: Graph, running: Graph, batch_size: int) -> bool:
    """Do what `check` does, and return whether that holds for any part at this batch size too.

    The caller must know that the shapes in `whole` follow its batch size, as `behaviour` finds out.
    """
    if _is_small_shipped_mlp(whole):
        return False  # `check` needs no child for such a part.
    values = sum(map(math.prod, _shapes_in_child(whole, running).blobs.values()))
    return values * batch_size / whole.batch <= limits.BLOB_VALUES


def shapes(graph: Graph) -> Shapes:
    """Return the shapes in `graph`, or raise an error that names a layer that Caffe refuses."""
    if not _is_small_shipped_mlp(graph):
        return _shapes_in_child(graph, graph)
    return _remembered(("shapes", graph.text()), lambda: _shapes_of(graph, build(graph)))


def _is_small_shipped_mlp(graph: Graph) -> bool:
    """Return whether a graph is ours, takes flat rows, and is far below every limit on size."""
    inputs = [shape for name, shape in graph.inputs.items() if not name.startswith(heads.SCOPE)]
    if not graph.is_shipped or any(len(shape) != 2 for shape in inputs):
        return False
    if any(layer.type in ("Convolution", "Dropout", *recurrent.STATES) for layer in graph.layers):
        return False
    widths = [math.prod(shape[1:]) for shape in graph.inputs.values()]
    widths += [layer.inner_product_param.num_output for layer in graph.layers]
    return graph.batch * sum(widths) ** 2 <= _SMALL_VALUES


def _shapes_in_child(graph: Graph, running: Graph) -> Shapes:
    work = functools.partial(_set_up, graph, running)
    key = ("shapes", graph.text(), running.text())  # The child inherits the texts of the layers.
    return _remembered(key, lambda: Shapes(*isolated(work, graph.origin)))


def _remembered(key: Hashable, trial: Callable[[], Any]) -> Any:
    """Return the result of a trial, which is made only once for each key."""
    result = _results.get(key)
    if result is None:
        result = trial()
        if len(_results) >= _REMEMBERED:
            _results.clear()
        _results[key] = result
    return result


def _shapes_of(graph: Graph, net: NetHandle) -> Shapes:
    layers = [layer.name for layer in graph.layers if layer.type != "Input"]
    params = {name: net.params(net.layer_names.index(name)) for name in layers}
    return Shapes(
        blobs={name: list(net.blob(name).shape) for name in graph.blobs},
        params={name: [list(blob.shape) for blob in blobs] for name, blobs in params.items()},
    )


def _set_up(graph: Graph, running: Graph, mark: Mark) -> Shapes:
    # The layers are set up one at a time, because Caffe's own errors do not name their layer. A
    # size can then also be checked before the next layer allocates memory for it.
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
            params = net.params(len(net.layer_names) - 1)
            found.params[layer.name] = [list(blob.shape) for blob in params]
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
    if layer.type in ("LSTM", "RNN"):  # An RNN has fewer parameters than this.
        units = layer.recurrent_param.num_output
        return int(4 * units * (math.prod(bottom[2:]) + units))
    if layer.type in ("Convolution", "Deconvolution"):
        conv = layer.convolution_param
        kernel = list(conv.kernel_size) or [conv.kernel_h, conv.kernel_w]
        area = math.prod(kernel) ** (max(len(bottom) - 2, 1) if len(kernel) == 1 else 1)
        return int(conv.num_output * math.prod(bottom[1:2]) * area // max(conv.group, 1))
    return 0


class Behaviour(NamedTuple):
    """What a trial found out about a net. Each field is a message that names a layer, or None."""

    fixed_size: str | None  # why the net cannot be built at another batch size
    random: str | None  # which layer draws random numbers
    mixes_rows: str | None  # which layer makes one row depend on the others


def behaviour(graph: Graph, outputs: Sequence[str], backward: bool = True) -> Behaviour:
    """Run a net on random numbers in a child process.

    Raises:
        CaffePGError: A pass aborts, or a layer that works in place changes an output or, with
            `backward`, a gradient.
    """
    if _is_small_shipped_mlp(graph):
        return Behaviour(None, None, None)
    places = tuple(map(graph.where, graph.places))  # The result's messages name them.
    key = ("behaviour", graph.text(), places, tuple(outputs), backward)
    return _remembered(key, lambda: _behaviour_in_child(graph, outputs, backward))


def _behaviour_in_child(graph: Graph, outputs: Sequence[str], backward: bool) -> Behaviour:
    fixed_size = _why_size_is_fixed(graph, outputs)
    graph = graph.copy() if fixed_size else graph.bind(3)
    sizes = shapes(graph).blobs
    for name in outputs:  # Caffe runs the backward pass only for layers that lead to a loss.
        heads.mask_loss(graph, name, sizes[name])
    found = isolated(functools.partial(_exercise, graph, backward), graph.origin)
    return Behaviour(fixed_size, *found)


def _why_size_is_fixed(graph: Graph, outputs: Sequence[str]) -> str | None:
    for layer in graph.layers:
        if layer.type in recurrent.STATES and not recurrent.states(graph):
            return f"{graph.where(layer.name)}: its steps and streams are those of the file"
    try:
        (sizes, weights), single = shapes(graph.bind(3)), shapes(graph.bind(1))
    except CaffePGError as error:
        return str(error)
    for name in weights:
        if single.params[name] != weights[name]:
            cause = "the shape of its weights follows the batch size; check its `axis`"
            return f"{graph.where(name)}: {cause}"
    for name in outputs:
        if sizes[name] != [3, *single.blobs[name][1:]] or single.blobs[name][:1] != [1]:
            where = graph.where(graph.producer(name).name)
            return f"{where}: the shape of {name!r} does not follow the batch size"
    return None


def _exercise(graph: Graph, backward: bool, mark: Mark) -> list[str | None]:
    apart = _out_of_place(graph)
    net, expected = _one_pass(apart, backward, mark)

    def is_right(candidate: Graph) -> bool:
        return all(map(_agree, _one_pass(candidate, backward, mark)[1], expected))

    suspects = [layer.name for layer in graph.layers if set(layer.top) & set(layer.bottom)]
    if suspects and not is_right(graph):
        wrong = (name for name in suspects if not is_right(_out_of_place(graph, keep=name)))
        raise CaffePGError(
            f"{graph.where(next(wrong, suspects[-1]))}: working in place, it overwrites values "
            "that are still needed, so the gradients would be wrong. Give it a top of its own"
        )
    return _random_and_mixing_layers(apart, net)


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


def _one_pass(graph: Graph, backward: bool, mark: Mark) -> tuple[NetHandle, list[np.ndarray]]:
    """Return the net with its outputs and gradients, from the same random numbers in every call."""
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
    caffe().set_random_seed(0)
    for index, name in layers:
        mark(graph.where(name))
        net.forward(index, index)
    losses = [x for x in graph.layers if x.name.startswith(heads.MASK) and len(x.bottom) == 2]
    outputs = [net.blob(layer.bottom[0]).data.copy() for layer in losses]
    for index, name in reversed(layers) if backward else ():
        mark(f"{graph.where(name)}, in the backward pass")
        net.backward(index, index)
    return net, outputs + [blob.diff.copy() for blob in params]


def _agree(ours: np.ndarray, reference: np.ndarray) -> bool:
    ours, reference = np.nan_to_num(ours).astype(float), np.nan_to_num(reference).astype(float)
    return bool(np.linalg.norm(ours - reference) <= 1e-4 * np.linalg.norm(reference))


def _random_and_mixing_layers(graph: Graph, net: NetHandle) -> list[str | None]:
    """Find the first layer whose first row changes with the seed, and with the other rows."""
    layers = [layer for layer in graph.layers if not layer.name.startswith(heads.SCOPE)]

    def first_rows(seed: int) -> dict[str, np.ndarray]:
        caffe().set_random_seed(seed)
        net.forward(0, len(net.layer_names) - 1)
        tops = {layer.name: net.blob(layer.top[0]).data for layer in layers}
        return {name: top[0].copy() for name, top in tops.items() if top.shape[:1] == rows}

    def changed(seed: int) -> list[str]:
        return [name for name, row in first_rows(seed).items() if not _agree(row, before[name])]

    rows = (graph.batch,)
    before = first_rows(0)
    random = [x.name for x in layers if x.type == "Dropout"] or changed(1)
    for name in graph.inputs.keys() - embeddings.inputs(graph):  # Only index 0 is surely valid.
        net.blob(name).data[1:] *= 2.5
    mixing = [x.name for x in layers if uses_batch_statistics(x)] or changed(0)
    return [
        f"{graph.where(random[0])}: it is random" if random else None,
        f"{graph.where(mixing[0])}: it mixes the rows of a batch" if mixing else None,
    ]
