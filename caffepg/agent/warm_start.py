"""Implements the option `start_from`, which starts a new run from the model of an earlier run."""

from __future__ import annotations

import inspect
from typing import Any, Iterator

import numpy as np

from caffepg.agent.model import Model
from caffepg.config import sources
from caffepg.config.options import declared
from caffepg.config.settings import AgentSettings
from caffepg.envs.make import is_object, is_same_id
from caffepg.errors import CaffePGError, log
from caffepg.nn.network import Network
from caffepg.runs import checkpoints, directory
from caffepg.spaces.observations import Inputs

_NET_OPTIONS = (
    *("net", "critic_net", "blobs", "net_arch", "activation", "sequence_length"),
    *("features_extractor", "lstm_hidden_size", "n_lstm_layers"),
)
_ACTION_OPTIONS = ("distribution", "squash", "use_sde", "sde_sample_freq", "concentration")
_SCALING_OPTIONS = ("normalize_obs", "normalize_reward", "reward_scale", "clip_reward")
_ENV_OPTIONS = ("wrappers", "frame_stack")
_ALGORITHM_OPTIONS = ("n_atoms", "v_min", "v_max", "n_critics")  # Only some algorithms have these.
_UNITS_OF_VALUES = ("gamma", "normalize_reward", "reward_scale", "clip_reward")


