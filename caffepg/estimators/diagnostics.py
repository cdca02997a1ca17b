"""Figures that show how an update went."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from caffepg.errors import CaffePGError
from caffepg.estimators.checks import floats, number, shaped
from caffepg.estimators.weights import is_clipped


def mean(values: np.ndarray) -> float:
    """`np.mean` at a fifth of its overhead, which counts when an update takes 300 µs."""
    return float(values.sum()) / values.size if values.size else math.nan


def kl_terms(ratio: ArrayLike) -> np.ndarray:
    """ρ − 1 − log ρ for each ρ = π / π_old. None is negative, and over actions that π_old took,
    their mean estimates KL(π_old ‖ π) without bias."""
    ratio = shaped("ratio", ratio)
    if not (ratio >= 0).all():
        raise CaffePGError("ratio holds NaN or a negative number; it is π / π_old, not its log")
    ratio = ratio.clip(1e-300, 1e300)  # a float32 exp gives 0 or infinity
    return ratio - 1 - np.log(ratio)


def ppo_diagnostics(
    ratio: ArrayLike, advantages: ArrayLike, *, clip_range: float
) -> dict[str, float]:
    """The metrics of a clipped update, under their names in a run.

    `clip_fraction` is the share of ratios outside the clip range, and `zeroed_fraction` the share
    whose gradient the clip really removes.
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


def explained_variance(values: ArrayLike, targets: ArrayLike) -> float:
    """1 − Var(target − value) / Var(target); NaN where the targets do not vary."""
    targets = floats("targets", targets)
    errors = targets - floats("values", values, targets.shape)
    spread, residual = targets - mean(targets), errors - mean(errors)
    total = float(np.vdot(spread, spread))
    return 1 - float(np.vdot(residual, residual)) / total if total > 0 else math.nan
