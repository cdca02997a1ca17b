"""Compares Caffe's gradients and updates with the stored ones of PyTorch and Stable-Baselines3.

Each case goes through the algorithm's own `update`.
"""

from __future__ import annotations

import functools
import itertools
import json
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np

from caffepg.config.options import switched_off
from caffepg.config.settings import AgentSettings
from caffepg.data.rollout import ACTIONS, REWARDS, Rollout, RolloutBuffer, gathered
from caffepg.data.samples import Codecs
from caffepg.envs.slots import EpisodeEnds
from caffepg.training.opening import in_memory
from caffepg.training.trainer import Trainer
from tests.parity import off_policy_replay
from tests.parity.off_policy_replay import Arrays, relative_error, under

_FOLDER = Path(__file__).resolve().parent
_CRITIC_LAYERS = ("vf", "value")


@functools.lru_cache(maxsize=None)
def cases() -> dict[str, Arrays]:
    found: dict[str, Arrays] = {}
    for file in ("reference.npz", "whole_updates.npz"):
        for key, array in np.load(_FOLDER / file).items():
            found.setdefault(key.split(":")[0], {})[key.split(":")[1]] = array
    return found


class _Spaces(gym.Env):
    """Gives a case's spaces. Its transitions are stored, so this is never stepped."""

    def __init__(self, case: Arrays) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, case["obs"].shape[2:])
        if case["actions"].ndim == 3:
            self.action_space = gym.spaces.Box(-1, 1, case["actions"].shape[2:])
        else:
            self.action_space = gym.spaces.Discrete(len(case["before/logits.1"]))

    def reset(self, **_: Any) -> Any:
        return np.zeros(self.observation_space.shape or ()), {}


def _rollout(codecs: Codecs, case: Arrays) -> Rollout:
    buffer = RolloutBuffer(*case["real"].shape[::-1])
    for t, obs in enumerate(case["obs"]):
        over = np.flatnonzero(case["terminated"][t] | case["truncated"][t]).tolist()
        final = {"obs": case["next_obs"][t][over]}
        ends = (
            EpisodeEnds(over, case["terminated"][t][over].tolist(), final, None) if over else None
        )
        idle = np.flatnonzero(~case["real"][t]).tolist()
        actions = case["actions"][t].reshape(len(obs), -1)
        buffer.add({"obs": obs, ACTIONS: actions, REWARDS: case["rewards"][t]}, idle, ends)
    layout = buffer.layout()
    latest = {"obs": case["next_obs"][-1]}
    fields = gathered(buffer.columns, layout, buffer.final_observations(), latest, None, codecs)
    return Rollout(codecs, **fields, pieces=layout.pieces)


def _start_as(trainer: Trainer, case: Arrays) -> None:
    """Give the update the weights, the rollout and the random choices that PyTorch had."""
    agent, model = trainer.agent, trainer.agent.model
    rollout, real = _rollout(model.codecs, case), case["real"].T
    vars(agent)["collect"] = mock.Mock(return_value=rollout)

    shuffles = mock.Mock(side_effect=itertools.cycle(case.get("orders", [])))
    trainer.agent._rng = mock.Mock(permutation=shuffles)
    # An algorithm's reference policy or target net is a copy of the weights that it begins with.
    others = under(case, "other/")
    model.parameters.assign({name: others[name] for name in model.params if name in others})
    trainer.begin()
    if "replay" in vars(trainer.algorithm):
        vars(trainer.algorithm)["replay"]._drawn = lambda storage, _: np.arange(len(storage))
    model.parameters.assign({name: case[f"before/{name}"] for name in model.params})

    if "old_log_probs" in case:
        old, computed = case["old_log_probs"].T[real], agent.log_probs
        vars(agent)["log_probs"] = lambda r, under=None: computed(r, under=under) if under else old
    if "next_actions" in case:
        last_rows = rollout.starts + rollout.lengths - 1
        drawn = case["next_actions"].T[real][last_rows][np.argsort(rollout.next_row[last_rows])]
        vars(model)["noise"] = mock.Mock(return_value=iter([None]))
        vars(model)["act"] = mock.Mock(return_value=(drawn[:, None], []))


def error(name: str, **options: Any) -> float:
    """Return the largest of a case's `errors`."""
    return float(np.max([*errors(name, **options).values()]))


def errors(name: str, **options: Any) -> dict[str, float]:
    """Return |ours − theirs| / |theirs| of the gradient, or of each net's change."""
    case, algorithm = cases()[name], name.split()[0]
    gradient, before = under(case, "gradient/"), under(case, "before/")
    options = {**switched_off(AgentSettings), **json.loads(str(case["options"])), **options}
    if algorithm == "qac":  # The reference is the plain method.
        options.update(baseline="none", n_critic_updates=0)
    if "positions" in case:
        return off_policy_replay.errors(algorithm, case, options)
    if gradient:
        options["batch_size"] = case["real"].size
    options.update(net=_FOLDER / "small.prototxt", ortho_init=True, n_envs=4)
    with in_memory(algorithm, lambda: _Spaces(case), **options) as trainer:
        _start_as(trainer, case)
        agent = trainer.agent
        if gradient:
            vars(agent)["step"] = mock.Mock()
            trainer.algorithm.update(agent)
            ours, theirs = agent.gradients(), gradient
        else:
            trainer.algorithm.update(agent)
            ours = {key: after - before[key] for key, after in agent.policy.params().items()}
            theirs = {key: after - before[key] for key, after in under(case, "after/").items()}
    if algorithm != "trpo":
        return {"the gradient" if gradient else "a whole update": relative_error(ours, theirs)}

    def part(arrays: Arrays, of_critic: bool) -> Arrays:
        return {k: x for k, x in arrays.items() if k.startswith(_CRITIC_LAYERS) == of_critic}

    parts = {"the policy's step": False, "the critic's update": True}
    return {what: relative_error(part(ours, x), part(theirs, x)) for what, x in parts.items()}
