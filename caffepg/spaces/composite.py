"""Converts Dict and Tuple actions to and from arrays.

The parts of such an action are the spaces at its leaves.
"""

from __future__ import annotations

import collections
from typing import Any, Iterator, Mapping, Sequence, Union

import numpy as np

from caffepg.errors import CaffePGError
from caffepg.spaces.actions import BoxActions, DiscreteActions
from caffepg.spaces.structure import NESTED, children, leaf_values, nested, plain_key

Simple = Union[DiscreteActions, BoxActions]


class CompositeActions:
    """Has the methods of DiscreteActions and BoxActions, and applies them to each part.

    A raw sample is the concatenation of the parts' raw samples, as floats. An action mask and a
    critic's input are concatenated in the same way.
    """

    def __init__(self, space: Any, parts: Mapping[str, Simple]) -> None:
        self.space, self.parts = space, dict(parts)
        self.squash = any(part.squash for part in parts.values())
        self.width = sum(part.width for part in parts.values())
        self.entries = sum(part.entries for part in parts.values())
        self.mask_width = sum(part.mask_width for part in parts.values())
        self._spans = spans([part.entries for part in parts.values()])
        self._mask_spans = spans([part.mask_width for part in parts.values()])

    def split(self, raw: np.ndarray) -> list[np.ndarray]:
        """Return the raw samples of each part, in that part's dtype."""
        return [
            raw[:, span].astype(np.intp if part.mask_width else np.float32)
            for part, span in zip(self.parts.values(), self._spans)
        ]

    def joined(self, raws: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(raws, axis=1, dtype=np.float32)

    def split_masks(self, action_mask: np.ndarray | None) -> list[np.ndarray | None]:
        """Return the action mask of each part, or None for a part that has no mask."""
        return [
            action_mask[:, span] if action_mask is not None and part.mask_width else None
            for part, span in zip(self.parts.values(), self._mask_spans)
        ]

    def _each(self, raw: np.ndarray) -> Iterator[tuple[Simple, np.ndarray]]:
        return zip(self.parts.values(), self.split(raw))

    def decode(self, raw: np.ndarray) -> Any:
        """Return the actions as a dict or tuple of arrays, as a vector env takes them."""
        return nested(self.space, (part.decode(own) for part, own in self._each(raw)))

    def unclipped(self, raw: np.ndarray) -> Any:
        return nested(self.space, (part.unclipped(own) for part, own in self._each(raw)))

    def commands(self, raw: np.ndarray) -> Sequence[Any]:
        """Return a list with one nested action for each row, as single envs take them."""
        by_part = [part.commands(own) for part, own in self._each(raw)]
        return [nested(self.space, iter(row)) for row in zip(*by_part)]

    def features(self, raw: np.ndarray) -> np.ndarray:
        return self.joined([part.features(own) for part, own in self._each(raw)])

    def encode(self, actions: Any, rows: int) -> np.ndarray:
        """Return the raw samples for a list of actions, or for what `unclipped` returns."""
        if isinstance(actions, list):
            by_row = [self._leaves(action, "an action") for action in actions]
            by_part = [[row[index] for row in by_row] for index in range(len(self.parts))]
        else:
            by_part = self._leaves(actions, "a batch of actions")
        parts = self.parts.values()
        return self.joined([part.encode(own, rows) for part, own in zip(parts, by_part)])

    def _leaves(self, value: Any, what: str) -> list[Any]:
        try:
            return leaf_values(self.space, value)
        except (LookupError, TypeError):
            raise CaffePGError(f"{value!r:.80} is not {what} of {self.space}") from None

    def encode_masks(self, masks: Sequence[Any]) -> np.ndarray:
        """Return the action masks of several envs as one array.

        Each mask is flat, or is nested as the action is. In a nested mask, a part that is missing
        or None allows every action.
        """
        if not self.mask_width:
            raise CaffePGError(f"an action mask needs discrete actions, and these are {self.space}")
        by_row = [self._masks_of_parts(mask) for mask in masks]
        return np.concatenate(
            [
                part.encode_masks([row[index] for row in by_row])
                for index, part in enumerate(self.parts.values())
                if part.mask_width or any(row[index] is not None for row in by_row)
            ],
            axis=1,
        )

    def _masks_of_parts(self, mask: Any) -> list[Any]:
        is_flat = isinstance(mask, (np.ndarray, list, tuple)) and all(map(np.isscalar, mask))
        if is_flat and len(mask) == self.mask_width:
            return [mask[span] if span.stop > span.start else None for span in self._mask_spans]
        try:
            if not is_flat:
                return list(masks_of_parts(self.space, mask))
        except TypeError:
            pass
        raise CaffePGError(
            f"an action mask for {self.space} needs {self.mask_width} values, or a mask for each "
            f"discrete part under its key, and this one is {str(mask)[:80]}"
        )

    def check_allowed(self, raw: np.ndarray, action_mask: np.ndarray) -> None:
        for (part, own), own_mask in zip(self._each(raw), self.split_masks(action_mask)):
            if own_mask is not None:
                part.check_allowed(own, own_mask)

    def rows_without_action(self, action_mask: np.ndarray) -> np.ndarray:
        pairs = zip(self.parts.values(), self.split_masks(action_mask))
        rows = [part.rows_without_action(own) for part, own in pairs if own is not None]
        return np.unique(np.concatenate(rows))


Actions = Union[DiscreteActions, BoxActions, CompositeActions]


def spans(widths: Sequence[int]) -> list[slice]:
    """Return the slice of each part in a concatenation of parts with these widths."""
    ends = np.cumsum(widths).tolist()
    return [slice(end - width, end) for width, end in zip(widths, ends)]


def parts_of(space: Any, name: str = "") -> list[tuple[str, Any]]:
    """Return each part's name and space. Nested keys are joined by "/". A plain space has ""."""
    if not (isinstance(space, NESTED) and len(space)):
        return [(name, space)]
    keys = [plain_key(key) for key, _ in children(space)]
    names = [f"{name}/{key}" if name else str(key) for key in keys]
    if "" in names:
        raise CaffePGError(f"the action space {space} has an empty key")
    parts = [x for own, (_, child) in zip(names, children(space)) for x in parts_of(child, own)]
    for repeated, count in collections.Counter(own for own, _ in parts).items():
        if count > 1:
            raise CaffePGError(
                f"the keys of the action space {space} must differ as text, and {count} parts are "
                f"named {repeated!r}"
            )
    return parts


def masks_of_parts(space: Any, mask: Any) -> Iterator[Any]:
    """Yield each part's mask from a nested mask, with None for a part that the mask leaves out."""
    if not isinstance(space, NESTED):
        yield mask
        return
    by_key = mask if isinstance(mask, Mapping) else dict(enumerate(() if mask is None else mask))
    if not by_key.keys() <= dict(children(space)).keys():
        raise TypeError("a key of no part")
    for key, child in children(space):
        yield from masks_of_parts(child, by_key.get(key))
