"""Policy-gradient reinforcement learning on Caffe.

The public interface is the names below. Every other module is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from caffepg.errors import CaffePGError

if TYPE_CHECKING:
    from caffepg import estimators
    from caffepg.agent.agent import Agent
    from caffepg.agent.evaluation import evaluate
    from caffepg.agent.saving import load
    from caffepg.algorithms.base import Algorithm
    from caffepg.config.kinds import Schedule
    from caffepg.config.options import option
    from caffepg.config.settings import GroupSettings, PolicyGradientSettings, Settings
    from caffepg.distributions.greedy import Atoms
    from caffepg.interop.sb3 import from_sb3
    from caffepg.nn.network import Network
    from caffepg.training import resume, train

__all__ = [
    "Agent",
    "Algorithm",
    "Atoms",
    "CaffePGError",
    "GroupSettings",
    "Network",
    "PolicyGradientSettings",
    "Schedule",
    "Settings",
    "estimators",
    "evaluate",
    "from_sb3",
    "load",
    "option",
    "resume",
    "train",
]
__version__ = "0.1.0"

_HOMES = {
    "Agent": "caffepg.agent.agent",
    "Algorithm": "caffepg.algorithms.base",
    "Atoms": "caffepg.distributions.greedy",
    "GroupSettings": "caffepg.config.settings",
    "Network": "caffepg.nn.network",
    "PolicyGradientSettings": "caffepg.config.settings",
    "Schedule": "caffepg.config.kinds",
    "Settings": "caffepg.config.settings",
    "evaluate": "caffepg.agent.evaluation",
    "from_sb3": "caffepg.interop.sb3",
    "load": "caffepg.agent.saving",
    "option": "caffepg.config.options",
    "resume": "caffepg.training",
    "train": "caffepg.training",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `caffepg --help` waits for neither numpy nor Gymnasium.
    if name == "estimators":
        return importlib.import_module("caffepg.estimators")
    if name not in _HOMES:
        raise AttributeError(f"module 'caffepg' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
