"""Reads and writes config files, and resolves settings from their four sources.

The sources are the defaults, a preset, a config file and the arguments. A later source wins.
"""

from __future__ import annotations

import copy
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

FORMAT_VERSION = 3  # of config files, run directories and checkpoints

S = TypeVar("S", bound=AgentSettings)
_SHIPPED_KINDS = {"net": "nets", "critic_net": "nets", "solver": "solvers"}
# A source that names a user's solver or net resets these options, so that the file decides them.
# The same source, or a later source, may still set them.
_FILE_DECIDES: dict[str, dict[str, Any]] = {
    "solver": {"learning_rate": None, "max_grad_norm": None},
    "net": {
        **dict.fromkeys(("log_std_init", "ortho_init", "net_arch", "activation")),
        **dict.fromkeys(("features_extractor", "lstm_hidden_size", "n_lstm_layers")),
        **dict.fromkeys(("use_sde", "pytorch_init"), False),
    },
}


@dataclasses.dataclass
class Config:
    """The contents of a config file.

    Attributes:
        options: The options as the file has them, but with underscores for dashes in their names.
        algorithm: The algorithm that the file names.
        env: The env id that the file names.
        path: The file. Relative paths in the options start from its folder.
        version: The file's format version.
        written_keys: The file's own spelling of each key of `options`.
        entry: The entry that was chosen, if the file has an entry for each env.
    """

    options: dict[str, Any]
    algorithm: str | None = None
    env: str | None = None
    path: Path = Path()
    version: int = FORMAT_VERSION
    written_keys: dict[str, str] = dataclasses.field(default_factory=dict)
    entry: str | None = None


def read(path: str | os.PathLike[str]) -> Config:
    """Read a config file, or the config.yaml of a run directory."""
    file = Path(path, "config.yaml") if os.path.isdir(path) else Path(path)
    if file.suffix == ".py":
        raise CaffePGError(f"{file} is Python, and a config is never run. Write it as YAML")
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
    if version == 1:  # Version 1 lacks use_sde, and a preset must not switch it on for such a run.
        data.setdefault("use_sde", False)
    algorithm, env = data.pop("algorithm", None), data.pop("env", None)
    return Config(data, algorithm, env, path, version, written_keys)


class NewerFormat(CaffePGError):
    """A file is from a later release. The file is not damaged, so no fallback is tried."""


def dump(algorithm: str | None, env: str | None, settings: AgentSettings) -> str:
    """Return the text of a config file that holds every option."""
    header = {"format_version": FORMAT_VERSION, "algorithm": algorithm, "env": env}
    return yamltext.dump({**header, **options.values(settings)})


def is_own_file(name: str, value: Any) -> bool:
    """Return whether a value of the File option `name` is a path, not a shipped file's name."""
    kind = _SHIPPED_KINDS.get(name)
    return value is not None and not (kind and value in spec.shipped(kind))


def own_files(settings: AgentSettings) -> dict[str, Any]:
    """Return the options whose values are paths of the user's files."""
    declared = options.declared(type(settings))
    paths = {name: getattr(settings, name) for name in declared if _is_path(declared[name])}
    return {name: value for name, value in paths.items() if is_own_file(name, value)}


def start_of(config: Config | None, arguments: Mapping[str, Any]) -> str | None:
    """Return the option `start_from`, which decides the defaults of other options."""
    if "start_from" in arguments or config is None:
        given, base = arguments.get("start_from"), Path()
    else:
        given, base = config.options.get("start_from"), config.path.parent
    return converted(AgentSettings, {"start_from": given}, base)["start_from"]


def resolve(
    kind: type[S], preset: Mapping[str, Any], config: Config | None, arguments: Mapping[str, Any]
) -> S:
    """Return the checked settings of the class `kind`, merged from all four sources."""
    common = options.values(AgentSettings())
    defaults = {name: copy.deepcopy(x.default) for name, x in options.declared(kind).items()}
    own_defaults = {n: x for n, x in defaults.items() if n not in common or x != common[n]}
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
        if source.get("distribution"):  # This overrides use_sde from an earlier source.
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
    """Round `n_envs` up to whole groups, unless it was set with or after `group_size`."""
    size = settings.slots_per_group()
    deciding = [source for source in given if "n_envs" in source or "group_size" in source]
    if not deciding or "n_envs" not in deciding[-1]:
        settings.n_envs = size * math.ceil(settings.n_envs / size)
    if settings.n_envs % size:
        raise CaffePGError(f"n_envs ({settings.n_envs}) must be a multiple of group_size ({size})")


def _is_path(option: options.Option) -> bool:
    return option.kind in (kinds.FILE, kinds.PATH)


def converted(kind: type[S], given: Mapping[str, Any], base: Path = Path()) -> dict[str, Any]:
    """Convert and check each given option. Relative paths are taken to start from `base`."""
    declared, values = options.declared(kind), {}
    for name, value in given.items():
        if name not in declared:
            raise CaffePGError(sb3_names.unknown_option(name, declared))
        value = declared[name].convert(value)
        if _is_path(declared[name]) and is_own_file(name, value):
            path = str(base / os.path.expanduser(value))
            # A file in the working directory must not be taken for a shipped file of that name.
            if is_own_file(name, path):
                value = declared[name].convert(path)
        values[name] = value
    return values
