"""Reads the algorithm and the training settings of a Stable-Baselines3 model, for a fine-tune."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from caffepg.config import options
from caffepg.config.settings import Settings
from caffepg.envs.normalizers import CLIP
from caffepg.errors import CaffePGError, log
from caffepg.interop.sb3.normalizers import Normalizers

_ALGORITHMS = {name: name.lower() for name in ("PPO", "A2C", "TRPO", "SAC", "TD3", "DDPG", "DQN")}
_ALGORITHMS.update(MaskablePPO="ppo", RecurrentPPO="ppo", TQC="tqc")
# Of the options that all algorithms have, these are attributes of a model. An algorithm's own
# options have Stable-Baselines3's names.
_SHARED = ("gamma", "n_envs", "batch_size", "learning_rate", "max_grad_norm", "sde_sample_freq")
_NOISES = {"NormalActionNoise": "normal", "OrnsteinUhlenbeckActionNoise": "ornstein-uhlenbeck"}
_ORNSTEIN_UHLENBECK = {"_theta": 0.15, "_dt": 0.01}
# Each shipped solver does what the PyTorch optimiser of this name does with these settings.
_ADAM = {"betas": (0.9, 0.999), "amsgrad": False, "weight_decay": 0}
_SOLVERS: dict[str, tuple[str, dict[str, Any]]] = {
    "adam": ("Adam", {**_ADAM, "eps": 1e-5}),
    "torch_adam": ("Adam", {**_ADAM, "eps": 1e-8}),
    "rmsprop": ("RMSprop", {"alpha": 0.99, "eps": 1e-5, "momentum": 0, "weight_decay": 0}),
    "sgd": ("SGD", {"momentum": 0, "weight_decay": 0}),
}


def algorithm_of(model: Any) -> str | None:
    """Return the shipped algorithm that a model's class is or extends, if there is one."""
    names = [kind.__name__ for kind in type(model).__mro__]
    return next((_ALGORITHMS[name] for name in names if name in _ALGORITHMS), None)


def inherited(kind: type) -> list[str]:
    """Return the options that a fine-tune takes from the imported run, and not from a preset.

    Those that a model lacks keep their defaults, with which we do what Stable-Baselines3 does.
    """
    own = [name for name in options.declared(kind) if name not in options.declared(Settings)]
    return [*_SHARED, "solver", *own]


def of_model(model: Any, kind: type, normalizers: Normalizers) -> dict[str, Any]:
    """Return the model's settings as options of the class `kind`, and warn of any that are lost."""
    declared, found, lost = options.declared(kind), {}, []
    values = {name: getattr(model, name) for name in inherited(kind) if hasattr(model, name)}
    values["solver"] = getattr(model.policy, "actor", model.policy).optimizer
    if "n_critics" in declared:
        values["n_critics"] = len(model.critic.q_networks)
    if "n_quantiles" in declared:
        values["n_quantiles"] = model.critic.n_quantiles
    buffer: Any = getattr(model, "replay_buffer", None)
    if hasattr(buffer, "goal_selection_strategy"):
        values.update(her=True, n_sampled_goal=buffer.n_sampled_goal)
        values["goal_selection_strategy"] = buffer.goal_selection_strategy.name.lower()
    if algorithm_of(model) == "trpo":  # It has this attribute, and never clips.
        values["max_grad_norm"] = None
    if not getattr(model, "use_sde", False):
        values.pop("sde_sample_freq", None)
    for name, value in values.items():
        try:
            translated = _READERS[name](value) if name in _READERS else {name: _plain(value)}
            found.update({key: declared[key].convert(x) for key, x in translated.items()})
        except (CaffePGError, ValueError):
            lost.append(name)

    if getattr(model, "use_sde_at_warmup", False):
        lost.append("use_sde_at_warmup")
    if rewards := normalizers.of_rewards:
        lost += ["VecNormalize's clip_reward"] * (rewards.clip_reward != CLIP)
        lost += ["VecNormalize's gamma"] * (rewards.gamma != model.gamma)
    if lost:
        log.warning("a fine-tune will not have the model's %s", ", ".join(lost))
    return found


def _plain(value: Any) -> Any:
    """Return a setting as plain data. A schedule must be constant, or fall linearly to 0."""
    if not callable(value):
        return value.item() if isinstance(value, np.generic) else value
    remaining = np.linspace(1, 0, 11)
    found = np.array([float(value(float(share))) for share in remaining])
    if (found == found[0]).all():
        return float(found[0])
    if np.allclose(found, found[0] * remaining, rtol=1e-6, atol=0):
        return f"lin_{found[0]}"
    raise ValueError("another schedule")


def _solver(optimizer: Any) -> dict[str, Any]:
    for name, (kind, expected) in _SOLVERS.items():
        if type(optimizer).__name__ == kind and expected.items() <= optimizer.defaults.items():
            return {"solver": name}
    raise ValueError("another optimiser")


def _train_freq(value: Any) -> dict[str, Any]:
    return {"train_freq": [value.frequency, value.unit.value]}


def _action_noise(noise: Any) -> dict[str, Any]:
    noise = getattr(noise, "base_noise", noise)  # A model with several envs wraps its noise.
    if noise is None:
        return {"action_noise": None}
    name = _NOISES.get(type(noise).__name__)
    is_usual = all(getattr(noise, key, x) == x for key, x in _ORNSTEIN_UHLENBECK.items())
    if not (name and is_usual) or np.any(noise._mu) or np.ptp(noise._sigma):
        raise ValueError("another noise")
    return {"action_noise": name, "noise_std": float(np.max(noise._sigma))}


_READERS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "solver": _solver,
    "train_freq": _train_freq,
    "action_noise": _action_noise,
}
