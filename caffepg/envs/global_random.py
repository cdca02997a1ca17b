"""Seeds and stores the global generators of np.random and random, from which many envs draw."""

from __future__ import annotations

import contextlib
import random
from typing import Any, Iterator, Mapping

import numpy as np

from caffepg import process

_earlier: dict[object, Mapping[str, Any]] = {}  # for each open context, the state before it


@contextlib.contextmanager
def seeded(*entropy: int) -> Iterator[None]:
    """Seed both generators, and afterwards give the program its own random numbers back.

    Contexts may be closed in any order. Only closing the newest changes the generators.
    """
    key = object()
    with process.global_lock():
        _earlier[key] = state()
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        np.random.seed(seed)
        random.seed(seed)
    try:
        yield
    finally:
        with process.global_lock():
            keys = list(_earlier)
            newer = keys[keys.index(key) + 1 :]
            before = _earlier.pop(key)
            if newer:
                _earlier[newer[0]] = before
            else:
                restore(before)


def state() -> dict[str, Any]:
    """Return the state of both generators, in a form that a checkpoint can hold."""
    version, words, gaussian = random.getstate()
    return {
        "numpy": np.random.get_state(legacy=False),
        "python": [version, np.array(words, np.uint32), gaussian],
    }


def restore(saved: Mapping[str, Any]) -> None:
    version, words, gaussian = saved["python"]
    np.random.set_state(saved["numpy"])
    random.setstate((version, tuple(words.tolist()), gaussian))
