"""Writes manifest.json, which tells a program how to use an export. docs/runs.md describes it."""

from __future__ import annotations

import json
import math
from typing import Any, Iterator

import numpy as np

from caffepg.agent.policy import Policy
from caffepg.backend.prototxt.graph import Graph
from caffepg.envs.make import EnvFactory, parsed_wrapper
from caffepg.interop.export.deploy import ACTION
from caffepg.interop.export.verify import TestCases
from caffepg.interop.portable.trunk import STATE_IN, STATE_OUT
from caffepg.spaces.actions import DiscreteActions
from caffepg.spaces.composite import CompositeActions, spans
from caffepg.spaces.structure import NESTED, children, describe, entries

FORMAT_VERSION = 1
_EXAMPLES, _EXAMPLE_VALUES = 3, 30_000  # Inputs with many values get fewer examples.
_PADDINGS = {"reset": "copies of the episode's first frame", "zero": "zeros"}


def text(policy: Policy, deployed: Graph, cases: TestCases) -> str:
    """Return the manifest as JSON, with one line for each top-level key."""
    model, env_factory = policy.model, policy.env_factory
    inputs = [_input(policy, name, shape) for name, shape in deployed.inputs.items()]
    state_size = deployed.inputs[STATE_IN][1] if STATE_IN in deployed.inputs else 0
    outputs = [_action(policy)]
    if state_size:
        meaning = f"the next step's {STATE_IN}"
        outputs.append({"name": STATE_OUT, "shape": [1, state_size], "meaning": meaning})
    manifest = {
        "format_version": FORMAT_VERSION,
        "env": env_factory.id,
        "env_kwargs": env_factory.kwargs,
        "wrappers_not_inside": env_factory.wrappers,
        "frame_stack": _frame_stack(env_factory),
        "normalization_inside": model.normalizer is not None,
        "inputs": inputs,
        "outputs": outputs,
        "examples": list(_examples(cases, state_size)),
    }
    if env_factory.id is None:
        manifest["note"] = "the env was no id, so wrappers that it had of its own are not listed"
    lines = [f" {json.dumps(key)}: {_as_json(value)}" for key, value in manifest.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _as_json(value: Any) -> str:
    """Return `value` as strict JSON. That has no infinity, so an open bound becomes null."""
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(finite, ensure_ascii=False)


def _input(policy: Policy, name: str, shape: tuple[int, ...]) -> dict[str, Any]:
    """Describe one input of the deploy net, and the columns of each part of the observation."""
    entry: dict[str, Any] = {"name": name, "shape": list(shape), "dtype": "float32"}
    if name == STATE_IN and name not in policy.model.observations.spaces:
        return {**entry, "meaning": f"zeros at an episode's start, and then the last {STATE_OUT}"}
    leaves = list(_leaf_paths(policy.model.observations.spaces[name], []))
    columns = spans([entries(leaf) for _, leaf in leaves])
    parts = [
        {"key": key, "columns": [span.start, span.stop], "space": describe(leaf)}
        for (key, leaf), span in zip(leaves, columns)
    ]
    meaning = "the env's own values, unscaled, in row-major order; a discrete one is not one-hot"
    return {**entry, "meaning": meaning, "parts": parts}


def _leaf_paths(space: Any, path: list[Any]) -> Iterator[tuple[list[Any], Any]]:
    """Yield each leaf of a nested space, after the list of keys that leads to the leaf."""
    if isinstance(space, NESTED):
        for key, child in children(space):
            yield from _leaf_paths(child, [*path, key])
    else:
        yield path, space


def _action(policy: Policy) -> dict[str, Any]:
    """Describe the output `action`, and the columns of each part of the action."""
    actions = policy.model.actions
    codecs = list(actions.parts.values()) if isinstance(actions, CompositeActions) else [actions]
    parts = []
    keys = [key for key, _ in _leaf_paths(actions.space, [])]
    for key, part, span in zip(keys, codecs, spans([part.width for part in codecs])):
        entry = {"key": key, "columns": [span.start, span.stop], "space": describe(part.space)}
        entry["meaning"] = "the action itself, within its bounds"
        if isinstance(part, DiscreteActions):
            entry["meaning"] = (
                "scores, in one run for each of `sizes`: drop the illegal ones, take the argmax of "
                "each run, and add its number in `starts`"
            )
            entry.update(sizes=part.sizes.tolist(), starts=part.starts.tolist())
        parts.append(entry)
    is_flat = isinstance(actions, CompositeActions) or actions.mask_width or not actions.space.shape
    shape = [1, actions.width] if is_flat else [1, *actions.space.shape]
    return {"name": ACTION, "shape": shape, "parts": parts}


def _frame_stack(env_factory: EnvFactory) -> dict[str, Any] | None:
    """Describe the env's outermost frame stack, or return None if the env has no frame stack."""
    wrappers = [parsed_wrapper(entry)[1:] for entry in env_factory.wrappers]
    if env_factory.frame_stack > 1:
        wrappers.append(("FrameStackObservation", {"stack_size": env_factory.frame_stack}))
    for name, arguments in reversed(wrappers):
        if name in ("FrameStackObservation", "JoinedFrames"):
            padding = arguments.get("padding_type", "zero" if name == "JoinedFrames" else "reset")
            layout = "a new first axis of each part of the observation"
            if name == "JoinedFrames":
                layout = f"joined along axis {arguments['axis']} of one frame"
            return {
                "frames": arguments["stack_size"],
                "order": "oldest first, newest last",
                "layout": layout,
                "padding_at_reset": _PADDINGS.get(str(padding), padding),
            }
    return None


def _examples(cases: TestCases, state_size: int) -> Iterator[dict[str, Any]]:
    """Yield the first few test cases, with which a user can check a port of the net."""

    def shortest(array: np.ndarray) -> list[Any]:
        """Return `array` as a list, with the fewest digits that give the same float32 values."""
        return array.astype(np.float32).astype(str).astype(float).tolist()

    size = sum(math.prod(array.shape[1:]) for array in cases.inputs.values())
    scores = cases.scores.shape[1] - state_size
    for row in range(min(_EXAMPLES, max(_EXAMPLE_VALUES // size, 1), len(cases))):
        outputs = {ACTION: shortest(cases.scores[[row], :scores])}
        if state_size:
            outputs[STATE_OUT] = shortest(cases.scores[[row], scores:])
        inputs = {name: shortest(array) for name, array in cases.batch([row]).items()}
        yield {"inputs": inputs, "outputs": outputs, "tolerance": float(cases.tolerance.max())}
