"""A policy as its user sees it: raw observations go in, and actions come out."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

import numpy as np

from caffepg import migrate, tracing
from caffepg.agent.action_values import ActionValues
from caffepg.agent.model import Model
from caffepg.backend.prototxt import heads
from caffepg.distributions.greedy import Greedy
from caffepg.envs.source import EnvSource
from caffepg.errors import CaffePGError, optional_import
from caffepg.estimators.checks import is_scalar
from caffepg.interop.portable.program import PortablePolicy
from caffepg.spaces.batches import mapped
from caffepg.spaces.observations import Inputs, ObservationError, first_bad_row

FORMAT_VERSION = 2  # of a pickled policy
_NOT_GIVEN: Any = object()  # A state of None is not missing: it is that of an episode's start.


class Encoded(NamedTuple):
    """A user's observations and action masks, in the net's form."""

    raw_inputs: Inputs
    action_mask: np.ndarray | None
    rows: int
    single: bool  # whether it was one observation, and not a batch

    def shaped(self, results: Any) -> Any:
        """Remove the batch axis of `results`, if the observation had none."""
        return mapped(lambda array: array[0], results) if self.single else results


@tracing.recordable("observation_space", "action_space")
class Policy:
    """A net that acts. `train`, `load` and `Agent` make these, and they can be pickled.

    Each method takes one observation or a batch, after the run's wrappers and before any
    normalisation. Its result has a batch axis only if the observations have one.
    """

    def __init__(self, model: Model, env_source: EnvSource, seed: int = 0) -> None:
        self.action_values: ActionValues | None = None  # of a critic that is a network of its own
        self.model = model
        self.env_source = env_source
        self.rng = np.random.default_rng(seed)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "critic": self.action_values and self.action_values.state(),
            "rng": self.rng,
            "env": self.env_source.id,
            "env_kwargs": self.env_source.kwargs,
            "wrappers": self.env_source.wrappers,
            "frame_stack": self.env_source.frame_stack,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrate.pickled_policy(state)
        if state["format_version"] > FORMAT_VERSION:
            raise CaffePGError("this policy was pickled by a later caffepg; upgrade caffepg")
        self.action_values = ActionValues(**state["critic"]) if state.get("critic") else None
        self.model = state["model"]
        self.env_source = EnvSource(state["env"]).with_options(state)
        self.rng = state["rng"]

    @property
    def observation_space(self) -> Any:
        """The space of the observations that the policy takes, after the run's wrappers."""
        return self.model.env_space or self.model.observations.space

    @property
    def action_space(self) -> Any:
        """The space of the actions that the policy gives."""
        return self.model.actions.space

    def act(self, obs: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """Choose an action.

        Args:
            obs: One observation, or a batch.
            deterministic: Whether to take the likeliest action. Otherwise the action is sampled,
                a greedy policy acts at random one time in 20, and a deterministic one does not.
            action_mask: A 1 for each allowed action: one mask, or one for each row of a batch.

        Returns:
            The action, ready for `env.step`; for a batch, what a vector env's `step` takes.

        Raises:
            CaffePGError: An argument does not fit the spaces, or the policy is recurrent.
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
        """Choose an action, with a recurrent policy or any other.

        Args:
            obs: One observation, or a batch.
            state: What the last call returned, or None at an episode's start. For a batch it has a
                row for each observation, and a row of zeros starts a new episode.
            deterministic: As for `act`.
            action_mask: As for `act`.

        Returns:
            The action, and the state for the next step, which is None without a recurrent layer.

        Raises:
            CaffePGError: An argument does not fit the policy.
        """
        if not (type(deterministic) is bool or deterministic is None or is_scalar(deterministic)):
            raise CaffePGError(
                f"deterministic must be True or False, not {deterministic!r:.80}. Give a mask by "
                "its name, as action_mask="
            )
        model, given = self.model, self._encoded(obs, action_mask)
        inputs = self._inputs(given, state)
        noise = None if deterministic else next(model.noise(self.rng, given.rows))
        raw, states = model.act(inputs, given.action_mask, noise)
        next_state = given.shaped(np.hstack(states)) if states else None
        return given.shaped(model.actions.decode(raw)), next_state

    def value(self, obs: Any, *, state: Any = _NOT_GIVEN) -> Any:
        """Estimate the return from an observation.

        Args:
            obs: One observation, or a batch.
            state: As for `step`. A recurrent policy needs it.

        Returns:
            The critic's estimate, in the units of the env's rewards. Only `reward_scale`,
                `clip_reward` and `normalize_reward=True` change those units.

        Raises:
            CaffePGError: The policy has no critic, or an argument does not fit it.
        """
        given = self._encoded(obs, to_act=False)
        values = self.model.state_values(self._inputs(given, state))
        return given.shaped(values / self.model.reward_factor)

    def q_values(self, obs: Any, action: Any = None) -> Any:
        """Estimate the return of an action, with the Q-function that the policy was trained with.

        Args:
            obs: One observation, or a batch.
            action: The action for each observation, as the env takes it. Without it, a policy with
                a value for each discrete action gives them all, and any other takes its own action.

        Returns:
            Q(s, a), in the units of `value`. Of several critics it is the lowest, and for SAC and
                TQC it includes the entropy bonus of later steps.

        Raises:
            CaffePGError: The policy has no Q-function, or an argument does not fit it.
        """
        model = self.model
        given = self._encoded(obs, to_act=False)
        inputs = self._inputs(given, None)
        raw = None
        if action is not None:
            raw = model.actions.encode([action] if given.single else action, given.rows)
        if self.action_values:
            raw = model.act(inputs, None)[0] if raw is None else raw
            values = self.action_values(inputs, model.actions.features(raw))
        else:
            values = model.action_values(inputs, raw)
        return given.shaped(values / model.reward_factor)

    def probs(self, obs: Any, action_mask: Any = None, *, state: Any = _NOT_GIVEN) -> np.ndarray:
        """Compute the probability that each discrete action is sampled.

        Args:
            obs: One observation, or a batch.
            action_mask: As for `act`.
            state: As for `step`. A recurrent policy needs it.

        Returns:
            The probabilities, laid out as an action mask is.

        Raises:
            CaffePGError: The actions are not discrete, or an argument does not fit the policy.
        """
        given = self._encoded(obs, action_mask)
        return given.shaped(self.model.probs(self._inputs(given, state), given.action_mask))

    def log_prob(
        self, obs: Any, action: Any, action_mask: Any = None, *, state: Any = _NOT_GIVEN
    ) -> Any:
        """Compute log π(action | obs).

        Args:
            obs: One observation, or a batch.
            action: The action for each observation, as the env takes it.
            action_mask: As for `act`.
            state: As for `step`. A recurrent policy needs it.

        Returns:
            The log-probability. For a Box it is the log-density of the net's own action, before
                that is rescaled, squashed or clipped, as in `Agent.log_probs`.

        Raises:
            CaffePGError: An argument does not fit the policy.
        """
        model, given = self.model, self._encoded(obs, action_mask)
        raw = model.actions.encode([action] if given.single else action, given.rows)
        inputs = self._inputs(given, state)
        if isinstance(model.distribution, Greedy):
            probs = model.probs(inputs, given.action_mask)
            return given.shaped(np.log(np.take_along_axis(probs, raw, 1)[:, 0]))
        if not model.distribution.is_stochastic:
            raise CaffePGError("this policy is deterministic, so its actions have no log_prob")
        (terms,) = model.predict([heads.LOG_PROBS], inputs, raw, given.action_mask)
        return given.shaped(model.log_probs(terms, raw))

    def _encoded(self, obs: Any, action_mask: Any = None, to_act: bool = True) -> Encoded:
        try:
            return encode(self.model, obs, action_mask, to_act)
        except ObservationError as error:
            raise CaffePGError(f"{error}{self.env_source.wrapper_hint()}") from None

    def _inputs(self, given: Encoded, state: Any) -> Inputs:
        self.model.parameters.check_finite()
        inputs, layout = self.model.normalized(given.raw_inputs), self.model.recurrent_state
        if not layout:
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
        return {**inputs, **layout.split(state, () if given.single else (given.rows,))}

    def params(self) -> dict[str, np.ndarray]:
        """Read the parameters.

        Returns:
            A copy of each parameter. LAYER.0 is a layer's first blob, and LAYER.1 is its bias.
        """
        with self.model.parameters.lock:
            return self.model.parameters.copies()

    def set_params(self, params: Mapping[str, Any]) -> None:
        """Replace some or all of the parameters.

        Args:
            params: Arrays or tensors with the names and shapes that `params` returns.

        Raises:
            CaffePGError: A name is unknown, or an array has the wrong shape or is not finite.
        """
        with self.model.parameters.lock:
            self.model.parameters.assign(params)

    def to_torch(self) -> Any:
        """Copy the net to PyTorch. `set_params(module.state_dict())` brings its parameters back.

        Returns:
            An `nn.Module`, for which `module(obs, state=None)` is a dict of the net's outputs.

        Raises:
            CaffePGError: PyTorch is not installed, or a layer has no counterpart there.
        """
        optional_import("torch", "torch")
        from caffepg.interop.portable.in_torch import TorchNet

        return TorchNet(PortablePolicy(self.model, self.model.outputs.blobs), self.model.params)

    def to_jax(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        """Copy the net to JAX.

        Returns:
            `apply` and `params`, for which `apply(params, obs, state=None)` is a dict of the net's
            outputs.

        Raises:
            CaffePGError: JAX is not installed, or a layer has no counterpart there.
        """
        optional_import("jax", "jax")
        from caffepg.interop.portable.in_jax import function

        return function(PortablePolicy(self.model, self.model.outputs.blobs), self.model.params)


def encode(model: Model, obs: Any, action_mask: Any = None, to_act: bool = True) -> Encoded:
    """Check and encode a user's observations. Only with `to_act` are their own masks read."""
    batch, single = model.observations.unbatch(obs)
    rows = len(batch)
    if not rows:
        shapes = model.observations.shapes
        return Encoded({n: np.zeros((0, *shapes[n]), np.float32) for n in shapes}, None, 0, False)
    inputs = model.observations.encode(batch)
    bad = first_bad_row(inputs)
    if bad is not None:
        raise CaffePGError(f"observation {bad} holds NaN or infinity")
    masks = None
    if action_mask is None and to_act and model.obeys_masks:
        masks = model.observed_masks.of(batch)
    elif action_mask is not None:
        is_nested = isinstance(action_mask, tuple) and bool(model.distribution.parts)
        sized = isinstance(action_mask, (list, tuple)) or np.ndim(action_mask) > 0
        may_be_rows = sized and not (single or is_nested)
        per_row = may_be_rows and len(action_mask) == rows and np.iterable(action_mask[0])
        masks = action_mask if per_row else [action_mask] * rows
    if masks is None:
        return Encoded(inputs, None, rows, single)

    action_mask = model.actions.encode_masks(masks)
    blocked = model.actions.rows_without_action(action_mask)
    if len(blocked):
        raise CaffePGError(f"the action mask of observation {blocked[0]} leaves no legal action")
    return Encoded(inputs, action_mask, rows, single)
