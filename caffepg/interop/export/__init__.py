"""Exports a policy as a net of stock Caffe layers, as ONNX or as C, with its preprocessing."""

from __future__ import annotations

import json
from pathlib import Path

from caffepg.agent.policy import Policy
from caffepg.backend.params import to_caffemodel
from caffepg.errors import CaffePGError, log
from caffepg.interop.export import deploy, folder, manifest, plain_c, runtimes, verify


def export(
    policy: Policy, out: Path, onnx: bool = False, c: bool = False, c_prefix: str = "policy"
) -> list[Path]:
    """Write the export's files into `out`, and return their paths.

    Nothing is written unless Caffe, and onnxruntime for an ONNX file, reproduce the policy's
    scores. A difference in OpenCV is only a warning, and so is a runtime that is not installed.
    """
    if c:
        plain_c.check_can_write(c_prefix)
    elif c_prefix != "policy":
        raise CaffePGError("a C prefix is given, but no C is asked for; add --c, or c=True")
    deployed = deploy.build(policy.model)
    graph, params = deployed.graph, deployed.params
    text, caffemodel = graph.text().encode(), to_caffemodel(graph, params)
    contents = {"deploy.prototxt": text, "deploy.caffemodel": caffemodel}
    caffe = runtimes.load_in_caffe(text, caffemodel)
    cases = verify.verified_cases(policy, caffe)
    manifest_text = manifest.text(policy, graph, cases)
    contents["manifest.json"] = manifest_text.encode()
    comparison = runtimes.Comparison(deployed, caffe, cases)

    if onnx:
        metadata = {"caffepg.manifest": manifest_text}
        contents["policy.onnx"] = deploy.to_onnx(deployed, comparison.shapes, metadata)
        onnxruntime = runtimes.OnnxRuntime()
        if onnxruntime.missing:
            log.warning("policy.onnx was not checked in onnxruntime: %s", onnxruntime.missing)
        elif cause := comparison.difference(onnxruntime):
            raise CaffePGError(f"{cause}, {deploy.ONNX_ADVICE}")

    if c:
        onnx_file = deploy.to_onnx(deployed, comparison.shapes, metadata={})
        sources = plain_c.files(onnx_file, json.loads(manifest_text), c_prefix)
        plain_c.check(sources, cases, c_prefix)
        contents.update(sources)

    opencv = runtimes.OpenCV()
    if opencv.missing:
        log.warning("the Caffe model was not checked in OpenCV: %s", opencv.missing)
    elif cause := comparison.difference(opencv):
        log.warning("%s. The model is right in Caffe; do not use it in OpenCV", cause)

    return folder.write(out, contents)
