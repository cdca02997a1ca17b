"""Loads a policy from a run directory, and saves an agent's policy as a run directory."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from caffepg import trust
from caffepg.agent.action_values import ActionValues
from caffepg.agent.model import Model
from caffepg.agent.policy import Policy
from caffepg.config import config_file
from caffepg.config.settings import AgentSettings
from caffepg.envs.source import EnvSource
from caffepg.errors import CaffePGError
from caffepg.runs import checkpoints, directory


def load(path: str | os.PathLike[str], best: bool = False, *, trust_code: bool = False) -> Policy:
    """Load the policy of a run from its newest intact checkpoint.

    Args:
        path: The run directory.
        best: Whether to load the model with the best evaluation score, instead of the last model.
        trust_code: Whether to run the Python files inside the run's folder, such as its Python
            layers. Otherwise such a file runs only if it equals your own module of that name.

    Returns:
        The policy, with its observation normaliser.

    Raises:
        CaffePGError: `path` is not a run or has no intact checkpoint, or `best` is set and the run
            has never been evaluated, or the run needs code that is not trusted.
    """
    with trust.trusting(trust_code):
        checkpoint, saved = directory.open_run(path)
        contents = checkpoint.under(directory.BEST) if best else checkpoint.files
        if not contents:
            raise CaffePGError(f"{path} has no best model yet; a run keeps one if eval_freq is set")
        model = Model.from_files(contents, str(checkpoint.path), checkpoint.source)
    policy = Policy(model, EnvSource(saved.env).with_options(saved.options), saved.options["seed"])
    if model.is_squashed and not (best or model.outputs.critic):
        policy.action_values = ActionValues.in_state(directory.state_of(checkpoint, saved))
    return policy


def write(
    path: Path,
    policy: Policy,
    settings: AgentSettings,
    state: dict[str, Any],
    algorithm: str | None = None,
) -> None:
    """Write a run that has one checkpoint and cannot be resumed. `algorithm` is for a fine-tune."""
    directory.check_unused(path)
    with directory.open_writer(path) as writer:
        writer.start()
        settings = directory.keep_sources(writer, settings, policy.model.graph)
        contents = {**policy.model.to_files(), **checkpoints.pack(state)}
        contents["config.yaml"] = config_file.dump(
            algorithm, policy.env_source.id, settings
        ).encode()
        writer.write("net.prototxt", contents["net.prototxt"])
        writer.save(state["steps"], contents)
