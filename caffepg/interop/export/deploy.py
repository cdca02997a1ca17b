"""Builds the deploy net, which maps raw observations to an action or to the actions' scores."""

from __future__ import annotations

from typing import Any

import numpy as np

from caffepg.agent.model import Model
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.distributions.greedy import Greedy
from caffepg.errors import CaffePGError, optional_import
from caffepg.interop.portable import operators, trunk
from caffepg.interop.portable.trunk import ACTION

ONNX_ADVICE = "so nothing was written. The Caffe model alone can be exported, without ONNX or C"
_OPSET = 13


def outputs_of(deployed: Graph) -> list[str]:
    """Return the names of a deploy net's output blobs."""
    return [ACTION, trunk.STATE_OUT] if trunk.STATE_OUT in deployed.blobs else [ACTION]


def score_factor(model: Model) -> float:
    """Return the factor that gives a greedy policy's scores the units of the env's rewards."""
    return 1 / model.reward_factor if isinstance(model.distribution, Greedy) else 1.0


def build(model: Model) -> Builder:
    """Return the deploy net with its parameters. Its batch size is 1, which a user may change."""
    distribution = model.distribution
    try:
        net, blobs = trunk.build(model, distribution.export_blobs, model.params)
    except operators.UnsupportedLayer as error:
        cause = "cannot be exported, since a deployed net has stock layers only"
        raise CaffePGError(f"{error} {cause}") from None
    scores = distribution.deploy(net, blobs)
    if score_factor(model) != 1:
        net.layer("Power", scores, power_param={"scale": score_factor(model)})
    if model.action_map:
        scale, shift, low, high = map(np.array, model.action_map)
        scores = net.clip(net.affine(net.reshape(scores, (-1,)), scale, shift), low, high)
        net.reshape(scores, model.actions.space.shape or (1,))
    net.name_last(ACTION)
    net.graph.check_wiring()
    return net


def to_onnx(net: Builder, shapes: dict[str, list[int]], metadata: dict[str, str]) -> bytes:
    """Return the contents of an ONNX file for the deploy net. `shapes` has each blob's shape."""
    helper, onnx = optional_import("onnx.helper", "onnx"), optional_import("onnx", "onnx")
    from_array = optional_import("onnx.numpy_helper", "onnx").from_array
    try:
        program = operators.convert(net, shapes, outputs_of(net.graph))
    except operators.UnsupportedLayer as error:
        raise CaffePGError(f"{error} cannot be written as ONNX, {ONNX_ADVICE}") from None

    def value_info(name: str) -> Any:
        shape = ["batch", *shapes[name][1:]]
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    # Each node needs a name, because onnxruntime names a fused node after its parts.
    nodes = [
        helper.make_node(kind, inputs, [output], output, **attributes)
        for kind, inputs, output, attributes in program.nodes
    ]
    for name, node in program.outputs.items():
        nodes.append(helper.make_node("Identity", [node], [name]))
    constants = [
        from_array(array.astype(np.float32 if array.dtype.kind == "f" else np.int64), name)
        for name, array in program.constants.items()
    ]
    inputs = list(map(value_info, net.graph.inputs))
    outputs = list(map(value_info, program.outputs))
    body = helper.make_graph(nodes, "policy", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(body, producer_name="caffepg", opset_imports=opsets)
    model.ir_version = 7  # the IR version that goes with this opset
    helper.set_model_props(model, metadata)
    return model.SerializeToString()
