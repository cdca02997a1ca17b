"""From a prototxt to the layers that a run's outputs need, with our names for its blobs."""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

from caffepg.backend import runtime
from caffepg.backend.prototxt import adapt, python_layers, recurrent, spec, time_major, validate
from caffepg.backend.prototxt.graph import Graph
from caffepg.errors import CaffePGError, log, unknown
from caffepg.outputs.base import BLOBS


def is_shipped(name: str | None) -> bool:
    return name is None or name in spec.shipped("nets")


def refuse(problems: Iterator[str]) -> None:
    first = next(problems, None)
    if first:
        raise CaffePGError(first)


def read(
    name: str, blobs: Mapping[str, str], needed: Sequence[str], aliases: Mapping[str, str]
) -> Graph:
    """All of a net. Only the names of `needed` must be in it; the others of `blobs` may be for a
    second one. `aliases` are other names for ours, in `blobs` and in the file."""
    path = spec.locate("nets", name)
    graph = spec.read_net(path)
    if recurrent.states(graph):
        raise CaffePGError(
            f"{path} is a run's own form of a recurrent net. Start from that run with --from, or "
            "give the net that it was made from"
        )
    if any(layer.type == "Python" for layer in graph.layers):
        runtime.find_modules_in(path.resolve().parent)
        python_layers.take_modules_from(path.resolve().parent, graph)
    if not is_shipped(name):
        _rename(graph, _without_aliases(graph, blobs, aliases), [*needed, *aliases])
    for layer in graph.layers:  # older nets feed observations through a placeholder
        if layer.type == "DummyData" and layer.top == ["obs"]:
            dummy = layer.dummy_data_param
            dims = [*dummy.num, *dummy.channels, *dummy.height, *dummy.width]
            layer.input_param.shape.add(dim=dummy.shape[0].dim if dummy.shape else dims)
            layer.ClearField("dummy_data_param")
            layer.type = "Input"
    return graph


def _without_aliases(
    graph: Graph, blobs: Mapping[str, str], aliases: Mapping[str, str]
) -> dict[str, str]:
    """A part of the action may have the name of a key of the observation, which is an input's."""
    named = {
        ours if theirs in graph.inputs else aliases.get(ours, ours): theirs
        for ours, theirs in blobs.items()
    }
    for alias, ours in aliases.items():
        is_free = alias not in graph.inputs and alias not in named.values()
        if alias in graph.blobs and is_free and ours not in graph.blobs:
            named.setdefault(ours, alias)
    return named


def _rename(graph: Graph, blobs: Mapping[str, str], needed: Sequence[str]) -> None:
    for ours, theirs in blobs.items():
        if theirs not in graph.blobs and ours in needed:
            raise CaffePGError(f"{graph.origin}: {unknown('blob', theirs, graph.blobs)}")
        is_known = ours in (*needed, *BLOBS, "obs") or theirs in graph.inputs
        if theirs in graph.blobs and not is_known:
            log.warning("blobs: %s", unknown("output", ours, dict.fromkeys([*needed, *BLOBS])))
    if len(set(map(str, blobs.values()))) < len(blobs):
        raise CaffePGError(f"blobs gives one blob two names: {dict(blobs)}")
    graph.rename({theirs: ours for ours, theirs in blobs.items() if theirs in graph.blobs})


def needed_part(graph: Graph, needed: list[str], shipped: bool) -> Graph:
    for output in needed:
        if output not in graph.blobs:
            advice = "; critic_net=value adds a critic" if output in ("value", "q") else ""
            raise CaffePGError(
                f"{graph.origin} has no blob {output!r}. If one of its blobs "
                f"({', '.join(graph.blobs[-12:])}) is that, say so: blobs {output}=NAME{advice}"
            )
    graph = time_major.as_rows(graph, needed)
    graph = graph.pruned(needed) if shipped else adapt.needed_part(graph, needed)
    refuse(validate.problems(graph))
    return graph
