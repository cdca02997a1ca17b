"""Formats the figures and the table of a comparison, and names the machine that they are from."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Sequence


def hardware() -> str:
    cpu = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name, family, model = (cpu.get(key, "unknown") for key in ("model name", "cpu family", "model"))
    return f"{name} (family {family}, model {model}), {os.cpu_count()} cores"


def rounded(value: float) -> str:
    """Format a value with three significant digits, so that 3,340.7 becomes 3,340."""
    last = int(f"{value:.2e}".partition("e")[2]) - 2
    return f"{round(value, -last) + 0:,.{max(-last, 0)}f}"


def markdown(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
