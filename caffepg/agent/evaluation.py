"""Playing whole episodes with a policy that does not change."""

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
from caffepg.envs.overrides import EnvOverrides
from caffepg.envs.slots import Slots
from caffepg.envs.vec_env import SerialVecEnv, VecEnv
from caffepg.errors import CaffePGError, log

_SECONDS_BETWEEN_LINES = 5


class EvalResult(NamedTuple):
    returns: np.ndarray
    metrics: infos.InfoMetrics  # means of those in the episodes' last infos


@dataclasses.dataclass
class EvalSettings:
    """How the episodes are played."""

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
    """The returns of episodes. Episode i starts from `reset(seed=seed + i, options=reset_options)`,
    and is cut off after `max_steps`.

    `env` is an id or a function, which get the wrappers that the policy was trained with, or an
    env or VectorEnv, which is used as it is. `env_kwargs` go on top of the run's own.
    """
    if not isinstance(policy, Policy):
        raise CaffePGError(f"evaluate takes run.policy, or what load returns, not {policy!r:.80}")
    settings = EvalSettings(episodes, seed, deterministic, max_steps)
    result = run_evaluation(policy, env, settings, EnvOverrides(env_kwargs, reset_options, render))
    for name, mean in result.metrics.items():
        log.info("%s: %.3g", name, mean)
    return result.returns


def run_evaluation(
    policy: Policy,
    env: Any,
    settings: EvalSettings,
    overrides: EnvOverrides,
) -> EvalResult:
    with contextlib.ExitStack() as stack:
        vec_env = overrides.make_vec_env(policy.env_factory, env, stack)
        try:
            policy.model.check_fits(vec_env.observation_space, vec_env.action_space, "the env")
        except CaffePGError as error:
            raise CaffePGError(f"{error}{policy.env_factory.wrapper_hint()}") from None
        return play(policy.model, vec_env, settings)


def play(
    model: Model,
    vec_env: VecEnv,
    settings: EvalSettings,
    watch: Callable[[], None] | None = None,
) -> EvalResult:
    """`watch` is called for each state that an episode passes through."""
    if isinstance(vec_env, SerialVecEnv):
        vec_env = vec_env.wrapped(with_recorded_episodes)
    returns: list[float] = []
    metrics: list[infos.InfoMetrics] = []
    slots = Slots(vec_env, *model.codecs, lambda slot: settings.seed + len(returns) + slot)
    final_infos = infos.FinalInfoReader(settings.info_keys)
    cut, next_report = 0, time.monotonic() + _SECONDS_BETWEEN_LINES
    while len(returns) < settings.episodes:  # in rounds, so that short episodes are not favoured
        slots.start(once=True)
        states, totals = model.recurrent_state.zeros(slots.size), np.zeros(slots.size)
        limit = _EpisodeLimit(vec_env.has_time_limit, settings.max_steps)
        counted = range(min(slots.size, settings.episodes - len(returns)))
        # The noise follows from the round's first seed, so that an episode can be repeated alone.
        rng = np.random.default_rng([settings.seed + len(returns), 3])
        noise = itertools.repeat(None)
        noise = noise if settings.deterministic else model.noise(rng, slots.size, None)
        while slots.playing and limit.lasts(slots):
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
    """A deterministic policy can walk into a wall for ever, where no time limit ends that."""

    def __init__(self, has_time_limit: bool, max_steps: int | None) -> None:
        self._looks_for_loops = not (has_time_limit or max_steps)
        self._max_steps = max_steps or limits.EPISODE_STEPS
        self._steps = self._last_new = 0
        self._seen: set[int] = set()

    def lasts(self, slots: Slots) -> bool:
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
