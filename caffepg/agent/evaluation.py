"""Evaluates a fixed policy by playing whole episodes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import time
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from caffepg import limits
from caffepg.agent.model import Model
from caffepg.agent.policy import Policy
from caffepg.config.options import whole_number
from caffepg.envs import infos
from caffepg.envs.episode_scores import with_recorded_episodes
from caffepg.envs.make import EnvOverrides
from caffepg.envs.slots import Slots
from caffepg.envs.vec_env import SerialVecEnv, VecEnv
from caffepg.errors import CaffePGError, log

_SECONDS_BETWEEN_LINES = 5


class EvalResult(NamedTuple):
    """Each episode's return, and the means of the metrics in the episodes' final infos."""

    returns: np.ndarray
    metrics: infos.InfoMetrics


@dataclasses.dataclass
class EvalSettings:
    """The checked arguments of `evaluate`, and the keys of `info` whose means are reported."""

    episodes: int = 20
    seed: int = 0
    deterministic: bool = True
    max_steps: int | None = None
    info_keys: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.episodes = whole_number("episodes", self.episodes, at_least=1)
        self.seed = whole_number("seed", self.seed, at_least=0)
        if self.max_steps is not None:
            self.max_steps = whole_number("max_steps", self.max_steps, at_least=1)
            limits.check("max_steps", self.max_steps, limits.EPISODE_STEPS, "steps")


def evaluate(
    policy: Policy,
    env: Any,
    episodes: int = 20,
    seed: int = 0,
    *,
    deterministic: bool = True,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    render: bool = False,
) -> np.ndarray:
    """Play episodes with a policy, and return their undiscounted returns.

    Episode i starts from `reset(seed=seed + i, options=reset_options)`.

    Args:
        policy: A run's or an agent's `policy`, or the result of `load`.
        env: A Gymnasium id or a function that returns an env, either of which gets the wrappers
            that the policy was trained with; or an env or a VectorEnv, which is used as it is.
        episodes: The number of episodes.
        seed: The seed of the first episode.
        deterministic: Whether to take the most likely actions, instead of sampling them.
        max_steps: Cuts each episode off after this many steps.
        env_kwargs: Arguments for the env, which override those of the policy's run.
        reset_options: The `options` of each `reset`.
        render: Whether to show the episodes in a window.

    Returns:
        An array with the shape (episodes,).

    Raises:
        CaffePGError: An argument is wrong, or the env does not fit the policy or breaks its
            contract.
    """
    if not isinstance(policy, Policy):
        raise CaffePGError(f"evaluate takes run.policy, or what load returns, not {policy!r:.80}")
    settings = EvalSettings(episodes, seed, deterministic, max_steps)
    result = run_evaluation(policy, env, settings, EnvOverrides(env_kwargs, reset_options, render))
    for name, mean in result.metrics.items():
        log.info("%s: %.3g", name, mean)
    return result.returns


def run_evaluation(
    policy: Policy, env: Any, settings: EvalSettings, overrides: EnvOverrides
) -> EvalResult:
    """Make the envs, check that they fit the policy, and play the episodes."""
    with contextlib.ExitStack() as stack:
        vec_env = overrides.make_vec_env(policy.env_factory, env, stack)
        try:
            policy.model.check_fits(vec_env.observation_space, vec_env.action_space, "the env")
        except CaffePGError as error:
            raise CaffePGError(f"{error}{policy.env_factory.wrapper_hint()}") from None
        return play(policy.model, vec_env, settings)


def play(
    model: Model, vec_env: VecEnv, settings: EvalSettings, watch: Callable[[], None] | None = None
) -> EvalResult:
    """Play episodes in `vec_env`, and call `watch` in each state that they pass through."""
    if isinstance(vec_env, SerialVecEnv):
        vec_env = vec_env.wrapped(with_recorded_episodes)
    returns: list[float] = []
    metrics: list[infos.InfoMetrics] = []
    slots = Slots(vec_env, *model.codecs, lambda slot: settings.seed + len(returns) + slot)
    final_infos = infos.FinalInfoReader(settings.info_keys)
    cut, next_report = 0, time.monotonic() + _SECONDS_BETWEEN_LINES
    # Each slot plays one episode in each round, so that short episodes are not favoured.
    while len(returns) < settings.episodes:
        slots.start(once=True)
        states, totals = model.recurrent_state.zeros(slots.size), np.zeros(slots.size)
        limit = _EpisodeLimit(vec_env.has_time_limit, settings.max_steps)
        counted = range(min(slots.size, settings.episodes - len(returns)))
        # The noise follows from the round's first seed, so that an episode can be repeated alone.
        rng = np.random.default_rng([settings.seed + len(returns), 3])
        noise = itertools.repeat(None)
        noise = noise if settings.deterministic else model.noise(rng, slots.size, None)
        while slots.playing and limit.allows_step(slots):
            if watch:
                watch()
            idle, inputs = slots.idle, {**model.normalized(slots.obs), **states}
            actions, next_states = model.act(inputs, slots.action_mask, next(noise))
            states = dict(zip(states, next_states))
            rewards, ends = slots.step(actions)
            earned = np.array(rewards)
            if idle:
                earned[idle] = 0
            totals += earned
            if ends:
                metrics += final_infos.of(slots, [slot for slot in ends.slots if slot in counted])
            if time.monotonic() >= next_report:
                next_report = time.monotonic() + _SECONDS_BETWEEN_LINES
                log.info("evaluating: %d of %d episodes are done", len(returns), settings.episodes)
        if watch:
            watch()
        unfinished = [slot for slot in counted if slot not in slots.idle]
        metrics += final_infos.of(slots, unfinished)
        cut += len(unfinished)
        returns += totals.tolist()
    if cut and not settings.max_steps:
        log.warning(
            "%d episode(s) were cut off, after %s steps or %s with no new observation. Give the "
            "env a time limit, as with env_kwargs max_episode_steps=N",
            *(cut, f"{limits.EPISODE_STEPS:,}", f"{limits.STUCK_STEPS:,}"),
        )
    return EvalResult(np.array(returns[: settings.episodes]), infos.means(metrics))


class _EpisodeLimit:
    """Cuts episodes off at `max_steps`, or when they have stopped giving new observations.

    A deterministic policy can repeat the same steps for ever in an env that has no time limit.
    """

    def __init__(self, has_time_limit: bool, max_steps: int | None) -> None:
        self._looks_for_loops = not (has_time_limit or max_steps)
        self._max_steps = max_steps or limits.EPISODE_STEPS
        self._steps = self._last_new = 0
        self._seen: set[int] = set()

    def allows_step(self, slots: Slots) -> bool:
        """Count a step, and return whether the episodes may take it."""
        self._steps += 1
        if self._looks_for_loops:
            playing = [slot for slot in range(slots.size) if slot not in slots.idle]
            for slot in playing:
                seen = hash((slot, *(array[slot].tobytes() for array in slots.obs.values())))
                if seen not in self._seen:
                    self._seen.add(seen)
                    self._last_new = self._steps
            if self._steps > self._last_new + limits.STUCK_STEPS:
                return False
        return self._steps <= self._max_steps
