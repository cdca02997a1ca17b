"""Finds the inputs that Embed layers use as indices.

Caffe reads outside its table if an index is out of range, so those inputs have to be checked.
"""

from __future__ import annotations

from typing import Any

from caffepg.backend.prototxt.graph import Graph
from caffepg.errors import CaffePGError

KEEP_VALUES = ("Input", "Reshape", "Flatten", "Slice", "Split", "Concat")


def lookups(graph: Graph) -> list[tuple[Any, Graph]]:
    """Return each Embed layer, with the layers that lead from the inputs to its indices.

    A net is refused if one of those layers can change a value.
    """
    found = []
    for index, layer in enumerate(graph.layers):
        if layer.type == "Embed":
            before = graph.copy()
            del before.net.layer[index:]
            path = before.pruned(layer.bottom)
            for step in path.layers:
                if step.type not in KEEP_VALUES:
                    raise CaffePGError(
                        f"{graph.where(layer.name)}: its indices must come from an observation, "
                        f"unchanged, and they pass through the {step.type} layer {step.name!r}"
                    )
            found.append((layer, path))
    return found


def inputs(graph: Graph) -> set[str]:
    """Return the names of the inputs that hold indices."""
    return {name for _, path in lookups(graph) for name in path.inputs}
