"""Prints a run's opening summary and its progress on stderr."""

from __future__ import annotations

import contextlib
import datetime
import importlib
import sys
import time
from pathlib import Path
from typing import Any, Mapping, Sequence

from caffepg.agent.policy import Policy
from caffepg.backend.prototxt import spec
from caffepg.config.settings import AgentSettings
from caffepg.report import formatting

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_DISPLAYS = 5, 0.25


class Progress:
    """Shows a progress bar on a terminal or in a notebook, and otherwise a line now and then."""

    def __init__(self, step: int, steps: int) -> None:
        self._steps, self._next_line = steps, 0.0
        self._unshown: Mapping[str, float] | None = None
        self._bar: Any = None
        self._display = _new_display()
        if sys.stderr.isatty() and not self._display:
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
            if self._display:
                bar = f'<progress value="{min(done, self._steps)}" max="{self._steps}"></progress>'
                self._display.update({"text/plain": line, "text/html": f"{bar} {line}"}, raw=True)
            else:
                say(line)
        seconds = _SECONDS_BETWEEN_DISPLAYS if self._display else _SECONDS_BETWEEN_LINES
        self._unshown, self._next_line = None, time.monotonic() + seconds

    def close(self) -> None:
        self._print()
        if self._bar is not None:
            self._bar.close()


def _is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def _new_display() -> Any:
    """In a notebook, return the handle of an output that can be replaced. It needs no widgets."""
    if not _is_in_notebook():
        return None
    display = importlib.import_module("IPython.display").display
    return display({"text/plain": "starting"}, raw=True, display_id=True)


def _score(metrics: Mapping[str, float]) -> str:
    mean = metrics.get("rollout/ep_rew_mean")
    text = "no episode has ended" if mean is None else f"mean return {formatting.shown(mean)}"
    if "rollout/success_rate" in metrics:
        text += f", success rate {metrics['rollout/success_rate']:.2f}"
    return text


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # The reader, such as `head`, may have closed the pipe.
        # A notebook shows stderr in the colours of an error.
        print(text, file=sys.stdout if _is_in_notebook() else sys.stderr, flush=True)


def banner(
    algorithm: str, policy: Policy, settings: AgentSettings, sources: Sequence[str], choices: str
) -> str:
    """Return the summary that a run starts with.

    `sources` names the places that settings come from, besides the defaults and the arguments.
    `choices` tells how the run scales the env's numbers.
    """
    model = policy.model
    env_name = policy.env_source.id or "an env of this program"
    net_file = Path(model.graph.origin)
    net = net_file.stem if spec.SHIPPED in net_file.parents else model.graph.origin
    n_params = sum(array.size for array in model.parameters.unique.values())
    lines = {
        "training": f"{algorithm} for {settings.steps:,} steps, seed {settings.seed}",
        "env": ", ".join(
            [env_name, f"{settings.n_envs} slots", *policy.env_source.wrapper_names()]
        ),
        "observes": formatting.short(model.observations.space),
        "acts in": formatting.short(model.actions.space),
        "net": f"{net}, {n_params:,} weights, predicts {', '.join(model.outputs.blobs)}",
        "settings": ", ".join(sources),
        "scaling": choices,
    }
    return "\n".join(f"{name:9}{line}" for name, line in lines.items() if line)
