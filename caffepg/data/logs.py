"""Checks logged transitions, and turns them into a rollout. Each error names an array and a row."""

from __future__ import annotations

import bisect
from typing import Any, Callable, Mapping

import numpy as np
from gymnasium.spaces import Tuple

from caffepg.data.rollout import Rollout
from caffepg.errors import CaffePGError
from caffepg.spaces.actions import BoxActions
from caffepg.spaces.batches import mapped, of_vector_env
from caffepg.spaces.compatibility import Codecs
from caffepg.spaces.masks import ObservedMasks
from caffepg.spaces.observations import Inputs, first_bad_row
from caffepg.spaces.structure import NESTED

NAMES = ("obs", "actions", "rewards", "next_obs", "terminated", "truncated")
_ROUNDING = 1e-6  # An action may lie outside its Box by this share of a bound's size.


def as_rollout(arrays: Mapping[str, Any], codecs: Codecs, obeys_masks: bool) -> Rollout:
    """Return the transitions under NAMES as a rollout, whose rewards are still the env's own."""
    spaces = {"obs": codecs.observations.space, "next_obs": codecs.observations.space}
    spaces["actions"] = codecs.actions.space
    arrays = {name: _as_batch(name, arrays[name], spaces.get(name)) for name in NAMES}
    count = _common_length(arrays)

    def converted(name: str, convert: Callable[[Any, int], Any]) -> Any:
        return _converted(name, arrays[name], count, convert)

    masks = ObservedMasks(codecs.observations.space, codecs.actions)

    def observed(values: Any, rows: int) -> tuple[Inputs, np.ndarray | None]:
        batch = of_vector_env(codecs.observations.space, values, rows)
        inputs = codecs.observations.encode(batch)
        if first_bad_row(inputs) is not None:
            raise CaffePGError("it holds NaN or infinity")
        given = masks.of(batch) if obeys_masks else None
        return inputs, None if given is None else codecs.actions.encode_masks(given)

    inputs, mask = converted("obs", observed)
    next_inputs, next_mask = converted("next_obs", observed)
    actions = converted("actions", lambda values, rows: _actions(codecs.actions, values, rows))
    rewards = converted("rewards", _numbers)
    terminated = converted("terminated", _flags)
    is_last = terminated | converted("truncated", _flags)
    for name, array in inputs.items():
        is_last[:-1] |= (
            (next_inputs[name][:-1] != array[1:]).reshape(count - 1, array[0].size).any(1)
        )
    is_last[-1] = True

    lasts = np.flatnonzero(is_last)
    starts = np.concatenate([[0], lasts[:-1] + 1])
    lengths = lasts + 1 - starts
    next_row = np.arange(1, count + 1)
    next_row[lasts] = count + np.arange(len(lasts))
    raw = {
        name: np.concatenate([array, next_inputs[name][lasts]]) for name, array in inputs.items()
    }
    return Rollout(
        codecs=codecs,
        net_inputs=raw,
        raw_inputs=raw,
        action_mask=None if mask is None else np.concatenate([mask, next_mask[lasts]]),
        raw_actions=actions,
        rewards=rewards,
        terminated=terminated,
        truncated=is_last & ~terminated,
        starts=starts,
        lengths=lengths,
        infos={},
        next_row=next_row,
        slots=np.full(len(starts), -1),
        finished=np.ones(len(starts), bool),
        pieces=[(-1, *piece, True) for piece in zip(starts.tolist(), lengths.tolist())],
        from_start=[True] * len(starts),
    )


def _as_batch(name: str, values: Any, space: Any) -> Any:
    """Return something that can be sliced by rows, or a dict or a tuple of such things."""
    if isinstance(values, Mapping):
        return {key: _as_batch(f"{name}/{key}", part, None) for key, part in values.items()}
    if isinstance(values, tuple) and isinstance(space, NESTED):
        return tuple(_as_batch(name, part, None) for part in values)
    if isinstance(values, (list, tuple)):
        return list(values)
    if np.ndim(values) == 0:
        raise CaffePGError(f"{name} must have a row for each step, not be {values!r:.80}")
    if isinstance(space, Tuple) and np.shape(values)[1:2] != (len(space),):
        raise CaffePGError(f"{name} has the shape {np.shape(values)}, which does not fit {space}")
    return np.asarray(values)


def _common_length(arrays: Mapping[str, Any]) -> int:
    lengths: dict[str, int] = {}

    def measure(name: str, values: Any) -> None:
        if isinstance(values, (dict, tuple)):
            for key, part in values.items() if isinstance(values, dict) else enumerate(values):
                measure(f"{name}/{key}", part)
        else:
            lengths[name] = len(values)

    for name, values in arrays.items():
        measure(name, values)
    usual = max(lengths.values(), key=list(lengths.values()).count)
    for name, length in lengths.items():
        if length != usual:
            raise CaffePGError(f"{name} has {length:,} rows, and the other arrays have {usual:,}")
    if not usual:
        raise CaffePGError("the arrays have no rows")
    return usual


def _converted(name: str, values: Any, count: int, convert: Callable[[Any, int], Any]) -> Any:
    """Return `convert(values, count)`, or raise an error for the first row that it refuses."""
    try:
        return convert(values, count)
    except CaffePGError as error:
        cause = error

    class Refusals:
        """Entry i says whether any row up to i is refused."""

        def __getitem__(self, row: int) -> bool:
            return _refusal(convert, values, 0, row + 1) is not None

    row = bisect.bisect_left(Refusals(), True, 0, count - 1)  # type: ignore[arg-type]
    raise CaffePGError(f"{name}, row {row}: {_refusal(convert, values, row, row + 1) or cause}")


def _refusal(convert: Callable[[Any, int], Any], values: Any, start: int, stop: int) -> Any:
    try:
        convert(mapped(lambda part: part[start:stop], values), stop - start)
    except CaffePGError as error:
        return error
    return None


def _floats(values: Any) -> np.ndarray:
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError):
        raise CaffePGError("it must hold numbers, as many as the rows before") from None
    if not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise CaffePGError("it holds NaN or infinity")
    return array


def _numbers(values: Any, rows: int) -> np.ndarray:
    array = _floats(values)
    if array.size != rows:
        raise CaffePGError(f"it must be one number, and has the shape {array.shape[1:]}")
    return array.flatten()


def _flags(values: Any, rows: int) -> np.ndarray:
    numbers = _numbers(values, rows)
    if ((numbers != 0) & (numbers != 1)).any():
        raise CaffePGError(f"it must be true or false, or 1 or 0, not {numbers[0]:g}")
    return numbers == 1


def _actions(actions: Any, values: Any, rows: int) -> np.ndarray:
    if not isinstance(actions, BoxActions):
        return actions.encode(values, rows)
    array = _floats(values)
    if array.size != rows * actions.width:
        raise CaffePGError(f"its shape is {array.shape[1:]}, not {actions.space.shape}")
    flat = array.reshape(rows, actions.width)
    bounded = flat.clip(actions.low, actions.high)
    if (np.abs(flat - bounded) > _ROUNDING * np.maximum(np.abs(bounded), 1)).any():
        raise CaffePGError(f"{flat[0]} lies outside {actions.space}")
    return actions.encode(bounded.reshape(array.shape), rows)
