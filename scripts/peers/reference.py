"""Regenerate reference.npz, the PyTorch and Stable-Baselines3 results that the tests compare with.

scripts/peers/run python scripts/peers/reference.py
"""

import argparse
import json
from pathlib import Path

import losses
import numpy as np
import updates

if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    stored = {}
    for name, options, arrays in [*losses.cases(), *updates.cases()]:
        stored[f"{name}:options"] = np.array(json.dumps(options))
        for key, array in arrays.items():
            stored[f"{name}:{key}"] = array.astype("f4") if array.dtype.kind == "f" else array
    np.savez_compressed(Path(__file__).with_name("reference.npz"), **stored)
