"""The one place where options merge.

The sources are the defaults, a preset, the run that is fine-tuned, a config file and the arguments.
A later source wins.
"""

from __future__ import annotations

import copy
import dataclasses
import math
from pathlib import Path
from typing import Any, Generic, Mapping, NamedTuple, Sequence, TypeVar

from caffepg.config import options, yamltext
from caffepg.config.config_file import Config
from caffepg.config.convert import converted, is_own_file, is_path
from caffepg.config.options import Trait
from caffepg.config.settings import AgentSettings
from caffepg.envs.source import EnvSource
from caffepg.errors import CaffePGError

S = TypeVar("S", bound=AgentSettings)
Options = Mapping[str, Any]
_IN_REWARD_UNITS = ("reward_scale", "clip_reward", "part_rewards", "v_min", "v_max")
_OF_ATOMS = ("n_atoms", "v_min", "v_max")  # These give the outputs of C51's net their meaning.


class EarlierRun(NamedTuple):
    """The run that the option `start_from` names."""

    path: Path
    config: Config
    imported: Sequence[str]  # the options that come from a model of Stable-Baselines3
    adapted: Options  # the options that its algorithm has changed while it trained
    best_score: float | None


@dataclasses.dataclass(frozen=True)
class OptionSources(Generic[S]):
    """Everything that the settings of one run come from.

    Attributes:
        kind: The settings class, which has the defaults.
        arguments: The options that were given as arguments or as flags.
        env: The env, without its options.
        preset: The tuned options for this algorithm and env id.
        config: The config file, in our own option names.
        n_envs: The number of envs over all ranks, if the env decides that itself.
        algorithm: The algorithm's name, or None for an `Agent`.
        are_saved: Whether `arguments` only repeat saved settings, as in a trial of a study.
    """

    kind: type[S]
    arguments: Options
    env: EnvSource = dataclasses.field(default_factory=EnvSource)
    preset: Options = dataclasses.field(default_factory=dict)
    config: Config | None = None
    n_envs: int | None = None
    algorithm: str | None = None
    are_saved: bool = False

    def given(self) -> list[str]:
        """Return the options that the user has chosen, as opposed to a file that has them all."""
        is_written_by_hand = self.config and not (self.config.is_saved or self.config.is_zoo)
        of_file = self.config.options if self.config and is_written_by_hand else ()
        return [] if self.are_saved else [*of_file, *self.arguments]

    def start_from(self) -> str | None:
        """Return the option `start_from`, which has to be known before the others merge."""
        if "start_from" in self.arguments or self.config is None:
            given = {"start_from": self.arguments.get("start_from")}
            return converted(AgentSettings, given)["start_from"]
        given = {"start_from": self.config.options.get("start_from")}
        return converted(AgentSettings, given, self.config.path.parent)["start_from"]

    def names(self) -> list[str]:
        """Name the sources besides the defaults and the arguments, for the start of a run."""
        names = [f"the preset for {self.env.id}" if self._preset() else "no preset"]
        if self.start_from():
            names.append(f"the net of {self.start_from()}")
        if self.config and self.config.entry:
            names.append(f"{self.config.entry} in {self.config.path}")
        elif self.config:
            names.append(str(self.config.path))
        return names

    def resolve(self, earlier: EarlierRun | None = None) -> S:
        """Return the checked settings. `earlier` is the run that `start_from` names."""
        inherited = self._inherited(earlier) if earlier else {}
        implied = {} if self.n_envs is None else {"n_envs": self.n_envs}
        sources = [
            converted(self.kind, {**self._preset(), **inherited}),
            self._from_file(),
            converted(self.kind, {**implied, **self.arguments}),
        ]
        values = _merged(self.kind, sources)
        values["env_kwargs"] = self._env_kwargs(sources)
        has_own_support = any(name in source for source in sources for name in ("v_min", "v_max"))
        if has_own_support and values["normalize_reward"] is None:
            values["normalize_reward"] = False  # The support is in the env's units.
        if not earlier and self._overrides_saved_reward_scaling(values):
            values["normalize_reward"] = False
        values["n_envs"] = _in_whole_groups(values, sources)
        return _checked(self.kind(**values))

    def _overrides_saved_reward_scaling(self, values: Options) -> bool:
        """Return whether an argument is in the env's units, beside a saved run's scaled rewards."""
        is_saved = self.config and self.config.is_saved and "normalize_reward" not in self.arguments
        if not (is_saved and isinstance(values["normalize_reward"], str)):
            return False
        has_units = not self.arguments.keys().isdisjoint(_IN_REWARD_UNITS)
        return has_units or not self.kind(**values).suited_reward_normalization()

    def _preset(self) -> Options:
        """Return the preset, which was tuned without any scaling that it does not name."""
        if not self.preset or (self.config and not self.config.allows_preset):
            return {}
        return {**options.switched_off(self.kind), **self.preset}

    def _from_file(self) -> Options:
        if self.config is None:
            return {}
        try:
            return converted(self.kind, self.config.options, self.config.path.parent)
        except CaffePGError as error:
            raise CaffePGError(f"{self.config.path}: {error}") from None

    def _env_kwargs(self, sources: Sequence[Options]) -> dict[str, Any]:
        """Merge the env's arguments. Saved settings have them all, and so has an empty mapping."""
        has_all = [False, bool(self.config and self.config.is_saved), self.are_saved]
        merged: dict[str, Any] = {}
        for source, is_whole in zip(sources, has_all):
            if "env_kwargs" in source:
                own = source["env_kwargs"]
                merged = {**merged, **own} if own and not is_whole else dict(own)
        return copy.deepcopy(merged)

    def _inherited(self, earlier: EarlierRun) -> Options:
        """Return the earlier run's options. Another algorithm takes only those of the net."""
        saved = earlier.config.options
        declared = options.declared(self.kind)
        if earlier.imported:  # Only the model's own algorithm takes all of its settings.
            names = {*earlier.imported} if saved.keys() <= declared.keys() else {"gamma"}
        elif _class_name(earlier.config.algorithm) == _class_name(self.algorithm):
            names = declared.keys() - {"start_from", "weights", "env_kwargs", "keep_replay"}
        else:
            names = set()
        of_net = Trait.NET | Trait.ACTIONS | Trait.SCALE | Trait.WRAPPING
        names.update(options.names_with(of_net, self.kind), _OF_ATOMS)
        if self.env.takes_kwargs_of(earlier.config.env, saved["env_kwargs"]):
            names.add("env_kwargs")
        elif self.env.id or earlier.config.env:  # This is another env.
            names.difference_update(options.names_with(Trait.OF_ENV, self.kind))
        given = {**(self.config.options if self.config else {}), **self.arguments}.get("env_kwargs")
        if isinstance(given, dict) and {**saved["env_kwargs"], **given} != saved["env_kwargs"]:
            names.difference_update(("demos", "demo_ratio"))  # They show how another env behaves.
        if self.env.is_object:
            names.difference_update(
                options.names_with(Trait.WRAPPING | Trait.ENV_MAKING, self.kind)
            )
            if not ("eval_env" in names and saved.get("eval_env")):  # It has no env to evaluate on.
                names.difference_update(("eval_freq", "target_score", "best_by", "eval_env_kwargs"))
        target, best = saved.get("target_score"), earlier.best_score
        if target is not None and best is not None and best >= target:
            names.discard("target_score")  # It would stop the new run at its first evaluation.
            if not saved["eval_freq"]:
                names.discard("best_by")

        inherited = {x: saved[x] for x in declared if x in names and x in saved}
        inherited.update({x: value for x, value in earlier.adapted.items() if x in inherited})
        for name, value in inherited.items():
            if is_path(declared[name]) and is_own_file(name, value):
                inherited[name] = str(earlier.path / value)
        if inherited.get("concentration"):  # The new run starts at the schedule's last value.
            inherited["concentration"] = inherited["concentration"][-1:]
        return {"log_std_init": None, **inherited}


