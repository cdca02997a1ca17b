"""Brings new envs to where a run's envs were, from their seeds, their actions and their changes."""

from __future__ import annotations

import collections
import math
from typing import Any, Mapping, Sequence

import numpy as np

from caffepg import limits
from caffepg.data.episodes import EpisodeTracker, trace_of
from caffepg.envs.changes import Change
from caffepg.envs.slots import Slots
from caffepg.errors import log


def can_replay(slots: Slots, episodes: EpisodeTracker) -> bool:
    return slots.vec_env.independent and max(episodes.lengths) <= limits.REPLAYED_STEPS


def replay(
    slots: Slots,
    episodes: EpisodeTracker,
    expected: Mapping[str, np.ndarray] | None,
    changes: Sequence[Change],
    started_at: int,
) -> bool:
    """Play the unfinished episodes again, and make each change at its own step.

    No further action is sent once an observation differs from the recorded one.

    Args:
        slots: The envs.
        episodes: The unfinished episodes.
        expected: The observations that those had reached. Without them only the changes are made.
        changes: All changes to the envs since they were made, the oldest first.
        started_at: The latest clock at which all episodes were started. Those resets came after any
            change at that clock. Any other reset was part of the step before.

    Returns:
        Whether the episodes have reached `expected`. The changes are made in any case.
    """
    if expected is None or not can_replay(slots, episodes):
        for change in changes:
            change.apply(slots.vec_env, range(slots.size))
        return False

    def change_until(slot: int, first: int, steps: float) -> None:
        while waiting[slot] and waiting[slot][0].clock <= first + steps:
            waiting[slot].popleft().apply(slots.vec_env, [slot])

    def replays(slot: int) -> bool:
        first = slots.clock - episodes.lengths[slot]
        traces = episodes.traces(slot)
        tolerance = 0 if traces is None else _tolerance(traces)

        def may_step(step: int) -> bool:
            if traces is not None:
                seen = trace_of(slots.obs, slot, slot + 1)[0]
                if (np.abs(seen - traces[step]) > tolerance).any():
                    return False
            change_until(slot, first, step)
            return True

        change_until(slot, first, 0 if first == started_at else -1)
        earned = slots.replay(slot, episodes.seed(slot), episodes.actions(slot), may_step)
        return earned is not None and bool(np.isclose(earned, episodes.returns[slot]))

    waiting = [collections.deque(changes) for _ in range(slots.size)]
    has_earned_alike = all(map(replays, range(slots.size)))
    for slot in range(slots.size):
        change_until(slot, 0, math.inf)
    return has_earned_alike and _are_alike(slots.obs, expected)


def _tolerance(traces: np.ndarray) -> Any:
    """Return how far another machine's rounding may move each entry. A checksum must be equal."""
    if traces.dtype.kind != "f":
        return 0
    return 1e-4 * np.ptp(traces, axis=0) + 4 * np.spacing(np.abs(traces).max(axis=0))


def _are_alike(found: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> bool:
    pairs = [(found[name], array) for name, array in expected.items()]
    if all(np.array_equal(*pair) for pair in pairs):
        return True
    is_close = all(np.allclose(*pair, rtol=1e-4, atol=1e-5) for pair in pairs)
    if is_close:  # For example, Pendulum rounds differently with another numpy.
        log.info("the env rounds differently here, so the resume is not exact to the bit")
    return is_close
