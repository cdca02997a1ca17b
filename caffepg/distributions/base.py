"""The interface between a distribution over actions and the rest of caffepg."""

from __future__ import annotations

import abc
import itertools
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Optional, Sequence

import numpy as np

from caffepg.backend.params import Params
from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError
from caffepg.spaces.observations import Inputs

Blobs = Sequence[np.ndarray]
Mask = Optional[np.ndarray]  # It is (rows, choices), and True for each allowed choice.
_NOISE_BLOCK = 2**14  # This many random numbers are drawn at once.
_EPISODE_BLOCK = 64  # For whole episodes, which may end at any step, a block has at most so many.


def blob_of(part: str, name: str) -> str:
    """Return the name of a blob such as "logits" for one part of a Dict or Tuple action."""
    return f"{part}/{name}" if part else name


class Sampling(NamedTuple):
    """The steps that a distribution draws its noise for."""

    rng: np.random.Generator
    rows: int
    steps: int | None  # None stands for as many steps as are asked for.
    epsilon: float = 0.0  # A greedy policy takes this share of its actions at random.
    hold: int = -1  # State-dependent noise keeps a draw for this many steps, or with -1 for all.
    clock: int = 0  # the number of the first step
    stream: tuple[
        int, ...
    ] = ()  # With this seed, a draw that is held follows from the clock alone.

    def each_step(self) -> Iterable[int]:
        return itertools.count() if self.steps is None else range(self.steps)

    def in_blocks(
        self, width: int, draw: Callable[[tuple[int, int, int]], np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Return each step's (rows, width) noise. `draw((steps, rows, width))` makes a block."""
        block = max(1, _NOISE_BLOCK // max(self.rows * width, 1))
        if self.steps is not None and self.steps <= block:
            return map(draw((self.steps, self.rows, width)).__getitem__, range(self.steps))
        sizes: Iterable[int] = itertools.repeat(min(block, _EPISODE_BLOCK))
        if self.steps is not None:
            sizes = [min(block, self.steps - done) for done in range(0, self.steps, block)]
        return itertools.chain.from_iterable(draw((size, self.rows, width)) for size in sizes)


class Distribution(abc.ABC):
    """How a net's outputs become actions, and the terms that an algorithm weighs.

    The blob `terms` has `width` columns, and each action selects `picks` of them. For a policy
    gradient the terms are log-probabilities. Actions are raw here: they are (rows, entries) arrays
    without the env's offsets, shapes and bounds.
    """

    name: str  # The option `distribution` and saved models call it by this name.
    blob_names: tuple[str, ...]  # The net must have these blobs. An export starts from the first.
    is_continuous = False
    is_stochastic = True  # A greedy or deterministic policy has no entropy and no KL divergence.
    clips_log_std = False  # SAC's Gaussian does.
    default_net = "separate"
    terms = heads.LOG_PROBS
    width = picks = 1
    parts: Sequence[str] = ()  # These are the names of the parts of a Dict or Tuple action.
    part_of_pick: np.ndarray  # With parts, this has the index of each pick's part.

    def __init__(self, actions: Any, part: str = "") -> None:
        self.actions, self.part = actions, part
        self.sample_blobs = tuple(blob_of(part, name) for name in self.blob_names)
        self.export_blobs = self.sample_blobs[:1]
        self.sizes = dict.fromkeys(self.sample_blobs, actions.width)  # the values in each row
        self.leaves: Sequence[Distribution] = [self]  # With parts, it has each part's distribution.

    @staticmethod
    def actions_for(space: Any, squash: bool) -> Any:
        """Return the converter for an action space. Each class in `DISTRIBUTIONS` defines this."""
        raise NotImplementedError

    # The net

    def adapt(self, graph: Graph, settings: AgentSettings) -> Distribution:
        """Add to a user's net what it lacks, and return the distribution that the net then has."""
        return self

    @abc.abstractmethod
    def add_head(self, graph: Graph, has_mask: bool) -> None:
        """Append the layers that compute `terms`, and the entropy if there is one."""

    def head_inputs(self, actions: np.ndarray, action_mask: Mask) -> Inputs:
        """Return what the head takes besides the net's blobs. No mask allows every action."""
        return {}

    def initialize(self, graph: Graph, params: Params, settings: AgentSettings) -> None:
        """Set the starting parameters that an option decides."""

    def scheduled(self, graph: Graph, settings: AgentSettings, remaining: float) -> Params:
        """Return the parameters that a schedule sets, when that share of the run is to come."""
        return {}

    # Learning

    def columns(self, actions: np.ndarray) -> np.ndarray:
        """Return the (rows, picks) columns of `terms` that these actions select."""
        return np.zeros((len(actions), 1), np.intp)

    def combine(self, picked: np.ndarray) -> np.ndarray:
        """Return what an algorithm weighs, from the (rows, picks) terms that were selected."""
        return picked.ravel() if self.picks == 1 else picked.sum(1)

    def kl(self, ours: Inputs, theirs: Inputs, action_mask: Mask) -> tuple[np.ndarray, Inputs]:
        """Return KL(ours ‖ theirs) of each row, and its gradient with respect to each of `ours`.

        The arguments are two sets of the net's outputs, in float64.
        """
        raise CaffePGError("a greedy or deterministic policy has no KL divergence")

    def metrics(self, outputs: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Return the metrics that describe the distribution, from the outputs of a batch."""
        return {}

    @abc.abstractmethod
    def reference(
        self, xp: Any, floats: Any, outputs: Mapping[str, Any], actions: np.ndarray, mask: Mask
    ) -> tuple[Any, Any]:
        """Return log π(a|s) and the entropy by the textbook formulas, for `caffepg gradcheck`.

        `xp` is numpy, torch or jax.numpy, and `floats` converts a numpy array for it.
        """

    # Acting

    @abc.abstractmethod
    def noise(self, sampling: Sampling) -> Iterator[Any]:
        """Yield the noise that `sample` takes in each step."""

    @abc.abstractmethod
    def sample(self, blobs: Blobs, action_mask: Mask, noise: Any) -> np.ndarray:
        """Return a new action for each row of `sample_blobs`; without noise, the likeliest one."""

    # Export

    @abc.abstractmethod
    def deploy(self, net: Builder, blobs: Mapping[str, str]) -> str:
        """Append the stock layers that compute an export's output, and return their last blob.

        `blobs` maps each of `export_blobs` to its flattened form in `net`.
        """

    def exported(self, blobs: Blobs) -> np.ndarray:
        """Return the (rows, values) that the export must output, given `sample_blobs`."""
        return blobs[0]
