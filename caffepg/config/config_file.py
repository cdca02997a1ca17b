"""Reads and writes config files."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

from caffepg import files, migrate
from caffepg.config import options, yamltext
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError, log

FORMAT_VERSION = 4  # of config files, run directories and checkpoints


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
        allows_preset: Whether a preset may set the options that the file leaves out.
        is_saved: Whether caffepg has written the file, which then has every option.
        is_zoo: Whether the file is one of RL Baselines3 Zoo.
    """

    options: dict[str, Any]
    algorithm: str | None = None
    env: str | None = None
    path: Path = Path()
    version: int = FORMAT_VERSION
    written_keys: dict[str, str] = dataclasses.field(default_factory=dict)
    entry: str | None = None
    allows_preset: bool = True
    is_saved: bool = False
    is_zoo: bool = False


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
    is_saved = "format_version" in data
    version = data.pop("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise NewerFormat(
            f"{path} has format version {version!r}, and this caffepg reads versions up to "
            f"{FORMAT_VERSION}; upgrade caffepg"
        )
    algorithm = data.pop("algorithm", None)
    env = data.pop("env", None)
    allows_preset = data.pop("preset", True) is not False
    data = migrate.config_options(data, version, algorithm)
    return Config(
        data,
        algorithm,
        env,
        path,
        version,
        written_keys,
        allows_preset=allows_preset,
        is_saved=is_saved,
    )


class NewerFormat(CaffePGError):
    """A file is from a later release. The file is not damaged, so no fallback is tried."""


def dump(algorithm: str | None, env: str | None, settings: AgentSettings) -> str:
    """Return the text of a config file that holds every option."""
    header = {"format_version": FORMAT_VERSION, "algorithm": algorithm, "env": env}
    return yamltext.dump({**header, **options.values(settings)})
