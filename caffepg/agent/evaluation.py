"""Evaluates a fixed policy by playing whole episodes."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import math
import os
import time
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from caffepg import limits
from caffepg.agent.model import Model
from caffepg.agent.policy import Policy
from caffepg.config.options import whole_number
from caffepg.envs import episode_scores, global_random, infos
from caffepg.envs.slots import Slots
from caffepg.envs.source import EnvSource
from caffepg.envs.vec_env import SerialVecEnv, VecEnv
from caffepg.envs.video import recording
from caffepg.errors import CaffePGError, log
from caffepg.runs import directory

_SECONDS_BETWEEN_LINES = 5
_PATIENCE = 4  # An episode may be stuck for this many times the longest one that was seen to end.
CUT = "cut_episodes"  # This metric counts the episodes that were cut off, if there are any.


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
    workers: int = 0
    render: bool = False

    def __post_init__(self) -> None:
        self.episodes = whole_number("episodes", self.episodes, at_least=1)
        self.seed = whole_number("seed", self.seed, at_least=0)
        self.workers = whole_number("workers", self.workers, at_least=0)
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
    video: str | os.PathLike[str] | None = None,
    workers: int = 0,
) -> np.ndarray:
    """Play episodes with a policy, and return their undiscounted returns.

    Episode i starts from `reset(seed=seed + i, options=reset_options)`.

    Args:
        policy: A run's or an agent's `policy`, or the result of `load`.
        env: A Gymnasium id or a function that returns an env, either of which gets the wrappers
            that the policy was trained with; or an env or a VectorEnv, which is used as it is. A
            function may return a VectorEnv too.
        episodes: The number of episodes.
        seed: The seed of the first episode.
        deterministic: Whether to take the most likely actions, instead of sampling them.
        max_steps: Cuts each episode off after this many steps.
        env_kwargs: Arguments for the env, which override those of the policy's run.
        reset_options: The `options` of each `reset`.
        render: Whether to show the episodes in a window.
        video: A path that ends in .mp4 or .gif, for a video of the first episode.
        workers: Spreads the episodes over this many other processes.

    Returns:
        An array with the shape (episodes,).

    Raises:
        CaffePGError: An argument is wrong, or the env does not fit the policy or breaks its
            contract.
    """
    if not isinstance(policy, Policy):
        raise CaffePGError(f"evaluate takes run.policy, or what load returns, not {policy!r:.80}")
    settings = EvalSettings(
        episodes, seed, deterministic, max_steps, workers=workers, render=render
    )
    source = policy.env_source.for_evaluation(env, env_kwargs, reset_options)
    result = run_evaluation(policy, source, settings, video)
    for name, mean in result.metrics.items():
        log.info("%s: %.3g", name, mean)
    return result.returns


def run_evaluation(
    policy: Policy, source: EnvSource, settings: EvalSettings, video: Any = None
) -> EvalResult:
    """Make the envs, play the episodes, and close the envs. A video plays the first one twice."""
    if video is not None:
        with recording(source, directory.as_path(video)) as (filmed, write_frame):
            check_fits(policy, filmed, "the env")
            play(policy.model, filmed, dataclasses.replace(settings, episodes=1), write_frame)
    with global_random.seeded(settings.seed), contextlib.ExitStack() as stack:
        vec_env = make_envs(source, settings, stack)
        check_fits(policy, vec_env, "the env")
        return play(policy.model, vec_env, settings)


def make_envs(source: EnvSource, settings: EvalSettings, stack: contextlib.ExitStack) -> VecEnv:
    """Make one env to evaluate on, or one in each worker, and have `stack` close it."""
    source.refuse_for_object(workers=settings.workers)
    workers = min(settings.workers, settings.episodes)
    if settings.render:
        source = source.rendering("human")
    vec_env = source.make_vec_env(workers or 1, workers)
    stack.callback(vec_env.close)
    env = vec_env.envs[0] if isinstance(vec_env, SerialVecEnv) else source.env
    if settings.render and getattr(env, "render_mode", None) != "human":
        raise CaffePGError(
            "render needs an env id, or an env whose render_mode is 'human', and no workers"
        )
    if isinstance(vec_env, SerialVecEnv):
        source.check_wrappers_of(env)
    return vec_env


def check_fits(policy: Policy, vec_env: VecEnv, what: str) -> None:
    """Refuse envs in which the policy cannot act. `what` names them in the error."""
    try:
        policy.model.check_fits(vec_env.observation_space, vec_env.action_space, what)
    except CaffePGError as error:
        raise CaffePGError(f"{error}{policy.env_source.wrapper_hint()}") from None


def play(
    model: Model, vec_env: VecEnv, settings: EvalSettings, watch: Callable[[], None] | None = None
) -> EvalResult:
    """Play episodes in `vec_env`, and call `watch` in each state that they pass through."""
    with global_random.seeded(settings.seed):
        return _play(model, vec_env, settings, watch)


def _play(
    model: Model, vec_env: VecEnv, settings: EvalSettings, watch: Callable[[], None] | None
) -> EvalResult:
    returns: list[float] = []
    finals: list[dict[str, Any]] = []
    reader = infos.FinalInfoReader(settings.info_keys)

    def seed_of(slot: int) -> int:
        return settings.seed + len(returns) + slot

    slots = Slots(vec_env, *model.codecs, seed_of, reader.keys, model.obeys_masks)
    longest = math.inf if vec_env.time_limit is not None else model.longest_episode
    cut, next_report = 0, time.monotonic() + _SECONDS_BETWEEN_LINES
    # Each slot plays one episode in each round, so that short episodes are not favoured.
    while len(returns) < settings.episodes:
        slots.start(once=True)
        count = min(slots.size, settings.episodes - len(returns))
        slots.rest(range(count, slots.size))
        states, scores = model.recurrent_state.zeros(slots.size), _Scores(slots)
        limit = _EpisodeLimit(longest, settings.max_steps)
        # The noise follows from the round's first seed, so that an episode can be repeated alone.
        rng = np.random.default_rng([settings.seed + len(returns), 3])
        noise = itertools.repeat(None)
        noise = noise if settings.deterministic else model.noise(rng, slots.size, None)
        while slots.playing and limit.allows_step(slots):
            if watch:
                watch()
            inputs = {**model.normalized(slots.obs), **states}
            actions, next_states = model.act(inputs, slots.action_mask, next(noise))
            states = dict(zip(states, next_states))
            scores.step(actions)
            if time.monotonic() >= next_report:
                next_report = time.monotonic() + _SECONDS_BETWEEN_LINES
                log.info("evaluating: %d of %d episodes are done", len(returns), settings.episodes)
        if watch:
            watch()
        unfinished = [slot for slot in range(count) if slot not in scores.finals]
        finals += [*scores.finals.values(), *copy.deepcopy(vec_env.infos(unfinished, reader.keys))]
        cut += len(unfinished)
        longest = max(longest, 0 if unfinished else limit.steps)
        returns += scores.totals[:count].tolist()
    if cut and not settings.max_steps:
        log.warning(
            "%d episode(s) were cut off, since they had stopped giving new observations or had %s "
            "steps. Give the env a time limit, as with env_kwargs max_episode_steps=N",
            *(cut, f"{limits.EPISODE_STEPS:,}"),
        )
    metrics = infos.means(reader.metrics(finals))
    return EvalResult(np.array(returns), {**metrics, CUT: cut} if cut else metrics)


class _Scores:
    """Steps the slots through one episode each, and finds the env's own score of each.

    If a recorder's episode goes on through a reset, as an Atari game does after a lost life, the
    slot plays on until the recorder has a score.

    Attributes:
        totals: The score of each slot so far.
        finals: The last info of each slot whose episode has ended.
    """

    def __init__(self, slots: Slots) -> None:
        self._slots, self._has_recorder = slots, episode_scores.has_recorder(slots.vec_env)
        self.totals, self._lengths = np.zeros(slots.size), np.zeros(slots.size, int)
        self.finals: dict[int, dict[str, Any]] = {}
        self._undecided: dict[int, dict[str, Any]] = {}  # These slots' resets will tell.

    def step(self, actions: np.ndarray) -> None:
        slots, is_playing = self._slots, np.ones(self._slots.size, bool)
        if slots.idle:
            is_playing[slots.idle] = False
        rewards, ends = slots.step(actions)
        self.totals += rewards * is_playing
        self._lengths += is_playing
        for slot, terminated, info in zip(ends.slots, ends.terminated, ends.infos) if ends else ():
            played = episode_scores.Episode(self.totals[slot], self._lengths[slot])
            score = episode_scores.recorded(info, played)
            if self._has_recorder and terminated and not score:
                self._undecided[slot] = info
                slots.play_on(slot)
            else:
                self.totals[slot], self.finals[slot] = (score or played).total, info
        for slot in [slot for slot in self._undecided if slot not in slots.idle]:
            info = self._undecided.pop(slot)
            if not episode_scores.goes_on(slots.vec_env, slot, self._lengths[slot]):
                self.finals[slot] = info
                slots.rest([slot])


class _EpisodeLimit:
    """Cuts episodes off at `max_steps`, or when they have stopped giving new observations.

    A deterministic policy can repeat the same steps for ever in an env that has no time limit.
    `longest` is the longest episode that was seen to end, which is infinite with a time limit.
    """

    def __init__(self, longest: float, max_steps: int | None) -> None:
        self._looks_for_loops = not (longest == math.inf or max_steps)
        self._patience = max(limits.STUCK_STEPS, _PATIENCE * longest)
        self._max_steps = max_steps or limits.EPISODE_STEPS
        self.steps = self._last_new = 0
        self._seen: set[int] = set()

    def allows_step(self, slots: Slots) -> bool:
        """Count a step, and return whether the episodes may take it."""
        self.steps += 1
        if self._looks_for_loops:
            playing = [slot for slot in range(slots.size) if slot not in slots.idle]
            for slot in playing:
                seen = hash((slot, *(array[slot].tobytes() for array in slots.obs.values())))
                if seen not in self._seen:
                    self._seen.add(seen)
                    self._last_new = self.steps
            if self.steps > self._last_new + self._patience:
                return False
        return self.steps <= self._max_steps
