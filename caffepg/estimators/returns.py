"""Discounted returns and advantages, and the target of a return distribution."""

from __future__ import annotations

import numbers

import numpy as np
from numpy.typing import ArrayLike

from caffepg import tracing
from caffepg.errors import CaffePGError
from caffepg.estimators import checks
from caffepg.estimators.checks import floats, fraction


@tracing.as_one_call
def reward_to_go(rewards: ArrayLike, *, gamma: float, ended: ArrayLike | None = None) -> np.ndarray:
    """Compute the discounted return from each step on: G[t] = r[t] + γ (1 − ended[t]) G[t+1].

    Args:
        rewards: r, with the shape (T,) or (T, slots).
        gamma: The discount γ.
        ended: Whether each step is the last of its episode. Without it, each slot has one episode.

    Returns:
        G, in the shape of `rewards`.

    Raises:
        CaffePGError: The shapes differ, a value is not finite, or `gamma` is out of range.
    """
    rewards = floats("rewards", rewards)
    goes_on = np.ones(rewards.shape) if ended is None else _not("ended", ended, rewards.shape)
    return discounted_sums(rewards, fraction("gamma", gamma) * goes_on)


@tracing.as_one_call
def n_step_returns(
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: float,
    n: int,
) -> np.ndarray:
    """Compute G[t] = r[t] + … + γⁿ⁻¹ r[t+n−1] + γⁿ next_values[t+n−1].

    The sum is cut short at the end of an episode and at the end of the arrays. It bootstraps from
    there, unless the episode terminated.

    Args:
        rewards: r. All arrays have one shape, (T,) or (T, slots).
        next_values: The value of the observation that each step led to. At an episode's end, that
            is its final observation.
        terminated: Whether each step ended its episode in a terminal state.
        truncated: Whether each step ended its episode in any other way.
        gamma: The discount γ.
        n: The number of rewards to add up.

    Returns:
        G, in the shape of `rewards`.

    Raises:
        CaffePGError: The shapes differ, a value is not finite, or `gamma` or `n` is out of range.
    """
    rewards = floats("rewards", rewards)
    next_values = floats("next_values", next_values, rewards.shape)
    alive = _not("terminated", terminated, rewards.shape)
    goes_on = alive & _not("truncated", truncated, rewards.shape)
    gamma = fraction("gamma", gamma)
    if not isinstance(n, numbers.Integral) or n < 1:
        raise CaffePGError(f"n must be a positive integer, not {n!r}")

    returns = rewards + gamma * alive * next_values
    for _ in range(min(n, len(rewards)) - 1):  # Each turn looks one step further.
        longer = rewards[:-1] + gamma * returns[1:]
        returns[:-1] = np.where(goes_on[:-1], longer, returns[:-1])
    return returns


@tracing.as_one_call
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
    """Compute generalised advantage estimates.

        δ[t] = r[t] + γ (1 − terminated[t]) next_values[t] − values[t]
        A[t] = δ[t] + γ λ (1 − terminated[t]) (1 − truncated[t]) A[t+1]

    Args:
        rewards: r. All arrays have one shape, (T,) or (T, slots).
        values: The value of each step's observation.
        next_values: The value of the observation that each step led to. At an episode's end, that
            is its final observation.
        terminated: Whether each step ended its episode in a terminal state.
        truncated: Whether each step ended its episode in any other way.
        gamma: The discount γ.
        lam: λ. 0 gives TD(0), and 1 gives the return up to the end of the episode or the arrays.

    Returns:
        A, in the shape of `rewards`.

    Raises:
        CaffePGError: The shapes differ, a value is not finite, or `gamma` or `lam` is out of range.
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
    """Return S, where S[t] = terms[t] + discounts[t] S[t+1] along the first axis."""
    # In each turn, sums[t] has the next `reach` terms, and factors[t] is the discount over them.
    # Doubling the reach takes a few array operations in place of a Python loop over the steps.
    sums, factors, reach = np.array(terms, np.float64), discounts[:-1], 1
    while np.count_nonzero(factors):
        sums[:-reach] += factors * sums[reach:]
        factors = factors[:-reach] * factors[reach:]
        reach *= 2
    return sums


@tracing.as_one_call
def project_categorical(
    probs: ArrayLike, rewards: ArrayLike, terminated: ArrayLike, *, support: ArrayLike, gamma: float
) -> np.ndarray:
    """Compute C51's target distribution.

    Each atom z moves to r + γ (1 − terminated) z, and its mass is split between the two atoms next
    to that place. Mass beyond the support goes to its end, so each row keeps its sum.

    Args:
        probs: The (B, atoms) distribution of the return from the next observation.
        rewards: r, with the shape (B,).
        terminated: Whether each of the B steps ended in a terminal state.
        support: The value z of each atom, in increasing order.
        gamma: The discount γ.

    Returns:
        The (B, atoms) probabilities on the same support.

    Raises:
        CaffePGError: A shape is wrong, a value is not finite, or the support does not increase.
    """
    support, rewards = checks.support(support), floats("rewards", rewards)
    if rewards.ndim != 1:
        raise CaffePGError(f"rewards has shape {rewards.shape}, not (B,)")
    rows, atoms = len(rewards), len(support)
    probs = floats("probs", probs, (rows, atoms))
    discount = fraction("gamma", gamma) * (floats("terminated", terminated, (rows,)) == 0)

    # `place` is where each moved atom falls, as a fractional index. np.interp clamps at both ends.
    place = np.interp(rewards[:, None] + discount[:, None] * support, support, np.arange(atoms))
    below = np.minimum(place.astype(np.intp), atoms - 2)
    upper_mass = probs * (place - below)
    cells = (below + atoms * np.arange(rows)[:, None]).ravel()
    projected = np.bincount(cells, (probs - upper_mass).ravel(), rows * atoms)
    projected[1:] += np.bincount(cells, upper_mass.ravel(), rows * atoms)[:-1]
    return projected.reshape(rows, atoms)
