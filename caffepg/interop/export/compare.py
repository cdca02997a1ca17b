"""Running the deploy net in another runtime, and finding the layer at which that leaves Caffe."""

from __future__ import annotations

import functools
import math
import signal

import numpy as np

from caffepg import limits
from caffepg.backend import probe
from caffepg.backend.net import Net
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.sandbox import Mark, isolated
from caffepg.errors import CaffePGError
from caffepg.interop.export.runtimes import Runtime
from caffepg.interop.export.verify import TestCases
from caffepg.interop.portable.trunk import STATE_OUT

_BATCH = 3  # the rows of the one batch that is tried
_LAYER_TOLERANCE = 2e-5  # of a blob's largest value


def difference(runtime: Runtime, deployed: Builder, caffe: Net, trials: TestCases) -> str | None:
    """Where and how `runtime` fails to give the policy's scores, or None if it gives them."""
    shapes = probe.shapes(deployed.graph).blobs
    # In child processes: on a layer that it misreads, a runtime can crash as well as raise.
    with runtime.ready_to_fork():
        try:
            fault = isolated(functools.partial(_fault, runtime, deployed, shapes, trials), "")
        except CaffePGError:
            fault = [0], "crashes or hangs on it"
        if fault is None:
            return None
        rows, cause = fault
        try:
            work = functools.partial(_search, runtime, deployed, shapes, caffe, trials, rows)
            where = isolated(work, deployed.graph.origin)
        except CaffePGError as error:  # it starts with the child's last mark
            places = (place for place in deployed.sources.values() if f"{place}:" in str(error))
            where = next(places, deployed.graph.origin)
    return f"{where}: {runtime.name} {cause}"


def _fault(
    runtime: Runtime, deployed: Builder, shapes: dict[str, list[int]], trials: TestCases, _: Mark
) -> tuple[list[int], str] | None:
    """The first rows on which the scores are wrong, and how."""
    rows, batch = [0], [index % len(trials) for index in range(_BATCH)]
    try:
        run = runtime.load(deployed.graph, deployed.params, shapes)
        for rows in [*([index] for index in range(len(trials))), batch]:
            signal.alarm(limits.PROBE_SECONDS)  # the child's time limit is for each pass
            cause = trials.mismatch(rows, run(trials.batch(rows)))
            if cause:
                break
    except Exception as error:
        reason = " ".join(str(getattr(error, "err", None) or error).replace("> ", " ").split())
        cause = f"cannot run it ({reason[:300]})"
    return (rows, cause + " in a batch of several rows" * (rows is batch)) if cause else None


def _search(
    runtime: Runtime,
    deployed: Builder,
    shapes: dict[str, list[int]],
    caffe: Net,
    trials: TestCases,
    rows: list[int],
    mark: Mark,
) -> str:
    """The place of the first layer after which the net, cut off there, fails or leaves Caffe."""
    graph = deployed.graph
    for count, layer in enumerate(graph.layers[:-1], 1):
        where = deployed.sources.get(layer.name) or graph.where(layer.name)
        mark(where)
        for top in layer.top if layer.type != "Input" and layer.name != STATE_OUT else ():
            signal.alarm(limits.PROBE_SECONDS)
            parts = []
            for row in rows:
                for name, target in caffe.inputs.items():
                    target[...] = trials.inputs[name][row]
                caffe.handle.forward(
                    0, caffe.handle.layer_names.index(graph.layers[count].name) - 1
                )
                parts.append(caffe.view(top).flatten())
            expected, flat = np.concatenate(parts), [*shapes[top][:1], math.prod(shapes[top][1:])]
            try:
                cut = _cut(graph, count, top)
                run = runtime.load(cut, deployed.params, {**shapes, "action": flat})
                run(trials.batch(rows[:1]))  # some faults come only when the batch size changes
                found = run(trials.batch(rows)).reshape(expected.shape)
            except Exception:
                return where
            tolerance = _LAYER_TOLERANCE * np.abs(np.nan_to_num(expected)).max()
            if not np.allclose(found, expected, 0, tolerance, equal_nan=True):
                return where
    return graph.origin


def _cut(graph: Graph, count: int, blob: str) -> Graph:
    """What `blob` needs of the first `count` layers, with `blob` as the output."""
    graph = graph.copy()
    del graph.net.layer[count:]
    graph = graph.pruned([blob])
    output = {"name": "action", "type": "Reshape", "bottom": [blob], "top": ["action"]}
    graph.net.layer.add(**output, reshape_param={"shape": {"dim": [0, -1]}})
    return graph
