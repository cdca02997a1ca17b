"""Finds a Stable-Baselines3 model's VecNormalize, and converts its statistics."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from caffepg.envs.normalizers import EPSILON, ObservationNormalizer, RunningMeanStd
from caffepg.errors import CaffePGError, log
from caffepg.interop.sb3 import wrappers
from caffepg.spaces.observations import Observations

_ADVICE = (
    "Pass vec_normalize=VecNormalize.load(path, env), or vec_normalize=False if the model's "
    "observations were not normalised"
)


class Normalizers(NamedTuple):
    """The VecNormalize that scales a model's observations, and the one that scales its rewards."""

    of_obs: Any = None
    of_rewards: Any = None

    def options(self) -> dict[str, bool]:
        return {"normalize_obs": bool(self.of_obs), "normalize_reward": bool(self.of_rewards)}

    def statistics(self) -> dict[Any, Any]:
        """Return the statistics of each normalised key. None stands for a whole observation."""
        found = self.of_obs.obs_rms if self.of_obs else {}
        return found if isinstance(found, dict) else {None: found}

    def for_observations(self, observations: Observations) -> ObservationNormalizer | None:
        """Return our normaliser that does what `of_obs` does."""
        if not self.of_obs:
            return None
        by_input = {"obs" if key is None else key: x for key, x in self.statistics().items()}
        for name, rms in by_input.items():
            if name in observations.images:
                raise CaffePGError("VecNormalize on an image cannot be carried over")
            if name not in observations.spaces or rms.mean.shape != observations.spaces[name].shape:
                raise CaffePGError(f"the VecNormalize is not for the space {observations.space}")
        result = ObservationNormalizer(observations, float(self.of_obs.clip_obs))
        result.restore({name: _state(rms, self.of_obs.epsilon) for name, rms in by_input.items()})
        return result

    def reward_statistics(self) -> dict[str, Any] | None:
        source = self.of_rewards or self.of_obs
        return _state(source.ret_rms, source.epsilon) if source else None


def _state(statistics: Any, epsilon: float) -> dict[str, Any]:
    """Return the state of our RunningMeanStd, with a variance that makes up for our epsilon."""
    variance = np.maximum(statistics.var + epsilon - EPSILON, 0)
    return RunningMeanStd.state_with(statistics.mean, variance, statistics.count)


def of_env(vec_env: Any) -> Normalizers:
    """Return the normalisers among a VecEnv's wrappers, and refuse those that a run cannot hold."""
    from stable_baselines3.common.vec_env import VecNormalize

    of_obs = of_rewards = None
    for wrapper in wrappers.vec_wrappers(vec_env):
        name, is_normalizer = type(wrapper).__name__, isinstance(wrapper, VecNormalize)
        is_passive = name in (*wrappers.PASSIVE, "VecTransposeImage")
        if of_obs and (wrapper.norm_obs if is_normalizer else not is_passive):
            raise CaffePGError(
                f"a {name} around a VecNormalize cannot be carried over, since a run normalises "
                "its observations after all of its wrappers"
            )
        if is_normalizer:
            of_obs = wrapper if wrapper.norm_obs else of_obs
            of_rewards = wrapper if wrapper.norm_reward else of_rewards
    return Normalizers(of_obs, of_rewards)


def of_model(model: Any, given: Any) -> Normalizers:
    """Return the normalisers of a model. `given` is the argument `vec_normalize`."""
    from stable_baselines3.common.vec_env import VecNormalize

    found = of_env(model.get_env())
    if isinstance(given, VecNormalize):
        return Normalizers(given if given.norm_obs else None, given if given.norm_reward else None)
    if given is not None and given is not False:
        raise CaffePGError(
            f"vec_normalize must be a VecNormalize, not {given!r:.80}. caffepg never unpickles a "
            f"file. {_ADVICE}"
        )
    if given is None and model.get_vec_normalize_env() is None:
        _check_had_none(model)
    return found


def _check_had_none(model: Any) -> None:
    """Refuse a model that was trained behind a VecNormalize, which its saved file does not hold."""
    original, last = model._last_original_obs, model._last_obs
    if original is None:
        return
    # An on-policy model keeps an original observation only behind a VecNormalize. A model with a
    # replay buffer always keeps one, so the only sign is a last observation outside the space.
    has_replay, space = hasattr(model, "replay_buffer"), model.observation_space
    if has_replay and model.replay_buffer is not None and model.replay_buffer.size():
        return  # It was trained in this process, on the env that it has.
    if has_replay and (last is None or _is_inside(last, space) or not _is_inside(original, space)):
        log.warning("a saved model does not say whether it had a VecNormalize. %s", _ADVICE)
        return
    raise CaffePGError(f"the model was trained behind a VecNormalize, which it lacks. {_ADVICE}")


def _is_inside(batch: Any, space: Any) -> bool:
    if isinstance(batch, dict):
        return all(_is_inside(batch[key], space[key]) for key in batch)
    return not hasattr(space, "low") or bool(((batch >= space.low) & (batch <= space.high)).all())
