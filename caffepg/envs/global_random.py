"""Seeds the global generators of np.random and random, from which many envs draw."""

from __future__ import annotations

import contextlib
import random
from typing import Iterator

import numpy as np


@contextlib.contextmanager
def seeded(*entropy: int) -> Iterator[None]:
    """Seed both generators, and afterwards give the program its own random numbers back."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)
