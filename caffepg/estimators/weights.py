"""The weights w of the loss −Σ w log π(a|s), and the mask that carries them into a graph."""

from __future__ import annotations

import numbers

import numpy as np
from numpy.typing import ArrayLike

from caffepg.errors import CaffePGError
from caffepg.estimators.checks import floats


def advantage_mask(actions: ArrayLike, advantages: ArrayLike, n_actions: int) -> np.ndarray:
    """An array of shape (*actions.shape, n_actions): zero, but for A[i] at (i, actions[i])."""
    actions = floats("actions", actions)
    advantages = floats("advantages", advantages, actions.shape)
    if not isinstance(n_actions, numbers.Integral) or n_actions < 1:
        raise CaffePGError(f"n_actions must be a positive integer, not {n_actions!r}")
    if ((actions < 0) | (actions >= n_actions) | (actions % 1 != 0)).any():
        raise CaffePGError(f"actions must be integers from 0 to {n_actions - 1}")
    mask = np.zeros((*actions.shape, n_actions))
    np.put_along_axis(mask, actions.astype(int)[..., None], advantages[..., None], axis=-1)
    return mask


def is_clipped(ratio: np.ndarray, advantages: np.ndarray, clip: float) -> np.ndarray:
    """Where PPO's objective is flat: ρ > 1 + ε with A > 0, or ρ < 1 − ε with A < 0."""
    return (ratio - 1) * np.sign(advantages) > clip


def clipped_weights(ratio: np.ndarray, advantages: np.ndarray, clip: float) -> np.ndarray:
    """ρ A where PPO's clip is not active and 0 where it is, since ∇(ρ A) = ρ A ∇log π."""
    weights = ratio * advantages
    weights[is_clipped(ratio, advantages, clip)] = 0
    return weights


def kl_weights(log_probs: np.ndarray, reference_log_probs: np.ndarray) -> np.ndarray:
    """The weights of the penalty r − 1 − log r, where r = π_ref / π."""
    return np.expm1(reference_log_probs - log_probs)
