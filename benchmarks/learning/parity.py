"""Write the table of how far Caffe's updates are from those of PyTorch and Stable-Baselines3.

scripts/run python -m benchmarks.learning.parity
"""

from __future__ import annotations

import argparse
import itertools

from benchmarks import report
from tests.parity.replay import cases, errors


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for name, case in cases().items():
        ways = itertools.product((True, False), ("mask", "gather"))
        found = [errors(name, fast=fast, select=select) for fast, select in ways]
        if "positions" in case:
            found = [{"four updates": max(by_net.values())} for by_net in found]
        for what in found[0]:
            figures = [each[what] for each in found]
            report.store("parity", name if len(found[0]) == 1 else f"{name}, {what}", figures)
            rows.append([name, what, f"{max(figures[:2]):.0e}", f"{max(figures[2:]):.0e}"])
    report.table("parity", ["case", "of", "tuned", "stock"], rows)


if __name__ == "__main__":
    main()
