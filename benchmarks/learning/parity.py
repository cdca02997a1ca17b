"""Write the table of how far Caffe's updates are from those of PyTorch and Stable-Baselines3.

scripts/run python -m benchmarks.learning.parity
"""

from __future__ import annotations

import argparse
import itertools

from benchmarks import report
from tests.parity.replay import cases, error

_KNOWN_DIFFERENCES = ("eps unmatched", "tanh saturated")  # These cases get rows of their own.


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    worst: dict[str, float] = {}
    for name in cases():
        ways = itertools.product((True, False), ("mask", "gather"))
        figures = [error(name, fast=fast, select=select) for fast, select in ways]
        report.store("parity", name, figures)
        group = name if name.endswith(_KNOWN_DIFFERENCES) else name.split()[0]
        worst[group] = max(worst.get(group, 0), *figures)
    rows = [[group, f"{figure:.0e}"] for group, figure in worst.items()]
    report.table("parity", ["cases", "largest error"], rows)


if __name__ == "__main__":
    main()
