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
from caffepg.errors import CaffePGError, log
from caffepg.interop.export.deploy import outputs_of, score_factor
from caffepg.interop.portable.trunk import STATE_IN, input_names, raw_shape, states_for
from caffepg.spaces.observations import Inputs, width
from caffepg.spaces.structure import choices, leaves, nested

_CASES = 64
_RELATIVE, _ABSOLUTE = 2e-4, 1e-7  # tolerances; the first is relative to a score's largest size
_JITTER = 2e-6  # the relative change of a parameter that simulates rounding
_JITTERS = 8  # the number of random draws of that change
_DISTINCT = 10  # Two cases are told apart by a score that differs by this many tolerances.
_WIDE = 1e6  # A Box with a larger range has its bounds only to say that any value may occur.


@dataclass
class TestCases:
    """Inputs of a deploy net, with the outputs that every runtime must give for them."""

    inputs: Inputs  # raw and in the deploy net's order, with a row for each case
    scores: np.ndarray  # (cases, values): the policy's scores or actions, then any next state
    tolerance: np.ndarray  # for each value

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def state_size(self) -> int:
        return self.inputs[STATE_IN].shape[1] if STATE_IN in self.inputs else 0

    def batch(self, rows: list[int]) -> Inputs:
        return {name: array[rows] for name, array in self.inputs.items()}

    def varied(self, count: int) -> list[int]:
        """Return up to `count` rows, whose scores differ or, failing that, whose inputs do."""

        def scores_differ(one: int, other: int) -> Any:
            return (abs(self.scores[one] - self.scores[other]) > _DISTINCT * self.tolerance).any()

        def inputs_differ(one: int, other: int) -> Any:
            return any((array[one] != array[other]).any() for array in self.inputs.values())

        rows: list[int] = []
        for differ, row in itertools.product((scores_differ, inputs_differ), range(len(self))):
            if len(rows) < count and all(differ(row, other) for other in rows):
                rows.append(row)
        return rows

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
    inputs = {name: np.concatenate([raw[name] for raw, _ in drawn]) for name in caffe.inputs}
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
    if (np.ptp(scores, axis=0) <= tolerance).all():
        log.warning(
            "the policy gives the same output for all %d random observations, so neither the "
            "export's check nor the manifest's examples can show that an input is misread",
            len(cases),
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
    drawn = {
        key: [_random_value(leaf, rng) for leaf in leaves(space)]
        for key, space in observations.spaces.items()
    }
    inputs = {}
    for key, name in input_names(observations).items():
        space = observations.spaces[key]
        if model.normalizer and key in model.normalizer.affine:
            drawn[key] = _near_the_runs(space, drawn[key], model.normalizer.affine[key], rng)
        values = np.concatenate([np.ravel(value).astype(np.float32) for value in drawn[key]])
        inputs[name] = values.reshape(1, *raw_shape(space))
    by_key = {key: nested(observations.spaces[key], iter(parts)) for key, parts in drawn.items()}
    obs = by_key if observations.per_key else by_key["obs"]
    net_inputs, next_states = model.normalized(encode(model, obs, to_act=False).raw_inputs), []
    if model.recurrent_state:
        states = states_for(model, model.distribution.export_blobs)
        state = rng.uniform(-1, 1, model.recurrent_state.size)
        net_inputs.update(model.recurrent_state.split(state, ()))
        if states:  # There are none if only the critic is recurrent.
            inputs[STATE_IN] = np.hstack([net_inputs[name] for name in states])
            next_states = model.network.predict(tuple(states.values()), net_inputs, 1)
    outputs = model.network.predict(model.distribution.sample_blobs, net_inputs, 1)
    scores = model.distribution.exported(outputs) * score_factor(model)
    if model.action_map:
        scores = model.action_map.applied(scores)
    return inputs, np.hstack([scores, *next_states])[0]


def _near_the_runs(
    space: Any, values: list[Any], affine: tuple[np.ndarray, np.ndarray], rng: np.random.Generator
) -> list[Any]:
    """Redraw each Box's values from the normaliser's statistics, so that they are not clipped."""
    mean, scale = map(np.ravel, affine)
    near = (mean + 3 * rng.normal(size=mean.shape) / scale).astype(np.float32)
    parts = np.split(near, np.cumsum([width(leaf) for leaf in leaves(space)])[:-1])
    return [
        part.reshape(leaf.shape) if isinstance(leaf, spaces.Box) else value
        for leaf, part, value in zip(leaves(space), parts, values)
    ]


def _random_value(space: Any, rng: np.random.Generator) -> Any:
    if not isinstance(space, spaces.Box):
        sizes, starts = choices(space)
        return (starts + rng.integers(sizes)).reshape(space.shape)
    if space.low.dtype.kind in "iu" and space.is_bounded():
        return rng.integers(space.low, space.high, dtype=space.low.dtype, endpoint=True)
    # Values cover a narrow range. In a wide range, they stay near the point nearest to 0.
    noise, radius = rng.normal(size=space.shape), space.high / 2 - space.low / 2
    with np.errstate(invalid="ignore", over="ignore"):
        covering = space.low + radius * (1 + np.tanh(noise))
    nearest = np.clip(0.0, space.low, space.high)
    offset = noise * np.maximum(1, np.abs(nearest) / 10)
    is_inside = (space.low <= nearest + offset) & (nearest + offset <= space.high)
    near = nearest + np.where(is_inside, offset, -offset)
    values = np.where(radius < _WIDE / 2, covering, near)
    return np.clip(values, space.low, space.high).astype(np.float32)
