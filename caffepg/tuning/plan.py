"""Defines what a study searches. The plan is fixed at the start, and saved with the study.

A search space has choices or a range for each option, in the form of spaces.yaml.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any, Dict, Mapping

from caffepg import algorithms, comm
from caffepg.agent.build import facts_of, settings_of
from caffepg.algorithms.base import Algorithm
from caffepg.config import convert, effects, kinds, options, sb3_names, yamltext
from caffepg.config.options import Fact
from caffepg.errors import CaffePGError, quiet
from caffepg.runs import directory
from caffepg.training.opening import in_memory, new_run

FORMAT_VERSION = 2
Space = Dict[str, Any]
_FORM = "a list of choices, or {low: X, high: Y} with low below high, and perhaps log: true"


@dataclasses.dataclass
class Plan:
    """The task, the search space and the initial settings of a study."""

    algorithm: str
    env: str
    seeds: int  # the number of runs in each trial, whose seeds count up from the option `seed`
    space: Space
    options: dict[str, Any]  # the value of every option, unless a trial changes it
    format_version: int = FORMAT_VERSION

    def options_with(self, changes: Mapping[str, Any], seed_index: int = 0) -> dict[str, Any]:
        """Return the options of one run of a trial. `n_envs` is rounded up to whole groups."""
        found = {**self.options, **changes, "seed": self.options["seed"] + seed_index}
        size = found.get("group_size") or 1
        return {**found, "n_envs": size * math.ceil(found["n_envs"] / size)}


def planned(
    kind: type[Algorithm],
    env: str,
    given: Mapping[str, Any],
    config: Any,
    preset: bool,
    given_space: Any,
    seeds: Any,
) -> Plan:
    """Check the arguments of `caffepg tune` and return a plan. `given` options stay fixed."""
    if comm.world().size > 1:
        raise CaffePGError("tune starts processes of its own, so it does not run under MPI")
    if not isinstance(env, str):
        raise CaffePGError(f"tune needs an env id, not {env!r:.80}; gymnasium.register makes one")
    sources = new_run(kind, env, given, config, preset).sources
    settings = settings_of(sources)
    if not settings.n_eval_episodes:
        raise CaffePGError("tune needs n_eval_episodes above 0")
    values = {**options.values(settings), "threads": settings.threads or 1}
    for name, path in convert.own_files(settings).items():
        values[name] = os.path.abspath(path)
    with in_memory(kind, env, **values) as trainer:  # This refuses what no trial could run.
        facts = facts_of(trainer.agent.model, trainer.agent.vec_env.observation_space)

    if given_space is not None:
        space = read_space(given_space, kind.Settings)
        both = sorted(space.keys() & given.keys())
        if both:
            raise CaffePGError(f"{both[0]} is in the space, so it cannot be given too")
        _check_effects(space, settings, facts)
    else:
        fixed = {*given, *_inapplicable(kind, env, values)}
        space = {n: v for n, v in shipped_space(algorithms.name_of(kind)).items() if n not in fixed}
        space = {n: v for n, v in space.items() if not effects.unmet_condition(settings, n, facts)}
    effects.check(settings, sources.given(), facts)
    if not space:
        raise CaffePGError("every option of the space is given, so there is nothing to search")
    seeds = options.whole_number("seeds", seeds, 1)
    return Plan(algorithms.name_of(kind), env, seeds, space, values)


def _check_effects(space: Space, settings: Any, facts: Fact) -> None:
    """Refuse an option of a user's space that no choice of another option there lets apply."""
    if space.keys() & {"net", "use_sde", "distribution"}:
        facts = ~Fact(0)  # These follow from the net, which then differs between the trials.
    declared = options.declared(type(settings))
    variants = [
        dataclasses.replace(settings, **{name: declared[name].convert(value)})
        for name, values in space.items()
        for value in _extremes(name, values)
    ]
    for name in space:
        conditions = [effects.unmet_condition(variant, name, facts) for variant in variants]
        if all(conditions):
            raise CaffePGError(f"the space has {name}, which applies only if {conditions[0]}")


def _inapplicable(algorithm: Any, env: str, values: Mapping[str, Any]) -> list[str]:
    """Return the options of a shipped search space that cannot be changed for this net."""
    if values["start_from"]:
        return ["net_arch", "activation"]
    try:
        with quiet(), in_memory(algorithm, env, **{**values, "activation": "tanh"}):
            return []
    except CaffePGError:
        return ["net_arch", "activation"]


def shipped_space(algorithm: str) -> Space:
    """Return the algorithm's space from spaces.yaml, or the common space if it has none there."""
    by_algorithm = yamltext.read(Path(__file__).with_name("spaces.yaml"))
    return dict(by_algorithm.get(algorithm, by_algorithm["common"]))


def read_space(given: Any, settings: type) -> Space:
    """Read a search space from a file or a mapping, and check it against the class `settings`."""
    path: Any = "space" if isinstance(given, Mapping) else directory.as_path(given)
    if isinstance(given, Mapping):  # It is stored as YAML, so it must read the same from there.
        given = {x: list(v) if isinstance(v, (tuple, range)) else v for x, v in given.items()}
    space = yamltext.parse(yamltext.dump(given), path) if path == "space" else yamltext.read(path)
    declared = options.declared(settings)
    if not (isinstance(space, dict) and space):
        raise CaffePGError(f"{path} must hold lines of the form `option: choices or range`")
    for name, values in space.items():
        try:
            if name not in declared:
                raise CaffePGError(sb3_names.unknown_option(name, declared))
            if name in ("seed", "steps"):
                raise CaffePGError(f"all trials have the same {name}")
            for value in _extremes(name, values):
                declared[name].convert(value)
        except CaffePGError as error:
            raise CaffePGError(f"{path}: {error}") from None
        if isinstance(values, dict):  # The option's type decides whether a range is of integers.
            number = int if declared[name].kind is kinds.INT else float
            space[name] = {**values, "low": number(values["low"]), "high": number(values["high"])}
    return space


def _extremes(name: str, values: Any) -> list[Any]:
    """Check the form of an option's entry, and return its choices or the ends of its range."""
    if isinstance(values, list) and values:
        return values
    if isinstance(values, dict) and values.keys() - {"log"} == {"low", "high"}:
        ends = [values["low"], values["high"]]
        are_numbers = all(type(end) in (int, float) for end in ends)
        if are_numbers and ends[0] < ends[1] and (ends[0] > 0 or not values.get("log")):
            return ends
    raise CaffePGError(f"{name} must be {_FORM} if low is above 0, not {values!r:.80}")


def suggested(trial: Any, space: Space) -> dict[str, Any]:
    """Draw a trial's options. Optuna's choices must be scalars, so they are stored as JSON."""
    for name, values in space.items():
        if isinstance(values, list):
            trial.suggest_categorical(name, [json.dumps(value) for value in values])
        else:
            suggest = trial.suggest_int if type(values["low"]) is int else trial.suggest_float
            suggest(name, values["low"], values["high"], log=bool(values.get("log")))
    return options_of(trial.params)


def options_of(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that an Optuna trial's `params` stand for."""
    return {name: json.loads(v) if isinstance(v, str) else v for name, v in params.items()}
