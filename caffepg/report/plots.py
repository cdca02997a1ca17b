"""Learning curves with a band over seeds, and a panel of diagnostics."""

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
    module = optional_import("matplotlib.figure", "plot")
    return module.Figure(figsize=(width, height), dpi=110, constrained_layout=True)


def save(drawing: Any, path: Path) -> None:
    kind, data = path.suffix[1:].lower() or "png", io.BytesIO()
    if kind not in drawing.canvas.get_supported_filetypes():
        raise CaffePGError(f"cannot write a picture as .{kind}; use .png, .svg or .pdf")
    drawing.savefig(data, format=kind)
    files.write_atomic(path, data.getvalue())


def curve(rows: Rows, key: str, against: str = "time/total_timesteps") -> Curve:
    points = np.array([(row[against], row[key]) for row in rows if key in row]).reshape(-1, 2)
    if len(points) > _POINTS:  # the mean of each stretch, or noise would hide the trend
        points = np.array([part.mean(axis=0) for part in np.array_split(points, _POINTS)])
    return points[:, 0], points[:, 1]


def band(axes: Any, curves: Sequence[Curve], label: str, color: str) -> None:
    """The median of the curves, in a band from the lowest to the highest. It starts where all have
    started, and one that ends early keeps its last value. Or it would be of other runs at each
    point, and those whose first episodes are short would show a start that then collapses."""
    curves = [(x, y) for x, y in curves if len(x)]
    if curves:
        grid = np.unique(np.concatenate([x for x, _ in curves]))
        grid = grid[grid >= max(x[0] for x, _ in curves)]
        table = np.array([np.interp(grid, x, y) for x, y in curves])
        marker = "o" if len(grid) < 20 else None
        axes.plot(grid, np.nanmedian(table, 0), label=label, color=color, marker=marker, ms=3)
        axes.fill_between(
            grid, np.nanmin(table, 0), np.nanmax(table, 0), color=color, alpha=0.2, lw=0
        )
    style(axes)


def style(axes: Any) -> None:
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_xscale() == "linear":
        ticker = optional_import("matplotlib.ticker", "plot")
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))


def plot(paths: Sequence[Path], out: Path) -> None:
    """Runs that differ only in their seed share a curve. A path may be a folder of runs."""
    groups = _groups(paths)
    present = {key for runs in groups.values() for rows in runs for row in rows for key in row}
    if not present:
        raise CaffePGError("there is nothing to plot: no update has been recorded yet")
    panels = [key for key in _DIAGNOSTICS if key in present]
    own = [key for key in present if key not in _DIAGNOSTICS and not key.startswith(_UNPLOTTED)]
    panels += sorted(own)  # the metrics of a user's algorithm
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
    first: Path
    runs: list[Rows] = dataclasses.field(default_factory=list)

    def name_among(self, groups: Sequence[_Group]) -> str:
        """With the settings in which it differs from the others of its title."""
        peers = [other.options for other in groups if other.title == self.title]
        differing = [
            f"{name}={value}"
            for name, value in self.options.items()
            if any(peer.get(name, value) != value for peer in peers)
        ]
        return ", ".join([self.title, *differing])


def _groups(paths: Sequence[Path]) -> dict[str, list[Rows]]:
    by_settings: dict[str, _Group] = {}
    for path in paths:
        found = list(path.glob("metrics.csv")) or sorted(path.glob("*/metrics.csv"))
        if not found:
            raise CaffePGError(f"{path} is not a run directory or a folder of runs")
        for file in found:
            saved = sources.read(file.parent)
            title, options = f"{saved.algorithm} {saved.env or ''}".strip(), _compared(saved)
            group = by_settings.setdefault(
                repr((title, options)), _Group(title, options, file.parent)
            )
            group.runs.append(metrics.parse(files.read_bytes(file, limits.MODEL_BYTES), file))

    groups, labelled = list(by_settings.values()), {}
    names = [group.name_among(groups) for group in groups]
    for group, name in zip(groups, names):
        if names.count(name) > 1:
            name += f", {group.first}"
        count = f"{len(group.runs)} seeds" if len(group.runs) > 1 else "1 seed"
        labelled[textwrap.fill(f"{name} ({count})", 100).replace("$", r"\$")] = group.runs
    return labelled


def _compared(saved: sources.Config) -> dict[str, Any]:
    """A run's copy of its user's net has the same name in all runs, so its text's hash is added."""
    options = {**saved.options, "seed": 0}
    for name in ("net", "critic_net", "solver"):
        copy = saved.path.parent / str(options.get(name))
        if sources.is_own_file(name, options.get(name)) and copy.is_file():
            options[name] = f"own {zlib.crc32(copy.read_bytes()):08x}"
    return options
