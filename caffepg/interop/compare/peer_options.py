"""Decides which of caffepg's options a peer is given, and refuses those that it cannot match."""

from __future__ import annotations

from typing import Any

from caffepg import algorithms
from caffepg.config.options import switched_off
from caffepg.config.resolve import OptionSources
from caffepg.config.settings import AgentSettings

OFF_POLICY = ("sac", "tqc", "td3", "ddpg", "dqn")
_OF_THE_NET = ("critic_net", "blobs", "weights")
OF_ALL = (
    *("steps", "seed", "n_envs", "n_steps", "batch_size", "learning_rate", "gamma"),
    *("normalize_obs", "normalize_reward", "env_kwargs", "wrappers", "frame_stack", "clip_reward"),
    *("net", "ortho_init", "pytorch_init", "net_arch", "activation", *_OF_THE_NET),
)
_ON_POLICY = ("gae_lambda", "normalize_advantage", "log_std_init", "use_sde", "sde_sample_freq")
_OF_A2C = (*_ON_POLICY, "ent_coef", "vf_coef", "max_grad_norm")
_OF_REPLAY: tuple[str, ...] = (
    "buffer_size",
    "learning_starts",
    "train_freq",
    "gradient_steps",
    "tau",
    "log_freq",
)
_OF_REPLAY += ("her", "n_sampled_goal", "goal_selection_strategy")
OF_DDPG = (*_OF_REPLAY, "n_critics", "action_noise", "noise_std")
_OF_SAC = (*OF_DDPG, "ent_coef", "target_entropy", "target_update_interval")
_WITH_TEMPERATURE = ("sac", "tqc")
# Stable-Baselines3 is given these options and `OF_ALL`. Any other must be at its default.
SHARED = {
    "ppo": (*_OF_A2C, "n_epochs", "clip_range", "clip_range_vf", "target_kl"),
    "a2c": _OF_A2C,
    "trpo": (
        *(*_ON_POLICY, "target_kl", "cg_max_steps", "cg_damping", "n_critic_updates"),
        *("line_search_shrinking_factor", "line_search_max_iter", "sub_sampling_factor"),
    ),
    "sac": _OF_SAC,
    "tqc": (*_OF_SAC, "n_quantiles", "top_quantiles_to_drop_per_net"),
    "td3": (*OF_DDPG, "policy_delay", "target_policy_noise", "target_noise_clip"),
    "ddpg": OF_DDPG,
    "dqn": (
        *(*_OF_REPLAY, "target_update_interval", "max_grad_norm"),
        *("exploration_initial_eps", "exploration_final_eps", "exploration_fraction"),
    ),
}
# Stable-Baselines3 builds these shipped nets itself. It gets a PyTorch copy of any other.
_OWN_FORMS = {
    **dict.fromkeys(("ppo", "a2c"), (None, "separate", "wide", "nature_cnn", "lstm")),
    "trpo": (None, "separate", "wide", "nature_cnn"),
    **dict.fromkeys(_WITH_TEMPERATURE, ("sac",)),
    **dict.fromkeys(("td3", "ddpg"), ("td3",)),
    "dqn": (None, "dqn", "nature_cnn"),
}


def unscaled(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` without the scaling that caffepg would choose, which the peers lack."""
    off = switched_off(AgentSettings)
    return {**off, **{x: value for x, value in options.items() if x not in off or value}}


def resolved(algorithm: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return all of the algorithm's options, with `options` on top of the defaults."""
    return vars(OptionSources(algorithms.find(algorithm).Settings, unscaled(options)).resolve())


def for_peers(algorithm: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the value of each shared option, and whether the peer `uses_copy` of our net."""
    settings = resolved(algorithm, options)
    defaults = unscaled(vars(algorithms.find(algorithm).Settings()))
    shared = (*OF_ALL, *SHARED[algorithm])
    del settings["features_extractor"]  # It makes our net the one that Stable-Baselines3 builds.
    for name, value in settings.items():
        is_schedule = (
            name == "ent_coef" and isinstance(value, str) and algorithm not in _WITH_TEMPERATURE
        )
        is_our_statistic = name == "normalize_reward" and isinstance(value, str)
        if is_schedule or is_our_statistic or (name not in shared and value != defaults[name]):
            raise SystemExit(f"Stable-Baselines3 has nothing like {name}={value}")
    of_the_net: tuple[str, ...] = _OF_THE_NET
    if algorithm in OFF_POLICY:
        _check_intervals(algorithm, settings)
        of_the_net += ("ortho_init", "pytorch_init")
    uses_copy = any(settings[name] != defaults[name] for name in of_the_net)
    uses_copy |= settings["activation"] not in (None, "tanh", "relu")
    uses_copy |= settings["net"] not in _OWN_FORMS[algorithm]
    if uses_copy and algorithm == "tqc":
        raise SystemExit("tqc can be compared only with the shipped net, tanh or ReLU")
    return {**{name: settings[name] for name in shared}, "uses_copy": uses_copy}


def _check_intervals(algorithm: str, settings: dict[str, Any]) -> None:
    """Refuse the intervals that have the same names in both libraries, but not the same effect."""
    is_episodic, count = settings["train_freq"] == "episode", settings["gradient_steps"]
    if is_episodic and (settings["n_envs"] > 1 or isinstance(settings["learning_rate"], str)):
        raise SystemExit("train_freq=episode can be compared only with one env and no schedule")
    every = settings["target_update_interval"] if algorithm in _WITH_TEMPERATURE else 1
    if every > 1 and (count < 0 or count % every):
        raise SystemExit(
            "Stable-Baselines3 counts SAC's target_update_interval anew in each update, so it can "
            "be compared only if it divides gradient_steps"
        )
