"""Metrics that show how an update went."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from caffepg import tracing
from caffepg.errors import CaffePGError
from caffepg.estimators.checks import floats, number, shaped
from caffepg.estimators.weights import is_clipped


def mean(values: np.ndarray) -> float:
    """Return `np.mean` at a fifth of its overhead, which counts when an update takes 300 µs."""
    return float(values.sum()) / values.size if values.size else math.nan


@tracing.as_one_call
def kl_terms(ratio: ArrayLike) -> np.ndarray:
    """Compute the terms ρ − 1 − log ρ, none of which is negative.

    Args:
        ratio: ρ = π / π_old for each row.

    Returns:
        The terms. Over actions that π_old took, their mean estimates KL(π_old ‖ π) without bias.

    Raises:
        CaffePGError: A ratio is NaN or negative.
    """
    ratio = shaped("ratio", ratio)
    if not (ratio >= 0).all():
        raise CaffePGError("ratio holds NaN or a negative number; it is π / π_old, not its log")
    ratio = ratio.clip(1e-300, 1e300)  # An exp in float32 can give 0 or infinity.
    return ratio - 1 - np.log(ratio)


@tracing.as_one_call
def ppo_diagnostics(
    ratio: ArrayLike, advantages: ArrayLike, *, clip_range: float
) -> dict[str, float]:
    """Compute the metrics of a clipped update.

    Args:
        ratio: π / π_old for each row.
        advantages: The advantages, in the shape of `ratio`.
        clip_range: How far the ratio may move from 1.

    Returns:
        The metrics, under their names in a run. `train/clip_fraction` is the share of ratios
        outside the clip range. `train/zeroed_fraction` is the share whose gradient is removed.

    Raises:
        CaffePGError: The shapes differ, or a value is out of range.
    """
    ratio, clip_range = shaped("ratio", ratio), number("clip_range", clip_range, 0)
    advantages = floats("advantages", advantages, ratio.shape)
    clipped = ratio.clip(1 - clip_range, 1 + clip_range)
    return {
        "train/policy_gradient_loss": -mean(np.minimum(ratio * advantages, clipped * advantages)),
        "train/approx_kl": mean(kl_terms(ratio)),
        "train/clip_fraction": mean(np.abs(ratio - 1) > clip_range),
        "train/zeroed_fraction": mean(is_clipped(ratio, advantages, clip_range)),
        "train/clip_range": clip_range,
    }


@tracing.as_one_call
def explained_variance(values: ArrayLike, targets: ArrayLike) -> float:
    """Measure how well a critic predicts its targets.

    Args:
        values: The critic's estimates.
        targets: The returns that it should have predicted, in the same shape.

    Returns:
        1 − Var(target − value) / Var(target), or NaN if the targets do not vary.

    Raises:
        CaffePGError: The shapes differ, or a value is not finite.
    """
    targets = floats("targets", targets)
    errors = targets - floats("values", values, targets.shape)
    spread, residual = targets - mean(targets), errors - mean(errors)
    total = float(np.vdot(spread, spread))
    return 1 - float(np.vdot(residual, residual)) / total if total > 0 else math.nan
