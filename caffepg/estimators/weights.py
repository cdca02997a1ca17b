"""The weights w of the loss −Σ w log π(a|s), and the mask that carries them into a graph."""

from __future__ import annotations

import numbers

import numpy as np
from numpy.typing import ArrayLike

from caffepg.errors import CaffePGError
from caffepg.estimators.checks import all_finite, floats, number, precision, shaped


def advantage_mask(actions: ArrayLike, advantages: ArrayLike, n_actions: int) -> np.ndarray:
    """An array of shape (*actions.shape, n_actions): zero, but for A[i] at (i, actions[i])."""
    actions = floats("actions", actions)
    advantages = floats("advantages", advantages, actions.shape)
    if not isinstance(n_actions, numbers.Integral) or n_actions < 1:
        raise CaffePGError(f"n_actions must be a positive integer, not {n_actions!r}")
    if ((actions < 0) | (actions >= n_actions) | (actions % 1 != 0)).any():
        raise CaffePGError(f"actions must be integers from 0 to {n_actions - 1}")
    mask = np.empty((*actions.shape, n_actions))
    cells = np.arange(actions.size) * n_actions + actions.ravel().astype(int)
    fill_mask(mask.reshape(-1), cells, advantages.ravel())
    return mask


def fill_mask(mask: np.ndarray, cells: np.ndarray | slice, weights: np.ndarray | float) -> None:
    """Write a flat mask in place, which in training is Caffe's own memory."""
    mask.fill(0)
    mask[cells] = weights


def is_clipped(ratio: np.ndarray, advantages: np.ndarray, clip_range: float) -> np.ndarray:
    """Where PPO's objective is flat: ρ > 1 + ε with A > 0, or ρ < 1 − ε with A < 0."""
    return (ratio - 1) * np.sign(advantages) > clip_range


def ppo_weights(ratio: ArrayLike, advantages: ArrayLike, *, clip_range: float) -> np.ndarray:
    """The weights of min(ρ A, clip(ρ, 1 − ε, 1 + ε) A), where ρ = π / π_old.

    They are ρ A where the clip is not active, since ∇(ρ A) = ρ A ∇log π, and 0 where it is.
    """
    ratio = shaped("ratio", ratio, dtype=precision(ratio))
    advantages = shaped("advantages", advantages, ratio.shape, ratio.dtype)
    weights = ratio * advantages
    weights[is_clipped(ratio, advantages, number("clip_range", clip_range, 0))] = 0
    if not all_finite(weights):
        raise CaffePGError("ratio or advantages hold NaN or infinity; try a lower learning_rate")
    return weights


def kl_weights(log_probs: ArrayLike, reference_log_probs: ArrayLike) -> np.ndarray:
    """The weights r − 1 of the penalty r − 1 − log r, where r = π_ref / π."""
    log_probs = floats("log_probs", log_probs, dtype=precision(log_probs))
    reference = floats("reference_log_probs", reference_log_probs, log_probs.shape, log_probs.dtype)
    return np.expm1(reference - log_probs)
