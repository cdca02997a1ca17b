"""Stores images so that a frame that several observations have in common is kept only once.

An image becomes a row of references to immutable `bytes`, one for each channel. A channel that the
slot's previous observation had too is the same object, whichever wrapper has stacked the frames.
Python frees a channel when the last row that refers to it is overwritten.
"""

from __future__ import annotations

import math
from typing import Any, Mapping

import numpy as np

from caffepg.data.large_array import LargeArray, in_chunks
from caffepg.data.rollout import Rollout

_OVERHEAD_BYTES = 56  # Python's object and the allocator take this much beside a channel's pixels.


class Frames:
    """Converts between the (channels, height, width) images of one input and rows of references."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self._shape, self._dtype = shape, np.dtype(dtype)
        self._latest: dict[int, dict[bytes, bytes]] = {}  # It has each slot's latest channels.

    def bytes_per_step(self, stacked: int) -> int:
        """Return the RAM that a transition takes, if each observation stacks that many frames."""
        channel = math.prod(self._shape[1:]) * self._dtype.itemsize + _OVERHEAD_BYTES
        return math.ceil(self._shape[0] / stacked) * channel + 2 * 8 * self._shape[0]

    def of_rollout(self, images: np.ndarray, rollout: Rollout) -> np.ndarray:
        """Return the references for all of a rollout's images, its last observations included."""
        references = np.empty(images.shape[:2], object)
        for slot, start, length, _ in rollout.pieces:
            for row in [*range(start, start + length), rollout.next_row[start + length - 1]]:
                references[row] = self._shared(images[row], slot)
        return references

    def _shared(self, image: np.ndarray, slot: int) -> list[bytes]:
        """Return the channels of a slot's next image, with the objects of its previous one."""
        known = self._latest.get(slot, {})
        channels = [known.setdefault(data, data) for data in map(np.ndarray.tobytes, image)]
        self._latest[slot] = dict(zip(channels, channels))
        return channels

    def images(self, column: np.ndarray, rows: np.ndarray) -> np.ndarray:
        references = column.take(rows, 0)
        pixels = np.frombuffer(bytearray().join(references.flat), self._dtype)
        return pixels.reshape(len(references), *self._shape)

    def packed(self, references: np.ndarray) -> dict[str, LargeArray]:
        """Return the distinct channels, and the index of each reference among them."""
        flat = references.ravel()
        addresses = np.fromiter(map(id, flat), np.int64, len(flat))
        _, firsts, indices = np.unique(addresses, return_index=True, return_inverse=True)
        order = np.argsort(firsts)  # The file must not depend on where the objects lie in RAM.
        channels = flat[firsts[order]].tolist()
        return {
            "channels": LargeArray(channels, self._dtype.str, (len(channels), *self._shape[1:])),
            "indices": LargeArray.of(np.argsort(order)[indices].reshape(references.shape)),
        }

    @staticmethod
    def channels(packed: Mapping[str, Any]) -> np.ndarray:
        """Return the channels that the `indices` of `packed` refer to."""
        channels = np.empty(len(packed["channels"]), object)
        channels[:] = [x.tobytes() for chunk in in_chunks(packed["channels"]) for x in chunk]
        return channels
