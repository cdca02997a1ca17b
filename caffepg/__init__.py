"""Policy-gradient reinforcement learning on Caffe.

The public interface is the names in `__all__`. Every other module is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from caffepg.errors import CaffePGError as CaffePGError

if TYPE_CHECKING:  # Type checkers read these imports, and take `X as X` for a public name.
    from caffepg import estimators as estimators
    from caffepg.agent.agent import Agent as Agent
    from caffepg.agent.evaluation import evaluate as evaluate
    from caffepg.agent.saving import load as load
    from caffepg.algorithms.base import Algorithm as Algorithm
    from caffepg.config.kinds import Schedule as Schedule
    from caffepg.config.off_policy import ContinuousControlSettings as ContinuousControlSettings
    from caffepg.config.off_policy import MaxEntropySettings as MaxEntropySettings
    from caffepg.config.off_policy import OffPolicySettings as OffPolicySettings
    from caffepg.config.off_policy import ReplaySettings as ReplaySettings
    from caffepg.config.options import option as option
    from caffepg.config.settings import GroupSettings as GroupSettings
    from caffepg.config.settings import PolicyGradientSettings as PolicyGradientSettings
    from caffepg.config.settings import Settings as Settings
    from caffepg.distributions.greedy import Atoms as Atoms
    from caffepg.interop.export import export as export
    from caffepg.interop.sb3 import from_sb3 as from_sb3
    from caffepg.nn.network import Network as Network
    from caffepg.recording.decorator import jit as jit
    from caffepg.report.plots import plot as plot
    from caffepg.training.api import resume as resume
    from caffepg.training.api import train as train
    from caffepg.training.callback import Callback as Callback
    from caffepg.tuning.study import tune as tune

# Each public name is imported from its module on first use, so that `caffepg --help` waits for
# neither numpy nor Gymnasium.
_MODULES = {
    "Agent": "caffepg.agent.agent",
    "Algorithm": "caffepg.algorithms.base",
    "Atoms": "caffepg.distributions.greedy",
    "Callback": "caffepg.training.callback",
    "ContinuousControlSettings": "caffepg.config.off_policy",
    "GroupSettings": "caffepg.config.settings",
    "MaxEntropySettings": "caffepg.config.off_policy",
    "Network": "caffepg.nn.network",
    "OffPolicySettings": "caffepg.config.off_policy",
    "PolicyGradientSettings": "caffepg.config.settings",
    "ReplaySettings": "caffepg.config.off_policy",
    "Schedule": "caffepg.config.kinds",
    "Settings": "caffepg.config.settings",
    "evaluate": "caffepg.agent.evaluation",
    "export": "caffepg.interop.export",
    "from_sb3": "caffepg.interop.sb3",
    "jit": "caffepg.recording.decorator",
    "load": "caffepg.agent.saving",
    "option": "caffepg.config.options",
    "plot": "caffepg.report.plots",
    "resume": "caffepg.training.api",
    "train": "caffepg.training.api",
    "tune": "caffepg.tuning.study",
}
__all__ = sorted(["CaffePGError", "estimators", *_MODULES])
__version__ = "0.3.0"


def __getattr__(name: str) -> Any:
    if name == "estimators":
        return importlib.import_module("caffepg.estimators")
    if name not in _MODULES:
        raise AttributeError(f"module 'caffepg' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
