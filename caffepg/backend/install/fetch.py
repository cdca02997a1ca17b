"""Install exact builds of conda packages, and nothing that they depend on.

This is a separate program, so that rattler's threads and event loop stay out of the process that
trains. It shows its progress on stderr, and prints the cause of a failure on stdout. It imports
nothing from caffepg, since scripts/run uses it before there is an environment.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import os
import sys
from pathlib import Path
from typing import Any

import rattler
from tqdm import tqdm


class Progress(rattler.InstallerReporter):
    """Advances a progress bar by the bytes that rattler downloads."""

    def __init__(self, bar: tqdm) -> None:
        self._bar, self._tokens = bar, itertools.count()
        self._received: dict[int, int] = {}

    def on_download_start(self, cache_entry: int) -> int:
        return next(self._tokens)

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._bar.update(progress - self._received.get(download_idx, 0))
        self._received[download_idx] = progress


async def find(pins: list[str], channel: str, downloads: Path) -> list[Any]:
    """Return the channel's record for each pin."""
    specs = ["{} =={} {}".format(*pin.split("=")) for pin in pins]
    gateway = rattler.Gateway(cache_dir=downloads / "index")
    found = await gateway.query([channel], ["linux-64", "noarch"], specs, recursive=False)
    by_pin = {f"{r.name.normalized}={r.version}={r.build}": r for part in found for r in part}
    missing = [pin for pin in pins if pin not in by_pin]
    if missing:
        raise LookupError(f"the channel has no {', '.join(missing)}")
    return [by_pin[pin] for pin in pins]


async def install(pins: list[str], channel: str, prefix: Path, downloads: Path) -> None:
    records = await find(pins, channel, downloads)
    size = sum(record.size or 0 for record in records)
    print(f"caffepg: downloading {size / 1e6:.0f} MB from {channel} (once)", file=sys.stderr)
    present = {path.stem.rsplit("-", 2)[0] for path in prefix.glob("conda-meta/*.json")}
    seconds = 0.2 if sys.stderr.isatty() else 5  # The bar is redrawn at this interval.
    with tqdm(total=size, unit="B", unit_scale=True, mininterval=seconds) as bar:
        await rattler.install(
            records,
            prefix,
            cache_dir=downloads / "packages",
            ignored_packages=present,  # rattler would remove these otherwise.
            execute_link_scripts=False,
            show_progress=False,
            reporter=Progress(bar),  # type: ignore[abstract]
        )
        bar.update(size - bar.n)  # An interrupted attempt may have downloaded the rest.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("downloads", type=Path, help="a folder that can be deleted afterwards")
    parser.add_argument("pins", nargs="+", metavar="NAME=VERSION=BUILD")
    args, status = parser.parse_args(), 0
    channel = os.environ.get("CAFFEPG_CHANNEL") or "conda-forge"
    try:
        asyncio.run(install(args.pins, channel, args.prefix, args.downloads))
    except KeyboardInterrupt:
        status = 130
    except Exception as error:  # rattler's errors have no common base class.
        print(" ".join(str(error).split()), flush=True)
        status = 1
    os._exit(status)  # rattler's threads can crash an interpreter that is shutting down.


if __name__ == "__main__":
    main()
