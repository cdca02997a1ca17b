"""Checking an exported model against `policy.act`."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
from gymnasium import spaces

from caffepg.agent.policy import Policy
from caffepg.backend import spec
from caffepg.backend.net import Net
from caffepg.backend.params import load_caffemodel
from caffepg.envs.actions import Choices
from caffepg.envs.images import is_byte_image
from caffepg.envs.observations import Inputs
from caffepg.envs.spaces import children, choices
from caffepg.errors import CaffePGError, optional_import
from caffepg.export.deploy import raw_shape

Runner = Callable[[Inputs], np.ndarray]  # one row of each raw input, to one row of `action`
_TRIALS = 64


def in_caffe(text: bytes, caffemodel: bytes) -> Runner:
    graph = spec.parse_net(text.decode(), "deploy.prototxt")
    net = Net.load(graph, fast=False)
    load_caffemodel(graph, net.params, caffemodel, "deploy.caffemodel")

    def run(inputs: Inputs) -> np.ndarray:
        net.feed(inputs, slice(1))
        net.forward()
        return net.view("action")[0]

    return run


def in_onnxruntime(model: bytes) -> Runner:
    session = optional_import("onnxruntime", "onnx").InferenceSession(model)
    names = [given.name for given in session.get_inputs()]
    return lambda inputs: session.run(["action"], {name: inputs[name] for name in names})[0][0]


def verify(policy: Policy, run: Runner, what: str) -> None:
    model, rng = policy.model, np.random.default_rng(0)
    observations, actions = model.observations, model.actions
    for _ in range(_TRIALS):
        obs = _draw(observations.space, rng)
        inputs = {}
        for name, space in observations.spaces.items():
            if (
                isinstance(space, spaces.Box)
                and model.normalizer
                and name not in observations.images
            ):
                # Near what the run has seen, or the normaliser would clip every value.
                mean, scale = (part.reshape(space.shape) for part in model.normalizer.affine[name])
                near = (mean + 3 * rng.normal(size=space.shape) / scale).astype(np.float32)
                obs = {**obs, name: near} if observations.per_key else near
            values = _values(space, obs[name] if observations.per_key else obs)
            inputs[name] = values.reshape(1, *raw_shape(space))

        expected, exported = np.ravel(policy.act(obs)), np.ravel(run(inputs))
        tolerance = 1e-3 * (1 + np.abs(exported).max())
        if isinstance(actions, Choices):  # of two scores that tie, either may win
            best = np.maximum.reduceat(exported, actions.offsets)
            errors = best - exported[expected - actions.starts + actions.offsets]
            tolerance /= 100
        else:
            errors = np.abs(exported - expected)
        if not (errors <= tolerance).all():
            raise CaffePGError(
                f"{what} does not act as the policy does (it gives {exported} where the policy "
                f"takes {expected}), so nothing was written"
            )


def _draw(space: Any, rng: np.random.Generator) -> Any:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        parts = {key: _draw(part, rng) for key, part in children(space)}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    if is_byte_image(space):
        return rng.integers(256, size=space.shape, dtype=np.uint8)
    if isinstance(space, spaces.Box):
        return np.clip(rng.normal(size=space.shape), space.low, space.high).astype(np.float32)
    sizes, starts = choices(space)
    return (starts + rng.integers(sizes)).reshape(space.shape)


def _values(space: Any, obs: Any) -> np.ndarray:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return np.concatenate([_values(part, obs[key]) for key, part in children(space)])
    return np.ravel(obs).astype(np.float32)
