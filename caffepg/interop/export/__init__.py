"""Exports a policy as a net of stock Caffe layers, as ONNX or as C, with its preprocessing."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from caffepg import trust
from caffepg.agent.policy import Policy
from caffepg.agent.saving import load
from caffepg.backend.params import to_caffemodel
from caffepg.envs import action_map
from caffepg.errors import CaffePGError, log
from caffepg.interop.export import deploy, folder, manifest, plain_c, runtimes, verify
from caffepg.runs import directory
from caffepg.training.api import Run


def export(
    run: str | os.PathLike[str] | Run | Policy,
    out: str | os.PathLike[str],
    *,
    best: bool = False,
    onnx: bool = False,
    c: bool = False,
    c_prefix: str = "policy",
    trust_code: bool = False,
) -> list[Path]:
    """Write a policy as a stock Caffe model with a manifest, and optionally as ONNX and as C.

    Nothing is written unless Caffe, onnxruntime and the compiled C reproduce the policy's scores. A
    difference in OpenCV is only a warning, and so is a runtime or a compiler that is not installed.

    Args:
        run: A run directory, the `Run` that `train` returned, or a policy.
        out: The folder to write into. An earlier export in it is replaced, and other files stay.
            A file of that export which you have edited is kept as NAME.edited.EXT.
        best: Whether to export the run's model with the best evaluation score, and not its last.
        onnx: Whether to write `policy.onnx` too, which needs the extra `onnx`.
        c: Whether to write `policy.h` and `policy.c` too, which needs the extra `c`.
        c_prefix: What the public names in the C start with, as in `policy_forward`. Policies with
            different prefixes can be linked into one program.
        trust_code: As for `load`.

    Returns:
        The paths of the files that were written.

    Raises:
        CaffePGError: The run cannot be opened, a layer cannot be exported, an exported model does
            not act as the policy does, or a file of the user's own would be overwritten.
    """
    path = directory.as_path(out)
    if c:
        plain_c.check_can_write(c_prefix)
    elif c_prefix != "policy":
        raise CaffePGError("a C prefix is given, but no C is asked for; add --c, or c=True")
    with trust.trusting(trust_code):
        policy = _policy_of(run, best)
    _find_action_map(policy)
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

    return folder.write(path, contents)


def _find_action_map(policy: Policy) -> None:
    """Give the model its action map, if it was imported or is from a release that stored none."""
    source = policy.env_source
    if policy.model.action_map or set(source.wrapper_names()).isdisjoint(action_map.NAMES):
        return
    if source.id:
        with contextlib.closing(source.make()) as env:
            policy.model.action_map = vars(env).get(action_map.ATTRIBUTE)
    if not policy.model.action_map:
        raise CaffePGError(
            "the run's wrappers change its actions in a way that an export cannot repeat. Train "
            "without RescaleAction and ClipAction, whose work the option rescale_actions does"
        )


def _policy_of(run: str | os.PathLike[str] | Run | Policy, best: bool) -> Policy:
    if isinstance(run, Run):
        return load(run.path, best) if best else run.policy
    if not isinstance(run, Policy):
        return load(run, best)
    if best:
        raise CaffePGError("best needs a run or its directory, since a policy has only one model")
    return run
