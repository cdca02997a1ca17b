"""Converts an algorithm's state to and from the plain data, arrays and bytes of a checkpoint.

JSON would turn a tuple into a list and a numeric key into text, and a resumed run would then
silently differ. So each such value is stored as {"$TAG": ...}, and a value of an unknown type is
refused.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, Callable, Sequence

import numpy as np

from caffepg import migrate
from caffepg.agent.model import Model
from caffepg.agent.policy import Policy
from caffepg.data.replay import ReplayBuffer
from caffepg.envs.source import EnvSource
from caffepg.errors import CaffePGError
from caffepg.nn.network import Network, RunContext

_PLAIN = (type(None), bool, int, float, str, bytes)


def flatten(value: Any) -> Any:
    """Return `value` in a form that `checkpoints.pack` can store."""
    try:
        return _flattened(value)
    except RecursionError:
        raise CaffePGError("state() holds something that contains itself") from None


def _flattened(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN or (kind is np.ndarray and not value.dtype.hasobject):
        return value
    if isinstance(value, np.generic):
        return {"$scalar": np.asarray(value)}
    if kind is list:
        return [_flattened(item) for item in value]
    if kind is tuple:
        return {"$tuple": _flattened(list(value))}
    if kind is collections.deque:
        return {"$deque": _flattened([list(value), value.maxlen])}
    if kind is dict:
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: _flattened(item) for key, item in value.items()}
        return {"$items": _flattened(list(value.items()))}
    if kind is np.random.Generator:
        return {"$generator": _flattened(value.bit_generator.state)}
    if kind is Policy:
        return {"$policy": value.model.to_files()}
    if kind is Network:
        return {"$network": _flattened(value.to_state())}
    if kind is ReplayBuffer:
        return {"$replay": value.state()}
    raise CaffePGError(
        f"state() holds a {kind.__name__}, which a checkpoint cannot keep: nothing is pickled. It "
        "keeps numbers, text, arrays, policies, networks, replay buffers and numpy generators, "
        "in dicts, lists, tuples and deques"
    )


@dataclasses.dataclass
class StateReader:
    """Inverts `flatten`, and attaches policies, networks and replay buffers to one agent.

    Attributes:
        seed: Seeds the sampling of a policy.
        run: What a network shares with the agent.
        replay_buffer: Makes an empty buffer, given its capacity, `renormalize` and whether it has
            the demonstrations.
        note_network: Is told of each network that an agent had made.
        ranks: The state of each rank that has saved the checkpoint.
    """

    seed: int
    run: RunContext
    replay_buffer: Callable[[int, bool, bool], ReplayBuffer]
    note_network: Callable[[Network], None]
    ranks: Sequence[Any]

    def _of_all_ranks(self, replay: Any) -> list[Any]:
        """Return the stored buffer that each rank has in the place of `replay`."""
        by_rank = [migrate.tagged([x["algorithm"], x["callbacks"]], "$replay") for x in self.ranks]
        index = next(i for own in by_rank for i, other in enumerate(own) if other is replay)
        return [own[index] if index < len(own) else replay for own in by_rank]

    def rebuild(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.rebuild(item) for item in value]
        if not isinstance(value, dict):
            return value
        tag = next(iter(value), "")
        if not tag.startswith("$"):
            return {key: self.rebuild(item) for key, item in value.items()}

        if tag == "$policy":
            model = Model.from_files(value[tag], "the algorithm's state")
            return Policy(model, EnvSource(), self.seed)
        if tag == "$replay":
            saved = value[tag]
            replay = self.replay_buffer(
                saved["capacity"], "renormalize" in saved, "has_demos" in saved
            )
            replay.restore(self._of_all_ranks(saved))
            return replay
        content = self.rebuild(value[tag])
        if tag == "$network":
            network = Network.from_state(content, self.run)
            if network.number is not None:
                self.note_network(network)
            return network
        if tag == "$generator":
            bits = getattr(np.random, content["bit_generator"])()
            bits.state = content
            return np.random.Generator(bits)
        if tag == "$deque":
            return collections.deque(*content)
        if tag == "$scalar":
            return content[()]
        return {"$tuple": tuple, "$items": dict}[tag](content)
