"""Run the tutorial's commands, and write their output and the picture into its page.

python scripts/docs/tutorial.py
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PAGE = Path(__file__).resolve().parents[2] / "docs" / "tutorial.md"
_FILE = re.compile(r"as\s`([\w.]+)`:\n\n```\w+\n(.*?)```", re.DOTALL)
_COMMAND = re.compile(r"(```sh\n([^`]*)```\n\n```text\n).*?```", re.DOTALL)
_PROGRESS = re.compile(r"(^step \d.*\n)+", re.MULTILINE)


def with_outputs(text: str, folder: Path) -> str:
    """Follow the tutorial in `folder`, and return its text with what each command has printed."""
    for name, content in _FILE.findall(text):
        (folder / name).write_text(content)
    environ = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def run(match: re.Match[str]) -> str:
        script = f"exec 2>&1\n{match[2]}"
        result = subprocess.run(
            ["bash", "-c", script], cwd=folder, env=environ, capture_output=True, text=True
        )
        # The number of progress lines depends on the machine's speed, so only the last is kept.
        output = _PROGRESS.sub(r"\1", result.stdout)
        return f"{match[1]}{output}```"

    return _COMMAND.sub(run, text)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        PAGE.write_text(with_outputs(PAGE.read_text(), Path(folder)))
        shutil.copy(Path(folder, "dock.png"), PAGE.with_suffix(".png"))


if __name__ == "__main__":
    main()
