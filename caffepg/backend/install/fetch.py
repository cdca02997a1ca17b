"""Install exact builds of conda packages, and nothing that they depend on.

The builds' files and SHA-256 sums come from an index of our own, such as the repodata.json beside
this file. The channel's index is never read, so a channel cannot change what is installed.

This is a separate program, so that rattler's threads and event loop stay out of the process that
trains. It shows its progress on stderr, and prints the cause of a failure on stdout. It imports
nothing from caffepg, since scripts/run uses it before there is an environment.
"""

from __future__ import annotations

import argparse
import asyncio
import base64
import hashlib
import itertools
import os
import re
import sys
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

import rattler
from rattler.networking import RetryMiddleware
from tqdm import tqdm

# A URL has credentials before its host, or as conda's /t/TOKEN at the start of its path.
_CREDENTIALS = re.compile(r"(?<=://)\S*(?=@)|(?<=/t/)[^/\s]+")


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


def masked(text: str) -> str:
    """Return `text` without the passwords and tokens of its URLs."""
    return _CREDENTIALS.sub("***", text)


def connect(channel: str) -> tuple[str, rattler.Client]:
    """Return a channel's URL without its login, and a client that sends the login and retries.

    rattler writes each package's URL into the prefix, where a password must not end up.
    """
    try:
        url = urlsplit(rattler.Channel(channel).base_url)
    except Exception:  # rattler's message would repeat the channel, with any password in it.
        raise ValueError(
            "CAFFEPG_CHANNEL is not a valid URL. In a password, write / as %2F and # as %23"
        ) from None
    login, _, host = url.netloc.rpartition("@")
    basic = base64.b64encode(unquote_to_bytes(login if ":" in login else f"{login}:")).decode()
    headers = {"Authorization": f"Basic {basic}"} if login else None
    return url._replace(netloc=host).geturl(), rattler.Client([RetryMiddleware()], headers)


def records_of(pins: list[str], index: Path, channel: str) -> list[rattler.RepoDataRecord]:
    """Return the record of each pin in `index`, with the URL that its file has in `channel`."""
    records = rattler.RepoData.from_path(index).into_repo_data(rattler.Channel(channel))
    by_pin = {f"{r.name.normalized}={r.version}={r.build}": r for r in records}
    missing = [pin for pin in pins if pin not in by_pin]
    if missing:
        raise LookupError(f"{index} has no SHA-256 for {', '.join(missing)}")
    return [by_pin[pin] for pin in pins]


def check_local(record: rattler.RepoDataRecord) -> None:
    """Check the SHA-256 of a package on disk, since rattler 0.25 checks only what it downloads."""
    path = Path(url2pathname(urlsplit(record.url).path))
    if hashlib.sha256(path.read_bytes()).digest() != record.sha256:
        raise ValueError(f"{path} does not have the pinned SHA-256")


async def install(
    pins: list[str], index: Path, channel: str, prefix: Path, downloads: Path
) -> None:
    url, client = connect(channel)
    records = records_of(pins, index, url)
    for record in records if url.startswith("file:") else ():
        check_local(record)
    size = sum(record.size or 0 for record in records)
    print(f"caffepg: downloading {size / 1e6:.0f} MB from {masked(url)} (once)", file=sys.stderr)
    present = {path.stem.rsplit("-", 2)[0] for path in prefix.glob("conda-meta/*.json")}
    seconds = 0.2 if sys.stderr.isatty() else 5  # The bar is redrawn at this interval.
    with tqdm(total=size, unit="B", unit_scale=True, mininterval=seconds) as bar:
        await rattler.install(
            records,
            prefix,
            cache_dir=downloads,
            client=client,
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
    parser.add_argument("index", type=Path, help="a repodata.json that has the pins")
    parser.add_argument("pins", nargs="+", metavar="NAME=VERSION=BUILD")
    args, status = parser.parse_args(), 0
    channel = os.environ.get("CAFFEPG_CHANNEL") or "conda-forge"
    try:
        asyncio.run(install(args.pins, args.index, channel, args.prefix, args.downloads))
    except KeyboardInterrupt:
        status = 130
    except Exception as error:  # rattler's errors have no common base class.
        print(masked(" ".join(str(error).split())), flush=True)
        status = 1
    os._exit(status)  # rattler's threads can crash an interpreter that is shutting down.


if __name__ == "__main__":
    main()
