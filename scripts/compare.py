"""Train caffepg and Stable-Baselines3 with the same settings, and compare them.

    python scripts/compare.py ALGO ENV --seeds N [--steps N] [--net FILE] [--set KEY=VALUE ...]

Both libraries get caffepg's preset for the env. ENV may be module:Id, and the module may be in the
working directory. The script writes results.json, table.md and curves.png into --out.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from caffepg import CaffePGError, own_files
from caffepg.cli.training_flags import pairs
from caffepg.interop.compare import comparison, formatting, peer_options
from caffepg.report import plots
from caffepg.runs import directory


def peer_launcher() -> Path | None:
    """Return the launcher for a Python that has no Stable-Baselines3, if this is a checkout."""
    folder = Path(__file__).resolve().parent
    launcher = folder.parent / "benchmarks" / "peers" / "run"
    return launcher if folder.name == "scripts" and launcher.is_file() else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=list(peer_options.SHARED))
    parser.add_argument("env")
    parser.add_argument("--seeds", type=int, default=5, help="train seeds 0 to N - 1")
    parser.add_argument("--steps", type=int, help="default: the preset's")
    parser.add_argument("--net", help="a prototxt, or a shipped net's name")
    parser.add_argument("--config", help="settings in YAML, ours or RL Baselines3 Zoo's")
    parser.add_argument("--set", type=pairs, nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; 1 for clean timings")
    parser.add_argument("--out", type=Path, help="default: a new folder under runs/")
    args = parser.parse_args()
    if min(args.seeds, args.jobs) < 1:
        parser.error("--seeds and --jobs must be at least 1")
    given = {name: vars(args)[name] for name in ("steps", "net") if vars(args)[name]}
    for more in args.set:
        given.update(more)
    try:
        options = comparison.options_for(args.algorithm, args.env, given, args.config)
        results = comparison.compare(
            args.algorithm, args.env, options, args.seeds, args.jobs, peer_launcher()
        )
    except CaffePGError as error:
        parser.error(str(error))

    out = args.out or directory.fresh_path("compare", args.algorithm, args.env)
    drawing = plots.figure(9, 3.4)
    for axes, against in zip(drawing.subplots(1, 2, sharey=True), ("steps", "seconds")):
        comparison.draw(axes, results, against)
    drawing.axes[0].set_ylabel("mean return of the last 100 episodes")
    drawing.axes[0].legend(frameon=False)
    shown = f"median and range of {args.seeds} seeds" if args.seeds > 1 else "one seed"
    drawing.suptitle(f"{args.algorithm.upper()}, {args.env}: {shown}")
    raw = {"hardware": formatting.hardware(), "options": options, **results}
    table = comparison.table(results, peer_options.for_peers(args.algorithm, options)["uses_copy"])
    contents = {
        "curves.png": plots.encoded(drawing, "png"),
        "results.json": f"{json.dumps(raw)}\n".encode(),
        "table.md": table.encode(),
    }
    own_files.write(out, contents)
    print(table, f"written to {out}", sep="")


if __name__ == "__main__":
    main()
