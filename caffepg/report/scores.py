"""Scores as text."""

from __future__ import annotations

import math


def decimals(*scores: float) -> int:
    """Enough for three digits of the largest, and at least one."""
    largest = max((abs(score) for score in scores if math.isfinite(score)), default=0)
    return min(max(2 - math.floor(math.log10(largest)), 1), 9) if largest else 1


def shown(score: float) -> str:
    return f"{score:.{decimals(score)}f}"


def with_deviation(mean: float, deviation: float) -> str:
    digits = decimals(mean, deviation)
    return f"{mean:.{digits}f} +/- {deviation:.{digits}f}"
