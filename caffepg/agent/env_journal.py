"""Keeps the changes that a run has made through `agent.envs`, for its checkpoints."""

from __future__ import annotations

import hashlib
import pickle
from typing import Any, Collection

from caffepg.agent import state
from caffepg.agent.collector import Collector
from caffepg.envs.changes import Change
from caffepg.errors import CaffePGError, log


class EnvJournal:
    """All changes to a run's envs, the oldest first, in the form that a checkpoint stores.

    Every call is kept, since any call may have changed an env. An entry whose values cannot be
    stored has None as its data.
    """

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._data: dict[bytes, Any] = {}  # Entries with equal values share them.
        self._lost: set[str] = set()  # These changes of the resumed run have not been made again.
        self._length_to_shorten = 64
        self.entries: list[dict[str, Any]] = []

    def add(self, change: Change) -> None:
        clock, name, values, args, kwargs = change
        if values and all(value is values[0] for value in values):
            values = values[:1]
        try:
            pickled = pickle.dumps(state.flatten([values, args, kwargs]))
        except CaffePGError:
            data = None
            log.warning(
                "a checkpoint cannot keep the value that agent.envs has got for %r, so the run can "
                "be resumed only if a callback's on_start makes that change again",
                name,
            )
        else:  # This is a copy, because the program may go on to change its arrays.
            data = self._data.setdefault(hashlib.sha256(pickled).digest(), pickle.loads(pickled))
        self._lost.discard(name)
        self.entries.append({"clock": clock, "name": name, "is_set": bool(values), "data": data})
        if len(self.entries) > self._length_to_shorten:
            self._drop_overwritten()

    def _drop_overwritten(self) -> None:
        """Drop each old value of an attribute that was set again before any method was called."""
        first = self._collector.first_replayed_clock()
        old = [entry for entry in self.entries if entry["clock"] < first]
        kept = []
        overwritten: set[str] = set()
        for entry in reversed(old):
            if not entry["is_set"]:
                overwritten.clear()
            elif entry["name"] in overwritten:
                continue
            else:
                overwritten.add(entry["name"])
            kept.append(entry)
        self.entries[: len(old)] = reversed(kept)
        used = {id(entry["data"]) for entry in self.entries}
        self._data = {key: data for key, data in self._data.items() if id(data) in used}
        self._length_to_shorten = max(64, 2 * len(self.entries))

    def restore(self, entries: list[dict[str, Any]], reader: state.StateReader) -> None:
        """Take back the entries of a checkpoint, and have the collector repeat their changes."""
        for entry in entries:
            if entry["data"] is None:
                self._lost.add(entry["name"])
            elif entry["is_set"]:
                self._lost.discard(entry["name"])
        self.entries = [entry for entry in entries if entry["data"] is not None]
        self._collector.repeat_changes(
            [Change(x["clock"], x["name"], *reader.rebuild(x["data"])) for x in self.entries]
        )

    def refuse_lost(self, without: Collection[str]) -> None:
        """Refuse a resume that lacks a change, unless `without` names that change."""
        for name in sorted(self._lost.difference(without)):
            raise CaffePGError(
                f"the run has changed {name!r} in its envs, with a value that a checkpoint cannot "
                "keep. Make that change again in a callback's on_start, or go on without it, with "
                f"without=[{name!r}] or --without {name}"
            )
