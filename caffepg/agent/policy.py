"""A trained policy, as its user sees it."""

from __future__ import annotations

from typing import Any

import numpy as np

from caffepg.agent.model import Model
from caffepg.backend import heads
from caffepg.envs.make import Recipe
from caffepg.envs.observations import Inputs, first_bad_row
from caffepg.errors import CaffePGError


class Policy:
    """`act`, `value` and `params` are public. Observations go in raw, one or a batch of them."""

    def __init__(self, model: Model, recipe: Recipe, seed: int = 0) -> None:
        self._model, self._recipe = model, recipe
        self._rng = np.random.default_rng(seed)

    def act(self, obs: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action, ready for `env.step`; for a batch, an array of them.

        `action_mask` is 1 for each legal action: one mask, or one for each row of a batch.
        With `deterministic=False` the action is sampled (for C51, it is random one time in 20).
        """
        model, actions = self._model, self._model.actions
        inputs, rows, single = self._inputs(obs)
        if not rows:
            return np.zeros((0, *actions.space.shape), actions.space.dtype)
        legal = None if action_mask is None else self._legal(action_mask, rows, single)
        noise = None if deterministic else model.distribution.noise(self._rng, (rows,), 0.05)
        decoded = actions.decode(model.choose(inputs, legal, noise))
        return decoded[0] if single else decoded

    def value(self, obs: Any) -> Any:
        """The critic's estimate of the return, in the units of the rewards that it learnt from."""
        model = self._model
        if model.critic is None:
            raise CaffePGError("this policy has no value: it was trained without a critic")
        inputs, rows, single = self._inputs(obs)
        if not rows:
            return np.zeros(0, np.float32)
        if model.critic == "value":
            values = model.values(inputs)
        elif model.critic == "atom_logits":
            values = model.read((heads.SCORES,), inputs, rows)[0].max(axis=1)
        elif model.takes_action:
            values = model.action_values(inputs, model.choose(inputs, None))
        else:
            log_probs, q = model.read((heads.LOG_PROBS, "q"), inputs, rows)
            values = (np.exp(log_probs) * q).sum(axis=1)
        return values[0] if single else values

    def params(self) -> dict[str, np.ndarray]:
        """Copies of the weights, named LAYER.0 for a layer's first blob, LAYER.1 for its bias."""
        return {name: array.copy() for name, array in self._model.params.items()}

    def _inputs(self, obs: Any) -> tuple[Inputs, int, bool]:
        batch, single = self._model.observations.unbatch(obs)
        if not len(batch):
            return {}, 0, False
        inputs = self._model.observations.encode(batch)
        bad = first_bad_row(inputs)
        if bad is not None:
            raise CaffePGError(f"observation {bad} holds NaN or infinity")
        return self._model.normalized(inputs), len(batch), single

    def _legal(self, mask: Any, rows: int, single: bool) -> np.ndarray:
        actions = self._model.actions
        sized = isinstance(mask, (list, tuple)) or np.ndim(mask) > 0
        per_row = not single and sized and len(mask) == rows and np.iterable(mask[0])
        legal = actions.legal(mask if per_row else [mask] * rows)
        for row in actions.stuck(legal):
            raise CaffePGError(f"the action mask of observation {row} leaves no legal action")
        return legal
