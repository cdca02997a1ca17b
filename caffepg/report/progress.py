"""A progress bar on a terminal, and plain lines anywhere else."""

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
    with contextlib.suppress(OSError):  # its reader may have gone, as `head` does
        print(text, file=sys.stderr, flush=True)


# The lines that a run starts with.


def banner(algorithm: str, components: Components, sources: Sequence[str]) -> str:
    """`sources` say where the settings come from, beside the defaults and the arguments."""
    model, settings, env_factory = (
        components.model,
        components.settings,
        components.policy.env_factory,
    )
    env = [
        env_factory.id or "an env of this program",
        f"{settings.n_envs} slots",
        *env_factory.wrapper_names(),
    ]
    origin = Path(model.graph.origin)
    net = origin.stem if spec.SHIPPED in origin.parents else model.graph.origin
    weights = sum(array.size for array in model.parameters.unique.values())
    lines = {
        "training": f"{algorithm} for {settings.steps:,} steps, seed {settings.seed}",
        "env": ", ".join(env),
        "observes": _short(model.observations.space),
        "acts in": _short(model.actions.space),
        "net": f"{net}, {weights:,} weights, predicts {', '.join(model.outputs.blobs)}",
        "settings": ", ".join(sources),
    }
    return "\n".join(f"{name:9}{line}" for name, line in lines.items())


def _short(space: Any) -> str:
    """A Box's bounds can fill a screen."""
    without_arrays = re.sub(r"Box\(\[[^(]{60,}\], (?=\()", "Box(..., ", str(space))
    return textwrap.shorten(without_arrays, 200, placeholder=" ...")
