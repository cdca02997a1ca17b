"""A policy, as its user sees it."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

import numpy as np

from caffepg.agent.model import Model
from caffepg.envs.make import EnvFactory
from caffepg.errors import CaffePGError, optional_import
from caffepg.interop.portable.program import PortablePolicy
from caffepg.spaces.composite import masks_in_observations
from caffepg.spaces.observations import Inputs, ObservationError, first_bad_row

_NOT_GIVEN: Any = object()  # a state of None is that of an episode's start


class Encoded(NamedTuple):
    """A user's observations and action masks, in the net's form."""

    raw_inputs: Inputs
    action_mask: np.ndarray | None
    rows: int
    single: bool  # whether it was one observation, and not a batch

    def shaped(self, results: Any) -> Any:
        if isinstance(results, dict):
            return {key: self.shaped(part) for key, part in results.items()}
        if isinstance(results, tuple):
            return tuple(map(self.shaped, results))
        return results[0] if self.single else results


class Policy:
    """Its methods are public. Observations go in raw, one or a batch of them.

    `action_mask` is 1 for each legal action: one mask, or one for each row of a batch. A recurrent
    policy needs the `state` that its last `step` returned, or None at an episode's start.
    """

    def __init__(self, model: Model, env_factory: EnvFactory, seed: int = 0) -> None:
        self.model, self.env_factory = model, env_factory
        self.rng = np.random.default_rng(seed)

    def act(self, obs: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action, ready for `env.step`; for a batch, what a vector env's takes.

        With `deterministic=False` the action is sampled (for C51, it is random one time in 20).
        """
        if self.model.recurrent_state:
            raise CaffePGError(
                "this policy is recurrent, and `act` would lose its state. Use "
                "action, state = policy.step(obs, state), with state=None at an episode's start"
            )
        return self.step(obs, None, deterministic, action_mask)[0]

    def step(
        self, obs: Any, state: Any = None, deterministic: bool = True, action_mask: Any = None
    ) -> tuple[Any, np.ndarray | None]:
        """`act` for any policy: the action, and the state for the next step.

        The state is None without a recurrent layer. For a batch it has a row for each observation,
        and zeros in a row start a new episode there.
        """
        model, given = self.model, self._encoded(obs, action_mask)
        rng = None if deterministic else self.rng
        raw, states = model.step(self._inputs(given, state), given.action_mask, rng)
        next_state = given.shaped(np.hstack(states)) if states else None
        return given.shaped(model.actions.decode(raw)), next_state

    def value(self, obs: Any, *, state: Any = _NOT_GIVEN) -> Any:
        """The critic's estimate of the return, in the units of the rewards that it learnt from."""
        model, given = self.model, self._encoded(obs, to_act=False)
        output = model.outputs.critic or model.outputs.policy
        return given.shaped(output.state_values(model, self._inputs(given, state), given.rows))

    def probs(self, obs: Any, action_mask: Any = None, *, state: Any = _NOT_GIVEN) -> np.ndarray:
        """Each discrete action's probability of being sampled, laid out as an action mask is."""
        model, given = self.model, self._encoded(obs, action_mask)
        inputs = self._inputs(given, state)
        return given.shaped(
            model.outputs.policy.probs(model, inputs, given.action_mask, given.rows)
        )

    def log_prob(
        self, obs: Any, action: Any, action_mask: Any = None, *, state: Any = _NOT_GIVEN
    ) -> Any:
        """log π(action | obs). For a Box it is the density before any clipping or squashing."""
        model, given = self.model, self._encoded(obs, action_mask)
        raw = model.actions.encode([action] if given.single else action, given.rows)
        inputs = self._inputs(given, state)
        return given.shaped(
            model.outputs.policy.action_log_probs(model, inputs, given.action_mask, raw)
        )

    def _encoded(self, obs: Any, action_mask: Any = None, to_act: bool = True) -> Encoded:
        try:
            return encode(self.model, obs, action_mask, to_act)
        except ObservationError as error:
            raise CaffePGError(f"{error}{self.env_factory.wrapper_hint()}") from None

    def _inputs(self, given: Encoded, state: Any) -> Inputs:
        inputs, memory = self.model.normalized(given.raw_inputs), self.model.recurrent_state
        if not memory:
            if not (state is None or state is _NOT_GIVEN):
                raise CaffePGError(
                    f"this policy is not recurrent, so its state is None, not {state!r:.80}"
                )
            return inputs
        if state is _NOT_GIVEN:
            raise CaffePGError(
                "this policy is recurrent, so give state=: what `step` returned before this "
                "observation, or None at an episode's start"
            )
        return {**inputs, **memory.split(state, () if given.single else (given.rows,))}

    def params(self) -> dict[str, np.ndarray]:
        """Copies of the weights, named LAYER.0 for a layer's first blob, LAYER.1 for its bias."""
        return {name: array.copy() for name, array in self.model.params.items()}

    def set_params(self, params: Mapping[str, Any]) -> None:
        """Replace some or all of the weights, named and shaped as `params` gives them."""
        self.model.set_params(params)

    def to_torch(self) -> Any:
        """An `nn.Module` with a copy of the weights: `module(obs, state=None)` is a dict of the
        net's outputs. `set_params(module.state_dict())` brings the weights back."""
        optional_import("torch", "torch")
        from caffepg.interop.portable.in_torch import TorchPolicy

        return TorchPolicy(self._twin(), self.model.params)

    def to_jax(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        """`apply` and `params`: `apply(params, obs, state=None)` is as `to_torch`'s module."""
        optional_import("jax", "jax")
        from caffepg.interop.portable.in_jax import function

        return function(self._twin(), self.model.params)

    def _twin(self) -> PortablePolicy:
        return PortablePolicy(self.model, list(self.model.outputs.sizes))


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
        masks = (
            masks_in_observations(batch, model.observations.space, model.actions)
            if to_act
            else None
        )
    else:
        is_nested = isinstance(action_mask, tuple) and bool(model.outputs.policy.parts)
        sized = isinstance(action_mask, (list, tuple)) or np.ndim(action_mask) > 0
        may_be_rows = sized and not (single or is_nested)
        per_row = may_be_rows and len(action_mask) == rows and np.iterable(action_mask[0])
        masks = action_mask if per_row else [action_mask] * rows
    if masks is None:
        return Encoded(inputs, None, rows, single)

    action_mask = model.actions.encode_masks(masks)
    rows_without_action = model.actions.rows_without_action(action_mask)
    if len(rows_without_action):
        raise CaffePGError(
            f"the action mask of observation {rows_without_action[0]} leaves no legal action"
        )
    return Encoded(inputs, action_mask, rows, single)
