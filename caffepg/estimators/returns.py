"""Discounted returns and advantages."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from caffepg.estimators.checks import floats, fraction


def reward_to_go(rewards: ArrayLike, *, gamma: float) -> np.ndarray:
    """G[t] = r[t] + γ G[t+1], for one episode (T,) or one episode in each slot (T, slots)."""
    rewards = floats("rewards", rewards)
    return discounted_sums(rewards, np.full(rewards.shape, fraction("gamma", gamma)))


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: float,
    lam: float,
) -> np.ndarray:
    """Generalised advantage estimates. All arrays share one shape, (T,) or (T, slots).

        δ[t] = r[t] + γ (1 − terminated[t]) next_values[t] − values[t]
        A[t] = δ[t] + γ λ (1 − ended[t]) A[t+1]

    `next_values[t]` is the value of the observation that step t led to: at an episode's end, of
    its final observation. Termination stops the bootstrap; either flag stops the recursion.
    λ = 0 gives TD(0), and λ = 1 the n-step return to the end of the array or the episode.
    """
    rewards = floats("rewards", rewards)
    values = floats("values", values, rewards.shape)
    next_values = floats("next_values", next_values, rewards.shape)
    alive = floats("terminated", terminated, rewards.shape) == 0
    goes_on = alive & (floats("truncated", truncated, rewards.shape) == 0)
    gamma, lam = fraction("gamma", gamma), fraction("lam", lam)
    return discounted_sums(rewards + gamma * alive * next_values - values, gamma * lam * goes_on)


def discounted_sums(terms: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """S[t] = terms[t] + discounts[t] S[t+1], along the first axis."""
    # The recursion is serial, and plain floats run it ten times faster than numpy scalars do.
    flat = terms.ndim == 1
    sums = terms.tolist() if flat else list(terms)
    factors = discounts.tolist() if flat else list(discounts)
    later = 0.0
    for t in range(len(sums) - 1, -1, -1):
        later = sums[t] = sums[t] + factors[t] * later
    return np.array(sums, dtype=np.float64).reshape(terms.shape)
