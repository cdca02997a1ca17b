"""Reads the action masks under the key "action_mask" of observations, as in PettingZoo."""

from __future__ import annotations

import math
from typing import Any, Iterator, Sequence

import numpy as np
from gymnasium import spaces

from caffepg.errors import CaffePGError
from caffepg.spaces import structure
from caffepg.spaces.batches import Columns, column, mapped
from caffepg.spaces.composite import Actions, CompositeActions, masks_of_parts

KEY = "action_mask"


def has_key(space: Any) -> bool:
    """Return whether a space is a Dict with a key that may hold action masks."""
    return (
        isinstance(space, spaces.Dict)
        and KEY in space.spaces
        and structure.is_supported(space[KEY])
    )


class ObservedMasks:
    """The masks for `actions` in the observations of `space`. It is false if they have none.

    If the observations are a stack of frames, the mask is that of the newest frame.
    """

    def __init__(self, space: Any, actions: Actions) -> None:
        self._actions, self._space, self._is_stacked = actions, None, False
        if has_key(space) and actions.mask_width:
            leaves = structure.leaves(space[KEY])
            example = structure.nested(space[KEY], (np.ones(leaf.shape) for leaf in leaves))
            self._is_stacked = not self._fits(example)
            if not self._is_stacked or self._fits(mapped(_newest, example)):
                self._space = space[KEY]

    def __bool__(self) -> bool:
        return self._space is not None

    def _fits(self, mask: Any) -> bool:
        try:
            self._actions.encode_masks([mask])
        except CaffePGError:
            return False
        return True

    def of(self, batch: Sequence[Any]) -> Sequence[Any] | None:
        """Return the mask of each observation. One that lacks the key has the mask None."""
        if not self:
            return None
        is_vector = isinstance(batch, Columns) and KEY in batch.parts
        masks: Any = column(batch, KEY) if is_vector else [obs.get(KEY) for obs in batch]
        if self._is_stacked:
            return [None if mask is None else mapped(_newest, mask) for mask in masks]
        return masks

    def as_observed(self, table: np.ndarray) -> Any:
        """Return (rows, choices) masks in the form of the key. Stacked frames all get the same."""
        space, actions, rows = self._space, self._actions, len(table)
        leaves = structure.leaves(space)
        arrays = structure.nested(space, (np.empty((rows, *x.shape), x.dtype) for x in leaves))
        pairs: Any = [(arrays, table)]
        if isinstance(actions, CompositeActions) and isinstance(space, structure.NESTED):
            pairs = zip(masks_of_parts(actions.space, arrays), actions.split_masks(table))
        for targets, rest in pairs:
            for target in _arrays_in(targets):
                shape = (1, *target.shape[2:]) if self._is_stacked else target.shape[1:]
                own, rest = np.split(rest, [math.prod(shape)], axis=1)
                target[...] = own.reshape(rows, *shape)
        return arrays


def _newest(frames: Any) -> Any:
    return frames[-1] if np.ndim(frames) else frames


def _arrays_in(nest: Any) -> Iterator[np.ndarray]:
    if isinstance(nest, (dict, tuple)):
        for part in nest.values() if isinstance(nest, dict) else nest:
            yield from _arrays_in(part)
    elif nest is not None:
        yield nest
