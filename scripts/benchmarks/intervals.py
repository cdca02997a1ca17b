"""Statistics over seeds, after Agarwal et al. (2021), "Deep RL at the Edge of the Statistical
Precipice": the interquartile mean, with a percentile bootstrap interval."""

from __future__ import annotations

from typing import Sequence

import numpy as np


def iqm(values: np.ndarray) -> np.ndarray:
    """The mean of the middle half, along the last axis."""
    cut = values.shape[-1] // 4
    return np.sort(values)[..., cut : values.shape[-1] - cut].mean(axis=-1)


def interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The interquartile mean, and the two ends of its 95% interval."""
    resamples = np.random.default_rng(0).choice(values, (10_000, len(values)))
    low, high = np.percentile(iqm(resamples), [2.5, 97.5])
    return float(iqm(np.array(values))), float(low), float(high)


def shown(values: Sequence[float], digits: int = 0) -> str:
    return "{:,.{n}f} [{:,.{n}f}, {:,.{n}f}]".format(*interval(values), n=digits)
