"""Implements `caffepg train --seeds`, which trains each seed in a process of its own."""

from __future__ import annotations

import functools
import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Callable, Sequence

from caffepg import comm, process
from caffepg.config import options
from caffepg.config.settings import Settings
from caffepg.errors import CaffePGError, log
from caffepg.runs import advice, directory


def train_each(
    train: functools.partial[Any], given: Sequence[str], report: Callable[[Any], None]
) -> int:
    """Train one run for each seed, as many at a time as there are cores. Return the exit status.

    No further run starts once a run has failed or a signal has arrived. The signal is passed on to
    the running processes. Each process calls `report` with its finished run.
    """
    seeds = [options.declared(Settings)["seed"].convert(seed) for seed in given]
    if len(set(seeds)) < len(seeds) or "seed" in train.keywords or comm.world().size > 1:
        raise CaffePGError(
            "--seeds takes seeds that all differ, and cannot be used with --seed or under MPI"
        )
    out = train.keywords["out"]
    folder = directory.fresh_path(*train.args) if out is None else directory.as_path(out)
    waiting = [(seed, folder / f"seed{seed}") for seed in seeds]
    for _, path in waiting:
        directory.check_unused(path)
    train.keywords.setdefault("threads", 1)

    context, cores = multiprocessing.get_context("fork"), len(os.sched_getaffinity(0))
    running: list[Any] = []
    status, signal_sent = 0, False
    with process.deferred_signals() as received:
        try:
            while running or (waiting and not status and not received):
                while waiting and len(running) < cores and not status and not received:
                    arguments = (train, *waiting.pop(0), report, os.getpid())
                    running.append(context.Process(target=_train_one, args=arguments))
                    running[-1].start()
                wait([child.sentinel for child in running], timeout=0.2)
                for child in [child for child in running if child.exitcode is not None]:
                    status = status or (child.exitcode if child.exitcode >= 0 else 1)
                    running.remove(child)
                if received and not signal_sent:
                    signal_sent = True
                    for child in running:
                        os.kill(child.pid, received[0])
        finally:
            for child in running:
                child.kill()
    if not (status or received):
        log.info("compare them with: caffepg plot %s", advice.argument(folder))
    return 128 + received[0] if received else status


def _train_one(
    train: Callable[..., Any], seed: int, path: Path, report: Callable[[Any], None], parent: int
) -> None:
    """Train one seed in a forked process, which stops if the process `parent` dies."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process.follow_parent(parent, signal.SIGTERM)
    try:
        log.info("seed %d: training in %s", seed, path)
        report(train(seed=seed, out=path))
    except CaffePGError as error:
        print(f"caffepg: error: seed {seed}: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
