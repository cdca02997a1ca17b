"""The deploy net: raw observations in, and the action or its scores out."""

from __future__ import annotations

from caffepg.agent.model import Model
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.errors import CaffePGError
from caffepg.interop.portable import trunk
from caffepg.interop.portable.operators import UnsupportedLayer

ACTION = "action"


def outputs_of(deployed: Graph) -> list[str]:
    return [ACTION, trunk.STATE_OUT] if trunk.STATE_OUT in deployed.blobs else [ACTION]


def build(model: Model) -> Builder:
    """A net with a batch of 1, which a caller may reshape, and its weights."""
    output = model.distribution
    try:
        net, blobs = trunk.build(model, output.export_blobs, model.params)
    except UnsupportedLayer as error:
        cause = "cannot be exported, since a deployed net has stock layers only"
        raise CaffePGError(f"{error} {cause}") from None
    output.deploy(net, blobs)
    net.name_last(ACTION)
    net.graph.check_wiring()
    return net
