"""Print the best rate of numpy's sgemm on one core, in GFLOP/s, and OpenBLAS's kernel."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import timeit
from functools import partial

import numpy as np
import threadpoolctl


def measured() -> tuple[float, str]:
    """Measure in a process of its own, in which OpenBLAS is free to choose its kernel."""
    environ = {name: value for name, value in os.environ.items() if "OPENBLAS" not in name}
    environ["OPENBLAS_NUM_THREADS"] = "1"
    command = [sys.executable, "-m", "benchmarks.speed.product_rate"]
    rate, kernel = json.loads(subprocess.check_output(command, env=environ))
    return rate, kernel


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rates = []
    with threadpoolctl.threadpool_limits(1):
        for size in (128, 256, 512, 1024):
            a, b, out = np.random.default_rng(0).random((3, size, size), np.float32)
            times = timeit.repeat(partial(np.dot, a, b, out=out), number=1, repeat=10)
            rates.append(2 * size**3 / min(times) / 1e9)
    kernels = [library.get("architecture") for library in threadpoolctl.threadpool_info()]
    print(json.dumps([round(max(rates), 1), next(filter(None, kernels), "unknown")]))


if __name__ == "__main__":
    main()
