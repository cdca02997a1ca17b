"""Translates caffepg's options for SAC, TQC, TD3, DDPG and DQN into Stable-Baselines3's."""

from __future__ import annotations

from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import noise

_SAME_NAMES = (
    *("seed", "learning_rate", "gamma", "batch_size", "buffer_size", "learning_starts", "tau"),
    *("gradient_steps", "n_steps", "target_update_interval", "ent_coef", "target_entropy"),
    *("top_quantiles_to_drop_per_net", "policy_delay", "target_policy_noise", "target_noise_clip"),
    *("exploration_initial_eps", "exploration_final_eps", "exploration_fraction"),
)
_NOISES = {
    "normal": noise.NormalActionNoise,
    "ornstein-uhlenbeck": noise.OrnsteinUhlenbeckActionNoise,
}


def of_algorithm(job: dict[str, Any], action_space: Any) -> dict[str, Any]:
    """Return the arguments of the algorithm's class."""
    options = job["options"]
    given = {name: options[name] for name in _SAME_NAMES if options.get(name) is not None}
    is_episodic = options["train_freq"] == "episode"
    given["train_freq"] = (1, "episode") if is_episodic else options["train_freq"]
    if options.get("action_noise"):
        ones = np.ones(action_space.shape)
        given["action_noise"] = _NOISES[options["action_noise"]](
            0 * ones, options["noise_std"] * ones
        )
    if options["her"]:
        of_her = {name: options[name] for name in ("n_sampled_goal", "goal_selection_strategy")}
        given.update(replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=of_her)
    if job["algorithm"] == "dqn":
        given["max_grad_norm"] = options["max_grad_norm"] or float("inf")
    return given


def of_policy(job: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of the policy's class, apart from its activation."""
    options, widths = job["options"], job["options"]["net_arch"]
    is_dqn = job["algorithm"] == "dqn"
    if isinstance(widths, dict):
        widths = widths["vf"] if is_dqn else {"pi": widths["pi"], "qf": widths["vf"]}
    given = {"net_arch": widths, **{x: options.get(x) for x in ("n_critics", "n_quantiles")}}
    return {name: value for name, value in given.items() if value is not None}
