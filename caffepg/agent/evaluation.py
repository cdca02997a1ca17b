"""Playing whole episodes with a policy that does not change."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import time
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from caffepg import limits
from caffepg.agent.actor import Actor
from caffepg.agent.model import Model
from caffepg.agent.policy import Policy
from caffepg.config.options import whole_number
from caffepg.envs import infos, wrapping
from caffepg.envs.games import as_whole_games
from caffepg.envs.pools import Pool, SerialPool
from caffepg.envs.slots import Slots
from caffepg.errors import CaffePGError, log
from caffepg.outputs.sampling import Sampling

_SECONDS_BETWEEN_LINES = 5


class Outcome(NamedTuple):
    returns: np.ndarray
    figures: infos.Figures  # means of those in the episodes' last infos


@dataclasses.dataclass
class Rules:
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
    rules = Rules(episodes, seed, deterministic, max_steps)
    outcome = outcome_of(policy, env, rules, wrapping.Changes(env_kwargs, reset_options, render))
    for name, mean in outcome.figures.items():
        log.info("%s: %.3g", name, mean)
    return outcome.returns


def outcome_of(
    policy: Policy,
    env: Any,
    rules: Rules,
    changes: wrapping.Changes,
) -> Outcome:
    with contextlib.ExitStack() as stack:
        pool = wrapping.pool_for(policy.recipe, env, changes, stack)
        try:
            policy.model.check_fits(pool.observation_space, pool.action_space, "the env")
        except CaffePGError as error:
            raise CaffePGError(f"{error}{policy.recipe.reminder()}") from None
        return play(policy.model, pool, rules)


def play(
    model: Model, pool: Pool, rules: Rules, watch: Callable[[], None] | None = None
) -> Outcome:
    """`watch` is called for each state that an episode passes through."""
    if isinstance(pool, SerialPool):
        pool = pool.wrapped(as_whole_games)
    returns: list[float] = []
    figures: list[infos.Figures] = []
    slots = Slots(pool, *model.codecs, lambda slot: rules.seed + len(returns) + slot)
    actor, final_infos = Actor(model, pool.size), infos.FinalInfos(rules.info_keys)
    cut, next_report = 0, time.monotonic() + _SECONDS_BETWEEN_LINES
    while len(returns) < rules.episodes:  # in rounds, so that short episodes are not favoured
        slots.start(once=True)
        actor.forget()
        totals, patience = np.zeros(pool.size), _Patience(pool.has_time_limit, rules.max_steps)
        counted = range(min(pool.size, rules.episodes - len(returns)))  # fewer in the last round
        noise = _noise(model, rules, pool.size, len(returns))
        while slots.playing and patience.lasts(slots):
            if watch:
                watch()
            idle, inputs = slots.idle, model.normalized(slots.obs)
            rewards, ends = slots.step(actor.act(inputs, slots.legal, next(noise)))
            earned = np.array(rewards)
            if idle:
                earned[idle] = 0
            totals += earned
            if ends:
                figures += final_infos.of(slots, [slot for slot in ends.slots if slot in counted])
            if time.monotonic() >= next_report:
                next_report = time.monotonic() + _SECONDS_BETWEEN_LINES
                log.info("evaluating: %d of %d episodes are done", len(returns), rules.episodes)
        if watch:
            watch()
        unfinished = [slot for slot in counted if slot not in slots.idle]
        figures += final_infos.of(slots, unfinished)
        cut += len(unfinished)
        returns += totals.tolist()
    if cut and not rules.max_steps:
        log.warning(
            "%d episode(s) were cut off, after %s steps or %s with no new observation. Give the "
            "env a time limit, as with env_kwargs max_episode_steps=N",
            *(cut, f"{limits.EPISODE_STEPS:,}", f"{limits.STUCK_STEPS:,}"),
        )
    return Outcome(np.array(returns[: rules.episodes]), infos.means(figures))


def _noise(model: Model, rules: Rules, slots: int, episode: int) -> Iterator[Any]:
    """From the seed of the round's first episode, so that one can be played again alone."""
    if rules.deterministic:
        return itertools.repeat(None)
    output, rng = model.outputs.policy, np.random.default_rng([rules.seed + episode, 3])
    return output.noise(Sampling(rng, slots, None, output.epsilon or 0.0, hold=1))


class _Patience:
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
