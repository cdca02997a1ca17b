"""Samplers that divide the rows of an epoch into minibatches, and each minibatch into chunks.

A chunk is as many rows as the training net holds. Under MPI every rank gets the same number of
minibatches, so a rank that has fewer samples than another may get empty ones.
"""

from __future__ import annotations

import itertools
from typing import Iterator, List, NamedTuple, Tuple

import numpy as np

from caffepg import tracing
from caffepg.comm import Comm
from caffepg.data.rollout import Rollout
from caffepg.data.samples import Samples
from caffepg.kernels import Rows


class Chunk(NamedTuple):
    """The rows that go through a net in one pass."""

    sources: Rows  # the rows of the inputs to copy into the net, in the net's order
    places: Rows  # the rows of the net that are not padding
    size: int  # how many of those there are


# A minibatch is its rows among the samples, its chunks, and its number of rows over all ranks.
Minibatch = Tuple[np.ndarray, List[Chunk], int]


def chunks_of(rows: np.ndarray | range, capacity: int) -> list[Chunk]:
    """Divide rows into at least one chunk for a net that holds `capacity` of them."""
    size = len(rows)
    if size > capacity:
        parts = [rows[start : start + capacity] for start in range(0, size, capacity)]
        return [chunk for part in parts for chunk in chunks_of(part, capacity)]
    sources = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
    return [Chunk(sources, slice(size), size)]


class MinibatchSampler:
    """Shuffles single rows. `capacity` is the batch size of the training net."""

    def __init__(self, capacity: int, comm: Comm) -> None:
        self.capacity, self._comm = capacity, comm

    def sample(
        self, samples: Samples, size: int | None, rng: np.random.Generator
    ) -> Iterator[Minibatch]:
        """Yield minibatches of `size` rows on each rank, or without a size one of all rows."""
        if self._comm.size > 1:
            tracing.give_up("draws batches under MPI, whose sizes depend on the other ranks")
        counts = self._comm.allgather(len(samples), "epoch")
        size = size or max(counts)
        order = rng.permutation(len(samples)) if max(counts) > size else np.arange(len(samples))
        for start in range(0, max(counts), size):
            total = len(rows := order[start : start + size])
            if len(counts) > 1:
                total = sum(min(max(count - start, 0), size) for count in counts)
            yield rows, chunks_of(rows, self.capacity), total


class SequenceSampler:
    """Shuffles sequences of up to `steps` rows that follow each other in time.

    Row t · sequences + n of the training net holds step t of sequence n.
    """

    def __init__(self, capacity: int, steps: int, comm: Comm) -> None:
        self.steps, self.sequences, self._comm = steps, max(capacity // steps, 1), comm
        self.capacity = steps * self.sequences

    def sample(
        self, rollout: Rollout, size: int | None, rng: np.random.Generator
    ) -> Iterator[Minibatch]:
        """Yield minibatches of as many sequences as `size` rows hold, or one of all sequences."""
        firsts = sequence_starts(rollout, self.steps)
        sequences = np.stack([firsts, np.diff(firsts, append=len(rollout))], axis=1)
        count = max(size // self.steps, 1) if size else len(sequences)
        if len(sequences) > count:
            sequences = sequences[rng.permutation(len(sequences))]
        sizes = np.add.reduceat(sequences[:, 1], np.arange(0, len(sequences), count)).tolist()
        by_rank = self._comm.allgather(sizes, "epoch")
        for index, totals in enumerate(itertools.zip_longest(*by_rank, fillvalue=0)):
            batch = sequences[index * count :][:count]
            starts = range(0, len(batch) or 1, self.sequences)
            rows, chunks = zip(*(self._chunk(*batch[at:][: self.sequences].T) for at in starts))
            yield np.concatenate(rows), list(chunks), sum(totals)

    def _chunk(self, firsts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, Chunk]:
        """Pad with row 0. Padding comes after a sequence's real rows, so it cannot affect them."""
        sequence, time = (np.arange(self.steps) < lengths[:, None]).nonzero()
        rows, places = firsts[sequence] + time, time * self.sequences + sequence
        sources = np.zeros(self.capacity, np.intp)
        sources[places] = rows
        return rows, Chunk(sources, places, len(rows))


def sequence_starts(rollout: Rollout, steps: int) -> np.ndarray:
    """Return the first row of each sequence of at most `steps` rows.

    A sequence goes on into the next episode, unless that would split an episode that fits into a
    sequence of its own.
    """
    firsts: list[int] = []
    room = 0  # This many rows are still free in the latest sequence.
    pieces = zip(rollout.starts.tolist(), rollout.lengths.tolist(), rollout.from_start)
    for start, length, from_start in pieces:
        if not from_start or room < length <= steps:
            room = 0
        firsts += range(start + room, start + length, steps)
        room = (room - length) % steps
    return np.array(firsts)
