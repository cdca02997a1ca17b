"""The steps that an output draws its noise for."""

from __future__ import annotations

import itertools
from typing import Callable, Iterable, Iterator, NamedTuple

import numpy as np

_BLOCK = 2**14  # random numbers that are drawn at once
_BLOCK_OF_EPISODES = 64  # steps, where they may be over at any moment


class Sampling(NamedTuple):
    rng: np.random.Generator
    rows: int
    steps: int | None  # None for as many as are asked for
    epsilon: float = 0.0  # for a greedy output: the share of random actions
    hold: int = -1  # for state-dependent noise: the steps that a draw lasts, or -1 for all

    def each_step(self) -> Iterable[int]:
        return itertools.count() if self.steps is None else range(self.steps)

    def in_blocks(
        self, width: int, draw: Callable[[tuple[int, int, int]], np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Each step's (rows, width), from `draw((steps, rows, width))`, which costs less for many
        steps at once."""
        block = max(1, _BLOCK // max(self.rows * width, 1))
        if self.steps is None:
            while True:
                yield from draw((min(block, _BLOCK_OF_EPISODES), self.rows, width))
        for done in range(0, self.steps, block):
            yield from draw((min(block, self.steps - done), self.rows, width))
