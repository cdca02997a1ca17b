"""Records one rollout and one `train()` of Stable-Baselines3, so that caffepg can repeat them."""

from __future__ import annotations

import functools
from typing import Any, Iterator
from unittest import mock

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv

from tests.parity.losses import Case

_LAYERS = {
    "pi1": "mlp_extractor.policy_net.0",
    "pi2": "mlp_extractor.policy_net.2",
    "vf1": "mlp_extractor.value_net.0",
    "vf2": "mlp_extractor.value_net.2",
    "value": "value_net",
}
_SHARED = {"n_steps": 32, "gamma": 0.9, "gae_lambda": 0.9, "ent_coef": 0.01, "max_grad_norm": 0.5}
_PPO = {"batch_size": 48, "n_epochs": 4, "clip_range": 0.05, "clip_range_vf": 0.1}
OPTIONS: dict[str, dict[str, Any]] = {
    "ppo": {**_SHARED, **_PPO, "learning_rate": 0.01},
    "a2c": {**_SHARED, "learning_rate": 0.01},
}
_TRPO = {"n_steps": 32, "gamma": 0.9, "gae_lambda": 0.9, "batch_size": 48, "n_critic_updates": 3}
# The second of these has a KL limit that is so wide that the line search must shorten the step.
TRPO_OPTIONS: dict[str, dict[str, Any]] = {
    "": _TRPO,
    " with a shortened step": {**_TRPO, "target_kl": 0.5, "sub_sampling_factor": 2},
}


class Recorded(gym.Wrapper):
    def __init__(self, name: str) -> None:
        super().__init__(gym.make(name, max_episode_steps=14))
        self.steps: list[Any] = []

    def step(self, action: Any) -> Any:
        self.steps.append(self.env.step(action))
        return self.steps[-1]


def _params(model: Any) -> dict[str, np.ndarray]:
    """Return the model's parameters under caffepg's names."""
    state = {name: value.numpy().copy() for name, value in model.policy.state_dict().items()}
    layers = {**_LAYERS, "mean" if "log_std" in state else "logits": "action_net"}
    kinds = ("weight", "bias")
    named = {f"{a}.{i}": state[f"{b}.{kinds[i]}"] for a, b in layers.items() for i in (0, 1)}
    return {**named, "log_std.0": state["log_std"]} if "log_std" in state else named


def follow_caffes_epsilon(delta: float, optimizer: Any, *_: Any) -> None:
    """Set Adam's eps to match Caffe, which adds it before the bias correction and not after."""
    steps = max((int(state["step"]) for state in optimizer.state.values()), default=0)
    optimizer.param_groups[0]["eps"] = delta / np.sqrt(1 - 0.999 ** (steps + 1))


def update(
    algorithm: str, env: str, options: dict[str, Any], match_epsilon: bool
) -> dict[str, np.ndarray]:
    """Return the rollout, the minibatch orders, and the parameters before and after the update."""
    envs = DummyVecEnv([lambda: Recorded(env)] * 4)
    sizes = {"net_arch": [16, 16]}
    kind = getattr(sb3_contrib if algorithm == "trpo" else sb3, algorithm.upper())
    model = kind("MlpPolicy", envs, seed=0, policy_kwargs=sizes, **options)
    if match_epsilon:
        model.policy.optimizer.register_step_pre_hook(
            functools.partial(follow_caffes_epsilon, 1e-5)
        )
    arrays = {f"before/{name}": value for name, value in _params(model).items()}
    with mock.patch.object(model, "train"):
        model.learn(1)
    buffer = model.rollout_buffer
    arrays["obs"], arrays["actions"] = buffer.observations.copy(), buffer.actions.copy()
    if isinstance(model.action_space, gym.spaces.Discrete):
        arrays["actions"] = arrays["actions"][..., 0].astype(int)
    for index, name in enumerate(("next_obs", "rewards", "terminated", "truncated")):
        by_env = [[step[index] for step in env.steps] for env in envs.envs]
        arrays[name] = np.swapaxes(by_env, 0, 1)
    arrays["real"] = np.ones_like(arrays["terminated"])

    rng = np.random.default_rng(0)
    arrays["orders"] = np.array([rng.permutation(arrays["real"].size) for _ in range(4)])
    if algorithm == "trpo":  # caffepg takes every n-th step before it shuffles, and not after.
        arrays["orders"].sort()
    # TRPO's conjugate gradients would start from small random numbers, where ours start from zero.
    with mock.patch("numpy.random.permutation", side_effect=list(arrays["orders"])), mock.patch(
        "torch.randn_like", torch.zeros_like
    ):
        model.train()
    return {**arrays, **{f"after/{name}": value for name, value in _params(model).items()}}


def cases() -> Iterator[Case]:
    for algorithm, options in OPTIONS.items():
        for env in ("CartPole-v1", "Pendulum-v1"):
            yield f"{algorithm} {env}", options, update(algorithm, env, options, algorithm == "ppo")
            if algorithm == "ppo":
                unmatched = update(algorithm, env, options, False)
                yield f"{algorithm} {env} with eps unmatched", options, unmatched


def trpo_cases() -> Iterator[Case]:
    for suffix, options in TRPO_OPTIONS.items():
        for env in ("CartPole-v1", "Pendulum-v1"):
            yield f"trpo {env}{suffix}", options, update("trpo", env, options, True)
