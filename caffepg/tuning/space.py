"""Reads a search space: choices or a range for each option, in the form of spaces.yaml."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Dict, Mapping

from caffepg.config import kinds, options, sb3_names, yamltext
from caffepg.errors import CaffePGError

Space = Dict[str, Any]
_FORM = "a list of choices, or {low: X, high: Y} with low below high, and perhaps log: true"


def shipped(algorithm: str) -> Space:
    """Return the algorithm's space from spaces.yaml, or the common space if it has none there."""
    by_algorithm = yamltext.read(Path(__file__).with_name("spaces.yaml"))
    return dict(by_algorithm.get(algorithm, by_algorithm["common"]))


def read(path: Path, settings: type) -> Space:
    """Read a user's search space, and check it against the options of the class `settings`."""
    space, declared = yamltext.read(path), options.declared(settings)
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
