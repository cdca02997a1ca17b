"""Summarises seeds by their interquartile mean, with a percentile bootstrap interval.

This follows Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice".
"""

from __future__ import annotations

from typing import Sequence

import numpy as np
from scipy import stats


def iqm(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the mean of the middle half."""
    return stats.trim_mean(values, 0.25, axis)


def interval(values: Sequence[float]) -> tuple[float, float, float]:
    """Return the interquartile mean, and the two ends of its 95% interval."""
    centre = float(iqm(np.array(values)))
    if min(values) == max(values):  # SciPy refuses a single value
        return centre, centre, centre
    ends = stats.bootstrap((values,), iqm, method="percentile", random_state=0).confidence_interval
    return centre, float(ends.low), float(ends.high)


def shown(values: Sequence[float], digits: int = 0) -> str:
    if len(values) == 1:  # which says nothing of the spread
        return f"{values[0]:,.{digits}f}"
    return "{:,.{n}f} [{:,.{n}f}, {:,.{n}f}]".format(*interval(values), n=digits)
