"""Writes the raw results and the tables of benchmarks and studies into the docs."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any, Callable, Collection, Sequence

from caffepg.interop.compare.formatting import hardware, markdown, rounded

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
RESULTS = DOCS / "results" / "data"


def store(name: str, key: str, value: Any) -> dict[str, Any]:
    """Set one entry of NAME.json in RESULTS, with the machine it is from, and return them all."""
    path = RESULTS / f"{name}.json"
    results = json.loads(path.read_text()) if path.exists() else {"hardware": {}}
    results["hardware"][key], results[key] = hardware(), value
    lines = [f" {json.dumps(entry)}: {json.dumps(data)}" for entry, data in results.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return results


def each_of(scores: Sequence[float]) -> str:
    return " / ".join(map(rounded, scores))


def times(ratios: Collection[float], digits: int) -> str:
    """Format the median of `ratios`, with their range."""
    middle, low, high = (f"{pick(ratios):.{digits}f}" for pick in (median, min, max))
    return f"{middle}x ({low} to {high})"


def table(name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Replace the text between <!-- NAME --> and <!-- end --> on the page that has those marks."""
    start, end, text = f"<!-- {name} -->\n", "<!-- end -->", markdown(header, rows)
    print(text)
    for page in [*DOCS.rglob("*.md"), ROOT / "README.md"]:
        before, marked, rest = page.read_text().partition(start)
        if marked:
            page.write_text(f"{before}{start}\n{text}\n{end}{rest.partition(end)[2]}")
            return
    raise SystemExit(f"no page of the docs has the line {start}")


def chosen_tasks(description: str, tasks: Collection[str], metavar: str) -> tuple[list[str], int]:
    """Return the tasks that the command line names, or else all, and the number of jobs."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tasks", nargs="*", metavar=metavar, help="default: all of them")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    args = parser.parse_args()
    unknown = [name for name in args.tasks if name not in tasks]
    if unknown:
        parser.error(f"{unknown[0]} is none of {', '.join(tasks)}")
    return args.tasks or list(tasks), args.jobs


def run_parts(description: str, parts: Sequence[Callable[[], None]]) -> None:
    """Run the functions that the command line names, or else all of them."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(by_name)}; default: all")
    names = parser.parse_args().parts or list(by_name)
    unknown = [name for name in names if name not in by_name]
    if unknown:
        parser.error(f"there is no part {unknown[0]!r}")
    for name in names:
        by_name[name]()
