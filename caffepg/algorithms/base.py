"""The base class of all algorithms."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping

from caffepg.config import settings as common

if TYPE_CHECKING:
    from caffepg.agent.agent import Agent


class Algorithm:
    """The base class of an algorithm. Implement `update`, and pass the subclass to `caffepg.train`.

    An algorithm that keeps anything between updates also implements `begin`, `state` and `restore`,
    so that its runs resume exactly. docs/how-to/own-algorithm.md is a guide.

    Args:
        settings: The run's settings, as an instance of `Settings`.

    Attributes:
        Settings: A dataclass that derives from `caffepg.Settings`. Each field becomes a flag and a
            config key.
        outputs: What the net predicts, as for `Agent`. It may be a property that reads `settings`.
        settings: The run's settings.
    """

    Settings: Any = common.Settings
    outputs: Any = ("policy", "value")

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def begin(self, agent: Agent) -> None:
        """Create the algorithm's initial state, before the first update.

        A resumed run calls `restore` instead, if the algorithm implements `restore`.

        Args:
            agent: The run's agent.
        """

    def update(self, agent: Agent) -> Mapping[str, float] | None:
        """Collect at least one rollout, and learn from it. Checkpoints fall between updates.

        Args:
            agent: The run's agent.

        Returns:
            Any metrics to record, by name. Under MPI they are averaged over the ranks.
        """
        raise NotImplementedError

    def state(self) -> Any:
        """Report everything that the algorithm keeps between updates, for a checkpoint.

        Returns:
            Numbers, text, arrays, policies, networks, replay buffers and numpy generators, nested
                in any dicts, lists, tuples and deques.
        """
        return {}

    def restore(self, state: Any) -> None:
        """Restore the algorithm's state when a run resumes.

        Args:
            state: The value that `state` returned for the checkpoint.
        """
