"""A softmax for each entry of a Discrete, MultiDiscrete or MultiBinary action."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import numpy as np

from caffepg import kernels, tracing
from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.distributions.base import Blobs, Distribution, Mask, Sampling
from caffepg.spaces.actions import DiscreteActions
from caffepg.spaces.observations import Inputs

_MASKED = np.float32(-1e8)


class Categorical(Distribution):
    name, blob_names = "categorical", ("logits",)

    def __init__(self, actions: DiscreteActions, part: str = "") -> None:
        super().__init__(actions, part)
        self.logits, self.width, self.picks = self.sample_blobs[0], actions.width, actions.entries

    @staticmethod
    def actions_for(space: Any, squash: bool) -> DiscreteActions:
        return DiscreteActions(space)

    def add_head(self, graph: Graph, has_mask: bool) -> None:
        heads.categorical(graph, self.logits, self.actions.sizes.tolist(), has_mask, self.part)

    def head_inputs(self, actions: np.ndarray, action_mask: Mask) -> Inputs:
        name = heads.of_part(heads.PENALTY, self.part)
        if action_mask is None:
            return {name: np.zeros((len(actions), self.width), np.float32)}
        return {name: ~action_mask * _MASKED}

    def columns(self, actions: np.ndarray) -> np.ndarray:
        return actions + self.actions.offsets

    def kl(self, ours: Inputs, theirs: Inputs, action_mask: Mask) -> tuple[np.ndarray, Inputs]:
        penalty, cuts = 0 if action_mask is None else ~action_mask * -1e8, self.actions.offsets[1:]
        by_entry = (np.hsplit(outputs[self.logits] + penalty, cuts) for outputs in (ours, theirs))
        total, gradients = np.zeros(len(ours[self.logits])), []
        for our_logits, their_logits in zip(*by_entry):
            log_probs = log_softmax(np, our_logits)
            probs, log_ratios = np.exp(log_probs), log_probs - log_softmax(np, their_logits)
            kl = (probs * log_ratios).sum(axis=1)
            total += kl
            gradients.append(probs * (log_ratios - kl[:, None]))
        return total, {self.logits: np.hstack(gradients)}

    def reference(
        self, xp: Any, floats: Any, outputs: Mapping[str, Any], actions: np.ndarray, mask: Mask
    ) -> tuple[Any, Any]:
        logits = outputs[self.logits] - (0 if mask is None else floats(1e8 * ~mask))
        log_probs = entropies = 0
        for entry, (first, size) in enumerate(zip(self.actions.offsets, self.actions.sizes)):
            table = log_softmax(xp, logits[:, first : first + size])
            log_probs = log_probs + table[np.arange(len(actions)), actions[:, entry]]
            entropies = entropies - (xp.exp(table) * table).sum(1)
        return log_probs, entropies

    def noise(self, sampling: Sampling) -> Iterator[Any]:
        """Yield Gumbel noise. The argmax of logits plus this noise is a sample of their softmax."""
        draw = sampling.rng.standard_exponential
        return sampling.in_blocks(self.width, lambda shape: -np.log(draw(shape) + 1e-300))

    def sample(self, blobs: Blobs, action_mask: Mask, noise: Any) -> np.ndarray:
        return tracing.call(kernels.best, blobs[0], noise, action_mask, self.actions.sizes)

    def deploy(self, net: Builder, blobs: Mapping[str, str]) -> str:
        return blobs[self.logits]


def log_softmax(xp: Any, logits: Any) -> Any:
    """Return the log-softmax of each row, in numpy, torch or jax.numpy."""
    shifted = logits - xp.amax(logits, 1)[:, None]
    return shifted - xp.log(xp.exp(shifted).sum(1))[:, None]
