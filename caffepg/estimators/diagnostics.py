"""Figures that show how an update went."""

from __future__ import annotations

import numpy as np

from caffepg.estimators.weights import is_clipped


def mean(values: np.ndarray) -> float:
    """`np.mean` at a fifth of its overhead, which counts when an update takes 300 µs."""
    return float(values.sum()) / values.size


def kl_terms(log_ratio: np.ndarray) -> np.ndarray:
    """ρ − 1 − log ρ. Never negative, and its mean estimates KL(old ‖ new) without bias."""
    return np.expm1(log_ratio) - log_ratio


def clipping(log_ratio: np.ndarray, advantages: np.ndarray, clip: float) -> dict[str, float]:
    ratio = np.exp(log_ratio)
    objective = np.minimum(ratio * advantages, ratio.clip(1 - clip, 1 + clip) * advantages)
    return {
        "train/policy_gradient_loss": -mean(objective),
        "train/approx_kl": mean(kl_terms(log_ratio)),
        "train/clip_fraction": mean(np.abs(ratio - 1) > clip),
        "train/zeroed_fraction": mean(is_clipped(ratio, advantages, clip)),
        "train/clip_range": clip,
    }


def explained_variance(values: np.ndarray, targets: np.ndarray) -> float:
    """1 − Var(target − value) / Var(target); NaN where the targets do not vary."""
    spread, residual = targets - mean(targets), targets - values
    residual = residual - mean(residual)
    total = float(spread @ spread)
    return 1 - float(residual @ residual) / total if total > 0 else float("nan")
