"""Builds the net of `Agent.critic`: copies of one Q(s, a) that stand side by side."""

from __future__ import annotations

import math
from typing import Any

from gymnasium import spaces

from caffepg.backend.prototxt import spec
from caffepg.backend.prototxt.graph import Graph, new_layer
from caffepg.backend.prototxt.recurrent import has_recurrence
from caffepg.config.settings import ACTIVATIONS, AgentSettings
from caffepg.errors import CaffePGError
from caffepg.nn import architecture, net_file
from caffepg.nn.outputs import ACTION, known_blobs
from caffepg.spaces.observations import Observations


def critic_graph(
    settings: AgentSettings, observations: Observations, width: int, count: int, size: int
) -> tuple[Graph, bool]:
    """Return a net with `count` times `size` columns in `q`, and whether its file is shipped.

    Its input `action` has `width` columns.
    """
    if ACTION in observations.shapes:
        raise CaffePGError(f"the observation's key {ACTION!r} has the name of the critic's input")
    name, graph = _first_with_q(settings)
    is_shipped = net_file.is_shipped(name)
    if is_shipped and architecture.is_asked_for(settings):
        graph = architecture.reshaped(graph, settings)
    if has_recurrence(graph.pruned(["q"])):
        raise CaffePGError(
            f"{graph.origin} is recurrent, and a critic of the action cannot be recurrent"
        )
    graph = net_file.needed_part(graph, ["q"], is_shipped, (), is_policy=False)
    graph.resize("q", size)
    graph = _regularized(graph, settings)
    if is_shipped and observations.images:
        space = spaces.Dict(observations.spaces) if observations.per_key else observations.space
        cnn = settings.net if settings.net in architecture.CNNS else None
        graph = architecture.with_trunks(graph, space, cnn, settings)
    return _side_by_side(_with_flat_action(graph, width), count), is_shipped


def _with_flat_action(source: Graph, width: int) -> Graph:
    """Reshape the action as the file declares it, if that has several axes and the right size."""
    row = source.inputs[ACTION][1:]
    if len(row) <= 1 or math.prod(row) != width:
        return source
    shaped = "pg/shaped/action"
    source.rename({ACTION: shaped})
    graph = source.emptied()
    graph.add_input(ACTION, (source.batch, width))
    graph.append("Reshape", [ACTION], [shaped], reshape_param={"shape": {"dim": [0, *row]}})
    for layer in source.layers:
        if not (layer.type == "Input" and layer.top[0] == shaped):
            graph.add(layer, source.places[layer.name])
    return graph


def _first_with_q(settings: AgentSettings) -> tuple[str, Graph]:
    """Return the first file whose `q` takes the action: `critic_net`, `net`, or the default."""
    default = type(settings).net if type(settings).net in spec.shipped("nets") else None
    of_actor = set(known_blobs()) - {"q"}
    blobs = {ours: theirs for ours, theirs in settings.blobs.items() if ours not in of_actor}
    for name in filter(None, [settings.critic_net, settings.net, default]):
        graph = net_file.read(name, blobs, [], {})
        if "q" in graph.blobs and ACTION in graph.pruned(["q"]).inputs:
            return name, graph
        if name == settings.critic_net and not settings.start_from:
            raise CaffePGError(
                f"{graph.origin}: a critic needs a blob 'q' that depends on an input {ACTION!r}. "
                "Name the net's own, as in --blobs q=fc3 action=control"
            )
    return "sac", net_file.read_file("sac")


def _regularized(source: Graph, settings: AgentSettings) -> Graph:
    """Put the Dropout and the LayerNorm that the settings ask for behind each hidden product."""
    rate = getattr(settings, "dropout_rate", 0)
    has_norm = getattr(settings, "layer_norm", False)
    if not (rate or has_norm):
        return source
    kinds = {kind.layer_type for kind in ACTIVATIONS.values()}
    layers = source.copy().layers
    graph = source.emptied()
    for layer, following in zip(layers, [*layers[1:], None]):
        place = source.places[layer.name]
        is_hidden = following and following.type in kinds and following.bottom == layer.top
        if not (layer.type == "InnerProduct" and is_hidden):
            graph.add(layer, place)
            continue
        steps: list[tuple[str, dict[str, Any]]] = []
        if rate:
            steps.append(("Dropout", {"dropout_param": {"dropout_ratio": rate}}))
        if has_norm:
            steps.append(("MVN", {"mvn_param": {"across_channels": True, "eps": 1e-5}}))
            steps.append(("Scale", {"scale_param": {"bias_term": True}}))
        tops = [*(f"{layer.name}/before_{kind.lower()}" for kind, _ in steps), layer.top[0]]
        layer.top[0] = tops[0]
        graph.add(layer, place)
        for (kind, fields), bottom, top in zip(steps, tops, tops[1:]):
            name = f"{layer.name}/{kind.lower()}"
            graph.add(new_layer(kind, [bottom], [top], name=name, **fields), place)
    if len(graph.layers) == len(layers):
        raise CaffePGError(
            f"layer_norm and dropout_rate need a hidden InnerProduct layer in {source.origin}"
        )
    return graph


def _side_by_side(source: Graph, count: int) -> Graph:
    """Return `count` copies that share only the inputs. Their layers' names start with qN/."""
    graph, inputs = source.emptied(), source.inputs
    for number in range(count):
        own, prefix = source.copy(), f"q{number}/"
        own.rename({blob: prefix + blob for blob in own.blobs if blob not in inputs})
        for layer in own.layers:
            place = own.places[layer.name]
            if layer.type != "Input":
                layer.name = prefix + layer.name
                for shared in layer.param:
                    shared.name = shared.name and prefix + shared.name
            if layer.type != "Input" or number == 0:
                graph.add(layer, place)
    if count == 1:
        graph.rename({"q0/q": "q"})
    else:
        graph.append("Concat", [f"q{number}/q" for number in range(count)], ["q"])
    return graph
