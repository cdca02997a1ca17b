"""Writes manifest.json, which tells how to use an export. See docs/reference/export.md."""

from __future__ import annotations

import json
import math
from typing import Any, Iterator

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers.utils import create_zero_array

from caffepg.agent.policy import Policy
from caffepg.backend.prototxt.graph import Graph
from caffepg.envs import action_map
from caffepg.envs.make import parsed_wrapper
from caffepg.interop.export.verify import TestCases
from caffepg.interop.portable.trunk import ACTION, STATE_IN, STATE_OUT, input_names
from caffepg.spaces.actions import DiscreteActions
from caffepg.spaces.composite import CompositeActions, spans
from caffepg.spaces.structure import NESTED, children, describe, entries, leaf_values, nested

FORMAT_VERSION = 2
_EXAMPLES, _EXAMPLE_VALUES = 3, 30_000  # Inputs with many values get fewer examples.
# An export is made to be handed on, and an argument of a user's env or wrapper may be a password.
_PACKAGES_WITHOUT_SECRETS = ("gymnasium", "stable_baselines3", "caffepg")
_NEAREST_TO_ZERO = "the frame that is nearest to zeros within its space"


def text(policy: Policy, deployed: Graph, cases: TestCases) -> str:
    """Return the manifest as JSON, with one line for each top-level key."""
    model, env_source = policy.model, policy.env_source
    inputs = [_input(policy, name, shape) for name, shape in deployed.inputs.items()]
    outputs = [_action(policy)]
    if cases.state_size:
        meaning = f"the next step's {STATE_IN}"
        outputs.append({"name": STATE_OUT, "shape": [1, cases.state_size], "meaning": meaning})
    manifest = {
        "format_version": FORMAT_VERSION,
        "env": env_source.id,
        "env_kwarg_names": list(env_source.kwargs),
        "wrappers_not_inside": [
            _without_secrets(entry)
            for entry in env_source.wrappers
            if parsed_wrapper(entry)[1] not in action_map.NAMES
        ],
        "frame_stack": _frame_stack(policy),
        "normalization_inside": model.normalizer is not None,
        "inputs": inputs,
        "outputs": outputs,
        "examples": list(_examples(cases)),
    }
    if env_source.id is None:
        manifest["note"] = "the env was no id, so wrappers that it had of its own are not listed"
    lines = [f" {json.dumps(key)}: {_as_json(value)}" for key, value in manifest.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _without_secrets(entry: Any) -> Any:
    """Return an entry of the option `wrappers`, with only the names of any unknown arguments."""
    module, _, arguments = parsed_wrapper(entry)
    if not arguments or module.partition(".")[0] in _PACKAGES_WITHOUT_SECRETS:
        return entry
    return {name: list(arguments) for name in entry}


def _as_json(value: Any) -> str:
    """Return `value` as strict JSON. That has no infinity, so an open bound becomes null."""
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(finite, ensure_ascii=False)


def _input(policy: Policy, name: str, shape: tuple[int, ...]) -> dict[str, Any]:
    """Describe one input of the deploy net, and the columns of each part of the observation."""
    entry: dict[str, Any] = {"name": name, "shape": list(shape), "dtype": "float32"}
    if name == STATE_IN:
        return {**entry, "meaning": f"zeros at an episode's start, and then the last {STATE_OUT}"}
    observations = policy.model.observations
    own_key = next(key for key, given in input_names(observations).items() if given == name)
    if observations.per_key:
        entry["key"] = own_key
    leaves = list(_leaf_paths(observations.spaces[own_key], []))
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
        if found := policy.model.action_map:
            low, high = np.reshape([found.low, found.high], (2, *part.space.shape))
            entry["space"] = describe(spaces.Box(np.float32(low), np.float32(high)))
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


def _frame_stack(policy: Policy) -> dict[str, Any] | None:
    """Describe the env's outermost frame stack, or return None if the env has no frame stack."""
    env_source = policy.env_source
    wrappers = [parsed_wrapper(entry)[1:] for entry in env_source.wrappers]
    if env_source.frame_stack > 1:
        wrappers.append(("FrameStackObservation", {"stack_size": env_source.frame_stack}))
    for later, (name, arguments) in enumerate(reversed(wrappers)):
        if name not in ("FrameStackObservation", "JoinedFrames"):
            continue
        is_joined = name == "JoinedFrames"
        stack = {
            "frames": arguments["stack_size"],
            "order": "oldest first, newest last",
            "layout": "a new first axis of each part of the observation",
        }
        if is_joined:
            stack["layout"] = f"joined along axis {arguments['axis']} of one frame"
        padding = arguments.get("padding_type", "zero" if is_joined else "reset")
        if str(padding) == "reset":
            padding = "copies of the episode's first frame"
        elif str(padding) == "zero":
            padding = _zero_padding(policy.model.observations.space, arguments, bool(later))
            if later:
                stack["note"] = f"the padding is {_NEAREST_TO_ZERO}, before the later wrappers"
        return {**stack, "padding_at_reset": padding}
    return None


def _zero_padding(space: Any, arguments: dict[str, Any], has_later_wrappers: bool) -> Any:
    """Return "zeros", or the frame that Gymnasium pads with if the frame's space excludes zero.

    `space` is the policy's, which is the stack's own unless later wrappers change it.
    """
    stacks = leaf_values(space, create_zero_array(space))
    if not any(np.any(stack) for stack in stacks):
        return "zeros"
    if has_later_wrappers:
        return _NEAREST_TO_ZERO
    count, axis = arguments["stack_size"], arguments.get("axis")
    axes = leaf_values(space, axis) if isinstance(axis, dict) else [axis] * len(stacks)
    frames = (x[0] if at is None else np.split(x, count, at)[0] for x, at in zip(stacks, axes))
    return nested(space, (frame.tolist() for frame in frames))


def _examples(cases: TestCases) -> Iterator[dict[str, Any]]:
    """Yield a few of the test cases, with which a user can check a port of the net."""

    def shortest(array: np.ndarray) -> list[Any]:
        """Return `array` as a list, with the fewest digits that give the same float32 values."""
        return array.astype(np.float32).astype(str).astype(float).tolist()

    size = sum(math.prod(array.shape[1:]) for array in cases.inputs.values())
    scores = cases.scores.shape[1] - cases.state_size
    for row in cases.varied(min(_EXAMPLES, max(_EXAMPLE_VALUES // size, 1))):
        outputs = {ACTION: shortest(cases.scores[[row], :scores])}
        if cases.state_size:
            outputs[STATE_OUT] = shortest(cases.scores[[row], scores:])
        inputs = {name: shortest(array) for name, array in cases.batch([row]).items()}
        yield {"inputs": inputs, "outputs": outputs, "tolerance": float(cases.tolerance.max())}
