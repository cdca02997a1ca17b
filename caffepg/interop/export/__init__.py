"""Shipping a policy: raw observations in, actions out, in stock Caffe layers or in ONNX."""

from __future__ import annotations

from pathlib import Path

from caffepg import files
from caffepg.agent.policy import Policy
from caffepg.backend import probe
from caffepg.backend.params import to_caffemodel
from caffepg.errors import CaffePGError, log
from caffepg.interop.export import compare, deploy, manifest, runtimes, to_onnx, verify


def export(policy: Policy, out: Path, onnx: bool = False) -> list[Path]:
    """Write the files, once each has been seen to give `policy`'s scores. Returns their paths."""
    deployed = deploy.build(policy.model)
    graph, params = deployed.graph, deployed.params
    text, caffemodel = graph.text().encode(), to_caffemodel(graph, params)
    contents = {"deploy.prototxt": text, "deploy.caffemodel": caffemodel}
    caffe = runtimes.in_caffe(text, caffemodel)
    trials = verify.verified(policy, caffe)
    described = manifest.text(policy, graph, trials)
    contents["manifest.json"] = described.encode()

    if onnx:
        shapes = probe.shapes(graph).blobs
        metadata = {"caffepg.manifest": described}
        contents["policy.onnx"] = to_onnx.convert(graph, params, shapes, deployed.sources, metadata)
        onnxruntime = runtimes.OnnxRuntime()
        if onnxruntime.missing:
            log.warning("policy.onnx was not checked in onnxruntime: %s", onnxruntime.missing)
        elif cause := compare.difference(onnxruntime, deployed, caffe, trials):
            raise CaffePGError(f"{cause}, {to_onnx.ADVICE}")

    opencv = runtimes.OpenCV()
    if opencv.missing:
        log.warning("the Caffe model was not checked in OpenCV: %s", opencv.missing)
    elif cause := compare.difference(opencv, deployed, caffe, trials):
        log.warning("%s. The model is right in Caffe; do not use it in OpenCV", cause)

    for name, data in contents.items():
        files.write_atomic(out / name, data)
    return [out / name for name in contents]
