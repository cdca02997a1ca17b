"""Appending the heads of prototxt/heads to a net. Their layers and blobs are named pg/..."""

from __future__ import annotations

import itertools
from typing import Any, Sequence

from caffepg.backend import spec
from caffepg.backend.graph import Graph
from caffepg.backend.legacy import Shape
from caffepg.backend.runtime import proto

SCOPE = "pg/"
# What the heads compute,
LOG_PROBS, ENTROPY, SCORES = "pg/log_probs", "pg/entropy", "pg/scores"
ATOM_PROBS = "pg/expected_return/probs"
# what they take before a forward pass,
PENALTY, SAMPLE = "pg/penalty", "pg/sample"
# and what the losses take, which the driver writes once it has read those.
MASK, COLUMNS, WEIGHTS = "pg/mask", "pg/columns", "pg/weights"
ENTROPY_MASK, TARGET, CRITIC_MASK = "pg/entropy_mask", "pg/target", "pg/critic_mask"
SUPPORT = "pg/expected_return/mean.0"  # the parameter that holds C51's atoms


def attach(graph: Graph, head: str, instance: str = "", **blobs: str) -> dict[str, Any]:
    """Append a head, with its inputs and outputs renamed to `blobs`. Returns its layers."""
    scope, layers = f"{SCOPE}{head}{instance}/", {}
    for source in spec.head(head).layer:
        if source.type != "Input":
            layer = type(source)()
            layer.CopyFrom(source)
            layer.name = scope + source.name
            layer.bottom[:] = [blobs.get(name, scope + name) for name in source.bottom]
            layer.top[:] = [blobs.get(name, scope + name) for name in source.top]
            layers[source.name] = graph.add(layer)
    return layers


def _inputs(graph: Graph, row: Shape, *names: str) -> None:
    for name in names:
        graph.add_input(name, (graph.batch, *row))


def _plain(graph: Graph, kind: str, bottoms: list[str], tops: list[str]) -> Any:
    return graph.add(proto().LayerParameter(name=tops[0], type=kind, bottom=bottoms, top=tops))


def categorical(graph: Graph, logits: str, sizes: Sequence[int], has_legal: bool = False) -> None:
    """LOG_PROBS: a log-softmax over each run of `sizes` logits, side by side."""
    if has_legal:
        _inputs(graph, (sum(sizes),), PENALTY)
        attach(graph, "legal", logits=logits, penalty=PENALTY, legal_logits="pg/legal_logits")
        logits = "pg/legal_logits"
    # Neighbouring softmaxes of one size can share a head, as its rows.
    runs = [(size, size * len(list(run))) for size, run in itertools.groupby(sizes)]
    sources, results = [logits], [LOG_PROBS]
    if len(runs) > 1:
        sources = [f"pg/logits{index}" for index in range(len(runs))]
        results = [f"{LOG_PROBS}{index}" for index in range(len(runs))]
        _plain(graph, "Flatten", [logits], ["pg/logits"])
        ends = list(itertools.accumulate(width for _, width in runs))
        _plain(graph, "Slice", ["pg/logits"], sources).slice_param.slice_point[:] = ends[:-1]
    for index, (size, _) in enumerate(runs):
        blobs = {"logits": sources[index], "log_probs": results[index]}
        layers = attach(graph, "log_softmax", str(index), **blobs)
        layers["rows"].reshape_param.shape.dim[3] = size
        layers["log_probs"].reshape_param.shape.dim[0] = graph.batch
    if len(runs) > 1:
        _plain(graph, "Concat", results, [LOG_PROBS])


def entropy(graph: Graph) -> None:
    attach(graph, "entropy", log_probs=LOG_PROBS, entropy=ENTROPY)


def gaussian(graph: Graph, size: int) -> None:
    """LOG_PROBS of SAMPLE, as one column, and ENTROPY."""
    _inputs(graph, (size,), SAMPLE)
    blobs = {"action": SAMPLE, "log_probs": LOG_PROBS, "entropy": ENTROPY}
    attach(graph, "gaussian", mean="mean", log_std="log_std", **blobs)


def expected_return(graph: Graph, actions: int, atoms: int) -> None:
    """SCORES: each action's mean return, once SUPPORT is filled in."""
    layers = attach(graph, "expected_return", atom_logits="atom_logits", scores=SCORES)
    layers["rows"].reshape_param.shape.dim[1] = atoms
    layers["scores"].reshape_param.shape.dim[1] = actions


def policy_loss(graph: Graph, select: str, width: int, picks: int) -> None:
    """−Σ w log π, where each row weighs `picks` of its `width` log-probabilities."""
    if select == "mask":
        _inputs(graph, (width,), MASK)
        attach(graph, "mask", terms=LOG_PROBS, mask=MASK)
    else:
        _inputs(graph, (picks,), COLUMNS, WEIGHTS)
        attach(graph, "gather", terms=LOG_PROBS, columns=COLUMNS, weights=WEIGHTS)


def entropy_bonus(graph: Graph) -> None:
    _inputs(graph, (), ENTROPY_MASK)
    attach(graph, "mask", "_entropy", terms=ENTROPY, mask=ENTROPY_MASK)


def critic_loss(graph: Graph, estimate: str, width: int) -> None:
    _inputs(graph, (width,), TARGET, CRITIC_MASK)
    attach(graph, "squared_error", estimate=estimate, target=TARGET, mask=CRITIC_MASK)


def hand_over(graph: Graph, instance: str, shared: str, size: int) -> str:
    """An input, whose name is returned, that becomes the gradient of the param named `shared`."""
    name = f"{SCOPE}gradient{instance}"
    _inputs(graph, (size,), name)
    attach(graph, "hand_over", instance, gradient=name)["loss"].param[0].name = shared
    return name
