"""How an epoch's rows are dealt into batches, and where each sits in the training net."""

from __future__ import annotations

from typing import Iterator, List, NamedTuple, Tuple

import numpy as np

from caffepg.backend.prototxt import recurrent
from caffepg.backend.prototxt.graph import Graph
from caffepg.comm import Comm
from caffepg.data.rollout import Rollout
from caffepg.data.samples import Samples
from caffepg.outputs.base import Places
from caffepg.spaces.observations import Inputs


class Seats(NamedTuple):
    """One pass through the net."""

    rows: np.ndarray  # the real ones, among the samples
    places: Places  # where those are in the net
    fed: np.ndarray  # the rows that go into the net, in its order


# A batch's passes on this rank, and its rows on all ranks. Every rank gets the same number of
# batches, so one with fewer samples than another may get some that are empty.
Dealt = Tuple[List[Seats], int]


class Rows:
    """Any rows go together."""

    def __init__(self, size: int, comm: Comm) -> None:
        self.size, self._comm = size, comm

    def bind(self, graph: Graph) -> Graph:
        return graph.bind(self.size)

    def inputs(self, samples: Samples) -> Inputs:
        return {}

    def deal(self, samples: Samples, size: int | None, rng: np.random.Generator) -> Iterator[Dealt]:
        """Batches of `size` rows on each rank, or one of all rows."""
        counts = self._comm.allgather(len(samples), "epoch")
        size = size or max(counts)
        order = rng.permutation(len(samples)) if max(counts) > size else np.arange(len(samples))
        for start in range(0, max(counts), size):
            total = sum([min(count - start, size) for count in counts if count > start])
            rows = order[start : start + size]
            yield [Seats(own, slice(len(own)), own) for own in _in_parts(rows, self.size)], total


class Sequences:
    """For a recurrent net: rows go in runs of `steps` that follow each other in time."""

    def __init__(self, size: int, steps: int, comm: Comm) -> None:
        self._steps, self._in_net, self._comm = steps, max(size // steps, 1), comm
        self.size = steps * self._in_net

    def bind(self, graph: Graph) -> Graph:
        return recurrent.unrolled(graph, self._steps, self._in_net)

    def inputs(self, rollout: Rollout) -> Inputs:
        cont = np.ones(len(rollout), np.float32)
        cont[rollout.starts[rollout.from_start]] = 0
        return {recurrent.CONT: cont}

    def deal(self, rollout: Rollout, size: int | None, rng: np.random.Generator) -> Iterator[Dealt]:
        """Batches of as many sequences as `size` rows hold on each rank, or one of all."""
        firsts = cut(rollout, self._steps)
        sequences = np.stack([firsts, np.diff(firsts, append=len(rollout))], axis=1)
        count = max(size // self._steps, 1) if size else None
        if count and len(sequences) > count:
            sequences = sequences[rng.permutation(len(sequences))]
        batches = _in_parts(sequences, count or len(sequences))
        by_rank = self._comm.allgather([int(batch[:, 1].sum()) for batch in batches], "epoch")
        for index in range(max(map(len, by_rank))):
            batch = batches[index] if index < len(batches) else sequences[:0]
            total = sum(rows[index] for rows in by_rank if index < len(rows))
            yield [self._seats(*own.T) for own in _in_parts(batch, self._in_net)], total

    def _seats(self, firsts: np.ndarray, lengths: np.ndarray) -> Seats:
        """Row 0 pads, and since it comes after a sequence's real rows, it cannot affect them."""
        sequence, time = (np.arange(self._steps) < lengths[:, None]).nonzero()
        rows, places = firsts[sequence] + time, time * self._in_net + sequence
        fed = np.zeros(self.size, np.intp)
        fed[places] = rows
        return Seats(rows, places, fed)


def cut(rollout: Rollout, steps: int) -> np.ndarray:
    """The first row of each sequence of at most `steps`. A sequence goes on into the next episode,
    unless that would cut one which fits into a sequence of its own."""
    firsts: list[int] = []
    room = 0  # in the latest sequence
    pieces = zip(rollout.starts.tolist(), rollout.lengths.tolist(), rollout.from_start.tolist())
    for start, length, from_start in pieces:
        if not from_start or room < length <= steps:
            room = 0
        firsts += range(start + room, start + length, steps)
        room = (room - length) % steps
    return np.array(firsts)


def _in_parts(items: np.ndarray, size: int) -> list[np.ndarray]:
    """At least one part, which may be empty."""
    if len(items) <= size:
        return [items]
    return [items[start : start + size] for start in range(0, len(items), size)]
