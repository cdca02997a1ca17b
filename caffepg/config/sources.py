"""Settings from four sources, the later winning: defaults, preset, config file, arguments."""

from __future__ import annotations

import dataclasses
import math
import os
from pathlib import Path
from typing import Any, Mapping, TypeVar

from caffepg import files
from caffepg.backend.prototxt import spec
from caffepg.config import kinds, options, sb3_names, yamltext
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError, log

FORMAT_VERSION = 2  # of config files, run directories and checkpoints

S = TypeVar("S", bound=AgentSettings)
_SHIPPED_KINDS = {"net": "nets", "critic_net": "nets", "solver": "solvers"}
# A user's own file speaks for these options, unless they are set beside it or after it.
_FILE_DECIDES: dict[str, dict[str, Any]] = {
    "solver": {"learning_rate": None, "max_grad_norm": None},
    "net": {
        **dict.fromkeys(("log_std_init", "ortho_init", "net_arch", "activation")),
        **dict.fromkeys(("use_sde", "pytorch_init"), False),
    },
}


@dataclasses.dataclass
class Config:
    """A config file. Only `options` need be there."""

    options: dict[str, Any]
    algorithm: str | None = None
    env: str | None = None
    path: Path = Path()
    version: int = FORMAT_VERSION
    written_keys: dict[str, str] = dataclasses.field(default_factory=dict)  # with any dashes
    entry: str | None = None  # of a file with one for each env


def read(path: str | os.PathLike[str]) -> Config:
    file = Path(path, "config.yaml") if os.path.isdir(path) else Path(path)
    return parse(files.read_text(file), file)


def parse(text: str, path: Path) -> Config:
    data = yamltext.parse(text, str(path))
    if not isinstance(data, (dict, type(None))):
        raise CaffePGError(f"{path} must hold lines of the form `option: value`")
    if data is None:
        log.warning("%s is empty, so it sets nothing", path)
    written_keys = {str(key).replace("-", "_"): str(key) for key in data or {}}
    data = {str(key).replace("-", "_"): value for key, value in (data or {}).items()}
    version = data.pop("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise NewerFormat(
            f"{path} has format version {version!r}, and this caffepg reads versions up to "
            f"{FORMAT_VERSION}; upgrade caffepg"
        )
    if version == 1:  # it had no such option, and a preset that has it now must not change its runs
        data.setdefault("use_sde", False)
    algorithm, env = data.pop("algorithm", None), data.pop("env", None)
    return Config(data, algorithm, env, path, version, written_keys)


class NewerFormat(CaffePGError):
    """Not damage, so nothing falls back from it."""


def dump(algorithm: str | None, env: str | None, settings: AgentSettings) -> str:
    header = {"format_version": FORMAT_VERSION, "algorithm": algorithm, "env": env}
    return yamltext.dump({**header, **options.values(settings)})


def is_own_file(name: str, value: Any) -> bool:
    """Whether the File option `name` holds a path, and not the name of a shipped file."""
    kind = _SHIPPED_KINDS.get(name)
    return value is not None and not (kind and value in spec.shipped(kind))


def own_files(settings: AgentSettings) -> dict[str, Any]:
    """The options that hold a path."""
    declared = options.declared(type(settings))
    paths = {name: getattr(settings, name) for name in declared if _is_path(declared[name])}
    return {name: value for name, value in paths.items() if is_own_file(name, value)}


def start_of(config: Config | None, arguments: Mapping[str, Any]) -> str | None:
    """The option start_from, which decides the defaults of others."""
    if "start_from" in arguments or config is None:
        given, base = arguments.get("start_from"), Path()
    else:
        given, base = config.options.get("start_from"), config.path.parent
    return converted(AgentSettings, {"start_from": given}, base)["start_from"]


def resolve(
    kind: type[S], preset: Mapping[str, Any], config: Config | None, arguments: Mapping[str, Any]
) -> S:
    common = options.values(AgentSettings())
    defaults = {name: option.default for name, option in options.declared(kind).items()}
    own_defaults = {
        n: value for n, value in defaults.items() if n not in common or value != common[n]
    }
    from_file = {}
    if config:
        try:
            from_file = converted(kind, config.options, config.path.parent)
        except CaffePGError as error:
            raise CaffePGError(f"{config.path}: {error}") from None
    given = [converted(kind, preset), from_file, converted(kind, arguments)]

    values = common
    for source in (converted(kind, own_defaults), *given):
        for name, decided in _FILE_DECIDES.items():
            if is_own_file(name, source.get(name)):
                values.update(decided)
        if source.get("distribution"):  # it says the same as use_sde, and the later one wins
            values["use_sde"] = False
        values.update(source)
    settings = kind(**values)
    _fill_groups(settings, given)
    settings.check()
    if options.values(dataclasses.replace(settings)) != options.values(settings):
        raise CaffePGError(
            f"{kind.__qualname__}.__post_init__ changes an option each time that it runs, so a "
            "resumed run would differ. Give the derived value a name of its own"
        )
    return settings


def _fill_groups(settings: AgentSettings, given: list[dict[str, Any]]) -> None:
    """A group size that is set after n_envs, or without it, rounds the slots up to whole groups."""
    size = settings.slots_per_group()
    deciding = [source for source in given if "n_envs" in source or "group_size" in source]
    if not deciding or "n_envs" not in deciding[-1]:
        settings.n_envs = size * math.ceil(settings.n_envs / size)
    if settings.n_envs % size:
        raise CaffePGError(f"n_envs ({settings.n_envs}) must be a multiple of group_size ({size})")


def _is_path(option: options.Option) -> bool:
    return option.kind in (kinds.FILE, kinds.PATH)


def converted(kind: type[S], given: Mapping[str, Any], base: Path = Path()) -> dict[str, Any]:
    declared, values = options.declared(kind), {}
    for name, value in given.items():
        if name not in declared:
            raise CaffePGError(sb3_names.unknown_option(name, declared))
        value = declared[name].convert(value)
        if _is_path(declared[name]) and is_own_file(name, value):
            path = str(base / os.path.expanduser(value))
            # A file in the working directory must not turn into the shipped one of its name.
            if is_own_file(name, path):
                value = declared[name].convert(path)
        values[name] = value
    return values
