"""The three files of a stored model: net.prototxt, model.caffemodel and model.json."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from caffepg import distributions, migrate
from caffepg.backend.params import Params, load_caffemodel, to_caffemodel
from caffepg.backend.prototxt import python_layers, spec
from caffepg.backend.prototxt.graph import Graph
from caffepg.envs.action_map import ActionMap
from caffepg.envs.normalizers import ObservationNormalizer
from caffepg.nn.outputs import Outputs
from caffepg.spaces import structure
from caffepg.spaces.compatibility import is_rescaled
from caffepg.spaces.observations import Observations

# These attributes of a model are stored as they are.
OF_THE_ENV = ("reward_factor", "action_map", "obeys_masks", "longest_episode", "env_space")


class StoredModel(NamedTuple):
    """All that the files hold besides the parameters."""

    graph: Graph
    observations: Observations
    outputs: Outputs
    normalizer: ObservationNormalizer | None
    of_the_env: dict[str, Any]
    fast: bool


def write(model: StoredModel, params: Params) -> dict[str, bytes]:
    observations = model.observations
    actions = model.outputs.distribution.actions
    description = {
        "observation_space": structure.describe(observations.space),
        "inputs": list(observations.shapes),
        "per_key": observations.per_key,
        "float_images": observations.float_images,
        "indexed": list(observations.indices),
        "float64_inputs": observations.float64_inputs,
        "normalizer": model.normalizer and model.normalizer.state(),
        "clip_obs": model.normalizer and model.normalizer.clip,
        "fixed_epsilon": model.normalizer and model.normalizer.has_fixed_epsilon,
        **model.of_the_env,
        "env_space": model.of_the_env["env_space"]
        and structure.describe(model.of_the_env["env_space"]),
        "action_space": structure.describe(actions.space),
        "squash": actions.squash,
        "rescale_actions": is_rescaled(actions),
        "clips_log_std": model.outputs.distribution.clips_log_std,
        **model.outputs.describe(),
        "fast": model.fast,
    }
    graph = python_layers.as_written(model.graph)
    return {
        "net.prototxt": graph.text().encode(),
        "model.caffemodel": to_caffemodel(graph, params),
        "model.json": json.dumps(description, indent=1).encode(),
    }


def read(files: Mapping[str, bytes], origin: str, source: Path | None) -> StoredModel:
    """Invert `write`. `source` is the folder with the modules of any Python layers."""
    saved = migrate.model_description(json.loads(files["model.json"]))
    graph = spec.parse_net(files["net.prototxt"].decode(), f"{origin}/net.prototxt")
    if source:
        python_layers.take_modules_from(source, graph)
    observations = Observations(
        space=structure.rebuild(saved["observation_space"]),
        shapes={name: graph.inputs[name][1:] for name in saved["inputs"]},
        per_key=saved["per_key"],
        float_images=saved["float_images"],
        indexed=saved["indexed"],
        float64_inputs=saved["float64_inputs"],
    )
    distribution = distributions.for_space(
        space=structure.rebuild(saved["action_space"]),
        names=saved["distributions"],
        squash=saved["squash"],
        rescale=saved["rescale_actions"],
        clips_log_std=saved["clips_log_std"],
    )
    outputs = Outputs.from_description(saved, distribution).wired(graph, observations)
    normalizer = None
    if saved["normalizer"] is not None:
        normalizer = ObservationNormalizer(observations, saved["clip_obs"], saved["fixed_epsilon"])
        normalizer.restore(saved["normalizer"])
    saved["env_space"] = saved.get("env_space") and structure.rebuild(saved["env_space"])
    of_the_env = {name: saved[name] for name in OF_THE_ENV}
    of_the_env["action_map"] = saved["action_map"] and ActionMap(*saved["action_map"])
    return StoredModel(graph, observations, outputs, normalizer, of_the_env, saved["fast"])


def read_params(files: Mapping[str, bytes], origin: str, graph: Graph, params: Params) -> None:
    """Copy the stored parameters into `params`."""
    load_caffemodel(graph, params, files["model.caffemodel"], origin)
