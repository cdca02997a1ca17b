"""Implements the option `start_from`, which starts a new run from the model of an earlier run."""

from __future__ import annotations

from typing import Any, Collection

import numpy as np

from caffepg import migrate
from caffepg.agent.model import Model
from caffepg.agent.restraint import Restraint
from caffepg.backend.params import Params
from caffepg.config import options
from caffepg.config.off_policy import ReplayOptions
from caffepg.config.resolve import EarlierRun, OptionSources
from caffepg.config.settings import AgentSettings
from caffepg.data.replay import ReplayBuffer
from caffepg.envs.make import is_same_id
from caffepg.envs.source import EnvSource
from caffepg.errors import CaffePGError, log
from caffepg.nn.network import Network
from caffepg.runs import directory
from caffepg.spaces.observations import Inputs

_UNITS_OF_VALUES = ("gamma", "normalize_reward", "reward_scale", "clip_reward")


class WarmStart:
    """The newest intact checkpoint of the run that a new run starts from."""

    def __init__(self, path: Any, arguments: Collection[str]) -> None:
        self._arguments = arguments
        self.path = directory.as_path(path)
        self._checkpoint, config = directory.open_run(self.path)
        state = directory.state_of(self._checkpoint, config)
        self._state = state["ranks"][0] if "ranks" in state else state
        self._ranks = state.get("ranks", [])
        self._env_name = state.get("env_name")
        changed = self._state.get("changed_options", {})
        adapted = {name: x for name, x in changed.items() if isinstance(x, (int, float, str))}
        adapted.pop("learning_starts", None)  # Kept transitions have lowered it for that run alone.
        self.run = EarlierRun(
            self.path, config, state.get("inherited", ()), adapted, state.get("best_score")
        )
        self._has_critic = False  # whether estimates of the return have been copied

    @classmethod
    def named_in(cls, sources: OptionSources[Any]) -> WarmStart | None:
        """Open the run that the option `start_from` names, if that is set."""
        path = sources.start_from()
        return cls(path, () if sources.are_saved else sources.arguments) if path else None

    def sets_anew(self, name: str, settings: AgentSettings) -> bool:
        """Return whether an option is an argument, or differs from the earlier run's."""
        earlier = self.run.config.options.get(name, options.declared(type(settings))[name].default)
        return name in self._arguments or getattr(settings, name) != earlier

    def warn_of_changes(self, settings: AgentSettings, env: EnvSource) -> None:
        """Warn of the options that are allowed to differ, but that undo some of what was learnt."""
        saved = self.run.config.options
        changes = []
        missing = [x for x in saved["wrappers"] if x not in settings.wrappers]
        if missing and not env.is_object:
            changes.append(f"its wrappers {missing} are left out")
        if dropped := [x for x in saved["env_kwargs"] if x not in settings.env_kwargs]:
            changes.append(f"its env_kwargs {dropped} are left out")
        if settings.log_std_init is not None and self.sets_anew("log_std_init", settings):
            changes.append("log_std_init replaces the deviation that it has learnt")
        for name in _UNITS_OF_VALUES if self._has_critic else ():
            if name in saved and saved[name] != getattr(settings, name):
                values = f"{saved[name]}, and this run has {getattr(settings, name)}"
                changes.append(f"its critic has learnt values with {name} {values}")
        if changes:
            log.warning("this run differs from %s: %s", self.path, "; ".join(changes))

    def reward_statistics(self, normalize_reward: bool | str) -> dict[str, Any] | None:
        """Return the state of the earlier run's reward normaliser, if it is of the same kind."""
        earlier = self.run.config.options["normalize_reward"] or True  # An import always has one.
        state = self._state.get("collector", self._state)
        return state["rewards"] if earlier == normalize_reward else None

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
        if source.normalizer:
            model.normalizer = source.normalizer.for_observations(model.observations)

        model.longest_episode = source.longest_episode
        shapes = {name: array.shape for name, array in model.params.items()}
        kept = {name: w for name, w in source.params.items() if shapes.get(name) == w.shape}
        model.parameters.assign(kept)
        self._check_acts_alike(source, model)
        both_have_one = bool(source.outputs.critic and model.outputs.critic)
        self._has_critic = both_have_one or not source.distribution.is_stochastic
        fresh = dict.fromkeys(name.rpartition(".")[0] for name in shapes if name not in kept)
        start = f"starting from {self.path}, at its step {int(checkpoint.path.name):,}"
        log.info("%s%s", start, f"; these layers are new: {', '.join(fresh)}" if fresh else "")

    def copy_into_network(self, network: Network, is_critic: bool) -> bool:
        """Copy the parameters of the network that the earlier run made at the same point, if any.

        Nothing is copied unless the two have the same parameters. The result tells if they had.
        """
        for saved in migrate.tagged(self._state, "$network"):
            shapes = {name: array.shape for name, array in saved["params"].items()}
            if saved["number"] == network.number and shapes == network.parameters.shapes:
                network.set_params(saved["params"])
                return True
        what = "the critic" if is_critic else f"the network from {network.graph.origin}"
        is_expected = not migrate.tagged(self._state, "$network")
        tell = log.info if is_expected else log.warning
        tell("%s starts afresh, because %s has no network of the same shape", what, self.path)
        return False

    def unfinished_restraint(self, params: Params) -> Restraint | None:
        """Return what is left of the earlier run's restraint, for an actor with these `params`."""
        saved = self._state.get("restraint")
        if not saved:
            return None
        first = {name: saved["params"].get(name, array) for name, array in params.items()}
        return Restraint(first, saved["start"] - int(self._checkpoint.path.name), saved["warmup"])

    def copy_into_buffer(
        self, buffer: ReplayBuffer, settings: ReplayOptions, env: EnvSource, env_name: str | None
    ) -> int:
        """Give a buffer the transitions of the earlier run's first, and return their number."""
        stored = [migrate.tagged(rank["algorithm"], "$replay")[:1] for rank in self._ranks]
        states = [state for own in stored for state in own]
        count = sum(len(state["columns"].get("rewards", ())) for state in states)
        if settings.keep_replay is False or not (count or settings.keep_replay):
            return 0
        saved = self.run.config.options
        is_raw = bool(count) and "renormalize" in states[0]
        cause = None
        if not count:
            cause = "it has no transitions"
        elif saved["normalize_reward"] and not is_raw:
            cause = "its rewards were stored normalised"
        elif saved["clip_reward"] and not 0 < (settings.clip_reward or 0) <= saved["clip_reward"]:
            cause = f"its rewards were clipped to {saved['clip_reward']}"
        elif not (settings.keep_replay or self._has_env(settings, env, env_name)):
            cause = "its env is another, and keep_replay is not set"
        if cause and settings.keep_replay:
            raise self._error(f"keep_replay is set, but {cause}")
        if cause:
            log.info("the replay buffer of %s is not kept, because %s", self.path, cause)
            return 0
        buffer.take_over(states, 1 if is_raw else saved["reward_scale"])
        count = min(count, buffer.capacity)
        log.info(
            "keeping %s transitions of %s; keep_replay=False drops them", f"{count:,}", self.path
        )
        return count

    def _has_env(self, settings: AgentSettings, env: EnvSource, env_name: str | None) -> bool:
        saved = self.run.config
        if any(saved.options[x] != getattr(settings, x) for x in ("env_kwargs", "wrappers")):
            return False
        if env.id and saved.env:
            return is_same_id(env.id, saved.env)
        return env_name is not None and env_name == self._env_name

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


def _probe(model: Model) -> Inputs:
    """Return two rows of inputs. Each value is below 1, so an Embed layer reads index 0."""
    rng, shapes = np.random.default_rng(0), model.observations.shapes
    inputs = {name: rng.random((2, *shapes[name])) for name in sorted(shapes)}
    return {**inputs, **model.recurrent_state.zeros(2)}
