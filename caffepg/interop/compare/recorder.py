"""Records one library's training run, in the form that race.py reads."""

from __future__ import annotations

import bisect
import json
import math
import re
import time
from pathlib import Path
from typing import Any, Callable

_LOG_FREQ = 20  # An off-policy peer is slow enough that caffepg's default would waste time.


def peak_mb() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def mean_return(env: Any, act: Callable[[Any], Any], episodes: int) -> float:
    """Return the mean return on the episodes that `caffepg.evaluate` plays."""
    total = 0.0
    for seed in range(episodes):
        obs = env.reset(seed=seed)[0]
        is_over = False
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(act(obs))
            total += float(reward)
            is_over = terminated or truncated
    return total / episodes


class Recorder:
    """Holds the time, the step count and the mean return after the updates of one job.

    Attributes:
        evaluate: Returns the policy's score on some episodes. The library's program sets it.
        is_solved: Whether a check has found that the score has reached the job's `goal`.
    """

    evaluate: Callable[[int], float]

    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        self.is_solved = False
        self.seconds: list[float] = []
        self.steps: list[int] = []
        self.returns: list[float | None] = []
        self._compiling: list[tuple[float, float]] = []

    def add_update(self, steps: int, mean_return: float | None = None) -> None:
        """Record that an update has just ended, and make any check that is due."""
        before = self.latest_steps()
        self.seconds.append(time.time() - self.job["started"])
        self.steps.append(steps)
        self.returns.append(mean_return)
        goal = self.job["goal"]
        if goal and before // goal["every"] < steps // goal["every"]:
            began = time.time()
            compilations = len(self._compiling)
            self.is_solved = bool(self.evaluate(goal["episodes"]) >= goal["score"])
            del self._compiling[compilations:]
            self.job["started"] += time.time() - began  # The clock stands still during a check.

    def is_due(self, steps: int) -> bool:
        """Return whether an update that ends at `steps` gets a record."""
        options = self.job["options"]
        every = (options["log_freq"] or _LOG_FREQ) if "log_freq" in options else 1
        return self.latest_steps() // every < steps // every or steps >= options["steps"]

    def ends_early(self) -> bool:
        """Return whether the goal is met, or `steady_seconds` have passed since the warm-up."""
        if self.is_solved:
            return True
        warm = bisect.bisect(self.steps, self.job["learning_starts"]) + 1
        limit = self.job["steady_seconds"] or math.inf
        return warm < len(self.seconds) and self.seconds[-1] - self.seconds[warm] >= limit

    def is_over(self) -> bool:
        return self.ends_early() or self.latest_steps() >= self.job["options"]["steps"]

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

    def print_result(self) -> None:
        """Score the policy, and print one line of JSON for the process that started the job."""
        episodes = self.job["episodes"]
        result = {
            "seconds": self.seconds,
            "steps": self.steps,
            "returns": self.returns,
            "score": self.evaluate(episodes) if episodes else None,
            "is_solved": self.is_solved,
            "peak_mb": peak_mb(),
            "compile": self._compile_seconds(),
        }
        print(json.dumps(result), flush=True)
