"""What the training loop asks of an algorithm."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping

from caffepg.config import settings as common

if TYPE_CHECKING:
    from caffepg.agent.agent import Agent


class Algorithm:
    """Subclass this, write `update`, and give the class to `caffepg.train`.

    `Settings` is a dataclass on `caffepg.Settings`, and each of its fields becomes a flag and a
    config key. `outputs` is as for `Agent`; it may be a property that reads `self.settings`.
    """

    Settings: Any = common.Settings
    outputs: Any = ("policy", "value")

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def begin(self, agent: Agent) -> None:
        """Set up what `state` saves. A new run calls this, and a resumed one `restore` instead."""

    def update(self, agent: Agent) -> Mapping[str, float] | None:
        """Collect, learn from it, and return any metrics. Runs are saved between updates."""
        raise NotImplementedError

    def state(self) -> Any:
        """Whatever outlives an update: numbers, text, arrays, policies, replay buffers and numpy
        generators, in any dicts, lists, tuples and deques."""
        return {}

    def restore(self, state: Any) -> None:
        """Take back what `state` gave."""
