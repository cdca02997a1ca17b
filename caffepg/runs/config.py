"""Settings from four sources, the later winning: defaults, preset, config file, arguments."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import os
from pathlib import Path
from typing import Any, Mapping, TypeVar

from caffepg import files, options, yamltext
from caffepg.backend import spec
from caffepg.errors import CaffePGError, log, unknown
from caffepg.settings import Settings

FORMAT_VERSION = 1  # of config files, run directories and checkpoints

S = TypeVar("S", bound=Settings)
_SHIPPED_KINDS = {"net": "nets", "critic_net": "nets", "solver": "solvers"}
# A user's own file speaks for these options, unless they are set beside it or after it.
_FILE_DECIDES = {
    "solver": ("learning_rate", "max_grad_norm"),
    "net": ("log_std_init", "ortho_init"),
}


@dataclasses.dataclass
class Config:
    """A config file. Only `options` need be there."""

    options: dict[str, Any]
    algorithm: str | None = None
    env: str | None = None
    path: Path = Path()


def read(path: str | os.PathLike[str]) -> Config:
    file = Path(path, "config.yaml") if os.path.isdir(path) else Path(path)
    return parse(files.read_text(file), file)


def parse(text: str, path: Path) -> Config:
    data = yamltext.parse(text, str(path))
    if not isinstance(data, (dict, type(None))):
        raise CaffePGError(f"{path} must hold lines of the form `option: value`")
    if data is None:
        log.warning("%s is empty, so it sets nothing", path)
    data = {str(key).replace("-", "_"): value for key, value in (data or {}).items()}
    version = data.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version!r}, and this caffepg reads version "
            f"{FORMAT_VERSION}; upgrade caffepg"
        )
    algorithm, env = data.pop("algorithm", None), data.pop("env", None)
    return Config(data, algorithm, env, path)


class NewerFormat(CaffePGError):
    """Not damage, so nothing falls back from it."""


def dump(algorithm: str, env: str | None, settings: Settings) -> str:
    header = {"format_version": FORMAT_VERSION, "algorithm": algorithm, "env": env}
    return yamltext.dump({**header, **vars(settings)})


def is_own_file(name: str, value: Any) -> bool:
    """Whether the File option `name` holds a path, and not the name of a shipped file."""
    kind = _SHIPPED_KINDS.get(name)
    return value is not None and not (kind and value in spec.shipped(kind))


def resolve(
    kind: type[S], preset: Mapping[str, Any], config: Config | None, arguments: Mapping[str, Any]
) -> S:
    layers = [_converted(kind, preset), {}, _converted(kind, arguments)]
    if config:
        try:
            layers[1] = _converted(kind, config.options, config.path.parent)
        except CaffePGError as error:
            raise CaffePGError(f"{config.path}: {error}") from None
    values: dict[str, Any] = {}
    for layer in layers:
        for name, decided in _FILE_DECIDES.items():
            if is_own_file(name, layer.get(name)):
                values.update({key: None for key in decided if hasattr(kind, key)})
        values.update(layer)
        if "group_size" in layer and "n_envs" not in layer:  # round the slots up to whole groups
            slots = values.get("n_envs", kind.n_envs)
            values["n_envs"] = slots + -slots % layer["group_size"]
    settings = kind(**values)
    settings.check()
    return settings


def _converted(kind: type[S], given: Mapping[str, Any], base: Path = Path()) -> dict[str, Any]:
    declared, values = options.declared(kind), {}
    for name, value in given.items():
        if name not in declared:
            raise CaffePGError(unknown("option", name, declared))
        values[name] = value = declared[name].convert(value)
        if declared[name].kind == "File" and is_own_file(name, value):
            path = base / os.path.expanduser(value)
            # A file in the working directory must not turn into the shipped one of its name.
            values[name] = str(path) if is_own_file(name, str(path)) else value
    return values


def preset(algorithm: str, env: str | None) -> dict[str, Any]:
    """The tuned options for an env id. Keys in the preset files may be patterns."""
    for pattern, values in _presets(algorithm).items():
        if env and fnmatch.fnmatchcase(env.split(":")[-1], pattern):
            return dict(values)
    return {}


@functools.lru_cache(maxsize=None)
def _presets(algorithm: str) -> dict[str, Any]:
    path = Path(__file__).with_name("presets") / f"{algorithm}.yaml"
    return yamltext.parse(files.read_text(path), str(path))
