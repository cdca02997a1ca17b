"""The sample weights w of the loss −Σ w log π(a|s), and the mask that carries them into a net."""

from __future__ import annotations

import numbers

import numpy as np
from numpy.typing import ArrayLike

from caffepg import kernels, tracing
from caffepg.errors import CaffePGError
from caffepg.estimators.checks import floats, number, precision, shaped

# Numpy takes twice as long over a small array if the other operand is a Python number.
_ZERO, _ONE = np.array(0, np.float32), np.array(1, np.float32)


@tracing.as_one_call
def advantage_mask(actions: ArrayLike, advantages: ArrayLike, n_actions: int) -> np.ndarray:
    """Build the sparse mask whose product with log π(·|s) selects each row's weighted action.

    Args:
        actions: The index of the action that was taken in each row.
        advantages: The weight of each row, in the shape of `actions`.
        n_actions: The number of actions to choose from.

    Returns:
        An array with the shape (*actions.shape, n_actions). It holds advantages[i] at
        (i, actions[i]), and zero everywhere else.

    Raises:
        CaffePGError: An action is out of range, the shapes differ, or a value is not finite.
    """
    actions = floats("actions", actions)
    advantages = floats("advantages", advantages, actions.shape)
    if not isinstance(n_actions, numbers.Integral) or n_actions < 1:
        raise CaffePGError(f"n_actions must be a positive integer, not {n_actions!r}")
    if ((actions < 0) | (actions >= n_actions) | (actions % 1 != 0)).any():
        raise CaffePGError(f"actions must be integers from 0 to {n_actions - 1}")
    return np.where(actions[..., None] == np.arange(n_actions), advantages[..., None], 0.0)


def is_clipped(ratio: np.ndarray, advantages: np.ndarray, clip_range: float) -> np.ndarray:
    """Return where PPO's objective is flat: ρ > 1 + ε with A > 0, or ρ < 1 − ε with A < 0."""
    return (ratio - _ONE) * np.sign(advantages) > clip_range


def ppo_weights(ratio: ArrayLike, advantages: ArrayLike, *, clip_range: float) -> np.ndarray:
    """Compute the sample weights of min(ρ A, clip(ρ, 1 − ε, 1 + ε) A).

    Args:
        ratio: ρ = π / π_old for each row.
        advantages: A, in the shape of `ratio`.
        clip_range: ε.

    Returns:
        ρ A where the clip is not active, since ∇(ρ A) = ρ A ∇log π, and 0 where it is active.

    Raises:
        CaffePGError: The shapes differ, `clip_range` is negative, or a weight is not finite.
    """
    ratio = shaped("ratio", ratio, None, precision(ratio))
    advantages = shaped("advantages", advantages, ratio.shape, ratio.dtype)
    is_flat = is_clipped(ratio, advantages, number("clip_range", clip_range, 0))
    weights = np.where(is_flat, _ZERO, ratio * advantages)
    tracing.call(kernels.require_finite, weights, _refuse_weights, "ratio or advantages")
    return weights


def _refuse_weights(name: str) -> None:
    raise CaffePGError(f"{name} hold NaN or infinity; try a lower learning_rate")


def kl_weights(log_probs: ArrayLike, reference_log_probs: ArrayLike) -> np.ndarray:
    """Compute the sample weights of the KL penalty r − 1 − log r, where r = π_ref / π.

    Args:
        log_probs: log π(a|s) for each row.
        reference_log_probs: log π_ref(a|s), in the same shape.

    Returns:
        r − 1 for each row.

    Raises:
        CaffePGError: The shapes differ, or a value is not finite.
    """
    log_probs = floats("log_probs", log_probs, dtype=precision(log_probs))
    reference = floats("reference_log_probs", reference_log_probs, log_probs.shape, log_probs.dtype)
    return np.expm1(reference - log_probs)
