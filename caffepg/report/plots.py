"""Plots learning curves with a band over the seeds, and panels of diagnostics."""

from __future__ import annotations

import dataclasses
import io
import math
import textwrap
import zlib
from pathlib import Path
from typing import Any, Mapping, Sequence, Tuple

import numpy as np

from caffepg import files, limits
from caffepg.config import sources
from caffepg.errors import CaffePGError, optional_import
from caffepg.runs import metrics

Curve = Tuple[np.ndarray, np.ndarray]  # x and y
Rows = Sequence[Mapping[str, float]]

_DIAGNOSTICS = (
    *("train/entropy_loss", "train/value_loss", "train/explained_variance", "train/approx_kl"),
    *("train/clip_fraction", "train/loss", "rollout/exploration_rate", "train/reference_kl"),
    *("eval/mean_reward", "train/learning_rate"),
)
_UNPLOTTED = (
    *("time/", "rollout/ep_", "train/policy_loss", "train/policy_gradient_loss", "train/std"),
    *("train/zeroed_fraction", "train/clip_range"),
)
_POINTS = 200


def figure(width: float, height: float) -> Any:
    """Return an empty matplotlib figure, which needs no display. The sizes are in inches."""
    module = optional_import("matplotlib.figure", "plot")
    return module.Figure(figsize=(width, height), dpi=110, constrained_layout=True)


def save(drawing: Any, path: Path) -> None:
    """Write a figure in the format that the suffix of `path` names, or as PNG without a suffix."""
    kind, data = path.suffix[1:].lower() or "png", io.BytesIO()
    if kind not in drawing.canvas.get_supported_filetypes():
        raise CaffePGError(f"cannot write a picture as .{kind}; use .png, .svg or .pdf")
    drawing.savefig(data, format=kind)
    files.write_atomic(path, data.getvalue())


def curve(rows: Rows, key: str, against: str = "time/total_timesteps") -> Curve:
    """Return the metric `key` as a function of the metric `against`, in at most 200 points."""
    points = np.array([(row[against], row[key]) for row in rows if key in row]).reshape(-1, 2)
    if len(points) > _POINTS:  # Neighbouring points are averaged, or noise would hide the trend.
        points = np.array([part.mean(axis=0) for part in np.array_split(points, _POINTS)])
    return points[:, 0], points[:, 1]


def band(axes: Any, curves: Sequence[Curve], label: str, color: str) -> None:
    """Draw the median of the curves, in a band from the lowest curve to the highest.

    The band starts where all curves have started, and a curve that ends early keeps its last value.
    Otherwise each point would describe different runs, and the runs whose first episodes are short
    would show an early score that then seems to collapse.
    """
    curves = [(x, y) for x, y in curves if len(x)]
    if curves:
        grid = np.unique(np.concatenate([x for x, _ in curves]))
        grid = grid[grid >= max(x[0] for x, _ in curves)]
        table = np.array([np.interp(grid, x, y) for x, y in curves])
        marker = "o" if len(grid) < 20 else None
        axes.plot(grid, np.nanmedian(table, 0), label=label, color=color, marker=marker, ms=3)
        lowest, highest = np.nanmin(table, 0), np.nanmax(table, 0)
        axes.fill_between(grid, lowest, highest, color=color, alpha=0.2, lw=0)
    style(axes)


def style(axes: Any) -> None:
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_xscale() == "linear":
        ticker = optional_import("matplotlib.ticker", "plot")
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))


def plot(paths: Sequence[Path], out: Path) -> None:
    """Plot runs, or folders of runs, into `out`. Runs that differ only in seed share a curve."""
    groups = _groups(paths)
    present = {key for runs in groups.values() for rows in runs for row in rows for key in row}
    if not present:
        raise CaffePGError("there is nothing to plot: no update has been recorded yet")
    panels = [key for key in _DIAGNOSTICS if key in present]
    custom = [key for key in present if key not in _DIAGNOSTICS and not key.startswith(_UNPLOTTED)]
    panels += sorted(custom)  # the metrics of a user's algorithm
    lines = math.ceil(len(panels) / 3)
    drawing = figure(10, 4 + 2.1 * lines)
    grid = drawing.add_gridspec(1 + lines, 3, height_ratios=[1.9] + [1] * lines)
    cells = [grid[0, :], *(grid[1 + i // 3, i % 3] for i in range(len(panels)))]
    for key, cell in zip(["rollout/ep_rew_mean", *panels], cells):
        axes = drawing.add_subplot(cell)
        for index, (label, runs) in enumerate(groups.items()):
            band(axes, [curve(rows, key) for rows in runs], label, f"C{index}")
        axes.set_title(key.replace("$", r"\$"), fontsize=10)
        axes.set_xlabel("env steps")
        if key == "train/explained_variance":
            axes.set_ylim(max(axes.get_ylim()[0], -1), 1.05)
    top = drawing.axes[0]
    top.set_title("Mean return of the last 100 episodes (median and range over seeds)")
    if "rollout/ep_rew_mean" in present:
        top.legend(frameon=False)
    save(drawing, out)


@dataclasses.dataclass
class _Group:
    """Runs that differ only in their seed."""

    title: str
    options: dict[str, Any]
    first: Path  # the first run's directory
    runs: list[Rows] = dataclasses.field(default_factory=list)

    def name_among(self, groups: Sequence[_Group]) -> str:
        """Return the title, with the options that differ among the groups of the same title."""
        others = [other.options for other in groups if other.title == self.title]
        differing = [
            f"{name}={value}"
            for name, value in self.options.items()
            if any(options.get(name, value) != value for options in others)
        ]
        return ", ".join([self.title, *differing])


def _groups(paths: Sequence[Path]) -> dict[str, list[Rows]]:
    """Read the runs' metrics, and return them by the legend label of their group."""
    by_settings: dict[str, _Group] = {}
    for path in paths:
        found = list(path.glob("metrics.csv")) or sorted(path.glob("*/metrics.csv"))
        if not found:
            raise CaffePGError(f"{path} is not a run directory or a folder of runs")
        for file in found:
            saved = sources.read(file.parent)
            title = f"{saved.algorithm} {saved.env or ''}".strip()
            options = _comparable_options(saved)
            key = repr((title, options))
            group = by_settings.setdefault(key, _Group(title, options, file.parent))
            group.runs.append(metrics.parse(files.read_bytes(file, limits.MODEL_BYTES), file))

    groups, labelled = list(by_settings.values()), {}
    names = [group.name_among(groups) for group in groups]
    for group, name in zip(groups, names):
        if names.count(name) > 1:
            name += f", {group.first}"
        count = f"{len(group.runs)} seeds" if len(group.runs) > 1 else "1 seed"
        labelled[textwrap.fill(f"{name} ({count})", 100).replace("$", r"\$")] = group.runs
    return labelled


def _comparable_options(saved: sources.Config) -> dict[str, Any]:
    """Return the options by which runs are grouped, which leave out the seed.

    The copy of a user's net or solver has the same name in every run, so a hash of its text takes
    the place of the name.
    """
    options = {**saved.options, "seed": 0}
    for name in ("net", "critic_net", "solver"):
        copy = saved.path.parent / str(options.get(name))
        if sources.is_own_file(name, options.get(name)) and copy.is_file():
            options[name] = f"own {zlib.crc32(copy.read_bytes()):08x}"
    return options
