"""Translates RL Baselines3 Zoo's hyperparameter files, or one env's entry, into our options."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import importlib
from typing import Any, Mapping

import gymnasium as gym

from caffepg import trust
from caffepg.config import kinds, options
from caffepg.config.config_file import Config
from caffepg.config.off_policy import ACTION_NOISES, ContinuousControlSettings, OffPolicySettings
from caffepg.config.settings import ACTIVATION_OF_TORCH
from caffepg.errors import CaffePGError, log, unknown

# Only the Zoo's files have these keys.
_ZOO_KEYS = {"n_timesteps", "policy", "policy_kwargs", "normalize", "env_wrapper", "monitor_kwargs"}
# The Zoo's defaults, where they differ from ours.
_DEFAULTS: dict[str, dict[str, Any]] = {"ppo": {"n_steps": 2048}, "a2c": {"learning_rate": 7e-4}}
_NETS = {"MlpPolicy": "separate", "CnnPolicy": "nature_cnn", "MultiInputPolicy": None}
_EXTRACTORS = {"MlpPolicy": "flatten", "CnnPolicy": "nature_cnn", "MultiInputPolicy": "nature_cnn"}
_LSTM_POLICIES = {name.replace("Policy", "LstmPolicy"): name for name in _NETS}
# RecurrentPPO's defaults, where they differ from those of the net lstm and of PPO.
_OF_LSTM = {"lstm_hidden_size": 256, "net_arch": [64, 64], "activation": "tanh"}
_OF_RECURRENT_PPO = {"n_steps": 128, "batch_size": 128}
_OF_CRITIC_LSTM = {"enable_critic_lstm": True, "shared_lstm": False}
_TD3_AFTER_CNN = [256, 256]  # These are the hidden layers of TD3's and DDPG's CnnPolicy.
_SAC_LOG_STD_INIT = -3.0
_OF_POLICY = {"net_arch": "net_arch", "log_std_init": "log_std_init", "ortho_init": "ortho_init"}
_OF_POLICY["squash_output"] = "squash"
_OF_POLICY.update({name: name for name in ("lstm_hidden_size", "n_lstm_layers")})
# Settings that have no option, with the value that they always have here.
_FIXED = {"clip_obs": 10, "clip_reward": 10, "epsilon": 1e-8, "rms_prop_eps": 1e-5}
_FIXED.update({"full_std": True, "use_expln": False, "normalize_images": True})
_FIXED.update({"allow_early_resets": True, "override_existing": True})
_FIXED_WITH_REPLAY = {"handle_timeout_termination": True, "online_sampling": True}
_FIXED_WITH_REPLAY["copy_info_dict"] = False
_OF_HER = ("n_sampled_goal", "goal_selection_strategy")
_OF_CRITIC = ("n_critics", "n_quantiles", "layer_norm", "dropout_rate")
_FIXED_WITH_REPLAY.update({"use_sde_at_warmup": False, "share_features_extractor": False})


def translated(config: Config, settings: type, algorithm: str, env: str | None) -> Config:
    """Return `config` with our options if it is in the Zoo's form, and unchanged otherwise."""
    declared = options.declared(settings)
    zoo_keys, name = _ZOO_KEYS - declared.keys(), None
    entries = {
        config.written_keys[key]: value
        for key, value in config.options.items()
        if key not in {*declared, *zoo_keys}
    }
    if any(isinstance(block, dict) and zoo_keys & block.keys() for block in entries.values()):
        name = _entry_for(env, list(entries), config)
        entry = entries[name]
        if outside := [key for key in config.options if key in {*declared, *zoo_keys}]:
            cause = "%s: as in the Zoo, what stands outside the entries is ignored: %s"
            log.warning(cause, config.path, ", ".join(outside))
    elif zoo_keys & config.options.keys():
        entry = config.options
    else:
        return config
    if not isinstance(entry, dict):
        raise CaffePGError(f"{config.path}: {name} must hold lines of the form `option: value`")

    reader = _Reader(settings, algorithm, has_gamma="gamma" in entry)
    for key, value in entry.items():
        reader.read(str(key), value)
    if reader.missing:
        where = f"{config.path}, entry {name}" if name else config.path
        raise CaffePGError(f"{where}: caffepg has no counterpart of {'; '.join(reader.missing)}")
    found = {"n_envs": 1, **options.switched_off(settings), **_DEFAULTS.get(algorithm, {})}
    if "action_noise" in declared:
        found["action_noise"] = None
    if reader.options.get("net") == "lstm":
        found.update(_OF_LSTM, **(_OF_RECURRENT_PPO if algorithm == "ppo" else {}))
    found.update(reader.options)
    if "target_entropy" in declared:
        _settle_sde_of_sac(found)
    _settle_cnn(found)
    _warn_of_differences(found, settings)
    return dataclasses.replace(config, options=found, entry=name, allows_preset=False, is_zoo=True)


