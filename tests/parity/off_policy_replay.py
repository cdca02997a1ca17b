"""Repeats the off-policy updates that off_policy_updates.py has recorded."""

from __future__ import annotations

import itertools
from typing import Any, Dict
from unittest import mock

import gymnasium as gym
import numpy as np

from caffepg.training.opening import in_memory
from caffepg.training.trainer import Trainer

Arrays = Dict[str, np.ndarray]


def under(arrays: Arrays, prefix: str) -> Arrays:
    return {key[len(prefix) :]: array for key, array in arrays.items() if key.startswith(prefix)}


def relative_error(ours: Arrays, theirs: Arrays) -> float:
    """Return |ours − theirs| / |theirs|, with all arrays taken as one vector."""
    gaps = [np.linalg.norm(ours[key] - theirs[key]) for key in {*ours, *theirs}]
    return float(np.linalg.norm(gaps) / np.linalg.norm([*map(np.linalg.norm, theirs.values())]))


class _Playback(gym.Env):
    """Plays one slot's stored transitions."""

    def __init__(self, case: Arrays, slot: int) -> None:
        self._case, self._slot, self._step = case, slot, 0
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, case["obs"].shape[2:])
        if "bounds" in case:
            self.action_space = gym.spaces.Box(*case["bounds"])
        else:
            self.action_space = gym.spaces.Discrete(len(case["before/policy/q.1"]))

    def reset(self, **_: Any) -> Any:
        obs = self._case["obs"]
        return obs[self._step % len(obs), self._slot], {}

    def step(self, action: Any) -> Any:
        names = ("next_obs", "rewards", "terminated", "truncated")
        obs, *scalars = (self._case[name][self._step, self._slot] for name in names)
        self._step += 1
        return obs, *(x.item() for x in scalars), {}


def _learn_as(trainer: Trainer, case: Arrays) -> None:
    """Run all updates with the actions, the batches and the noise that the peer had."""
    agent, model = trainer.agent, trainer.agent.model
    replay, collect = vars(trainer.algorithm)["replay"], agent.collect
    slots, sample = case["obs"].shape[1], replay.sample
    actions = [model.actions.encode(of_step, slots) for of_step in case["actions"]]

    # Our buffer stores a rollout slot by slot, and theirs has a row for each step.
    length = vars(trainer.settings)["train_freq"]
    rollouts, steps = np.divmod(case["positions"], length)
    batches = list((rollouts * slots + case["slots"]) * length + steps)
    noise = iter(case.get("noise", np.zeros(0)).ravel())

    def standard_normal(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return np.fromiter(noise, dtype, np.prod(shape)).reshape(shape)

    trainer.agent._rng = mock.Mock(standard_normal=standard_normal)
    vars(agent)["collect"] = lambda n_steps, **_: collect(n_steps)
    vars(replay)["sample"] = lambda _, **more: sample(indices=batches.pop(0), **more)
    with mock.patch.object(model.distribution, "sample", side_effect=actions):
        while not trainer.finished:
            trainer.update()
    assert not batches, "caffepg has taken fewer gradient steps than the peer"


def errors(algorithm: str, case: Arrays, options: dict[str, Any]) -> dict[str, float]:
    """Return the relative error of the change in each net, and of the final policy's actions."""
    steps, n_envs = case["obs"].shape[:2]
    slots = itertools.count()
    options = {**options, "steps": steps * n_envs, "n_envs": n_envs, "net_arch": [16, 16]}
    with in_memory(algorithm, lambda: _Playback(case, next(slots)), **options) as trainer:
        policy = trainer.agent.policy
        roles = dict.fromkeys(key.split("/")[0] for key in under(case, "before/"))
        nets = {role: vars(trainer.algorithm).get(role, policy) for role in roles}

        def params(net: Any) -> Arrays:
            return net if isinstance(net, dict) else net.params()

        for role, net in nets.items():
            given = under(case, f"before/{role}/")
            if isinstance(net, dict):
                for name, array in net.items():
                    array[...] = given[name]
            else:
                net.set_params(given)
        start = {role: {k: x.copy() for k, x in params(net).items()} for role, net in nets.items()}
        _learn_as(trainer, case)

        found = {}
        for role, net in nets.items():
            before, after = (under(case, f"{when}/{role}/") for when in ("before", "after"))
            ours = {name: array - start[role][name] for name, array in params(net).items()}
            found[role] = relative_error(ours, {name: after[name] - before[name] for name in after})
        if "final_actions" in case:
            played = np.asarray(policy.act(case["obs"][:, 0], deterministic=True))
            found["actions"] = relative_error({"": played}, {"": case["final_actions"]})
    return found