class WarmStart:
    """The newest intact checkpoint of the run that a new run starts from."""

    def __init__(self, path: Any) -> None:
        self.path = directory.as_path(path)
        self._checkpoint, self._config = directory.open_run(self.path)
        self._has_critic = False  # whether estimates of the return have been copied

    def options(self, env: Any, kind: type) -> dict[str, Any]:
        """Return the earlier run's options that rebuild its net and preprocess `env` alike."""
        names = [*_NET_OPTIONS, *_ACTION_OPTIONS, *_SCALING_OPTIONS]
        if not is_object(env):
            names += _ENV_OPTIONS
        names += [name for name in _ALGORITHM_OPTIONS if name in declared(kind)]
        saved = self._config.options
        if is_same_id(env, self._config.env) or self._is_function_for(env, saved["env_kwargs"]):
            names.append("env_kwargs")
        # An imported run names the model's settings. Only its own algorithm takes them all.
        if inherited := checkpoints.unpack(self._checkpoint.files).get("inherited"):
            names += inherited if saved.keys() <= declared(kind).keys() else ["gamma"]
        options = {name: saved[name] for name in names if name in saved}
        for name in ("net", "critic_net"):
            if sources.is_own_file(name, options[name]):
                options[name] = str(self.path / options[name])
        if options.get("concentration"):  # The new run starts at the schedule's last value.
            options["concentration"] = options["concentration"][-1:]
        return {**options, "log_std_init": None}

    def _is_function_for(self, env: Any, kwargs: dict[str, Any]) -> bool:
        """Return whether the earlier run had an env function too, whose arguments `env` takes."""
        if self._config.env is not None or is_object(env):
            return False
        try:
            inspect.signature(env).bind(**kwargs)
        except (TypeError, ValueError):
            return False
        return True

    def warn_of_changes(self, settings: AgentSettings, env: Any) -> None:
        """Warn of the options that are allowed to differ, but that undo some of what was learnt."""
        saved, changes = self._config.options, []
        missing = [x for x in saved.get("wrappers", ()) if x not in settings.wrappers]
        if missing and not is_object(env):
            changes.append(f"its wrappers {missing} are left out")
        if dropped := [x for x in saved.get("env_kwargs", ()) if x not in settings.env_kwargs]:
            changes.append(f"its env_kwargs {dropped} are left out")
        if settings.log_std_init is not None:
            changes.append("log_std_init replaces the deviation that it has learnt")
        for name in _UNITS_OF_VALUES if self._has_critic else ():
            if name in saved and saved[name] != getattr(settings, name):
                values = f"{saved[name]}, and this run has {getattr(settings, name)}"
                changes.append(f"its critic has learnt values with {name} {values}")
        if changes:
            log.warning("this run differs from %s: %s", self.path, "; ".join(changes))

    def reward_statistics(self) -> dict[str, Any] | None:
        """Return the state of the earlier run's reward normaliser, if the run has one."""
        state = checkpoints.unpack(self._checkpoint.files)
        collector = state["ranks"][0]["collector"] if "ranks" in state else state
        return collector.get("rewards")

    def copy_into(self, model: Model) -> None:
        """Copy the earlier run's observation normaliser and matching parameters into `model`."""
        checkpoint = self._checkpoint
        source = Model.from_files(checkpoint.files, str(checkpoint.path), checkpoint.source)
        try:
            source.check_stands_for(model, "this run")
        except CaffePGError as error:
            raise self._error(str(error)) from None
        if bool(source.normalizer) != bool(model.normalizer):
            raise self._error(f"it has normalize_obs: {bool(source.normalizer)}")
        model.normalizer = source.normalizer

        shapes = {name: array.shape for name, array in model.params.items()}
        kept = {name: w for name, w in source.params.items() if shapes.get(name) == w.shape}
        model.parameters.assign(kept)
        self._check_acts_alike(source, model)
        both_have_one = bool(source.outputs.critic and model.outputs.critic)
        self._has_critic = both_have_one or not source.distribution.is_stochastic
        fresh = dict.fromkeys(name.rpartition(".")[0] for name in shapes if name not in kept)
        start = f"starting from {self.path}, at its step {int(checkpoint.path.name):,}"
        log.info("%s%s", start, f"; these layers are new: {', '.join(fresh)}" if fresh else "")

    def copy_into_network(self, network: Network) -> None:
        """Copy the parameters of the network that the earlier run made at the same point, if any.

        Nothing is copied unless the two have the same parameters.
        """
        state = checkpoints.unpack(self._checkpoint.files)
        for saved in _networks_in(state["ranks"][0] if "ranks" in state else state):
            shapes = {name: array.shape for name, array in saved["params"].items()}
            if saved.get("number") == network.number and shapes == network.parameters.shapes:
                network.set_params(saved["params"])
                return
        origin = network.graph.origin
        log.warning(
            "%s has no network like the one from %s, which starts afresh", self.path, origin
        )

    def _check_acts_alike(self, source: Model, model: Model) -> None:
        """Raise CaffePGError unless both models choose the same actions."""
        ours, theirs = model.distribution, source.distribution
        layouts = [[(blob, x.sizes[blob]) for blob in x.export_blobs] for x in (ours, theirs)]
        if layouts[0] != layouts[1]:
            raise self._error(f"it predicts {theirs.sizes}, and this run {ours.sizes}")
        outputs = [x.network.predict(ours.export_blobs, _probe(x), 2) for x in (model, source)]
        if not all(np.allclose(new, old, 1e-3, 1e-4, equal_nan=True) for new, old in zip(*outputs)):
            raise self._error("with its weights, this run's net gives other actions than its own")

    def _error(self, cause: str) -> CaffePGError:
        return CaffePGError(f"cannot start from {self.path}: {cause}")


def _networks_in(state: Any) -> Iterator[dict[str, Any]]:
    """Yield the stored form of each network in a checkpoint's state."""
    if isinstance(state, dict) and "$network" in state:
        yield state["$network"]
    elif isinstance(state, (dict, list)):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _networks_in(item)


def _probe(model: Model) -> Inputs:
    """Return two rows of inputs. Each value is below 1, so an Embed layer reads index 0."""
    rng, shapes = np.random.default_rng(0), model.observations.shapes
    inputs = {name: rng.random((2, *shapes[name])) for name in sorted(shapes)}
    return {**inputs, **model.recurrent_state.zeros(2)}
