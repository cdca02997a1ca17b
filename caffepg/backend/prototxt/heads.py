"""Appending the heads of prototxt/heads to a net. Their layers and blobs are named pg/..."""

from __future__ import annotations

import itertools
from typing import Any, Sequence

from caffepg.backend.prototxt import spec
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.prototxt.legacy import Shape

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


def of_part(name: str, part: str) -> str:
    """One of the names above, for one part of a Dict or Tuple action."""
    return f"{name}:{part}" if part else name


def attach(graph: Graph, head: str, instance: str = "", **blobs: str) -> dict[str, Any]:
    """Append a head, with its inputs and outputs renamed to `blobs`. Returns its layers."""
    return extend(graph, head, f"{SCOPE}{head}{instance}/", **blobs)


def extend(graph: Graph, head: str, scope: str, **blobs: str) -> dict[str, Any]:
    """`attach`, with `scope` in front of the head's own names."""
    layers = {}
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


def categorical(
    graph: Graph, logits: str, sizes: Sequence[int], has_mask: bool = False, part: str = ""
) -> None:
    """LOG_PROBS: a log-softmax over each run of `sizes` logits, side by side."""
    log_probs, tag = of_part(LOG_PROBS, part), of_part("", part)
    if has_mask:
        penalty, action_mask = of_part(PENALTY, part), f"pg/legal_logits{tag}"
        _inputs(graph, (sum(sizes),), penalty)
        attach(graph, "legal", tag, logits=logits, penalty=penalty, legal_logits=action_mask)
        logits = action_mask
    # Neighbouring softmaxes of one size can share a head, as its rows.
    runs = [(size, size * len(list(run))) for size, run in itertools.groupby(sizes)]
    sources, results = [logits], [log_probs]
    if len(runs) > 1:
        sources = [f"pg/logits{index}{tag}" for index in range(len(runs))]
        results = [f"{LOG_PROBS}{index}{tag}" for index in range(len(runs))]
        ends = list(itertools.accumulate(width for _, width in runs))
        graph.append("Flatten", [logits], [f"pg/logits{tag}"])
        graph.append("Slice", [f"pg/logits{tag}"], sources, slice_param={"slice_point": ends[:-1]})
    for index, (size, _) in enumerate(runs):
        blobs = {"logits": sources[index], "log_probs": results[index]}
        layers = attach(graph, "log_softmax", f"{index}{tag}", **blobs)
        layers["rows"].reshape_param.shape.dim[3] = size
        layers["log_probs"].reshape_param.shape.dim[0] = graph.batch
    if len(runs) > 1:
        graph.append("Concat", results, [log_probs])


def bit_logits(graph: Graph, logits: str, part: str) -> str:
    """Two logits for each one of `logits`, in the blob whose name is returned."""
    pairs = of_part("pg/bit_logits", part)
    attach(graph, "bernoulli", of_part("", part), logits=logits, pairs=pairs)
    return pairs


def entropy(graph: Graph, part: str = "") -> None:
    attach(graph, "entropy", of_part("", part), **_results(part))


def density(graph: Graph, head: str, mean: str, log_std: str, size: int, part: str) -> None:
    """LOG_PROBS of SAMPLE, as one column, and ENTROPY."""
    sample = of_part(SAMPLE, part)
    _inputs(graph, (size,), sample)
    blobs = {"mean": mean, "log_std": log_std, "action": sample, **_results(part)}
    attach(graph, head, of_part("", part), **blobs)


def _results(part: str) -> dict[str, str]:
    return {"log_probs": of_part(LOG_PROBS, part), "entropy": of_part(ENTROPY, part)}


def join_parts(graph: Graph, parts: Sequence[str]) -> None:
    """LOG_PROBS with the parts' columns side by side, and ENTROPY as the sum of theirs."""
    graph.append("Concat", [of_part(LOG_PROBS, part) for part in parts], [LOG_PROBS])
    entropies = [of_part(ENTROPY, part) for part in parts]
    graph.append("Eltwise" if parts[1:] else "Power", entropies, [ENTROPY])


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
