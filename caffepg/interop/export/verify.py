"""Makes the test cases of an export: random observations, and the policy's scores for them."""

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
from caffepg.spaces.structure import choices, leaf_values, leaves, nested

_CASES = 64
_RELATIVE, _ABSOLUTE = 2e-4, 1e-7  # tolerances; the first is relative to a score's largest size
_JITTER = 2e-6  # the relative change of a parameter that simulates rounding
_JITTERS = 8  # the number of random draws of that change


@dataclass
class TestCases:
    """Inputs of a deploy net, with the outputs that every runtime must give for them."""

    inputs: Inputs  # raw, with a row for each case
    scores: np.ndarray  # (cases, values): the policy's scores or actions, then any next state
    tolerance: np.ndarray  # for each value

    def __len__(self) -> int:
        return len(self.scores)

    def batch(self, rows: list[int]) -> Inputs:
        return {name: array[rows] for name, array in self.inputs.items()}

    def mismatch(self, rows: list[int], found: np.ndarray) -> str | None:
        """Describe the worst error in the outputs `found` for `rows`, or return None."""
        expected = self.scores[rows]
        if found.size != expected.size:
            return f"gives {found.size} values where the policy has {expected.size}"
        found = found.reshape(expected.shape)
        excess = np.abs(found - expected) / self.tolerance
        if (excess <= 1).all():
            return None
        worst = excess.argmax()
        return f"gives {found.flat[worst]:.6g} where the policy has {expected.flat[worst]:.6g}"


def verified_cases(policy: Policy, caffe: Net) -> TestCases:
    """Draw the test cases, and raise an error unless the deploy net `caffe` passes them."""
    rng = np.random.default_rng(0)
    drawn = [_random_case(policy, rng) for _ in range(_CASES)]
    drawn = [case for case in drawn if np.isfinite(case[1]).all()]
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
        tolerance += _rounding_error(caffe, inputs, found, rng)
    cases = TestCases(inputs, scores, tolerance)
    cause = cases.mismatch(list(range(len(cases))), found)
    if cause:
        raise CaffePGError(
            f"the Caffe model does not act as the policy does (it {cause}), so nothing was written"
        )
    return cases


def _forward(net: Net, inputs: Inputs, row: int) -> np.ndarray:
    net.forward(inputs, slice(row, row + 1))
    return np.concatenate([net.view(name)[0] for name in outputs_of(net.graph)])


def _rounding_error(
    net: Net, inputs: Inputs, found: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return how far each score moves when the parameters change in their last bits.

    Where large terms cancel, float32 is less exact than the size of their sum suggests, so the
    tolerance has to grow by this much.
    """
    layers = itertools.dropwhile(  # The preprocessing layers round alike in every runtime.
        lambda layer: layer.type == "Input" or layer.name.startswith(heads.SCOPE), net.graph.layers
    )
    arrays = [array for layer in layers for array in of_layer(net.params, layer.name)]
    saved, moves = [array.copy() for array in arrays], np.zeros_like(found)
    with np.errstate(over="ignore", invalid="ignore"):  # An open bound is the largest float.
        for rows in np.array_split(np.arange(len(found)), _JITTERS):
            for array, values in zip(arrays, saved):
                array[...] = values * (1 + _JITTER * rng.standard_normal(array.shape, np.float32))
            for row in rows:
                moves[row] = np.abs(_forward(net, inputs, row) - found[row])
    for array, values in zip(arrays, saved):
        array[...] = values
    return np.where(np.isfinite(moves), moves, 0).max(0)


def _random_case(policy: Policy, rng: np.random.Generator) -> tuple[Inputs, np.ndarray]:
    """Return one random row of each raw input, and the outputs that the policy gives for it."""
    model, observations = policy.model, policy.model.observations
    obs = nested(observations.space, (_random_value(x, rng) for x in leaves(observations.space)))
    inputs = {}
    for name, space in observations.spaces.items():
        if isinstance(space, spaces.Box) and model.normalizer and name in model.normalizer.affine:
            # Stay near the run's observations, or the normaliser would clip every value.
            mean, scale = (part.reshape(space.shape) for part in model.normalizer.affine[name])
            near = (mean + 3 * rng.normal(size=space.shape) / scale).astype(np.float32)
            obs = {**obs, name: near} if observations.per_key else near
        parts = leaf_values(space, obs[name] if observations.per_key else obs)
        values = np.concatenate([np.ravel(value).astype(np.float32) for value in parts])
        inputs[name] = values.reshape(1, *raw_shape(space))
    net_inputs, next_states = model.normalized(encode(model, obs, to_act=False).raw_inputs), []
    if model.recurrent_state:
        states = states_for(model, model.distribution.export_blobs)
        state = rng.uniform(-1, 1, model.recurrent_state.size)
        net_inputs.update(model.recurrent_state.split(state, ()))
        if states:  # There are none if only the critic is recurrent.
            inputs[STATE_IN] = np.hstack([net_inputs[name] for name in states])
            next_states = model.network.predict(tuple(states.values()), net_inputs, 1)
    outputs = model.network.predict(model.distribution.sample_blobs, net_inputs, 1)
    return inputs, np.hstack([model.distribution.exported(outputs), *next_states])[0]


def _random_value(space: Any, rng: np.random.Generator) -> Any:
    if isinstance(space, spaces.Box) and space.low.dtype.kind in "iu" and space.is_bounded():
        return rng.integers(space.low, space.high, dtype=space.low.dtype, endpoint=True)
    if isinstance(space, spaces.Box):
        return np.clip(rng.normal(size=space.shape), space.low, space.high).astype(np.float32)
    sizes, starts = choices(space)
    return (starts + rng.integers(sizes)).reshape(space.shape)