def _settle_cnn(found: dict[str, Any]) -> None:
    """Put an MLP after the CNN if the entry asks for hidden layers, which nature_cnn lacks."""
    if found.get("net") == "nature_cnn" and found.keys() & {"net_arch", "activation"}:
        found.update(net=None, net_arch=found.get("net_arch", []))


def _warn_of_differences(found: Mapping[str, Any], settings: type) -> None:
    """Name each way in which the run's net or its inputs differ from those of the Zoo."""
    if found.get("frame_stack", 1) != 1:
        log.warning(
            "frame_stack differs from the Zoo's: a stack starts with copies of an episode's first "
            "frame and not with zeros, and any normalisation comes after the stacking"
        )
    has_cnn = found.get("features_extractor") == "nature_cnn"
    if has_cnn and issubclass(settings, ContinuousControlSettings):
        log.warning("the Zoo's critics share one CNN for each image, and here each has its own")


def _settle_sde_of_sac(found: dict[str, Any]) -> None:
    """Give `log_std_init` the meaning that it has in SAC, where only `use_sde` reads it."""
    log_std_init = found.pop("log_std_init", _SAC_LOG_STD_INIT)
    if found.get("use_sde"):
        found["log_std_init"] = log_std_init
        log.warning(
            "SAC with use_sde differs from Stable-Baselines3's in two ways: the mean is not "
            "clipped to ±2, and no gradient reaches the hidden layers through the noise's scale"
        )


def _entry_for(env: str | None, names: list[str], config: Config) -> str:
    """Choose an env's entry as the Zoo does. A file with only one entry serves any env."""
    env_id = (env or "").split(":")[-1]
    if env_id in names:
        return env_id
    is_atari = "atari" in names and env is not None and _is_atari(env)
    fallbacks = [name for name in ["atari"] * is_atari + ["default"] if name in names]
    if len(names) == 1:
        fallbacks = names
    if not fallbacks:
        raise CaffePGError(f"{config.path}: {unknown('entry', env_id, names)}")
    chosen = fallbacks[0]
    if not is_atari:
        log.warning("%s has no entry %r, so its entry %s is used", config.path, env_id, chosen)
    return chosen


def _is_atari(env: str) -> bool:
    """Return whether an env id is an Atari game, which the Zoo tells by the env's entry point."""
    module, _, env_id = env.rpartition(":")
    if env_id not in gym.registry:
        trust.check_import(module)
        with contextlib.suppress(ImportError):  # Making the env reports a missing package.
            importlib.import_module(module or "ale_py")
    return env_id in gym.registry and "AtariEnv" in str(gym.registry[env_id].entry_point)


