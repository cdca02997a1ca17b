"""Turns whatever an earlier release has stored into the current format.

Every reader passes its data through a function here, so no other code knows of earlier formats.
docs/reference/runs.md lists the versions, and tests/fixtures has examples of each.
"""

from __future__ import annotations

import json
from typing import Any, Mapping

import numpy as np

from caffepg.backend.params import read_caffemodel

Data = Any  # plain data, as JSON or a checkpoint holds it
_NORMALIZING = ("normalize_obs", "normalize_reward")  # Before study format 2, tune searched these.


class PickledEnv:
    """Receives the attributes of the env in a pickled policy of version 1."""


def config_options(
    options: Mapping[str, Any], version: int, algorithm: str | None
) -> dict[str, Any]:
    """Return the options of a config file, with the values that the missing ones had then."""
    earlier: dict[str, Any] = {}
    if version < 2:  # A preset must not switch this on.
        earlier.update(use_sde=False)
    if version < 4:
        earlier.update(rescale_actions=False, flatten_grids=False, action_masks=True)
    if version < 4 and algorithm == "qac":
        earlier.update(baseline="none", n_critic_updates=0)
    return {**earlier, **options}


def study_plan(given: Data, saved: Data) -> Data:
    """Return the plan that the arguments behind `given` had in the release that wrote `saved`."""
    if saved["format_version"] > 1:
        return given
    options = {**given["options"], **config_options({}, 3, given["algorithm"])}
    for name in _NORMALIZING:
        options[name] = options[name] or False
    if options.get("action_noise") == "normal" and not saved["options"].get("action_noise"):
        options["action_noise"] = None
    space = {name: x for name, x in saved["space"].items() if name not in _NORMALIZING}
    space = saved["space"] if space == given["space"] else given["space"]
    return {**given, "options": options, "space": space, "format_version": 1}


def model_description(saved: Data) -> Data:
    """Return the contents of a model.json with all of today's entries."""
    defaults = {
        "float_images": [],
        "indexed": [],
        "clip_obs": 10.0,
        "extra_outputs": [],
        "distributions": {},
        "float64_inputs": [],
        "fixed_epsilon": True,
        "reward_factor": 1.0,
        "action_map": None,
        "obeys_masks": True,
        "longest_episode": 0,
        "rescale_actions": False,
        "clips_log_std": saved["squash"] and saved["critic"] is None,  # SAC's actor is such a net.
    }
    return {**defaults, **saved}


def pickled_policy(state: Data) -> Data:
    """Return the state of a pickled `Policy`. Version 1 has no version number."""
    if "format_version" in state:
        return state
    env = vars(state["recipe"] if "recipe" in state else state["env_factory"])
    return {
        "format_version": 2,
        "model": state["model"],
        "rng": state["rng"],
        "env": env["id"],
        "env_kwargs": env["kwargs"],
        "wrappers": env["wrappers"],
        "frame_stack": env["frame_stack"],
    }


def checkpoint_state(
    state: Data,
    version: int,
    algorithm: str | None,
    env: str | None,
    options: Data,
    files: Mapping[str, Any],
) -> Data:
    """Return the state of a checkpoint in the current format.

    Args:
        state: The unpacked state.json, which this function may change.
        version: The format version in the checkpoint's config.yaml.
        algorithm: The algorithm that this file names.
        env: The env id that this file names.
        options: The options in this file.
        files: The checkpoint's files.
    """
    if "ranks" not in state:  # An agent or an import has written this run, which cannot resume.
        return {"rewards": None, **state}
    if version == 1:
        _from_version_1(state, algorithm, options)
    best_score = state["best_score"]
    state.setdefault("best_rank", None if best_score is None else [best_score, best_score])
    state.setdefault("recent_figures", [])
    state.setdefault("counts_games", False)
    state.setdefault("scored_on", options.get("eval_env") or env)
    state.setdefault("best_step", None)
    float_images = model_description(json.loads(files["model.json"]))["float_images"]
    for number, rank in enumerate(state["ranks"]):
        _complete_rank(rank, options["seed"] + number)
        for replay in tagged(rank["algorithm"], "$replay") if version < 3 else ():
            _replay_from_version_2(replay, float_images)
        for replay in tagged([rank["algorithm"], rank["callbacks"]], "$replay"):
            replay.setdefault("is_compact", False)
        for network in tagged(rank["algorithm"], "$network"):
            network.setdefault("number", None)
    return state


