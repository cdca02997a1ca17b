"""Builds the net of `Agent.critic`: copies of one Q(s, a) that stand side by side."""

from __future__ import annotations

from gymnasium import spaces

from caffepg.backend.prototxt import spec
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.prototxt.recurrent import has_recurrence
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError
from caffepg.nn import architecture, net_file
from caffepg.nn.outputs import ACTION
from caffepg.spaces.observations import Observations


def critic_graph(
    settings: AgentSettings, observations: Observations, count: int
) -> tuple[Graph, bool]:
    """Return a net whose output `q` has `count` columns, and whether it is from a shipped file."""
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
    graph = net_file.needed_part(graph, ["q"], is_shipped, ())
    graph.resize("q", 1)
    if is_shipped and observations.images:
        space = spaces.Dict(observations.spaces) if observations.per_key else observations.space
        cnn = settings.net if settings.net in architecture.CNNS else None
        graph = architecture.with_trunks(graph, space, cnn, settings)
    return _side_by_side(graph, count), is_shipped


def _first_with_q(settings: AgentSettings) -> tuple[str, Graph]:
    """Return the first file whose `q` takes the action: `critic_net`, `net`, or the default."""
    default = type(settings).net if type(settings).net in spec.shipped("nets") else None
    for name in filter(None, [settings.critic_net, settings.net, default]):
        graph = net_file.read(name, settings.blobs, [], {})
        if "q" in graph.blobs and ACTION in graph.pruned(["q"]).inputs:
            return name, graph
        if name == settings.critic_net and not settings.start_from:
            raise CaffePGError(
                f"{graph.origin}: a critic needs a blob 'q' that depends on an input {ACTION!r}. "
                "Name the net's own, as in --blobs q=fc3 action=control"
            )
    return "sac", net_file.read_file("sac")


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
