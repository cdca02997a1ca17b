"""Implements the option `weights`, which loads a caffemodel and the scaling that it relies on."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from caffepg import files, limits, migrate
from caffepg.agent.model import Model
from caffepg.config import config_file, options
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError
from caffepg.nn import initialization
from caffepg.runs import checkpoints


class Pretrained:
    """A caffemodel. If it is a run's, the files beside it tell the units of its net.

    Attributes:
        options: The options about scale that the weights were trained with.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._description: dict[str, Any] = {}
        self.options = options.switched_off(AgentSettings)
        self._was_squashed = False
        config = path.with_name("config.yaml")
        if path.name.endswith("model.caffemodel") and config.exists():
            trained_with = config_file.read(config).options
            self.options = {name: trained_with.get(name) or False for name in self.options}
            self._was_squashed = bool(trained_with.get("squash"))
        if self.options["normalize_obs"]:
            self._description = _description_of(path)

    def copy_into(self, model: Model) -> None:
        """Copy in the layers whose names match, and the statistics of the observations."""
        if self._was_squashed and not model.actions.squash and not model.actions.mask_width:
            raise CaffePGError(f"{self._path} was trained with squash, so set that option here too")
        initialization.load_weights(model.graph, model.params, self._path)
        if self._description:
            self._copy_normalizer(model)

    def _copy_normalizer(self, model: Model) -> None:
        statistics = self._description["normalizer"]
        if not model.normalizer:
            raise CaffePGError(
                f"{self._path} was trained on normalised observations, so it would act differently "
                "with normalize_obs off"
            )
        if model.normalizer.fits(statistics):  # Otherwise its first layers are not used either.
            model.normalizer.clip = self._description["clip_obs"]
            model.normalizer.has_fixed_epsilon = self._description["fixed_epsilon"]
            model.normalizer.restore(statistics)


def _description_of(path: Path) -> dict[str, Any]:
    """Return the model.json that belongs to the caffemodel of a run or of a checkpoint."""
    data = files.read_bytes(path, limits.MODEL_BYTES)
    folder = checkpoints.with_copy(path.with_name("checkpoints"), path.name, data) or path.parent
    try:
        text = (folder / path.name).with_suffix(".json").read_text()
        return migrate.model_description(json.loads(text))
    except (OSError, ValueError):
        raise CaffePGError(
            f"{path} was trained on normalised observations, and no checkpoint beside it has the "
            "statistics of those. Give the caffemodel inside its run directory"
        ) from None
