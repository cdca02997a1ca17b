"""Policy-gradient reinforcement learning on Caffe.

The public interface is the names below and `caffepg.estimators`. Every other module is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from caffepg.errors import CaffePGError

if TYPE_CHECKING:
    from caffepg.agent.evaluation import evaluate
    from caffepg.runs.directory import load
    from caffepg.training import resume, train

__all__ = ["CaffePGError", "evaluate", "load", "resume", "train"]
__version__ = "0.1.0"

_HOMES = {
    "evaluate": "caffepg.agent.evaluation",
    "load": "caffepg.runs.directory",
    "resume": "caffepg.training",
    "train": "caffepg.training",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `caffepg --help` waits for neither numpy nor Gymnasium.
    if name not in _HOMES:
        raise AttributeError(f"module 'caffepg' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
