"""Shipping a policy: raw observations in, actions out, in stock Caffe layers or in ONNX."""

from __future__ import annotations

from pathlib import Path

from caffepg import files
from caffepg.agent.policy import Policy
from caffepg.backend.params import to_caffemodel
from caffepg.export import deploy, verify


def export(policy: Policy, out: Path, onnx: bool = False) -> list[Path]:
    """Write the files, once each has been seen to act as `policy` does. Returns their paths."""
    graph, params = deploy.build(policy.model)
    text, caffemodel = graph.text().encode(), to_caffemodel(graph, params)
    contents = {"deploy.prototxt": text, "deploy.caffemodel": caffemodel}
    verify.verify(policy, verify.in_caffe(text, caffemodel), "the Caffe model")
    if onnx:
        from caffepg.export import to_onnx

        contents["policy.onnx"] = to_onnx.convert(graph, params)
        verify.verify(policy, verify.in_onnxruntime(contents["policy.onnx"]), "the ONNX model")
    for name, data in contents.items():
        files.write_atomic(out / name, data)
    return [out / name for name in contents]
