"""Writes metrics as TensorBoard events.

tensorboardX's own writer has a thread that dies on a full disk, after which its queue blocks for
ever. It also names a file by the second, so a quick resume would overwrite the file before.
"""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Any, Mapping

from caffepg import files
from caffepg.errors import optional_import


class EventFile:
    """A new event file in `folder`, which hides the events of earlier files after `last_step`."""

    def __init__(self, folder: Path, last_step: int) -> None:
        self._event = optional_import("tensorboardX.proto.event_pb2", "tensorboard").Event
        records = optional_import("tensorboardX.record_writer", "tensorboard")
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._path = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09d}"
        with files.writing(self._path):
            folder.mkdir(exist_ok=True)
            self._records = records.RecordWriter(str(self._path))
        self._write(file_version="brain.Event:2")
        self._write(step=last_step + 1, session_log={"status": "START"})

    def add(self, metrics: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._write(step=int(metrics["time/total_timesteps"]), summary={"value": values})

    def _write(self, **fields: Any) -> None:
        with files.writing(self._path):
            self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())
            self._records.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Only a write that has been reported can be left.
            self._records.close()