def _class_name(algorithm: str | None) -> str | None:
    """Return an algorithm's name without its module, which may have moved."""
    return algorithm and algorithm[max(algorithm.find(":"), 0) :]


def _merged(kind: type, sources: Sequence[Options]) -> dict[str, Any]:
    """Return the value of each option: that of the last source that has it, or else the default."""
    values = options.values(AgentSettings())
    own_defaults = {
        name: copy.deepcopy(option.default)
        for name, option in options.declared(kind).items()
        if name not in values or option.default != values[name]
    }
    # A source that names a user's net or solver unsets the options that such a file decides. The
    # same source, or a later one, may still set them.
    decided_by_file = {
        "net": {name: values[name] for name in options.names_with(Trait.IN_NET_FILE, kind)},
        "solver": dict.fromkeys(options.names_with(Trait.IN_SOLVER_FILE, kind)),
    }
    for source in (converted(kind, own_defaults), *sources):
        for name, unset in decided_by_file.items():
            if is_own_file(name, source.get(name)):
                values.update(unset)
        if source.get("distribution"):  # This overrides use_sde from an earlier source.
            values["use_sde"] = False
        values.update(source)
    return values


def _in_whole_groups(values: Options, sources: Sequence[Options]) -> int:
    """Round `n_envs` up to whole groups, unless it was set with or after `group_size`."""
    size = values.get("group_size") or 1
    deciding = [source for source in sources if "n_envs" in source or "group_size" in source]
    if deciding and "n_envs" in deciding[-1]:
        return values["n_envs"]
    return size * math.ceil(values["n_envs"] / size)


def _checked(settings: S) -> S:
    size = settings.slots_per_group()
    if settings.n_envs % size:
        raise CaffePGError(f"n_envs ({settings.n_envs}) must be a multiple of group_size ({size})")
    settings.check()
    values = options.values(settings)
    if options.values(dataclasses.replace(settings)) != values:
        raise CaffePGError(
            f"{type(settings).__qualname__}.__post_init__ changes an option each time that it "
            "runs, so a resumed run would differ. Give the derived value a name of its own"
        )
    # This refuses what could not be saved. Numbers always can be.
    yamltext.dump({n: x for n, x in values.items() if x and not isinstance(x, (int, float))})
    return settings
