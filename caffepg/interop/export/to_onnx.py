"""The deploy net as an ONNX file."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from caffepg.backend.params import Params
from caffepg.backend.prototxt.graph import Graph
from caffepg.errors import CaffePGError, optional_import
from caffepg.interop.export.deploy import outputs_of
from caffepg.interop.portable import operators

ADVICE = "so nothing was written. The Caffe model alone can be exported, without --onnx"
_OPSET = 13


def convert(
    graph: Graph,
    params: Params,
    shapes: dict[str, list[int]],
    sources: Mapping[str, str] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> bytes:
    """`shapes` has each blob's, and `sources` says where the layers come from, for an error."""
    helper, onnx = optional_import("onnx.helper", "onnx"), optional_import("onnx", "onnx")
    from_array = optional_import("onnx.numpy_helper", "onnx").from_array
    try:
        program = operators.convert(graph, params, shapes, outputs_of(graph), sources or {})
    except operators.UnsupportedLayer as error:
        raise CaffePGError(f"{error} cannot be written as ONNX, {ADVICE}") from None

    def declared(name: str) -> Any:
        shape = ["batch", *shapes[name][1:]]
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    # The nodes have names, since onnxruntime names those that it fuses after them.
    nodes = [
        helper.make_node(kind, inputs, [output], output, **attributes)
        for kind, inputs, output, attributes in program.nodes
    ]
    nodes += [
        helper.make_node("Identity", [node], [name]) for name, node in program.outputs.items()
    ]
    constants = [
        from_array(array.astype(np.float32 if array.dtype.kind == "f" else np.int64), name)
        for name, array in program.constants.items()
    ]
    inputs, outputs = list(map(declared, graph.inputs)), list(map(declared, program.outputs))
    body = helper.make_graph(nodes, "policy", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(body, producer_name="caffepg", opset_imports=opsets)
    model.ir_version = 7  # the one that goes with this opset
    helper.set_model_props(model, dict(metadata or {}))
    return model.SerializeToString()
