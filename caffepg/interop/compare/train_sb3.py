"""Runs one job of race.py in Stable-Baselines3 or sb3-contrib."""

from __future__ import annotations

import functools
import importlib
import json
import sys
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from caffepg.envs.source import EnvSource
from caffepg.interop.compare import off_policy_arguments
from caffepg.interop.compare.recorder import Recorder, mean_return

_SAME_NAMES = (
    *("seed", "n_steps", "learning_rate", "gamma", "gae_lambda", "normalize_advantage"),
    *("ent_coef", "vf_coef", "n_epochs", "clip_range", "clip_range_vf", "target_kl"),
    *("cg_max_steps", "cg_damping", "n_critic_updates", "sub_sampling_factor"),
    *("line_search_shrinking_factor", "line_search_max_iter"),
)


class ModelSpec(NamedTuple):
    """Describes a model for any library that has the interface of Stable-Baselines3."""

    class_name: str
    policy: Any
    envs: Any
    policy_kwargs: dict[str, Any]
    settings: dict[str, Any]

    def build(self, library: Any) -> Any:
        model_class = getattr(library, self.class_name)
        return model_class(
            self.policy, self.envs, policy_kwargs=self.policy_kwargs, **self.settings
        )


class RecordUpdates(BaseCallback):
    def __init__(self, recorder: Any) -> None:
        super().__init__()
        self.recorder, self.continues = recorder, True

    def _on_step(self) -> bool:
        return self.continues

    def _on_rollout_start(self) -> None:  # The previous update has just ended.
        if self.continues and self.recorder.is_due(self.model.num_timesteps):
            returns = [episode["r"] for episode in self.model.ep_info_buffer]
            mean = sum(returns) / len(returns) if returns else None
            self.recorder.add_update(self.model.num_timesteps, mean)
            self.continues = not self.recorder.ends_early()

    _on_training_end = _on_rollout_start


def make_env(name: str, options: dict[str, Any]) -> gym.Env:
    return EnvSource(name).with_options(options).make()


def make_model(job: dict[str, Any]) -> Any:
    """Return the model with the settings that match caffepg's options."""
    spec = model_spec(job, torch.nn.ReLU)
    if spec.class_name in ("TQC", "TRPO", "RecurrentPPO"):
        return spec.build(importlib.import_module("sb3_contrib"))
    return spec.build(sb3)


def model_spec(job: dict[str, Any], relu: Any) -> ModelSpec:
    """Translate caffepg's options. `relu` is the library's form of that activation."""
    options = job["options"]

    def monitored() -> gym.Env:
        env, limit = Monitor(make_env(job["env"], options)), options["clip_reward"]
        return gym.wrappers.ClipReward(env, -limit, limit) if limit else env

    envs = DummyVecEnv([monitored] * options["n_envs"])
    normalized = {"norm_obs": options["normalize_obs"], "norm_reward": options["normalize_reward"]}
    if any(normalized.values()):
        envs = VecNormalize(envs, gamma=options["gamma"], **normalized)

    is_dict = isinstance(envs.observation_space, gym.spaces.Dict)
    name = "MultiInputPolicy" if is_dict else "MlpPolicy"
    name = "CnnPolicy" if is_image_space(envs.observation_space) else name
    title = job["algorithm"].upper()
    if "train_freq" in options:
        settings = off_policy_arguments.of_algorithm(job, envs.action_space)
        policy = off_policy_arguments.of_policy(job)
    else:
        settings, policy = _on_policy_arguments(job, relu)
    if options["net"] == "lstm" and not options["uses_copy"]:
        title, name = "RecurrentPPO", "MlpLstmPolicy"
    if options["activation"]:
        policy["activation_fn"] = relu if options["activation"] == "relu" else torch.nn.Tanh
    if options["uses_copy"]:
        name, policy = _copied_policy(job)
    settings = {key: _schedule(value, options) for key, value in settings.items()}
    return ModelSpec(title, name, envs, policy, settings)


def _on_policy_arguments(job: dict[str, Any], relu: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments of the algorithm's class, and those of the policy's."""
    options = job["options"]
    policy = {"log_std_init": options["log_std_init"] or 0.0}
    if options["net"] == "wide":
        policy.update(net_arch=[256, 256], activation_fn=relu)
    if options["net"] == "lstm":
        policy.update(lstm_hidden_size=64, net_arch=[64], activation_fn=relu)
    policy.update({k: options[k] for k in ("net_arch", "ortho_init") if options[k] is not None})
    if options["pytorch_init"]:
        policy["ortho_init"] = False

    known = [*_SAME_NAMES, *(("use_sde", "sde_sample_freq") if options["use_sde"] else ())]
    settings = {key: options[key] for key in known if options.get(key) is not None}
    if job["algorithm"] != "a2c":
        settings["batch_size"] = options["batch_size"] or options["n_envs"] * options["n_steps"]
    if "max_grad_norm" in options:
        settings["max_grad_norm"] = options["max_grad_norm"] or float("inf")
    return settings, policy


def _copied_policy(job: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the class of a policy that holds copies of caffepg's nets, and its arguments."""
    algorithm, env, options = job["algorithm"], job["env"], job["options"]
    if "train_freq" in options:
        from caffepg.interop.compare import wrapped_off_policy

        copies = wrapped_off_policy.for_run(algorithm, env, options)
        return wrapped_off_policy.POLICIES[algorithm], {"copies": copies}
    from caffepg.interop.compare import wrapped_policy

    net, space = wrapped_policy.for_run(env, options)
    if algorithm == "trpo" and not all(param.requires_grad for param in net.parameters()):
        raise SystemExit("sb3-contrib's TRPO cannot train a net that has frozen parameters")
    return wrapped_policy.WrappedPolicy, {"net_and_space": (net, space)}


def _schedule(value: Any, options: dict[str, Any]) -> Any:
    """Shift a schedule by one rollout: these libraries read it after a rollout, caffepg before."""
    if not (isinstance(value, str) and value.startswith("lin_")):
        return value
    first = float(value[len("lin_") :])
    one_rollout = (
        options["n_envs"] * options.get("train_freq", options["n_steps"]) / options["steps"]
    )
    return lambda remaining: first * min(max(remaining + one_rollout, 0), 1)


def score(model: Any, job: dict[str, Any], episodes: int) -> float:
    normalizer = model.get_vec_normalize_env()

    def act(obs: Any) -> Any:
        seen = normalizer.normalize_obs(obs) if normalizer else obs
        action = model.predict(seen, deterministic=True)[0]
        return action.item() if np.ndim(action) == 0 else action

    return mean_return(make_env(job["env"], job["options"]), act, episodes)


def train(model: Any, job: dict[str, Any], recorder: Recorder) -> None:
    """Train and score the model, and print the result."""
    recorder.evaluate = functools.partial(score, model, job)
    model.learn(job["options"]["steps"], callback=RecordUpdates(recorder), log_interval=None)
    recorder.print_result()


def main() -> None:
    torch.set_num_threads(1)
    job = json.loads(sys.argv[1])
    train(make_model(job), job, Recorder(job))


if __name__ == "__main__":
    main()
