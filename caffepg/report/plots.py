"""Plots learning curves with a band over the seeds, and panels of diagnostics."""

from __future__ import annotations

import functools
import io
import math
import os
import textwrap
from pathlib import Path
from typing import Any, Mapping, Sequence, Tuple

import numpy as np

from caffepg import files, limits
from caffepg.errors import CaffePGError, optional_import
from caffepg.runs import directory, groups, metrics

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
    kind = path.suffix[1:].lower() or "png"
    if kind not in drawing.canvas.get_supported_filetypes():
        raise CaffePGError(f"cannot write a picture as .{kind}; use .png, .svg or .pdf")
    files.write_atomic(path, encoded(drawing, kind))


def encoded(drawing: Any, kind: str) -> bytes:
    data = io.BytesIO()
    drawing.savefig(data, format=kind)
    return data.getvalue()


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


def plot(runs: Any, out: str | os.PathLike[str] | None = None) -> Any:
    """Plot learning curves and diagnostics. Runs that differ only in their seed share a curve.

    Args:
        runs: A run, the path of a run or of a folder of runs, or a list of those.
        out: A file to write, such as curves.png, curves.svg or curves.pdf.

    Returns:
        The matplotlib figure, which a notebook shows.

    Raises:
        CaffePGError: A path has no run, a run is damaged, or matplotlib is not installed.
    """
    given = runs if np.iterable(runs) and not isinstance(runs, str) else [runs]
    by_label = _groups([directory.as_path(run) for run in given])
    present = {key for runs in by_label.values() for rows in runs for row in rows for key in row}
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
        for index, (label, runs) in enumerate(by_label.items()):
            band(axes, [curve(rows, key) for rows in runs], label, f"C{index}")
        axes.set_title(key.replace("$", r"\$"), fontsize=10)
        axes.set_xlabel("env steps")
        if key == "train/explained_variance":
            axes.set_ylim(max(axes.get_ylim()[0], -1), 1.05)
    top = drawing.axes[0]
    top.set_title("Mean return of the last 100 episodes (median and range over seeds)")
    if "rollout/ep_rew_mean" in present:
        top.legend(frameon=False)
    if out is not None:
        save(drawing, directory.as_path(out))
    # A notebook shows only pyplot's figures by itself.
    vars(drawing)["_repr_png_"] = functools.partial(encoded, drawing, "png")
    return drawing


def _groups(paths: Sequence[Path]) -> dict[str, list[Rows]]:
    """Read the runs' metrics, and return them by the legend label of their group."""
    trained = [run for run in groups.find(paths) if (run / "metrics.csv").exists()]
    found = groups.merge(map(groups.read, trained))
    labelled: dict[str, list[Rows]] = {}
    names = [_name(group, found) for group in found]
    for group, name in zip(found, names):
        if names.count(name) > 1:
            name += f", {group.runs[0]}"
        count = f"{len(group.runs)} seeds" if len(group.runs) > 1 else "1 seed"
        label = textwrap.fill(f"{name} ({count})", 100).replace("$", r"\$")
        csvs = [run / "metrics.csv" for run in group.runs]
        labelled[label] = [metrics.parse(files.read_bytes(x, limits.MODEL_BYTES), x) for x in csvs]
    return labelled


def _name(group: groups.RunGroup, among: Sequence[groups.RunGroup]) -> str:
    """Return the algorithm and the env, with the settings that tell `group` from the others."""
    differing = [f"{name}={value}" for name, value in group.differences(among).items()]
    return ", ".join([f"{group.algorithm} {group.env or ''}".strip(), *differing])
