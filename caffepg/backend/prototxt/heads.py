"""Appends the heads in prototxt/heads to a net.

A distribution's head computes log-probabilities and entropies from the net's outputs. A loss head
carries a gradient from numpy into the net. The names of all their layers and blobs start with pg/.
"""

from __future__ import annotations

import copy
import itertools
from typing import Any, Sequence

from caffepg.backend.prototxt import spec
from caffepg.backend.prototxt.graph import Graph

SCOPE = "pg/"
# The distributions' heads compute these two blobs.
LOG_PROBS, ENTROPY = "pg/log_probs", "pg/entropy"
# They take these inputs: a large negative number for each masked action, and a continuous action.
PENALTY, SAMPLE = "pg/penalty", "pg/sample"
# The policy's loss head takes either the mask or the other two. Every loss input starts with MASK.
MASK, COLUMNS, WEIGHTS = "pg/mask", "pg/mask/columns", "pg/mask/weights"


def of_part(name: str, part: str) -> str:
    """Return one of the names above for one part of a Dict or Tuple action."""
    return f"{name}:{part}" if part else name


def mask_of(blob: str) -> str:
    """Return the name of the loss input that takes −∂loss/∂blob."""
    return f"{MASK}:{blob}"


def attach(graph: Graph, head: str, instance: str = "", **blobs: str) -> dict[str, Any]:
    """Append a head whose inputs and outputs are renamed as in `blobs`, and return its layers."""
    return extend(graph, head, f"{SCOPE}{head}{instance}/", **blobs)


def extend(graph: Graph, head: str, scope: str, **blobs: str) -> dict[str, Any]:
    """Do what `attach` does, with `scope` in front of the names that are not in `blobs`."""
    layers = {}
    for source in spec.head(head).layer:
        if source.type != "Input":
            layer = copy.deepcopy(source)
            layer.name = scope + source.name
            layer.bottom[:] = [blobs.get(name, scope + name) for name in source.bottom]
            layer.top[:] = [blobs.get(name, scope + name) for name in source.top]
            layers[source.name] = graph.add(layer)
    return layers


def categorical(
    graph: Graph, logits: str, sizes: Sequence[int], has_mask: bool = False, part: str = ""
) -> None:
    """Append LOG_PROBS, a log-softmax over each run of `sizes` logits, and ENTROPY."""
    log_probs, tag = of_part(LOG_PROBS, part), of_part("", part)
    if has_mask:
        penalty, masked = of_part(PENALTY, part), f"pg/masked_logits{tag}"
        graph.add_input(penalty, (graph.batch, sum(sizes)))
        attach(graph, "action_mask", tag, logits=logits, penalty=penalty, masked_logits=masked)
        logits = masked
    # Neighbouring softmaxes of one size share a head, in which each of them is a row.
    runs = [(size, size * len(list(run))) for size, run in itertools.groupby(sizes)]
    sources, results = [logits], [log_probs]
    if len(runs) > 1:
        sources = [f"pg/logits{index}{tag}" for index in range(len(runs))]
        results = [f"{LOG_PROBS}{index}{tag}" for index in range(len(runs))]
        ends = list(itertools.accumulate(width for _, width in runs))
        graph.append("Flatten", [logits], [f"pg/logits{tag}"])
        graph.append("Slice", [f"pg/logits{tag}"], sources, slice_param={"slice_point": ends[:-1]})
    for index, (size, width) in enumerate(runs):
        blobs = {"logits": sources[index], "log_probs": results[index]}
        layers = attach(graph, "log_softmax", f"{index}{tag}", **blobs)
        layers["rows"].reshape_param.shape.dim[3] = size
        layers["log_probs"].reshape_param.shape.dim[1] = width
    if len(runs) > 1:
        graph.append("Concat", results, [log_probs])
    attach(graph, "entropy", tag, log_probs=log_probs, entropy=of_part(ENTROPY, part))


def density(graph: Graph, head: str, size: int, part: str, **blobs: str) -> None:
    """Append LOG_PROBS, the log-density of the input SAMPLE as one column, and ENTROPY."""
    names = {"action": SAMPLE, "log_probs": LOG_PROBS, "entropy": ENTROPY}
    blobs.update({name: of_part(blob, part) for name, blob in names.items()})
    graph.add_input(blobs["action"], (graph.batch, size))
    attach(graph, head, of_part("", part), **blobs)


def mask_loss(graph: Graph, blob: str, shape: Sequence[int], mask: str | None = None) -> None:
    """Append the loss −Σ mask · blob, whose gradient at `blob` is the negated input `mask`."""
    mask = mask or mask_of(blob)
    graph.add_input(mask, tuple(shape))
    attach(graph, "mask", mask[len(MASK) :], terms=blob, mask=mask)


def gather_loss(graph: Graph, blob: str, picks: int) -> None:
    """Append the loss of `mask_loss` for a mask that is given as `picks` COLUMNS and WEIGHTS."""
    for name in (COLUMNS, WEIGHTS):
        graph.add_input(name, (graph.batch, picks))
    attach(graph, "gather", terms=blob, columns=COLUMNS, weights=WEIGHTS)
