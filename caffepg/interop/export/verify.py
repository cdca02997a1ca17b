"""The observations that an export is tried on, and the scores that it must give for them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from caffepg.agent.policy import Policy, encode
from caffepg.backend.net import Net
from caffepg.backend.params import of_layer
from caffepg.backend.prototxt import heads
from caffepg.errors import CaffePGError
from caffepg.interop.export.deploy import outputs_of
from caffepg.interop.portable.trunk import STATE_IN, raw_shape, states_for
from caffepg.spaces.observations import Inputs
from caffepg.spaces.structure import children, choices

_TRIALS = 64
_RELATIVE, _ABSOLUTE = 2e-4, 1e-7  # the first is of the largest size that a score takes
_JITTER, _JITTERS = 2e-6, 8  # the relative change of a weight that stands for rounding; its draws


@dataclass
class TestCases:
    inputs: Inputs  # raw, with a row for each trial
    scores: np.ndarray  # (trials, values): the policy's scores or actions, and any next state
    tolerance: np.ndarray  # for each value

    def __len__(self) -> int:
        return len(self.scores)

    def batch(self, rows: list[int]) -> Inputs:
        return {name: array[rows] for name, array in self.inputs.items()}

    def mismatch(self, rows: list[int], found: np.ndarray) -> str | None:
        expected = self.scores[rows]
        if found.size != expected.size:
            return f"gives {found.size} values where the policy has {expected.size}"
        found = found.reshape(expected.shape)
        excess = np.abs(found - expected) / self.tolerance
        if (excess <= 1).all():
            return None
        worst = excess.argmax()
        return f"gives {found.flat[worst]:.6g} where the policy has {expected.flat[worst]:.6g}"


def verified(policy: Policy, caffe: Net) -> TestCases:
    """Trials for the other runtimes, once the deploy net in Caffe has passed them."""
    rng = np.random.default_rng(0)
    drawn = [_trial(policy, rng) for _ in range(_TRIALS)]
    drawn = [trial for trial in drawn if np.isfinite(trial[1]).all()]
    if not drawn:
        raise CaffePGError(
            "the policy gives NaN or infinity on random observations, so its export cannot be "
            "checked and nothing was written"
        )
    inputs = {name: np.concatenate([raw[name] for raw, _ in drawn]) for name in drawn[0][0]}
    scores = np.array([row for _, row in drawn], float)
    found = np.array([_forward(caffe, inputs, row) for row in range(len(drawn))])
    tolerance = _RELATIVE * np.abs(scores).max(0) + _ABSOLUTE
    if found.shape == scores.shape:
        tolerance += _rounding(caffe, inputs, found, rng)
    trials = TestCases(inputs, scores, tolerance)
    cause = trials.mismatch(list(range(len(trials))), found)
    if cause:
        raise CaffePGError(
            f"the Caffe model does not act as the policy does (it {cause}), so nothing was written"
        )
    return trials


def _forward(net: Net, inputs: Inputs, row: int) -> np.ndarray:
    net.forward(inputs, slice(row, row + 1))
    return np.concatenate([net.view(name)[0] for name in outputs_of(net.graph)])


def _rounding(net: Net, inputs: Inputs, found: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """How far each score moves when the weights change in their last bits. Where large terms
    cancel, float32 cannot be as exact as the size of their sum would suggest."""
    layers = itertools.dropwhile(  # those that prepare the inputs round alike everywhere
        lambda layer: layer.type == "Input" or layer.name.startswith(heads.SCOPE), net.graph.layers
    )
    arrays = [array for layer in layers for array in of_layer(net.params, layer.name)]
    saved, moves = [array.copy() for array in arrays], np.zeros_like(found)
    with np.errstate(over="ignore", invalid="ignore"):  # an open bound is the largest float
        for rows in np.array_split(np.arange(len(found)), _JITTERS):
            for array, values in zip(arrays, saved):
                array[...] = values * (1 + _JITTER * rng.standard_normal(array.shape, np.float32))
            for row in rows:
                moves[row] = np.abs(_forward(net, inputs, row) - found[row])
    for array, values in zip(arrays, saved):
        array[...] = values
    return np.where(np.isfinite(moves), moves, 0).max(0)


def _trial(policy: Policy, rng: np.random.Generator) -> tuple[Inputs, np.ndarray]:
    """One row of each raw input, and what the outputs must hold for it."""
    model, observations = policy.model, policy.model.observations
    obs = _draw(observations.space, rng)
    inputs = {}
    for name, space in observations.spaces.items():
        if isinstance(space, spaces.Box) and model.normalizer and name in model.normalizer.affine:
            # Near what the run has seen, or the normaliser would clip every value.
            mean, scale = (part.reshape(space.shape) for part in model.normalizer.affine[name])
            near = (mean + 3 * rng.normal(size=space.shape) / scale).astype(np.float32)
            obs = {**obs, name: near} if observations.per_key else near
        values = _values(space, obs[name] if observations.per_key else obs)
        inputs[name] = values.reshape(1, *raw_shape(space))
    seen, next_states = model.normalized(encode(model, obs, to_act=False).raw_inputs), []
    if model.recurrent_state:
        states = states_for(model, model.distribution.export_blobs)
        seen.update(model.recurrent_state.split(rng.uniform(-1, 1, model.recurrent_state.size), ()))
        if states:  # or the critic alone is recurrent
            inputs[STATE_IN] = np.hstack([seen[name] for name in states])
            next_states = model.network.predict(tuple(states.values()), seen, 1)
    output = model.distribution
    scores = output.exported(model.network.predict(output.sample_blobs, seen, 1))
    return inputs, np.hstack([scores, *next_states])[0]


def _draw(space: Any, rng: np.random.Generator) -> Any:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        parts = {key: _draw(part, rng) for key, part in children(space)}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    if isinstance(space, spaces.Box) and space.low.dtype.kind in "iu" and space.is_bounded():
        return rng.integers(space.low, space.high, dtype=space.low.dtype, endpoint=True)
    if isinstance(space, spaces.Box):
        return np.clip(rng.normal(size=space.shape), space.low, space.high).astype(np.float32)
    sizes, starts = choices(space)
    return (starts + rng.integers(sizes)).reshape(space.shape)


def _values(space: Any, obs: Any) -> np.ndarray:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return np.concatenate([_values(part, obs[key]) for key, part in children(space)])
    return np.ravel(obs).astype(np.float32)
