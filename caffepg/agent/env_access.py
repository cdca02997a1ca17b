"""`agent.envs`, which reads and changes the envs that an agent plays in."""

from __future__ import annotations

from typing import Any

from caffepg import tracing
from caffepg.agent.collector import Collector
from caffepg.agent.env_journal import EnvJournal
from caffepg.envs.changes import Change
from caffepg.errors import CaffePGError, log
from caffepg.process import takes_turns


@tracing.recordable()
class EnvAccess:
    """The envs of an agent, with the three methods that a Gymnasium vector env has for attributes.

    The methods reach through wrappers and into worker processes. They do not reach the envs of an
    evaluation, unless that has to use the training envs, nor those of another MPI rank. A change
    before the first step starts the first episodes again. A run's checkpoint keeps the changes, and
    a resumed run repeats them. Every `call` counts as a change, and `get_attr` never does.

    Attributes:
        num_envs: The number of envs.
    """

    def __init__(self, collector: Collector, lock: Any, journal: EnvJournal | None) -> None:
        self._collector = collector
        self._lock = lock
        self._journal = journal
        self._vec_env = collector.slots.vec_env
        self.num_envs: int = self._vec_env.size

    @takes_turns
    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each env.

        Args:
            name: The method. If the attribute is not callable, it is returned as it is.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.

        Returns:
            The result for each env.

        Raises:
            CaffePGError: An env has no such attribute, or the call has failed in a worker.
        """
        results = self._call(name, args, kwargs)
        self._changed(Change(self._collector.slots.clock, name, None, args, kwargs))
        return results

    @takes_turns
    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Read an attribute of each env.

        Args:
            name: The attribute. As in Gymnasium, a method is called.

        Returns:
            The value for each env.

        Raises:
            CaffePGError: An env has no such attribute.
        """
        return self._call(name, (), {})

    @takes_turns
    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of each env, in the outermost wrapper or env that has it.

        Args:
            name: The attribute.
            values: A list or a tuple with a value for each env, or any other value for all of them.

        Raises:
            CaffePGError: A list or a tuple has the wrong length.
        """
        if not isinstance(values, (list, tuple)):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise CaffePGError(
                f"set_attr takes a list or a tuple as one value for each of the {self.num_envs} "
                f"envs, and this one has {len(values)}. To give all envs the same sequence, pass "
                "[sequence] * agent.envs.num_envs"
            )
        if not self._has(name):
            log.warning("set_attr creates the attribute %r, which the envs did not have", name)
        self._vec_env.set_attr(name, dict(enumerate(values)))
        self._changed(Change(self._collector.slots.clock, name, list(values)))

    def _has(self, name: str) -> bool:
        if not isinstance(name, str):
            raise CaffePGError(f"the name of an attribute must be text, not {name!r:.80}")
        self._collector.restore_envs()
        return self._vec_env.has_attr(name)

    def _call(self, name: str, args: Any, kwargs: Any) -> tuple[Any, ...]:
        if not self._has(name):
            raise CaffePGError(f"the envs have no attribute {name!r}, and nor have their wrappers")
        return tuple(self._vec_env.call(name, args, kwargs))

    def _changed(self, change: Change) -> None:
        self._collector.note_change()
        if self._journal:
            self._journal.add(change)
