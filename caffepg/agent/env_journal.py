"""Keeps the changes that a run has made through `agent.envs`, for its checkpoints."""

from __future__ import annotations

import pickle
from typing import Any

from caffepg.agent import state
from caffepg.agent.collector import Collector
from caffepg.envs.changes import Change
from caffepg.errors import CaffePGError, log

_BYTES = 2**20  # A journal that grows past this size drops the changes that are superseded.


class EnvJournal:
    """All changes to a run's envs, the oldest first, in the form that a checkpoint stores.

    A long journal drops an old change if a later one has set the same attribute, or has called the
    same method with the same text among its arguments. A call without arguments is always kept.
    """

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._bytes = 0
        self._limit = _BYTES
        self.entries: list[dict[str, Any]] = []

    def add(self, change: Change) -> None:
        clock, name, values, args, kwargs = change
        if values and all(value is values[0] for value in values):
            values = values[:1]
        try:
            data = pickle.dumps(state.flatten([values, args, kwargs]))
        except CaffePGError:
            log.warning(
                "a checkpoint cannot keep the value that agent.envs has got for %r, so a resumed "
                "run will not repeat that change. Make it again in a callback's on_start",
                name,
            )
            return
        texts = [x for x in (*args, *kwargs, *kwargs.values()) if isinstance(x, str)]
        key = " ".join([name, *texts]) if values or args or kwargs else None
        copy = pickle.loads(data)  # The program may go on to change its arrays.
        self.entries.append(
            {"clock": clock, "name": name, "key": key, "bytes": len(data), "data": copy}
        )
        self._bytes += len(data)
        if self._bytes > self._limit:
            self._drop_superseded()

    def _drop_superseded(self) -> None:
        """Shorten the part of the journal that lies before every unfinished episode."""
        first = self._collector.first_replayed_clock()
        old = [entry for entry in self.entries if entry["clock"] < first]
        latest = {entry["key"]: entry for entry in old}
        kept = [entry for entry in old if entry["key"] is None or latest[entry["key"]] is entry]
        self.entries[: len(old)] = kept
        self._bytes = sum(entry["bytes"] for entry in self.entries)
        self._limit = max(_BYTES, 2 * self._bytes)

    def restore(self, entries: list[dict[str, Any]], reader: state.StateReader) -> None:
        """Take back the entries of a checkpoint, and have the collector repeat their changes."""
        self.entries = list(entries)
        self._bytes = sum(entry["bytes"] for entry in entries)
        self._collector.repeat_changes(
            [Change(x["clock"], x["name"], *reader.rebuild(x["data"])) for x in entries]
        )
