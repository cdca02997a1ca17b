"""Regenerate the results of PyTorch and Stable-Baselines3 that the tests compare with.

benchmarks/peers/run python -m tests.parity.regenerate [reference] [whole_updates]
"""

import argparse
import json
from pathlib import Path

import numpy as np

from tests.parity import losses, off_policy_updates, updates

# Each name is that of an .npz file beside this one.
SOURCES = {
    "reference": (losses.cases, updates.cases),
    "whole_updates": (off_policy_updates.cases, updates.trpo_cases),
}


def write(file: str) -> None:
    stored = {}
    for name, options, arrays in (case for source in SOURCES[file] for case in source()):
        stored[f"{name}:options"] = np.array(json.dumps(options))
        for key, array in arrays.items():
            stored[f"{name}:{key}"] = array.astype("f4") if array.dtype.kind == "f" else array
    np.savez_compressed(Path(__file__).with_name(f"{file}.npz"), **stored)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help=f"any of {', '.join(SOURCES)}; default: all")
    files = parser.parse_args().files or list(SOURCES)
    if unknown := [file for file in files if file not in SOURCES]:
        parser.error(f"{unknown[0]} is none of {', '.join(SOURCES)}")
    for file in files:
        write(file)
