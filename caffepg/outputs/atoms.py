"""C51's output: for each action, a softmax over the returns that it may bring."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from caffepg.backend.params import Params
from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.errors import CaffePGError
from caffepg.estimators import checks
from caffepg.outputs.base import Distribution, Nets
from caffepg.outputs.sampling import Sampling
from caffepg.spaces.actions import DiscreteActions
from caffepg.spaces.composite import Actions
from caffepg.spaces.observations import Inputs


@dataclass
class Atoms:
    """In an agent's `outputs`: predict each action's distribution over the returns `support`, and
    act ε-greedily on its mean. A batch's `log_probs` and weights are then (rows, atoms)."""

    support: ArrayLike


class ReturnDistribution(Distribution):
    """Each row picks all of its action's atoms."""

    default_net = "c51"
    max_critics = 0
    epsilon: float = 0.05
    acts_on = (heads.SCORES,)
    deployed_blobs = ("atom_logits",)
    can_be_recurrent = False

    def __init__(self, actions: Actions, support: ArrayLike) -> None:
        if not (
            isinstance(actions, DiscreteActions) and isinstance(actions.space, spaces.Discrete)
        ):
            raise CaffePGError(f"c51 needs Discrete actions, not {actions.space}; ppo takes those")
        self.actions, self.support = actions, checks.support(support)
        self.picks = len(self.support)
        self.width = actions.width * self.picks
        self.sizes = {"atom_logits": self.width}

    def describe(self) -> dict[str, Any]:
        return {"critic": "atom_logits", "support": self.support.tolist()}

    def attach(self, graph: Graph, has_mask: bool) -> None:
        heads.categorical(graph, "atom_logits", [self.picks] * self.actions.width)

    def attach_for_acting(self, graph: Graph) -> Params:
        heads.expected_return(graph, self.actions.width, self.picks)
        return {heads.SUPPORT: self.support}

    def head_inputs(self, actions: np.ndarray, action_mask: np.ndarray | None) -> Inputs:
        return {}

    def columns(self, actions: np.ndarray) -> np.ndarray:
        return actions * self.picks + np.arange(self.picks)

    def combine(self, picked: np.ndarray) -> np.ndarray:
        return picked

    def noise(self, sampling: Sampling) -> Iterator[Any]:
        """ε-greedy: in that share of the rows, uniform noise drowns the Q-values."""

        def draw(shape: tuple[int, ...]) -> np.ndarray:
            drowned = sampling.rng.random((*shape[:-1], 1)) < sampling.epsilon
            return 1e100 * drowned * sampling.rng.random(shape)

        return sampling.in_blocks(self.actions.width, draw)

    def choose(
        self, blobs: Sequence[np.ndarray], action_mask: np.ndarray | None, noise: Any
    ) -> np.ndarray:
        return self.actions.best(blobs[0] if noise is None else blobs[0] + noise, action_mask)

    def deploy(self, net: Builder, blobs: Mapping[str, str]) -> str:
        """Each action's mean return."""
        probs = net.layer("Softmax", net.reshape(blobs["atom_logits"], self.support.shape, rows=-1))
        means = net.dense(probs, self.support[None])
        return net.reshape(means, (self.actions.width,), rows=-1)

    def state_values(self, nets: Nets, inputs: Inputs, rows: int) -> np.ndarray:
        return nets.read((heads.SCORES,), inputs, rows)[0].max(axis=1)

    def probs(
        self, nets: Nets, inputs: Inputs, action_mask: np.ndarray | None, rows: int
    ) -> np.ndarray:
        allowed = np.ones((rows, self.actions.width)) if action_mask is None else action_mask
        probs = self.epsilon * allowed / allowed.sum(axis=1, keepdims=True)
        probs[np.arange(rows), nets.choose(inputs, action_mask)[:, 0]] += 1 - self.epsilon
        return probs

    def action_log_probs(
        self, nets: Nets, inputs: Inputs, action_mask: np.ndarray | None, actions: np.ndarray
    ) -> np.ndarray:
        probs = self.probs(nets, inputs, action_mask, len(actions))
        return np.log(np.take_along_axis(probs, actions, 1)[:, 0])

    def best_atoms(
        self, nets: Nets, inputs: Inputs, action_mask: np.ndarray | None, rows: int
    ) -> np.ndarray:
        scores, probs = nets.read((heads.SCORES, heads.ATOM_PROBS), inputs, rows)
        best = self.actions.best(scores, action_mask)[:, 0]
        return probs.reshape(rows, self.actions.width, self.picks)[np.arange(rows), best]