class _Reader:
    """Translates an entry key by key into `options`, and lists in `missing` what it cannot."""

    def __init__(self, settings: type, algorithm: str, has_gamma: bool) -> None:
        self._has_gamma = has_gamma
        self._declared = options.declared(settings)
        self._has_replay = issubclass(settings, OffPolicySettings)
        self._fixed_values = {**_FIXED, **(_FIXED_WITH_REPLAY if self._has_replay else {})}
        self._nets: dict[str, Any] = _NETS
        if issubclass(settings, ContinuousControlSettings):  # Images put a CNN in front of the net.
            self._nets = dict.fromkeys(_NETS, self._declared["net"].default)
        elif self._has_replay:
            self._nets = {**_NETS, "MlpPolicy": "dqn" if algorithm == "dqn" else None}
        self.options: dict[str, Any] = {}
        self.missing: list[str] = []

    def read(self, key: str, value: Any) -> None:
        try:
            if key == "n_timesteps":
                self.options["steps"] = value
            elif key == "policy" and str(value) in _NETS:
                self.options["net"] = self._nets[value]
                self.options["features_extractor"] = _EXTRACTORS[value]
                if (value, self._nets[value]) == ("CnnPolicy", "td3"):
                    self.options.setdefault("net_arch", _TD3_AFTER_CNN)
            elif key == "policy" and str(value) in _LSTM_POLICIES and not self._has_replay:
                self.options["net"] = "lstm"
                self.options["features_extractor"] = _EXTRACTORS[_LSTM_POLICIES[value]]
                if value == "CnnLstmPolicy":
                    self.options.setdefault("net_arch", [])
            elif key == "policy_kwargs":
                self._policy_kwargs(_mapping(value))
            elif key == "normalize":
                self._normalize(_parse_python(value) if isinstance(value, str) else value)
            elif key == "env_wrapper":
                self._wrappers(kinds.WRAPPERS.convert(value))
            elif key == "monitor_kwargs":
                self._monitor_kwargs(_mapping(value))
            elif key == "use_rms_prop":
                self.options["solver"] = "rmsprop" if kinds.BOOL.convert(value) else "adam"
            elif key == "use_sde":
                self.options[key] = kinds.BOOL.convert(value)
            elif key == "noise_type" and "action_noise" in self._declared:
                self.options["action_noise"] = None if value is None else _noise(value)
            elif key == "qf_learning_rate" and "critic_learning_rate" in self._declared:
                self.options["critic_learning_rate"] = value  # This is SBX's name.
            elif key == "train_freq" and self._has_replay:
                self.options[key] = kinds.TRAIN_FREQ.convert(value)
            elif key == "optimize_memory_usage" and self._has_replay:
                kinds.BOOL.convert(value)  # The replay buffer always stores each frame once.
            elif key == "replay_buffer_class" and value in (None, "HerReplayBuffer"):
                self.options.update({"her": True} if value else {})
            elif key == "replay_buffer_kwargs" and self._has_replay:
                self._replay_buffer_kwargs(_mapping(value))
            elif key in self._declared:
                self.options[key] = value
            else:
                is_class = key in ("policy", "replay_buffer_class")
                self._fixed(key, value, f"{key} {value}" if is_class else key)
        except CaffePGError as error:
            self.missing.append(f"{key}, since {error}")
        except (TypeError, ValueError, KeyError):
            self.missing.append(f"{key}: {value!r:.80}")

    def _fixed(self, key: str, value: Any, shown: str) -> None:
        """Report a setting that has no option as missing, unless it has its one value here."""
        if key not in self._fixed_values or value != self._fixed_values[key]:
            self.missing.append(shown)

    def _replay_buffer_kwargs(self, given: Mapping[str, Any]) -> None:
        for key, value in given.items():
            if key in _OF_HER:
                self.options[key] = value.lower() if isinstance(value, str) else value
            elif key != "max_episode_length":  # Older releases needed it to allocate the buffer.
                self._fixed(key, value, f"replay_buffer_kwargs' {key}={value}")

    def _policy_kwargs(self, given: Mapping[str, Any]) -> None:
        for key, value in given.items():
            activation = ACTIVATION_OF_TORCH.get(str(value).rpartition(".")[2])
            if key in _OF_POLICY:
                self.options[_OF_POLICY[key]] = value
            elif key in _OF_CRITIC and key in self._declared:
                self.options[key] = value
            elif key == "activation_fn" and activation:
                self.options["activation"] = activation
            elif key in _OF_CRITIC_LSTM:
                if value != _OF_CRITIC_LSTM[key]:
                    log.warning("%s=%s is ignored: here the critic has its own LSTM", key, value)
            else:
                self._fixed(key, value, f"policy_kwargs' {key}={value}")
        if given.get("ortho_init") is False:
            self.options["pytorch_init"] = True

    def _normalize(self, given: Any) -> None:
        arguments = given if isinstance(given, dict) else {}
        is_on = isinstance(given, dict) or kinds.BOOL.convert(given)
        self.options["normalize_obs"] = is_on and arguments.get("norm_obs", True)
        self.options["normalize_reward"] = is_on and arguments.get("norm_reward", True)
        # The Zoo gives the normaliser the entry's gamma, and then saves that with the arguments.
        for key in arguments.keys() - {"norm_obs", "norm_reward", *["gamma"] * self._has_gamma}:
            self._fixed(key, arguments[key], f"normalize's {key}={arguments[key]}")

    def _monitor_kwargs(self, given: Mapping[str, Any]) -> None:
        for key, value in given.items():
            if key == "info_keywords":
                self.options["info_keys"] = list(value)
            else:
                self._fixed(key, value, f"monitor_kwargs' {key}={value}")

    def _wrappers(self, wrappers: list[Any]) -> None:
        """Set the wrappers, and record the scores inside them, where the Zoo has its Monitor.

        A wrapper may clip the rewards, or end an episode at each lost life.
        """
        has_recorder = any("RecordEpisodeStatistics" in str(entry) for entry in wrappers)
        needs_recorder = bool(wrappers) and not has_recorder
        self.options["wrappers"] = ["RecordEpisodeStatistics"] * needs_recorder + wrappers


def _noise(name: Any) -> str:
    """Return the action noise that the Zoo chooses, which is the first whose name is in `name`."""
    for noise in ACTION_NOISES:
        if noise in str(name):
            return noise
    raise ValueError(name)


def _mapping(value: Any) -> dict[str, Any]:
    return dict(_parse_python(value) if isinstance(value, str) else value or {})


def _parse_python(text: str) -> Any:
    """Parse Python such as "dict(net_arch=[64], activation_fn=nn.ReLU)" without running it.

    The result is plain data, in which a dotted name such as nn.ReLU becomes the text "ReLU".
    """
    try:
        return _data(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        shown = " ".join(text.split())[:120]
        raise CaffePGError(f"{shown!r} is more than dicts, lists, numbers and names") from None


def _data(node: Any) -> Any:
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "dict" and not node.args:
        if not all(keyword.arg for keyword in node.keywords):
            raise ValueError("**")
        return {keyword.arg: _data(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Dict):
        return dict(zip(map(_data, node.keys), map(_data, node.values)))
    if isinstance(node, (ast.List, ast.Tuple)):
        return [_data(item) for item in node.elts]
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and isinstance(node.value, (ast.Name, ast.Attribute)):
        _data(node.value)
        return node.attr
    return ast.literal_eval(node)
