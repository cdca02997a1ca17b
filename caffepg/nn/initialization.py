"""Initialises parameters in ways that Caffe's fillers cannot, and checks that they can learn."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator, Mapping, Sequence

import numpy as np

from caffepg import files, limits
from caffepg.backend.params import Params, load_caffemodel, of_layer
from caffepg.backend.prototxt.graph import Graph, uses_batch_statistics
from caffepg.errors import log

_MATRICES = ("InnerProduct", "Convolution", "Deconvolution")


def make_orthogonal(
    graph: Graph, params: Params, gains: Mapping[str, float], rng: np.random.Generator
) -> None:
    """Draw orthogonal weight matrices. `gains` has a gain for each output, and the rest get √2."""
    by_layer = {graph.producer(output).name: gain for output, gain in gains.items()}
    for layer in graph.layers:
        if layer.type in _MATRICES:
            weights = params[f"{layer.name}.0"]
            rows, columns = len(weights), weights[0].size
            q, r = np.linalg.qr(rng.normal(size=(max(rows, columns), min(rows, columns))))
            q *= np.sign(np.diag(r)) * by_layer.get(layer.name, np.sqrt(2))
            weights[:] = (q.T if rows < columns else q).reshape(weights.shape)


def fill_as_pytorch(graph: Graph, params: Params, rng: np.random.Generator) -> None:
    """Draw weights and biases uniformly within ±1/√fan_in, as PyTorch's layers do."""
    for layer in graph.layers:
        if layer.type in _MATRICES:
            blobs = of_layer(params, layer.name)
            fan_in = len(blobs[0]) if layer.inner_product_param.transpose else blobs[0][0].size
            for blob in blobs:
                blob[...] = rng.uniform(-1, 1, blob.shape) / np.sqrt(fan_in)


def load_weights(graph: Graph, params: Params, path: Path) -> None:
    """Copy in the layers of a caffemodel whose names match, and log which layers were loaded."""
    data = files.read_bytes(path, limits.MODEL_BYTES)
    matched, fresh = load_caffemodel(graph, params, data, str(path))
    report = f"{path}: loaded {', '.join(matched)}"
    if fresh:
        log.warning("%s; it has no weights for %s", report, ", ".join(fresh))
    else:
        log.info("%s, which is every layer", report)


def unfilled_layers(
    graph: Graph, params: Params, outputs: Sequence[str], remedy: str
) -> Iterator[str]:
    """Yield a message for each layer whose parameters are all zero, although they must not be.

    `remedy` is the argument that would give the weights other values.
    """
    last = {graph.producer(output).name for output in outputs}
    for layer in graph.layers:
        where, is_recurrent = graph.where(layer.name), layer.type in ("LSTM", "RNN")
        if (layer.type in _MATRICES or is_recurrent) and not params[f"{layer.name}.0"].any():
            is_dense = layer.type == "InnerProduct"
            settings = layer.inner_product_param if is_dense else layer.convolution_param
            if not (layer.name in last and settings.HasField("weight_filler")):
                advice = " to its recurrent_param" if is_recurrent else f", or set {remedy}"
                yield (
                    f"{where}: its weights are all zero, so its units would never differ. Add "
                    f'weight_filler {{ type: "xavier" }}{advice}'
                )
        needs_statistics = layer.type == "BatchNorm" and not uses_batch_statistics(layer)
        if needs_statistics and not params[f"{layer.name}.2"].any():
            yield f"{where}: it has no statistics to normalise with; load them with `weights`"


def learning_problems(graph: Graph, params: Params, outputs: Sequence[str]) -> Iterator[str]:
    """Yield each reason why a net cannot learn from these starting parameters."""
    yield from unfilled_layers(graph, params, outputs, "ortho_init")
    if not any(
        index >= len(layer.param) or layer.param[index].lr_mult
        for layer in graph.layers
        if layer.type != "BatchNorm"
        for index, _ in enumerate(of_layer(params, layer.name))
    ):
        yield f"{graph.origin} has nothing to learn: no layer has weights with an lr_mult above 0"
