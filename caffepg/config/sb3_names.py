"""Error hints for Stable-Baselines3's and the Zoo's option names, where ours are different."""

from __future__ import annotations

from typing import Iterable

from caffepg.errors import unknown

# Each name maps to our options that replace it, or to the reason why we have no such option.
_OURS: dict[str, tuple[str, ...] | str] = {
    **dict.fromkeys(("n_timesteps", "total_timesteps", "n"), ("steps",)),
    "normalize": ("normalize_obs", "normalize_reward"),
    "norm_obs": ("normalize_obs",),
    "norm_reward": ("normalize_reward",),
    "policy": ("net",),
    "policy_kwargs": ("net_arch", "activation", "log_std_init", "ortho_init"),
    **dict.fromkeys(("shared_lstm", "enable_critic_lstm"), "the critic of lstm has its own LSTM"),
    "activation_fn": ("activation",),
    "squash_output": ("squash",),
    **dict.fromkeys(("env_wrapper", "wrapper_class"), ("wrappers",)),
    "n_stack": ("frame_stack",),
    **dict.fromkeys(("use_rms_prop", "rms_prop_eps"), ("solver",)),
    **dict.fromkeys(("optimizer_class", "optimizer_kwargs"), ("solver",)),
    "tensorboard_log": ("tensorboard",),
    **dict.fromkeys(("info_keywords", "monitor_kwargs"), ("info_keys",)),
    "features_extractor_class": ("features_extractor",),
    "eval_episodes": ("n_eval_episodes",),
    "save_freq": ("checkpoint_freq",),
    "num_threads": ("threads",),
    **dict.fromkeys(("vec_env", "vec_env_cls"), ("workers",)),
    "trained_agent": ("start_from",),
    "log_folder": ("out",),
    "conf_file": ("config",),
    "n_trials": ("trials",),
    "n_jobs": ("jobs",),
    "device": "caffepg runs on the CPU alone",
    "clip_obs": "caffepg clips normalised observations at 10",
    "stats_window_size": "caffepg's means are over 100 episodes",
    "log_interval": "caffepg records every update, or with a replay buffer every `log_freq` steps",
    "progress_bar": "caffepg shows the progress by itself",
    "noise_type": ("action_noise",),
    "optimize_memory_usage": "caffepg's replay buffer always stores each frame once",
}


def unknown_option(name: object, choices: Iterable[str]) -> str:
    """Return the error message for an unknown option, or for an unknown flag with its dashes."""
    ours = _OURS.get(str(name).lstrip("-").replace("-", "_"))
    if ours is None:
        return unknown("option", name, choices)
    if not isinstance(ours, str):
        names = [f"--{own.replace('_', '-')}" for own in ours] if str(name)[0] == "-" else ours
        ours = f"here that is {' and '.join(map(repr, names))}"
    return f"unknown option {name!r}, which is Stable-Baselines3's; {ours}"
