"""Discounted returns and advantages."""

from __future__ import annotations

import numbers

import numpy as np
from numpy.typing import ArrayLike

from caffepg.errors import CaffePGError
from caffepg.estimators import checks
from caffepg.estimators.checks import floats, fraction


def reward_to_go(rewards: ArrayLike, *, gamma: float, ended: ArrayLike | None = None) -> np.ndarray:
    """G[t] = r[t] + γ (1 − ended[t]) G[t+1]. Without `ended`, `rewards` is one episode (T,), or
    one episode in each slot (T, slots)."""
    rewards = floats("rewards", rewards)
    goes_on = np.ones(rewards.shape) if ended is None else _not("ended", ended, rewards.shape)
    return discounted_sums(rewards, fraction("gamma", gamma) * goes_on)


def n_step_returns(
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: float,
    n: int,
) -> np.ndarray:
    """G[t] = r[t] + … + γⁿ⁻¹ r[t+n−1] + γⁿ next_values[t+n−1]. The arrays are as for `gae`.

    The sum is cut short at an episode's end and at the array's. It bootstraps from there, unless
    the episode terminated.
    """
    rewards = floats("rewards", rewards)
    next_values = floats("next_values", next_values, rewards.shape)
    alive = _not("terminated", terminated, rewards.shape)
    goes_on = alive & _not("truncated", truncated, rewards.shape)
    gamma = fraction("gamma", gamma)
    if not isinstance(n, numbers.Integral) or n < 1:
        raise CaffePGError(f"n must be a positive integer, not {n!r}")

    returns = rewards + gamma * alive * next_values
    for _ in range(min(n, len(rewards)) - 1):  # each turn looks one step further
        longer = rewards[:-1] + gamma * returns[1:]
        returns[:-1] = np.where(goes_on[:-1], longer, returns[:-1])
    return returns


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
    alive = _not("terminated", terminated, rewards.shape)
    goes_on = alive & _not("truncated", truncated, rewards.shape)
    gamma, lam = fraction("gamma", gamma), fraction("lam", lam)
    return discounted_sums(rewards + gamma * alive * next_values - values, gamma * lam * goes_on)


def _not(name: str, flags: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    return floats(name, flags, shape) == 0


def discounted_sums(terms: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """S[t] = terms[t] + discounts[t] S[t+1], along the first axis."""
    # The recursion is serial, and plain floats run it ten times faster than numpy scalars do.
    flat = terms.ndim == 1
    sums = terms.tolist() if flat else list(terms)
    factors = discounts.tolist() if flat else list(discounts)
    later = 0.0
    for t in range(len(sums) - 1, -1, -1):
        later = sums[t] + factors[t] * later
        sums[t] = later
    return np.array(sums, dtype=np.float64).reshape(terms.shape)


# C51's projection of a shifted return distribution back onto its atoms.


def project_categorical(
    probs: ArrayLike, rewards: ArrayLike, terminated: ArrayLike, *, support: ArrayLike, gamma: float
) -> np.ndarray:
    """Move each atom z to r + γ (1 − terminated) z, and split its mass between its neighbours.

    `probs` and the result are (B, atoms); `rewards` and `terminated` are (B,); `support` is
    (atoms,) and increasing. Mass beyond the support goes to its end, and each row keeps its sum.
    """
    support, rewards = checks.support(support), floats("rewards", rewards)
    if rewards.ndim != 1:
        raise CaffePGError(f"rewards has shape {rewards.shape}, not (B,)")
    rows, atoms = len(rewards), len(support)
    probs = floats("probs", probs, (rows, atoms))
    discount = fraction("gamma", gamma) * (floats("terminated", terminated, (rows,)) == 0)

    # Where each moved atom falls, as a fractional index. np.interp clamps at both ends.
    place = np.interp(rewards[:, None] + discount[:, None] * support, support, np.arange(atoms))
    below = np.minimum(place.astype(np.intp), atoms - 2)
    upper_mass = probs * (place - below)
    cells = (below + atoms * np.arange(rows)[:, None]).ravel()
    projected = np.bincount(cells, (probs - upper_mass).ravel(), rows * atoms)
    projected[1:] += np.bincount(cells, upper_mass.ravel(), rows * atoms)[:-1]
    return projected.reshape(rows, atoms)
