"""Defines what a study searches. The plan is fixed at the start, and saved with the study."""

from __future__ import annotations

import dataclasses
import math
import os
from typing import Any, Mapping

from caffepg import algorithms, comm
from caffepg.config import options, sources
from caffepg.errors import CaffePGError, quiet
from caffepg.runs import directory
from caffepg.training import settings_of
from caffepg.training.trainer import in_memory
from caffepg.tuning import space as spaces

FORMAT_VERSION = 1


@dataclasses.dataclass
class Plan:
    """The task, the search space and the initial settings of a study."""

    algorithm: str
    env: str
    seeds: int  # the number of runs in each trial, whose seeds count up from the option `seed`
    space: spaces.Space
    options: dict[str, Any]  # the value of every option, unless a trial changes it
    format_version: int = FORMAT_VERSION

    def options_with(self, changes: Mapping[str, Any], seed_index: int = 0) -> dict[str, Any]:
        """Return the options of one run of a trial. `n_envs` is rounded up to whole groups."""
        found = {**self.options, **changes, "seed": self.options["seed"] + seed_index}
        size = found.get("group_size") or 1
        return {**found, "n_envs": size * math.ceil(found["n_envs"] / size)}


def plan(
    algorithm: str,
    env: str,
    given: Mapping[str, Any],
    config: Any,
    preset: bool,
    space_file: Any,
    seeds: Any,
) -> Plan:
    """Check the arguments of `caffepg tune` and return a plan. `given` options stay fixed."""
    if comm.world().size > 1:
        raise CaffePGError("tune starts processes of its own, so it does not run under MPI")
    kind = algorithms.find(algorithm)
    settings, _ = settings_of(kind, env, given, config, preset)
    if not settings.n_eval_episodes:
        raise CaffePGError("tune needs n_eval_episodes above 0")
    values = {**options.values(settings), "threads": settings.threads or 1}
    for name, path in sources.own_files(settings).items():
        values[name] = os.path.abspath(path)
    with in_memory(kind, env, **values):
        pass  # Building a trainer refuses settings that no trial could run.

    if space_file:
        space = spaces.read(directory.as_path(space_file), kind.Settings)
        both = sorted(space.keys() & given.keys())
        if both:
            raise CaffePGError(f"{both[0]} is in the space, so it cannot be given too")
    else:
        fixed = {*given, *_inapplicable(kind, env, values)}
        space = {n: v for n, v in spaces.shipped(algorithm).items() if n not in fixed}
    if not space:
        raise CaffePGError("every option of the space is given, so there is nothing to search")
    seeds = options.whole_number("seeds", seeds, 1)
    return Plan(algorithms.name_of(kind), env, seeds, space, values)


def _inapplicable(algorithm: Any, env: str, values: Mapping[str, Any]) -> list[str]:
    """Return the options of a shipped search space that cannot be changed for this net."""
    if values["start_from"]:
        return ["net_arch", "activation", "normalize_obs"]
    try:
        with quiet(), in_memory(algorithm, env, **{**values, "activation": "tanh"}):
            return []
    except CaffePGError:
        return ["net_arch", "activation"]
