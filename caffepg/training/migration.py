"""The state in a checkpoint of an earlier format version, as today's version would have it."""

from __future__ import annotations

from typing import Any

import numpy as np

from caffepg.agent.model import Model
from caffepg.config.sources import Config


def upgraded(state: dict[str, Any], saved: Config) -> dict[str, Any]:
    return _from_version_1(state, saved) if saved.version == 1 else state


def _from_version_1(state: dict[str, Any], saved: Config) -> dict[str, Any]:
    """Version 1 had the seven shipped algorithms alone, with one state for all ranks."""
    own = state.pop("algorithm")
    if saved.algorithm == "ppo":
        own = {"target_critic": own.get("target_critic")}
    elif saved.algorithm == "grpo" and saved.options["reference"]:
        own = {"reference": {"$policy": own["reference"]}}
    elif saved.algorithm == "grpo":
        start = Model.from_files(own["reference"], "the reference policy")
        own = {"reference": {name: array.copy() for name, array in start.params.items()}}
    elif saved.algorithm == "c51":
        replay = {**own["replay"], "capacity": saved.options["buffer_size"]}
        if "next_legal" in replay["columns"]:  # C51 has no use for the masks before a step
            replay["columns"]["legal"] = np.ones_like(replay["columns"]["next_legal"])
        own = {"replay": {"$replay": replay}, "target": own["target"]}
    for rank in state["ranks"]:
        rank.update(algorithm=own, gradients=None)
        rank["collector"]["mid_episode"] = True  # a rollout of whole episodes does not ask
    return state
