"""Implements `caffepg train --seeds`, which trains each seed in a process of its own."""

from __future__ import annotations

import functools
import os
import signal
import sys
from pathlib import Path
from typing import Any, Callable, Sequence

from caffepg import comm, machine, process
from caffepg.config import options
from caffepg.config.settings import Settings
from caffepg.envs import children
from caffepg.envs.source import EnvSource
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

    cores = machine.cpu_count()
    needs = EnvSource(train.args[1]).needs()
    running: list[children.Child] = []
    status = 0
    with process.deferred_signals() as received:
        try:
            while (running or (waiting and not status)) and not received:
                while waiting and len(running) < cores and not status:
                    seed, path = waiting.pop(0)
                    work = functools.partial(_train_one, train, seed, path, report)
                    running.append(children.Child(work, needs))
                for child in children.ended(running, seconds=0.2):
                    running.remove(child)
                    status = status or child.exit_status()
            for child in running:
                os.kill(child.process.pid, received[0])
            for child in running:
                child.process.join()
        finally:
            children.close(running, seconds=0)
    if not (status or received):
        log.info("compare them with: caffepg plot %s", advice.argument(folder))
    return 128 + received[0] if received else status


def _train_one(
    train: Callable[..., Any], seed: int, path: Path, report: Callable[[Any], None], _: Any
) -> None:
    """Train one seed in a child, which saves its run and stops if the parent dies."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process.follow_parent(os.getppid(), signal.SIGTERM)
    try:
        log.info("seed %d: training in %s", seed, path)
        report(train(seed=seed, out=path))
    except CaffePGError as error:
        print(f"caffepg: error: seed {seed}: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
