"""Converts an algorithm's state to and from the plain data, arrays and bytes of a checkpoint.

JSON would turn a tuple into a list and a numeric key into text, and a resumed run would then
silently differ. So each such value is stored as {"$TAG": ...}, and a value of an unknown type is
refused.
"""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from caffepg.agent.components import Components
from caffepg.agent.model import Model
from caffepg.agent.policy import Policy
from caffepg.config.sources import Config
from caffepg.data.replay import ReplayBuffer
from caffepg.envs.make import EnvFactory
from caffepg.errors import CaffePGError
from caffepg.nn.network import Network

_PLAIN = (type(None), bool, int, float, str, bytes)


def flatten(value: Any) -> Any:
    """Return `value` in a form that `checkpoints.pack` can store."""
    kind = type(value)
    if kind in _PLAIN or (kind is np.ndarray and not value.dtype.hasobject):
        return value
    if isinstance(value, np.generic):
        return {"$scalar": np.asarray(value)}
    if kind is list:
        return [flatten(item) for item in value]
    if kind is tuple:
        return {"$tuple": flatten(list(value))}
    if kind is collections.deque:
        return {"$deque": flatten([list(value), value.maxlen])}
    if kind is dict:
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: flatten(item) for key, item in value.items()}
        return {"$items": flatten(list(value.items()))}
    if kind is np.random.Generator:
        return {"$generator": flatten(value.bit_generator.state)}
    if kind is Policy:
        return {"$policy": value.model.to_files()}
    if kind is Network:
        return {"$network": flatten(value.to_state())}
    if kind is ReplayBuffer:
        return {"$replay": value.state()}
    raise CaffePGError(
        f"state() holds a {kind.__name__}, which a checkpoint cannot keep: nothing is pickled. It "
        "keeps numbers, text, arrays, policies, networks, replay buffers and numpy generators, "
        "in dicts, lists, tuples and deques"
    )


def rebuild(value: Any, components: Components) -> Any:
    """Invert `flatten`. Policies, networks and replay buffers are attached to `components`."""
    if isinstance(value, list):
        return [rebuild(item, components) for item in value]
    if not isinstance(value, dict):
        return value
    tag = next(iter(value), "")
    if not tag.startswith("$"):
        return {key: rebuild(item, components) for key, item in value.items()}

    if tag == "$policy":
        model = Model.from_files(value[tag], "the algorithm's state")
        return Policy(model, EnvFactory(), components.settings.seed)
    if tag == "$replay":
        replay = components.replay_buffer(value[tag]["capacity"], "renormalize" in value[tag])
        replay.restore(value[tag])
        return replay
    content = rebuild(value[tag], components)
    if tag == "$network":
        return Network.from_state(content, components.run_context)
    if tag == "$generator":
        bits = getattr(np.random, content["bit_generator"])()
        bits.state = content
        return np.random.Generator(bits)
    if tag == "$deque":
        return collections.deque(*content)
    if tag == "$scalar":
        return content[()]
    return {"$tuple": tuple, "$items": dict}[tag](content)


def upgraded(state: dict[str, Any], saved: Config) -> dict[str, Any]:
    """Convert the state of a checkpoint from an earlier format version to the current version.

    Version 1 knew only seven shipped algorithms, and kept one algorithm state for all ranks.
    """
    if saved.version != 1:
        return state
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
        if "next_legal" in replay["columns"]:  # Version 1 kept only the masks after a step.
            replay["columns"]["legal"] = np.ones_like(replay["columns"]["next_legal"])
        own = {"replay": {"$replay": replay}, "target": own["target"]}
    for rank in state["ranks"]:
        rank.update(algorithm=own, gradients=None)
        rank["collector"]["mid_episode"] = True  # A rollout of whole episodes ignores this key.
    return state
