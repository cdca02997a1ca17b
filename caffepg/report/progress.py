"""Prints a run's opening summary and its progress on stderr."""

from __future__ import annotations

import contextlib
import datetime
import re
import sys
import textwrap
import time
from pathlib import Path
from typing import Any, Mapping, Sequence

from caffepg.agent.components import Components
from caffepg.backend.prototxt import spec
from caffepg.report import formatting

_SECONDS_BETWEEN_LINES = 5


class Progress:
    """Shows a progress bar on a terminal, and a plain line every few seconds anywhere else."""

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
            if done < self._steps:
                seconds = (self._steps - done) / max(speed, 1)
                line += f", {datetime.timedelta(seconds=round(min(seconds, 1e10)))} left"
            say(line)
        self._unshown, self._next_line = None, time.monotonic() + _SECONDS_BETWEEN_LINES

    def close(self) -> None:
        self._print()
        if self._bar is not None:
            self._bar.close()


def _score(metrics: Mapping[str, float]) -> str:
    mean = metrics.get("rollout/ep_rew_mean")
    text = "no episode has ended" if mean is None else f"mean return {formatting.shown(mean)}"
    if "rollout/success_rate" in metrics:
        text += f", success rate {metrics['rollout/success_rate']:.2f}"
    return text


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # The reader, such as `head`, may have closed the pipe.
        print(text, file=sys.stderr, flush=True)


def banner(algorithm: str, components: Components, sources: Sequence[str]) -> str:
    """Return the summary that a run starts with.

    `sources` names the places that settings come from, besides the defaults and the arguments.
    """
    model, settings = components.model, components.settings
    env_factory = components.policy.env_factory
    env_name = env_factory.id or "an env of this program"
    net_file = Path(model.graph.origin)
    net = net_file.stem if spec.SHIPPED in net_file.parents else model.graph.origin
    n_params = sum(array.size for array in model.parameters.unique.values())
    lines = {
        "training": f"{algorithm} for {settings.steps:,} steps, seed {settings.seed}",
        "env": ", ".join([env_name, f"{settings.n_envs} slots", *env_factory.wrapper_names()]),
        "observes": _short(model.observations.space),
        "acts in": _short(model.actions.space),
        "net": f"{net}, {n_params:,} weights, predicts {', '.join(model.outputs.blobs)}",
        "settings": ", ".join(sources),
    }
    return "\n".join(f"{name:9}{line}" for name, line in lines.items())


def _short(space: Any) -> str:
    """Return a space as short text. The bounds of a Box could otherwise fill the screen."""
    without_arrays = re.sub(r"Box\(\[[^(]{60,}\], (?=\()", "Box(..., ", str(space))
    return textwrap.shorten(without_arrays, 200, placeholder=" ...")
