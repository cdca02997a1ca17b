"""ε-greedy policies: over action values as in DQN, and over return distributions as in C51."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Iterator, Mapping

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from caffepg import kernels, tracing
from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.distributions.base import Blobs, Distribution, Mask, Sampling
from caffepg.distributions.categorical import log_softmax
from caffepg.errors import CaffePGError
from caffepg.estimators import checks
from caffepg.recording.decorator import jit_part

EPSILON = 0.05  # Outside training, a greedy policy that samples takes this share at random.


@dataclass
class Atoms:
    """An entry of an agent's `outputs` that makes the net predict distributions of returns.

    The net's blob `atom_logits` holds a softmax over `support` for each action, and the policy is
    ε-greedy on their means. A batch's `log_probs` and weights then have the shape (rows, atoms).

    Attributes:
        support: The possible returns, in increasing order.
    """

    support: ArrayLike


class Greedy(Distribution):
    """Takes the action whose value in the blob `q` is highest. The terms are those values."""

    name, blob_names, terms, default_net = "greedy", ("q",), "q", "dqn"
    is_stochastic, algorithm = False, "dqn"

    def __init__(self, actions: Any) -> None:
        if not isinstance(actions.space, spaces.Discrete):
            cause = (
                f"as every greedy policy does, not {actions.space}; ppo can train on this action "
                "space"
            )
            raise CaffePGError(f"{self.algorithm} needs Discrete actions, {cause}")
        super().__init__(actions)
        self.width = actions.width

    def add_head(self, graph: Graph, has_mask: bool) -> None:
        """Append nothing, because the net itself computes the terms."""

    def columns(self, actions: np.ndarray) -> np.ndarray:
        return actions

    def reference(
        self, xp: Any, floats: Any, outputs: Mapping[str, Any], actions: np.ndarray, mask: Mask
    ) -> tuple[Any, Any]:
        return None, None

    def noise(self, sampling: Sampling) -> Iterator[Any]:
        """Yield zeros, but in ε of the rows uniform noise that is far larger than any value."""
        draw = functools.partial(self._draw, sampling.rng, sampling.epsilon)
        return sampling.in_blocks(self.actions.width, draw)

    @jit_part
    def _draw(self, rng: np.random.Generator, epsilon: float, shape: tuple[int, ...]) -> np.ndarray:
        is_random = rng.random((*shape[:-1], 1)) < epsilon
        return 1e100 * is_random * rng.random(shape)

    def sample(self, blobs: Blobs, action_mask: Mask, noise: Any) -> np.ndarray:
        return tracing.call(
            kernels.best, self.exported(blobs), noise, action_mask, self.actions.sizes
        )

    def probs(self, blobs: Blobs, action_mask: Mask) -> np.ndarray:
        """Return each action's probability of being sampled outside training."""
        best = self.sample(blobs, action_mask, None)[:, 0]
        mask = np.ones((len(best), self.actions.width)) if action_mask is None else action_mask
        probs = EPSILON * mask / mask.sum(axis=1, keepdims=True)
        probs[np.arange(len(best)), best] += 1 - EPSILON
        return probs

    def deploy(self, net: Builder, blobs: Mapping[str, str]) -> str:
        return blobs["q"]


class GreedyAtoms(Greedy):
    """The terms are the log-probabilities of the atoms, and an action selects all of its own."""

    blob_names, terms, default_net = ("atom_logits",), heads.LOG_PROBS, "c51"
    algorithm = "c51"

    def __init__(self, actions: Any, support: ArrayLike) -> None:
        super().__init__(actions)
        self.support = checks.support(support)
        self.picks, self.width = len(self.support), actions.width * len(self.support)
        self.sizes = {"atom_logits": self.width}

    def add_head(self, graph: Graph, has_mask: bool) -> None:
        heads.categorical(graph, "atom_logits", [self.picks] * self.actions.width)

    def columns(self, actions: np.ndarray) -> np.ndarray:
        return actions * self.picks + np.arange(self.picks)

    def combine(self, picked: np.ndarray) -> np.ndarray:
        return picked

    def reference(
        self, xp: Any, floats: Any, outputs: Mapping[str, Any], actions: np.ndarray, mask: Mask
    ) -> tuple[Any, Any]:
        logits = outputs["atom_logits"].reshape(len(actions), -1, self.picks)
        return log_softmax(xp, logits[np.arange(len(actions)), actions[:, 0]]), None

    def _atom_probs(self, blobs: Blobs) -> np.ndarray:
        logits = blobs[0].reshape(-1, self.actions.width, self.picks)
        scaled = np.exp(logits - logits.max(2, keepdims=True))
        return scaled / scaled.sum(2, keepdims=True)

    def best_atoms(self, blobs: Blobs, action_mask: Mask) -> np.ndarray:
        """Return the (rows, atoms) distribution of the return of each row's best allowed action."""
        probs = self._atom_probs(blobs)
        best = kernels.best(probs @ self.support, None, action_mask, self.actions.sizes)
        return probs[np.arange(len(probs)), best[:, 0]]

    def deploy(self, net: Builder, blobs: Mapping[str, str]) -> str:
        probs = net.layer("Softmax", net.reshape(blobs["atom_logits"], self.support.shape, rows=-1))
        return net.reshape(net.dense(probs, self.support[None]), (self.actions.width,), rows=-1)

    def exported(self, blobs: Blobs) -> np.ndarray:
        """Return each action's mean return."""
        return (self._atom_probs(blobs) @ self.support).astype(np.float32)
