"""Finds runs, and groups the runs that differ only in their seed.

When it is in doubt whether two runs are seeds of one experiment, they are kept apart.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from pathlib import Path
from typing import Any, Iterable, Sequence

import cloudpickle

from caffepg import files, limits
from caffepg.config import config_file, convert
from caffepg.envs.source import EnvSource
from caffepg.errors import CaffePGError
from caffepg.runs.directory import COPIED, RunWriter

_ENV_HASH = "source/env.sha256"


@dataclasses.dataclass
class RunGroup:
    """Runs of one experiment, each with another seed.

    Attributes:
        algorithm: The name of the algorithm. It is None if an `Agent` has saved the runs.
        env: The env id. It is None if the runs were given a function or an env object.
        settings: The options but for the seed. A hash stands for each file that a run has copied,
            and there are entries for an env function and for the modules of Python layers.
        runs: The run directories.
        seeds: The seed of each run.
    """

    algorithm: str | None
    env: str | None
    settings: dict[str, Any]
    runs: list[Path]
    seeds: list[Any]

    def differences(self, groups: Iterable[RunGroup]) -> dict[str, Any]:
        """Return the settings that differ in any of `groups` with the same algorithm and env id."""
        alike = [x.settings for x in groups if (x.algorithm, x.env) == (self.algorithm, self.env)]
        return {
            name: value
            for name, value in self.settings.items()
            if any(settings.get(name, value) != value for settings in alike)
        }


def find(paths: Sequence[Path]) -> list[Path]:
    """Return each run that is one of `paths` or is up to three levels inside one, only once."""
    found: dict[Path, Path] = {}
    for path in paths:
        runs = _runs_in(path, levels=3)
        if not runs:
            raise CaffePGError(f"{path} is not a run directory or a folder of runs")
        for run in runs:
            found.setdefault(run.resolve(), run)
    return list(found.values())


def _runs_in(path: Path, levels: int) -> list[Path]:
    if any(
        any(path.glob(sign)) for sign in ("metrics.csv", "checkpoints/" + "[0-9]" * 12, "run.json")
    ):
        return [path]
    inside = sorted(filter(Path.is_dir, path.glob("*"))) if levels else []
    return [run for folder in inside for run in _runs_in(folder, levels - 1)]


def read(run: Path) -> RunGroup:
    """Return a group of one run, or raise CaffePGError if the run's settings are damaged."""
    saved = config_file.read(run)
    settings = dict(saved.options)
    seed = settings.pop("seed", None)
    for name in COPIED:  # Each run has its copy under the same name.
        if convert.is_own_file(name, settings.get(name)):
            settings[name] = _hash_of(run / str(settings[name]))
    settings.update({module.name: _hash_of(module) for module in sorted(run.glob("source/*.py"))})
    if saved.env is None:
        settings["env"] = _hash_of(run / _ENV_HASH) if (run / _ENV_HASH).exists() else f"of {run}"
    return RunGroup(saved.algorithm, saved.env, settings, [run], [seed])


def _hash_of(file: Path) -> str:
    """Return a short text for a file's contents. For a missing file, it equals no other run's."""
    if not file.is_file():
        return str(file)
    return f"own {hashlib.sha256(files.read_bytes(file, limits.MODEL_BYTES)).hexdigest()[:8]}"


def merge(singles: Iterable[RunGroup]) -> list[RunGroup]:
    """Join the results of `read` that differ only in their seed, and keep their order.

    A second run with the same seed is no further sample, so it goes into another group.
    """
    groups: list[RunGroup] = []
    for new in singles:
        for old in groups:
            same = (old.algorithm, old.env, old.settings) == (new.algorithm, new.env, new.settings)
            if same and not any(seed in old.seeds for seed in new.seeds):
                old.runs, old.seeds = old.runs + new.runs, old.seeds + new.seeds
                break
        else:
            groups.append(dataclasses.replace(new))
    return groups


def record_env(writer: RunWriter, source: EnvSource) -> None:
    """Store a hash of an env function, by which `read` recognises other runs of that function.

    The hash covers the name of an importable function, or else its code and the values that it
    uses. An env object gets no hash, and neither does a function that cannot be pickled.
    """
    pickled = None
    if not (source.id or source.is_object):
        with contextlib.suppress(Exception):  # The user's objects can raise anything.
            pickled = cloudpickle.dumps(source.env)
    if pickled:
        writer.write(_ENV_HASH, f"{hashlib.sha256(pickled).hexdigest()}\n")
