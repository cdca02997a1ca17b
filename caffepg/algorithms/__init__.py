"""One short file for each algorithm. Each says what the weights of −Σ w log π(a|s) are."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from caffepg.errors import CaffePGError, unknown

if TYPE_CHECKING:
    from caffepg.algorithms.base import Algorithm

NAMES = ("reinforce", "qac", "a2c", "ppo", "rloo", "grpo", "c51")


def named(name: object) -> type[Algorithm]:
    if name not in NAMES:
        raise CaffePGError(unknown("algorithm", name, NAMES))
    return getattr(importlib.import_module(f"{__name__}.{name}"), str(name).upper())
