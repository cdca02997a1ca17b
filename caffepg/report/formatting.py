"""Formats scores and tables as text."""

from __future__ import annotations

import math
import re
import textwrap
from typing import Any, Sequence


def decimals(*scores: float) -> int:
    """Return the number of decimals, from 1 to 9, that shows three digits of the largest score."""
    largest = max((abs(score) for score in scores if math.isfinite(score)), default=0)
    return min(max(2 - math.floor(math.log10(largest)), 1), 9) if largest else 1


def shown(score: float) -> str:
    return f"{score:.{decimals(score)}f}"


def with_deviation(mean: float, deviation: float) -> str:
    digits = decimals(mean, deviation)
    return f"{mean:.{digits}f} +/- {deviation:.{digits}f}"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Return a table as lines of text, with each column aligned to the left."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def short(space: Any) -> str:
    """Return a space as short text. The bounds of a Box could otherwise fill the screen."""
    without_arrays = re.sub(r"Box\(\[[^(]{60,}\], (?=\()", "Box(..., ", str(space))
    return textwrap.shorten(without_arrays, 200, placeholder=" ...")
