"""Playing whole episodes with a policy that does not change."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import numpy as np

from caffepg import limits
from caffepg.agent.model import Model
from caffepg.agent.policy import Policy
from caffepg.config.options import whole_number
from caffepg.envs.pools import Pool
from caffepg.envs.slots import Slots
from caffepg.errors import CaffePGError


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
    returns: list[float] = []
    slots = Slots(pool, model.observations, model.actions, lambda slot: seed + len(returns) + slot)
    act = model.actor(pool.size)
    while len(returns) < episodes:  # in rounds, so that short episodes are not favoured
        slots.start(once=True)
        totals, start = np.zeros(pool.size), slots.clock
        while slots.playing:
            if watch:
                watch()
            idle = slots.idle
            rewards, _ = slots.step(act(model.normalized(slots.obs), slots.legal, None))
            totals += [0 if slot in idle else reward for slot, reward in enumerate(rewards)]
            limits.check_episode(slots.clock - start)
        if watch:
            watch()
        returns += totals.tolist()
    return np.array(returns[:episodes])
