"""Playing whole episodes with a policy that does not change."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable

import numpy as np

from caffepg import limits
from caffepg.agent.actor import Actor
from caffepg.agent.model import Model
from caffepg.agent.policy import Policy
from caffepg.config.options import whole_number
from caffepg.envs.games import as_whole_games
from caffepg.envs.pools import Pool, SerialPool
from caffepg.envs.slots import Slots
from caffepg.errors import CaffePGError, log

_SECONDS_BETWEEN_LINES = 5


def evaluate(policy: Policy, env: Any, episodes: int = 20, seed: int = 0) -> np.ndarray:
    """The returns of deterministic episodes. Episode i starts from `reset(seed=seed + i)`.

    `env` is an id or a function, which get the wrappers that the policy was trained with, or an
    env or VectorEnv, which is used as it is.
    """
    if not isinstance(policy, Policy):
        raise CaffePGError(f"evaluate takes run.policy, or what load returns, not {policy!r:.80}")
    with contextlib.closing(policy.recipe.pool(env, 1)) as pool:
        return play(policy.model, pool, episodes, seed)


def play(
    model: Model, pool: Pool, episodes: int, seed: int, watch: Callable[[], None] | None = None
) -> np.ndarray:
    """`watch` is called for each state that an episode passes through."""
    episodes = whole_number("episodes", episodes, at_least=1)
    seed = whole_number("seed", seed, at_least=0)
    model.check_fits(pool.observation_space, pool.action_space, "the env")
    if isinstance(pool, SerialPool):
        pool = pool.wrapped(as_whole_games)
    returns: list[float] = []
    slots = Slots(pool, model.observations, model.actions, lambda slot: seed + len(returns) + slot)
    actor, cut, next_report = Actor(model, pool.size), 0, time.monotonic() + _SECONDS_BETWEEN_LINES
    while len(returns) < episodes:  # in rounds, so that short episodes are not favoured
        slots.start(once=True)
        actor.forget()
        totals, patience = np.zeros(pool.size), _Patience(pool.has_time_limit)
        while slots.playing and patience.lasts(slots):
            if watch:
                watch()
            idle = slots.idle
            rewards, _ = slots.step(actor.act(model.normalized(slots.obs), slots.legal, None))
            totals += [0 if slot in idle else reward for slot, reward in enumerate(rewards)]
            if time.monotonic() >= next_report:
                next_report = time.monotonic() + _SECONDS_BETWEEN_LINES
                log.info("evaluating: %d of %d episodes are done", len(returns), episodes)
        if watch:
            watch()
        cut += pool.size - len(slots.idle)
        returns += totals.tolist()
    if cut:
        log.warning(
            "%d episode(s) were cut off, after %s steps or %s with no new observation. Give the "
            "env a time limit, as with env_kwargs max_episode_steps=N",
            *(cut, f"{limits.EPISODE_STEPS:,}", f"{limits.STUCK_STEPS:,}"),
        )
    return np.array(returns[:episodes])


class _Patience:
    """A deterministic policy can walk into a wall for ever, where no time limit ends that."""

    def __init__(self, has_time_limit: bool) -> None:
        self._looks_for_loops = not has_time_limit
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
        return self._steps <= limits.EPISODE_STEPS
