"""Finds the faults in a net's text that would abort Caffe or silently ruin training.

Faults that only show when the net runs are found by backend/probe.py.
"""

from __future__ import annotations

import math
from typing import Any, Iterator

from caffepg import limits
from caffepg.backend.prototxt import heads, mean_file
from caffepg.backend.prototxt.graph import Graph, uses_batch_statistics
from caffepg.backend.prototxt.legacy import is_repeated

_REFUSED = {
    "Parameter": "Parameter overwrites its gradient where it should add to it. Use a Bias layer "
    "on zeros, as in the shipped nets",
    "BatchReindex": "it takes its input as indices, and a wrong one aborts Caffe",
    "Filter": "it changes the batch size",
}
_REFUSED_TRANSFORMS = {
    "mirror": "flips at random, so an update would not see what the policy acted on. Remove it",
    "crop_size": "crops at random, so an update would not see what the policy acted on. Remove "
    "it, and crop in a wrapper",
}
_TEST_PHASE = "put `state { phase: TEST }` at the top of the file"


def problems(graph: Graph, is_policy: bool = True) -> Iterator[str]:
    """Yield each reason to refuse the net. An agent's net (`is_policy`) has stricter rules."""
    for layer in graph.layers:
        if layer.name in graph.faults:
            yield graph.faults[layer.name]
        for cause in (*(_policy_causes(layer) if is_policy else ()), *_causes(layer)):
            yield f"{graph.where(layer.name)}: {cause}"
        if layer.type == "Input" and (name := layer.transform_param.mean_file):
            yield f"{graph.where(layer.name)}: {mean_file.refusal(name, graph.origin)}"


def _policy_causes(layer: Any) -> Iterator[str]:
    if layer.type == "Dropout":
        yield (
            "Dropout makes the update see a different policy from the one that acted. To turn it "
            f"off, as in a deploy net, {_TEST_PHASE}"
        )
    if uses_batch_statistics(layer):
        yield (
            "BatchNorm on batch statistics makes one slot's action depend on the other slots. "
            f"To use stored statistics, as in a deploy net, {_TEST_PHASE} (or set "
            "use_global_stats: true), and load the statistics with `weights`"
        )
    has_logits = any(top.rpartition("/")[2] in ("logits", "atom_logits") for top in layer.top)
    if layer.type == "Softmax" and has_logits:
        yield "logits must be the scores before the Softmax; the loss head takes their softmax"


def _causes(layer: Any) -> Iterator[str]:
    if layer.type in _REFUSED:
        yield _REFUSED[layer.type]
    for field, cause in _REFUSED_TRANSFORMS.items():
        if layer.type == "Input" and getattr(layer.transform_param, field):
            yield f"the {field} of its transform_param {cause}"
    if layer.type in ("LSTM", "RNN") and not layer.recurrent_param.num_output:
        yield "its recurrent_param needs a num_output"
    if layer.type.endswith("Loss") or any(layer.loss_weight):
        yield "an output depends on this loss layer; caffepg appends the only loss"
    if layer.blobs:
        yield "it has blobs written into it; give weights in a caffemodel, with `weights`"
    if any(name.startswith(heads.SCOPE) for name in (layer.name, *layer.top)):
        yield f"names that start with {heads.SCOPE!r} are kept for the loss heads"
    yield from bad_numbers(layer, limits.DIMENSION)


def bad_numbers(message: Any, limit: int) -> Iterator[str]:
    """Yield a message for each NaN, infinity or integer above `limit` in a protobuf message."""
    for field, value in message.ListFields():
        for item in value if is_repeated(value) else [value]:
            if field.message_type:
                yield from bad_numbers(item, limit)
            elif isinstance(item, float) and not math.isfinite(item):
                yield f"{field.name} is {item}"
            elif isinstance(item, int) and abs(item) > limit:
                yield f"{field.name} is {item:,}, and the limit is {limit:,}"
