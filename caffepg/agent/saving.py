"""A policy out of a run directory, and an agent's policy into one."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from caffepg.agent.model import Model
from caffepg.agent.parts import Parts
from caffepg.agent.policy import Policy
from caffepg.config import sources
from caffepg.config.settings import AgentSettings
from caffepg.envs.make import Recipe
from caffepg.errors import CaffePGError
from caffepg.runs import checkpoints, directory
from caffepg.runs.owner import check_unused, owned


def load(path: str | os.PathLike[str], best: bool = False) -> Policy:
    """The policy of a run's last checkpoint, or with `best` the one that evaluated highest."""
    checkpoint, saved = directory.open_run(directory.as_path(path))
    contents = checkpoint.under(directory.BEST) if best else checkpoint.files
    if not contents:
        raise CaffePGError(f"{path} has no best model yet; a run keeps one if eval_freq is set")
    model = Model.from_files(contents, str(checkpoint.path), checkpoint.source)
    return Policy(model, Recipe.of(saved.env, saved.options), saved.options["seed"])


def save(parts: Parts, given: str | os.PathLike[str]) -> None:
    path = directory.as_path(given)
    parts.learner.check_finite()
    if parts.comm.rank == 0:
        state = {"steps": parts.tally.steps, "rewards": parts.collector.reward_statistics()}
        write(path, parts.policy, parts.settings, state)
    parts.comm.gather(None, "saved")  # so that no rank loads it too early


def write(path: Path, policy: Policy, settings: AgentSettings, state: dict[str, Any]) -> None:
    """A run with one checkpoint, and with no algorithm that could resume it."""
    check_unused(path)
    with owned(path) as owner:
        owner.start()
        settings = directory.keep_sources(owner, settings, policy.model.graph)
        contents = {**policy.model.to_files(), **checkpoints.pack(state)}
        contents["config.yaml"] = sources.dump(None, policy.recipe.id, settings).encode()
        owner.write("net.prototxt", contents["net.prototxt"])
        owner.save(state["steps"], contents)