def tagged(state: Data, tag: str) -> list[Data]:
    """Return each value in a checkpoint's state that is stored as {tag: value}."""
    if isinstance(state, dict) and tag in state:
        return [state[tag]]
    if not isinstance(state, (dict, list)):
        return []
    items = state.values() if isinstance(state, dict) else state
    return [found for item in items for found in tagged(item, tag)]


def _from_version_1(state: Data, algorithm: str | None, options: Data) -> None:
    """Version 1 knew only seven shipped algorithms, and kept one algorithm state for all ranks."""
    own = state.pop("algorithm")
    if algorithm == "ppo":
        own = {"target_critic": own.get("target_critic")}
    elif algorithm == "grpo" and options["reference"]:
        own = {"reference": {"$policy": own["reference"]}}
    elif algorithm == "grpo":
        caffemodel = own["reference"]["model.caffemodel"]
        own = {"reference": read_caffemodel(caffemodel, "the reference policy")}
    elif algorithm == "c51":
        replay = {**own["replay"], "capacity": options["buffer_size"]}
        if "next_legal" in replay["columns"]:  # Version 1 kept only the masks after a step.
            replay["columns"]["legal"] = np.ones_like(replay["columns"]["next_legal"])
        own = {"replay": {"$replay": replay}, "target": own["target"]}
    for rank in state["ranks"]:
        rank["algorithm"] = own
        rank["gradients"] = None
        rank["collector"]["mid_episode"] = True  # A rollout of whole episodes ignores this key.


def _complete_rank(rank: Data, policy_seed: int) -> None:
    """Add the entries that an earlier release did not have, with the values of a new run."""
    rank.setdefault("policy_rng", np.random.default_rng(policy_seed).bit_generator.state)
    rank.setdefault("networks_made", 0)
    rank.setdefault("global_random", None)
    rank.setdefault("changed_options", {})
    for name in ("unrecorded", "callbacks", "env_changes"):
        rank.setdefault(name, [])
    for change in rank["env_changes"]:
        if "is_set" not in change:
            change["is_set"] = change["data"][0] is not None
    collector = rank["collector"]
    collector.setdefault("is_replayable", True)
    collector["episodes"].setdefault("traces", [None] * len(collector["episodes"]["started"]))
    collector.setdefault("memory", [])
    collector.setdefault("started_at", 0)
    collector.setdefault("action_noise", 0.0)


def _replay_from_version_2(replay: Data, float_images: list[str]) -> None:
    """Up to version 2, a replay buffer had whole images, and did not link a step to the next."""
    if "frames" in replay:  # The ranks of version 1 share one buffer.
        return
    replay.update(frames={}, unfinished=[], clock=-1)
    columns = replay["columns"] = {n: x[:] for n, x in replay["columns"].items() if x is not None}
    if not columns:
        return
    columns["rewards"] = columns["rewards"].astype(np.float32)
    columns["following"] = np.full(len(columns["rewards"]), -1)
    for name in [key[len("obs/") :] for key in columns if key.startswith("obs/")]:
        if columns[f"obs/{name}"].dtype == np.uint8 or name in float_images:
            pairs = np.stack([columns.pop(f"obs/{name}"), columns.pop(f"next_obs/{name}")], 1)
            channels = pairs.reshape(-1, *pairs.shape[3:])
            distinct, indices = np.unique(channels, axis=0, return_inverse=True)
            indices = indices.reshape(pairs.shape[:3])
            replay["frames"][name] = {"channels": distinct, "indices": indices}
