"""Records another library's training run, in the form that race.py reads."""

from __future__ import annotations

import bisect
import json
import math
import re
import time
from pathlib import Path
from typing import Any

_LOG_FREQ = 20  # An off-policy peer is slow enough that caffepg's default would waste time.


def peak_mb() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


class Recorder:
    """Holds the time, the step count and the mean return after the updates of one job."""

    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        self.seconds: list[float] = []
        self.steps: list[int] = []
        self.returns: list[float | None] = []
        self._compiling: list[tuple[float, float]] = []

    def add_update(self, steps: int, mean_return: float | None = None) -> None:
        """Record that an update has just ended."""
        self.seconds.append(time.time() - self.job["started"])
        self.steps.append(steps)
        self.returns.append(mean_return)

    def is_due(self, steps: int) -> bool:
        """Return whether an update that ends at `steps` gets a record."""
        options = self.job["options"]
        every = (options["log_freq"] or _LOG_FREQ) if "log_freq" in options else 1
        return self.latest_steps() // every < steps // every or steps >= options["steps"]

    def is_out_of_time(self) -> bool:
        """Return whether `steady_seconds` have passed since the second record of learning."""
        warm = bisect.bisect(self.steps, self.job["learning_starts"]) + 1
        limit = self.job["steady_seconds"] or math.inf
        return warm < len(self.seconds) and self.seconds[-1] - self.seconds[warm] >= limit

    def is_over(self) -> bool:
        return self.is_out_of_time() or self.latest_steps() >= self.job["options"]["steps"]

    def latest_steps(self) -> int:
        return self.steps[-1] if self.steps else 0

    def add_compilation(self, began: float, ended: float) -> None:
        self._compiling.append((began, ended))

    def _compile_seconds(self) -> float:
        """Return the time spent compiling before the last update. Overlapping spans count once."""
        total, reached, last = 0.0, 0.0, self.job["started"] + self.seconds[-1]
        for began, ended in sorted(self._compiling):
            if reached < ended <= last:
                total, reached = total + ended - max(began, reached), ended
        return total

    def print_result(self, score: float | None) -> None:
        """Print the measurements as one line of JSON, for the process that started the job."""
        result = {
            "seconds": self.seconds,
            "steps": self.steps,
            "returns": self.returns,
            "score": score,
            "peak_mb": peak_mb(),
            "compile": self._compile_seconds(),
        }
        print(json.dumps(result), flush=True)
