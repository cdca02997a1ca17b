"""Summarises seeds by their interquartile mean, with a percentile bootstrap interval.

This follows Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice".
"""

from __future__ import annotations

from typing import Sequence

import numpy as np
from scipy import stats

from caffepg.interop.compare import formatting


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


def improvement(pairs: Sequence[tuple[Sequence[float], Sequence[float]]]) -> str:
    """Format the probability that a run of the first side beats a run of the second.

    Each pair has both sides' scores on one task. A tie counts as a half, and the tasks count
    equally. The bootstrap draws each side of each task separately.
    """

    def probability(*sides: np.ndarray, axis: int = -1) -> np.ndarray:
        firsts, seconds = sides[::2], sides[1::2]
        signs = [np.sign(x[..., :, None] - y[..., None, :]) for x, y in zip(firsts, seconds)]
        return 0.5 + np.mean([sign.mean((-2, -1)) for sign in signs], axis=0) / 2

    sides = [np.array(side) for pair in pairs for side in pair]
    ends = stats.bootstrap(sides, probability, method="percentile", random_state=0)
    low, high = ends.confidence_interval
    return f"{probability(*sides):.2f} [{low:.2f}, {high:.2f}]"


def area(steps: Sequence[int], returns: Sequence[float | None]) -> float:
    """Return the area under a learning curve, divided by its steps.

    Until the first episode has ended, the curve counts as having its first value.
    """
    known = [(step, value) for step, value in zip(steps, returns) if value is not None]
    midpoints = (np.arange(1000) + 0.5) * steps[-1] / 1000
    return float(np.interp(midpoints, *np.transpose(known)).mean())


def shown(values: Sequence[float]) -> str:
    """Format the mean and its interval."""
    if len(values) == 1:  # One value says nothing of the spread.
        return formatting.rounded(values[0])
    return "{} [{}, {}]".format(*map(formatting.rounded, interval(values)))
