"""Chooses the options about scale that the user has left open.

Each choice is made before the first step. Those about observations, rewards and actions follow from
the spaces and the net, and not from the size of the env's numbers.
"""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import numpy as np
from gymnasium import spaces

from caffepg.backend.prototxt.embeddings import KEEP_VALUES
from caffepg.backend.prototxt.graph import Graph
from caffepg.comm import Comm
from caffepg.config.settings import AgentSettings
from caffepg.distributions.gaussian import Gaussian
from caffepg.distributions.greedy import GreedyAtoms
from caffepg.envs.vec_env import VecEnv
from caffepg.nn import architecture, net_file
from caffepg.nn.outputs import Outputs
from caffepg.spaces import batches, structure
from caffepg.spaces.actions import BoxActions, RescaledActions
from caffepg.spaces.observations import Observations

HIGHEST_CODE = 31  # A picture has some pixels that are brighter than this.


def flattens_grids(settings: AgentSettings, vec_env: VecEnv, comm: Comm) -> bool:
    """Return whether the env's small arrays of bytes hold codes, judging by a reset."""
    space = vec_env.observation_space
    is_ours = net_file.is_shipped(settings.net) and net_file.is_shipped(settings.critic_net)
    if not is_ours or settings.net in architecture.CNNS or settings.features_extractor:
        return False
    if not has_grid(space):
        return False
    obs, _ = vec_env.start([settings.seed] * vec_env.size)  # All slots and ranks then agree.
    highest = max(np.max(grids) for grids in _grids(space, obs))
    return bool(max(comm.allgather(highest, "grids")) <= HIGHEST_CODE)


def has_grid(space: Any) -> bool:
    if isinstance(space, structure.NESTED):
        return any(has_grid(child) for _, child in structure.children(space))
    return architecture.is_grid(space)


def _grids(space: Any, batch: Any) -> Iterator[Any]:
    if isinstance(space, structure.NESTED):
        for key, child in structure.children(space):
            yield from _grids(child, batches.column(batch, key))
    elif architecture.is_grid(space):
        yield batch


def normalizes_obs(graph: Graph, observations: Observations) -> bool:
    """Return whether a Box of numbers reaches the net's weights as the env gives it.

    A net that scales such an input itself was written for the env's own units.
    """
    left_alone = {*observations.images, *observations.indices}
    blobs = {
        name
        for name, space in observations.spaces.items()
        if name not in left_alone
        and any(isinstance(leaf, spaces.Box) for leaf in structure.leaves(space))
    }
    if not blobs:
        return False
    for layer in graph.layers:
        if blobs.isdisjoint(layer.bottom):
            continue
        if layer.type in KEEP_VALUES:
            blobs.update(layer.top)
        elif layer.type in ("Power", "Scale", "Bias", "BatchNorm", "Log", "Python"):
            return False
        else:
            blobs.difference_update(layer.top)
    return True


def rescales_actions(graph: Graph, outputs: Outputs) -> bool:
    """Return whether the net's Gaussian means start near 0, where the env's actions may not lie."""
    leaves = [leaf for leaf in outputs.distribution.leaves if isinstance(leaf, Gaussian)]
    leaves = [x for x in leaves if type(x.actions) is BoxActions and not x.actions.squash]
    has_effect = any(not RescaledActions(x.actions.space).is_identity for x in leaves)
    makers = [graph.producer(leaf.mean, skipped=KEEP_VALUES) for leaf in leaves]
    return has_effect and all(layer.type in ("InnerProduct", "TanH") for layer in makers)


def reward_normalization(settings: AgentSettings, outputs: Outputs) -> bool | str:
    """Return the value of `normalize_reward` that suits the algorithm."""
    if settings.reward_scale != 1 or settings.clip_reward or settings.part_rewards:
        return False  # The user has chosen the units of the rewards.
    if isinstance(outputs.distribution, GreedyAtoms) and not hasattr(settings, "v_min"):
        return False  # The user's own support is in the env's units.
    return settings.suited_reward_normalization()


def described(chosen: Mapping[str, Any]) -> str:
    """Return the choices that have an effect, in one line. It is empty if none has any."""
    words = {
        "flatten_grids": "takes the small arrays of bytes for codes",
        "normalize_obs": "normalises the observations",
        "normalize_reward": "scales the rewards",
        "rescale_actions": "maps [-1, 1] onto the action bounds",
    }
    return ", ".join(
        f"{text} ({name}={str(chosen[name]).lower()})"
        for name, text in words.items()
        if chosen.get(name)
    )
