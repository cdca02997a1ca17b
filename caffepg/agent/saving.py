"""A policy out of a run directory, and an agent's policy into one."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from caffepg.agent.components import Components
from caffepg.agent.model import Model
from caffepg.agent.policy import Policy
from caffepg.config import sources
from caffepg.config.settings import AgentSettings
from caffepg.envs.make import EnvFactory
from caffepg.errors import CaffePGError
from caffepg.runs import checkpoints, directory
from caffepg.runs.writer import check_unused, open_writer


def load(path: str | os.PathLike[str], best: bool = False) -> Policy:
    """The policy of a run's last checkpoint, or with `best` the one that evaluated highest."""
    checkpoint, saved = directory.open_run(directory.as_path(path))
    contents = checkpoint.under(directory.BEST) if best else checkpoint.files
    if not contents:
        raise CaffePGError(f"{path} has no best model yet; a run keeps one if eval_freq is set")
    model = Model.from_files(contents, str(checkpoint.path), checkpoint.source)
    return Policy(model, EnvFactory.of(saved.env, saved.options), saved.options["seed"])


def save(components: Components, given: str | os.PathLike[str]) -> None:
    path = directory.as_path(given)
    components.model.parameters.check_finite()
    if components.comm.rank == 0:
        state = {
            "steps": components.stats.steps,
            "rewards": components.collector.reward_statistics(),
        }
        write(path, components.policy, components.settings, state)
    components.comm.allgather(None, "saved")  # so that no rank loads it too early


def write(path: Path, policy: Policy, settings: AgentSettings, state: dict[str, Any]) -> None:
    """A run with one checkpoint, and with no algorithm that could resume it."""
    check_unused(path)
    with open_writer(path) as writer:
        writer.start()
        settings = directory.keep_sources(writer, settings, policy.model.graph)
        contents = {**policy.model.to_files(), **checkpoints.pack(state)}
        contents["config.yaml"] = sources.dump(None, policy.env_factory.id, settings).encode()
        writer.write("net.prototxt", contents["net.prototxt"])
        writer.save(state["steps"], contents)
