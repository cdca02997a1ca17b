"""Implements the option `weights`, which loads a caffemodel and the scaling that it relies on."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any, Collection

from caffepg import files, limits, migrate
from caffepg.agent.model import Model
from caffepg.config import config_file, options
from caffepg.config.resolve import S
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError
from caffepg.nn import initialization
from caffepg.runs import checkpoints
from caffepg.runs.directory import WEIGHTS_SCALING

FORMAT_VERSION = 1  # of the file WEIGHTS_SCALING


class Pretrained:
    """A caffemodel. If it is a run's, that run tells the units of its net.

    Attributes:
        scaling: The options and the statistics that the weights were trained with, as plain data.
            It is None for a caffemodel from elsewhere, which takes the env's own numbers.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.scaling: dict[str, Any] | None = None
        beside = path.parent.parent / WEIGHTS_SCALING
        try:
            if path.name.endswith("model.caffemodel") and path.with_name("config.yaml").exists():
                self.scaling = _scaling_in_run(path)
            elif beside == path.with_suffix(".json") and beside.exists():
                self.scaling = json.loads(beside.read_bytes())
        except (OSError, ValueError, KeyError) as error:
            raise CaffePGError(
                f"{path} is from a run, and its scaling cannot be read ({error}). Give the "
                "caffemodel inside its intact run directory"
            ) from None

    def applied_to(self, settings: S, given: Collection[str]) -> S:
        """Return settings with the scaling of the weights. Refuse any other that is `given`."""
        if self.scaling is None:
            off = options.switched_off(AgentSettings)
            left_open: dict[str, Any] = {x: False for x in off if getattr(settings, x) is None}
            return dataclasses.replace(settings, **left_open)
        taken = dict(self.scaling["options"])
        if "normalize_reward" in given:  # This changes what is learnt, and not how the net acts.
            del taken["normalize_reward"]
        if settings.squash and "squash" not in given:  # The algorithm needs it.
            taken.update(squash=True, rescale_actions=False)
        for name in taken.keys() & given:
            if getattr(settings, name) not in (None, taken[name]):
                raise CaffePGError(
                    f"{self._path} was trained with {name}={taken[name]}, so it would act "
                    "differently here. Leave that option out, or copy the file out of its run"
                )
        return dataclasses.replace(settings, **taken)

    def copy_into(self, model: Model) -> None:
        """Copy in the layers whose names match, and the statistics of the observations."""
        initialization.load_weights(model.graph, model.params, self._path)
        saved = self.scaling or {}
        # If the statistics do not fit, the first layers of the caffemodel are not used either.
        if (
            model.normalizer
            and saved.get("normalizer")
            and model.normalizer.fits(saved["normalizer"])
        ):
            model.normalizer.clip = saved["clip_obs"]
            model.normalizer.has_fixed_epsilon = saved["fixed_epsilon"]
            model.normalizer.restore(saved["normalizer"])

    def reward_statistics(self, normalize_reward: bool | str) -> dict[str, Any] | None:
        """Return the state of the run's reward normaliser, if it is of the same kind."""
        if self.scaling and self.scaling["options"]["normalize_reward"] == normalize_reward:
            return self.scaling["rewards"]
        return None


def _scaling_in_run(path: Path) -> dict[str, Any]:
    """Read the scaling of the caffemodel of a run or of a checkpoint."""
    trained_with = config_file.read(path.with_name("config.yaml")).options
    names = [*options.switched_off(AgentSettings), "squash"]
    used = {name: trained_with.get(name) or False for name in names}
    scaling = {"format_version": FORMAT_VERSION, "options": used, "normalizer": {}, "rewards": None}
    if not (used["normalize_obs"] or used["normalize_reward"]):
        return scaling
    data = files.read_bytes(path, limits.MODEL_BYTES)
    folder = checkpoints.with_copy(path.with_name("checkpoints"), path.name, data) or path.parent
    description = json.loads((folder / path.name).with_suffix(".json").read_bytes())
    description = migrate.model_description(description)
    state = json.loads((folder / "state.json").read_bytes())
    return {
        **scaling,
        **{name: description[name] for name in ("normalizer", "clip_obs", "fixed_epsilon")},
        "rewards": (state["ranks"][0]["collector"] if "ranks" in state else state).get("rewards"),
    }
