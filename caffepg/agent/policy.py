"""A policy, as its user sees it."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import numpy as np

from caffepg.agent.model import Model
from caffepg.envs.actions import masks_among
from caffepg.envs.make import Recipe
from caffepg.envs.observations import Inputs, first_bad_row
from caffepg.errors import CaffePGError


class Encoded(NamedTuple):
    """A user's observations and action masks, in the net's form."""

    raw_inputs: Inputs
    legal: np.ndarray | None
    rows: int
    single: bool  # whether it was one observation, and not a batch

    def shaped(self, results: np.ndarray) -> Any:
        return results[0] if self.single else results


class Policy:
    """Its methods are public. Observations go in raw, one or a batch of them.

    `action_mask` is 1 for each legal action: one mask, or one for each row of a batch.
    """

    def __init__(self, model: Model, recipe: Recipe, seed: int = 0) -> None:
        self.model, self.recipe = model, recipe
        self.rng = np.random.default_rng(seed)

    def act(self, obs: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action, ready for `env.step`; for a batch, an array of them.

        With `deterministic=False` the action is sampled (for C51, it is random one time in 20).
        """
        model, given = self.model, encode(self.model, obs, action_mask)
        rng = None if deterministic else self.rng
        raw = model.choose(model.normalized(given.raw_inputs), given.legal, rng)
        return given.shaped(model.actions.decode(raw))

    def value(self, obs: Any) -> Any:
        """The critic's estimate of the return, in the units of the rewards that it learnt from."""
        model, given = self.model, encode(self.model, obs, to_act=False)
        output = model.outputs.critic or model.outputs.policy
        inputs = model.normalized(given.raw_inputs)
        return given.shaped(output.state_values(model, inputs, given.rows))

    def probs(self, obs: Any, action_mask: Any = None) -> np.ndarray:
        """Each discrete action's probability of being sampled, laid out as an action mask is."""
        model, given = self.model, encode(self.model, obs, action_mask)
        inputs = model.normalized(given.raw_inputs)
        return given.shaped(model.outputs.policy.probs(model, inputs, given.legal, given.rows))

    def log_prob(self, obs: Any, action: Any, action_mask: Any = None) -> Any:
        """log π(action | obs). For a Box it is the Gaussian's, before any clipping or squashing."""
        model, given = self.model, encode(self.model, obs, action_mask)
        raw = model.actions.encode([action] if given.single else action, given.rows)
        inputs = model.normalized(given.raw_inputs)
        return given.shaped(model.outputs.policy.action_log_probs(model, inputs, given.legal, raw))

    def params(self) -> dict[str, np.ndarray]:
        """Copies of the weights, named LAYER.0 for a layer's first blob, LAYER.1 for its bias."""
        return {name: array.copy() for name, array in self.model.params.items()}

    def set_params(self, params: Mapping[str, Any]) -> None:
        """Replace some or all of the weights, named and shaped as `params` gives them."""
        self.model.set_params(params)


def encode(model: Model, obs: Any, action_mask: Any = None, to_act: bool = True) -> Encoded:
    batch, single = model.observations.unbatch(obs)
    rows = len(batch)
    if not rows:
        shapes = model.observations.shapes
        return Encoded({n: np.zeros((0, *shapes[n]), np.float32) for n in shapes}, None, 0, False)
    inputs = model.observations.encode(batch)
    bad = first_bad_row(inputs)
    if bad is not None:
        raise CaffePGError(f"observation {bad} holds NaN or infinity")
    if action_mask is None:
        masks = masks_among(batch, model.observations.space, model.actions) if to_act else None
    else:
        sized = isinstance(action_mask, (list, tuple)) or np.ndim(action_mask) > 0
        per_row = not single and sized and len(action_mask) == rows and np.iterable(action_mask[0])
        masks = action_mask if per_row else [action_mask] * rows
    if masks is None:
        return Encoded(inputs, None, rows, single)

    legal = model.actions.legal(masks)
    stuck = model.actions.stuck(legal)
    if len(stuck):
        raise CaffePGError(f"the action mask of observation {stuck[0]} leaves no legal action")
    return Encoded(inputs, legal, rows, single)
