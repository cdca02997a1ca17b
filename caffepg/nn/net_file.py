"""Reads a prototxt, gives its blobs our names, and keeps the layers that the outputs need."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from caffepg.backend import runtime
from caffepg.backend.net import Net
from caffepg.backend.prototxt import adapt, embeddings, python_layers, recurrent, spec, validate
from caffepg.backend.prototxt.graph import Graph
from caffepg.distributions import Distribution
from caffepg.errors import CaffePGError, log, unknown
from caffepg.nn.outputs import ACTION, CRITICS, known_blobs


def is_shipped(name: str | None) -> bool:
    """Return whether `name` is a shipped net. None stands for the default, which is shipped."""
    return name is None or name in spec.shipped("nets")


def refuse(problems: Iterator[str]) -> None:
    """Raise one error that has a line for each of `problems`, if there are any."""
    if found := list(problems):
        raise CaffePGError("\n  ".join(found))


def read_file(name: str, test_phase: bool = False) -> Graph:
    """Return all layers of a shipped net or of a user's file."""
    path = spec.locate("nets", name)
    graph = spec.read_net(path, test_phase)
    if recurrent.states(graph):
        raise CaffePGError(
            f"{path} is a recurrent net as a run stores it, which cannot be read as a new net. "
            "Start from that run with --from, or give the net that it was made from"
        )
    if any(layer.type == "Python" for layer in graph.layers):
        runtime.find_modules_in(path.resolve().parent)
        python_layers.take_modules_from(path.resolve().parent, graph)
    return graph


def read(
    name: str,
    blobs: Mapping[str, str],
    needed: Sequence[str],
    aliases: Mapping[str, str],
    extras: Sequence[str] = (),
) -> Graph:
    """Return all layers of an agent's net, with our names for its blobs.

    Args:
        name: A shipped net's name, or a path.
        blobs: The option of that name, which maps our names to the file's.
        needed: The names in `blobs` that this file must have. Others may be for a second file.
        aliases: Shorter names for ours, which `blobs` and the file may use.
        extras: The agent's extra outputs, which `blobs` may name too.
    """
    graph = read_file(name)
    if not is_shipped(name):
        _rename(graph, _without_aliases(graph, blobs, aliases), [*needed, *aliases], extras)
    for layer in graph.layers:  # Older nets feed observations through a DummyData layer.
        if layer.type == "DummyData" and layer.top == ["obs"]:
            dummy = layer.dummy_data_param
            dims = [*dummy.num, *dummy.channels, *dummy.height, *dummy.width]
            layer.input_param.shape.add(dim=dummy.shape[0].dim if dummy.shape else dims)
            layer.ClearField("dummy_data_param")
            layer.type = "Input"
    return graph


def aliases(distribution: Distribution) -> dict[str, str]:
    """Map the name of each part of the action to the logits or mean that it may stand for."""
    named = zip(distribution.parts, distribution.export_blobs)
    return {part: blob for part, blob in named if part not in (*known_blobs(), "obs")}


def _without_aliases(
    graph: Graph, blobs: Mapping[str, str], aliases: Mapping[str, str]
) -> dict[str, str]:
    """Return `blobs` with aliases expanded. An input's name is an observation key, not an alias."""
    named = {
        ours if theirs in graph.inputs else aliases.get(ours, ours): theirs
        for ours, theirs in blobs.items()
    }
    for alias, ours in aliases.items():
        is_free = alias not in graph.inputs and alias not in named.values()
        if alias in graph.blobs and is_free and ours not in graph.blobs:
            named.setdefault(ours, alias)
    return named


def _rename(
    graph: Graph, blobs: Mapping[str, str], needed: Sequence[str], extras: Sequence[str]
) -> None:
    """Check the option `blobs` against the net, and rename the net's blobs as it says."""
    known = dict.fromkeys([*needed, *known_blobs(), *extras])
    outputs = {blobs[ours] for ours in needed if ours in blobs}  # A critic's input may be so named.
    blobs = {ours: x for ours, x in blobs.items() if not (ours == ACTION and x in outputs)}
    for ours, theirs in blobs.items():
        if theirs not in graph.blobs and ours in needed:
            raise CaffePGError(f"{graph.origin}: {unknown('blob', theirs, graph.blobs)}")
        if theirs in graph.blobs and ours not in (*known, "obs") and theirs not in graph.inputs:
            log.warning("blobs: %s", unknown("output", ours, known))
    if len(set(map(str, blobs.values()))) < len(blobs):
        raise CaffePGError(f"blobs gives one blob two names: {dict(blobs)}")
    graph.rename({theirs: ours for ours, theirs in blobs.items() if theirs in graph.blobs})


def needed_part(
    graph: Graph, needed: list[str], shipped: bool, extras: Sequence[str], is_policy: bool = True
) -> Graph:
    """Return the layers that the blobs `needed` depend on, with one step in each row."""
    for output in needed:
        if output in extras and output not in graph.blobs:
            cause = unknown("output", output, ["policy", *CRITICS, *graph.blobs])
            raise CaffePGError(f"{graph.origin}: {cause}")
        if output not in graph.blobs:
            advice = "; critic_net=value adds a critic" if output in CRITICS else ""
            raise CaffePGError(
                f"{graph.origin} has no blob {output!r}. If one of its blobs "
                f"({', '.join(graph.blobs[-12:])}) is that output, name it with the option blobs, "
                f"as in {output}=NAME{advice}"
            )
    graph = recurrent.as_rows(graph, needed)
    graph = graph.pruned(needed) if shipped else adapt.needed_part(graph, needed)
    refuse(validate.problems(graph, is_policy))
    return graph


def index_columns(graph: Graph) -> Iterator[tuple[Any, str, np.ndarray]]:
    """Yield each Embed layer, an input that it reads, and the columns of that input that it reads.

    The layers in between only move values. So each column is filled with its own index, and the
    indices that arrive at the Embed layer are the columns that it reads.
    """
    for layer, path in embeddings.lookups(graph):
        net = Net.load(path, fast=False)
        for name, target in net.inputs.items():
            inputs = {other: np.full(array.shape, -1) for other, array in net.inputs.items()}
            inputs[name][...] = np.arange(target[0].size).reshape(target.shape[1:])
            net.forward(inputs)
            found = np.unique(net.view(layer.bottom[0])).astype(np.intp)
            yield layer, name, found[found >= 0]
