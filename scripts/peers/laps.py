"""What every peer notes in a run, in the form that ../benchmarks/race.py reads."""

from __future__ import annotations

import json
import math
import re
import time
from pathlib import Path
from typing import Any


class Laps:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        self.seconds: list[float] = []
        self.steps: list[int] = []
        self.returns: list[float | None] = []
        self._compiling: list[tuple[float, float]] = []

    def note(self, steps: int, mean_return: float | None = None) -> None:
        """At the end of an update."""
        self.seconds.append(time.time() - self.job["started"])
        self.steps.append(steps)
        self.returns.append(mean_return)

    def is_out_of_time(self) -> bool:
        limit = self.job["steady_seconds"] or math.inf
        return len(self.seconds) > 2 and self.seconds[-1] - self.seconds[1] >= limit

    def is_over(self) -> bool:
        return self.is_out_of_time() or self.latest_steps() >= self.job["options"]["steps"]

    def latest_steps(self) -> int:
        return self.steps[-1] if self.steps else 0

    def note_compiling(self, began: float, ended: float) -> None:
        self._compiling.append((began, ended))

    def watch_jax(self) -> None:
        """Counts its tracing, lowering and compiling."""
        import jax.monitoring

        def listen(event: str, began: float, ended: float, **_: Any) -> None:
            if event.startswith("/jax/core/compile/"):
                self.note_compiling(began, ended)

        jax.monitoring.register_event_time_span_listener(listen)

    def _compile_seconds(self) -> float:
        """Of the spans up to the last update. They can lie inside each other."""
        total, reached, last = 0.0, 0.0, self.job["started"] + self.seconds[-1]
        for began, ended in sorted(self._compiling):
            if reached < ended <= last:
                total, reached = total + ended - max(began, reached), ended
        return total

    def hand_in(self, score: float | None) -> None:
        peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        result = {
            "seconds": self.seconds,
            "steps": self.steps,
            "returns": self.returns,
            "score": score,
            "peak_mb": int(peak) / 1024,
            "compile": self._compile_seconds(),
        }
        print(json.dumps(result), flush=True)
