"""A progress bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any, Mapping

_SECONDS_BETWEEN_LINES = 5


class Progress:
    def __init__(self, step: int, steps: int) -> None:
        self._steps, self._next_line = steps, 0.0
        self._unshown: Mapping[str, float] | None = None
        self._bar: Any = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(total=steps, initial=step, unit="step", unit_scale=True)

    def show(self, metrics: Mapping[str, float]) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(_score(metrics), refresh=False)
            self._bar.update(min(metrics["time/total_timesteps"], self._steps) - self._bar.n)
        else:
            self._unshown = metrics
            if time.monotonic() >= self._next_line:
                self._print()

    def _print(self) -> None:
        if self._unshown:
            done, speed = self._unshown["time/total_timesteps"], self._unshown["time/fps"]
            line = f"step {done:,} of {self._steps:,}, {_score(self._unshown)}, {speed:,} steps/s"
            with contextlib.suppress(OSError):  # its reader may have gone, as `head` does
                print(line, file=sys.stderr, flush=True)
        self._unshown, self._next_line = None, time.monotonic() + _SECONDS_BETWEEN_LINES

    def close(self) -> None:
        self._print()
        if self._bar is not None:
            self._bar.close()


def _score(metrics: Mapping[str, float]) -> str:
    mean = metrics.get("rollout/ep_rew_mean")
    return "no episode has ended" if mean is None else f"mean return {mean:.1f}"
