"""Embed layers, which take an input as indices. Caffe reads outside its table for a wrong one."""

from __future__ import annotations

from typing import Any

from caffepg.backend.prototxt.graph import Graph
from caffepg.errors import CaffePGError

_KEEP_VALUES = ("Input", "Reshape", "Flatten", "Slice", "Split", "Concat")


def lookups(graph: Graph) -> list[tuple[Any, Graph]]:
    """Each Embed layer, with the layers that lead from the inputs to its indices."""
    found = []
    for index, layer in enumerate(graph.layers):
        if layer.type == "Embed":
            before = graph.copy()
            del before.net.layer[index:]
            path = before.pruned(layer.bottom)
            for step in path.layers:
                if step.type not in _KEEP_VALUES:
                    raise CaffePGError(
                        f"{graph.where(layer.name)}: its indices must come from an observation, "
                        f"unchanged, and they pass through the {step.type} layer {step.name!r}"
                    )
            found.append((layer, path))
    return found


def inputs(graph: Graph) -> set[str]:
    """The inputs that hold indices."""
    return {name for _, path in lookups(graph) for name in path.inputs}
