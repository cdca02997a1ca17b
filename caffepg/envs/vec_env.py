"""Many envs behind one interface, in which the caller decides when and how each one resets."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Dict, Iterable, Optional, Protocol, Sequence, Tuple

import gymnasium as gym

from caffepg.envs import contract, episode_scores
from caffepg.envs.episode_scores import EpisodeScore
from caffepg.errors import CaffePGError

TIME_LIMIT = "_max_episode_steps"  # the attribute of Gymnasium's TimeLimit
Masks = Optional[Sequence[Any]]  # None where no env gave one
Start = Tuple[Sequence[Any], Masks]  # observations first
Ended = Dict[int, bool]  # the slots whose episodes ended, in order: whether each was terminated
# Observations and rewards first. At an episode's end, the observation is its last.
Result = Tuple[Sequence[Any], Any, Ended, Masks]


class VecEnv(Protocol):
    size: int
    observation_space: Any
    action_space: Any
    independent: bool  # whether some envs can be stepped and seeded without the others
    has_time_limit: bool  # as far as can be seen
    seeds_each: bool  # whether `start` gives each env its own seed

    def start(self, seeds: Sequence[int]) -> Start:
        """Reset every env."""

    def restart(self, slots: Sequence[int], seeds: Sequence[int]) -> Start | None:
        """Reset envs whose episodes have just ended. None: their next step will do it instead."""

    def step(self, slots: Sequence[int], actions: Any) -> Result:
        """Independent envs take a list of actions, and others a batch as a vector env does."""

    def infos(self, slots: Sequence[int], keys: Sequence[str]) -> Sequence[dict[str, Any]]:
        """What these slots' infos had of `keys`, in the latest step."""

    def take_episode_scores(self) -> list[EpisodeScore]:
        """Those that the envs have recorded since the last call."""

    def close(self) -> None: ...


class SerialVecEnv:
    """Plain envs in this process. Gymnasium's vector wrappers cost more than a small env does."""

    independent = seeds_each = True

    def __init__(self, envs: Sequence[gym.Env], owned: bool) -> None:
        self.envs, self.size, self._owned = list(envs), len(envs), owned
        self.observation_space, self.action_space = contract.spaces_of(envs[0])
        self.has_time_limit = envs[0].has_wrapper_attr(TIME_LIMIT)
        self._steps = [self._first_step, *(env.step for env in envs[1:])]
        self._resets: list[Callable[..., Any]] = [
            self._first_reset,
            *(env.reset for env in envs[1:]),
        ]
        self._has_action_masks = False  # an attribute may appear only in the first reset
        self._episode_scores: list[EpisodeScore] = []
        self._latest_infos: dict[int, Any] = {}  # by slot, without the empty ones

    def wrapped(self, wrap: Callable[[gym.Env], gym.Env]) -> SerialVecEnv:
        """The same envs, which this pool still owns."""
        envs = [wrap(env) for env in self.envs]
        return self if envs[0] is self.envs[0] else SerialVecEnv(envs, owned=False)

    def _first_reset(self, **arguments: Any) -> Any:
        env = self.envs[0]
        contract.check_wrappers(env)
        with contract.first_call(contract.RESET):
            result = env.reset(**arguments)
        contract.check_reset(result)
        self._resets[0], self._has_action_masks = env.reset, env.has_wrapper_attr("action_masks")
        return result

    def _first_step(self, action: Any) -> Any:
        with contract.first_call(contract.STEP):
            result = self.envs[0].step(action)
        contract.check_step(result)
        self._steps[0] = self.envs[0].step
        return result

    @classmethod
    def of(cls, make: Callable[[], gym.Env], size: int) -> SerialVecEnv:
        with contextlib.ExitStack() as on_failure:
            envs = [on_failure.enter_context(contextlib.closing(make())) for _ in range(size)]
            if len({id(env.unwrapped) for env in envs}) < size:
                raise CaffePGError("the env function must return a new env each time")
            on_failure.pop_all()
        return cls(envs, owned=True)

    def start(self, seeds: Sequence[int]) -> Start:
        return self.restart(range(self.size), seeds)

    def restart(self, slots: Sequence[int], seeds: Sequence[int]) -> Start:
        obs, infos = [], []
        for slot, seed in zip(slots, seeds):
            first, info = self._resets[slot](seed=seed)
            obs.append(first)
            infos.append(info)
        return obs, self._masks(slots, infos) if self._has_action_masks or any(infos) else None

    def step(self, slots: Sequence[int], actions: Sequence[Any]) -> Result:
        steps, obs, rewards, ended = self._steps, [], [], {}
        infos = self._latest_infos = {}
        for slot, action in zip(slots, actions):
            result = steps[slot](action)
            try:
                seen, reward, terminated, truncated, info = result
            except (ValueError, TypeError):
                raise CaffePGError(f"an env must have {contract.STEP}") from None
            obs.append(seen)
            rewards.append(reward)
            if info:
                infos[slot] = dict(info)  # The env may use its dict again, as in a reset.
            if terminated or truncated:
                ended[slot] = bool(terminated)
                if info and (score := episode_scores.recorded(slot, info)):
                    self._episode_scores.append(score)
        if self._has_action_masks or infos:
            return obs, rewards, ended, self._masks(slots, map(infos.get, slots))
        return obs, rewards, ended, None

    def infos(self, slots: Sequence[int], keys: Sequence[str]) -> Sequence[dict[str, Any]]:
        if not self._latest_infos:
            return [{}] * len(slots)
        latest = [self._latest_infos.get(slot, {}) for slot in slots]
        return [{key: info[key] for key in keys if key in info} for info in latest]

    def take_episode_scores(self) -> list[EpisodeScore]:
        taken, self._episode_scores = self._episode_scores, []
        return sorted(taken, key=lambda score: score.slot)

    def _masks(self, slots: Sequence[int], infos: Iterable[Any]) -> Masks:
        if self._has_action_masks:  # a method, a property or a plain attribute
            found = [self.envs[slot].get_wrapper_attr("action_masks") for slot in slots]
            return [mask() if callable(mask) else mask for mask in found]
        return unless_empty([info.get("action_mask") if info else None for info in infos])

    def close(self) -> None:
        if self._owned:
            for env in self.envs:
                env.close()


def unless_empty(masks: Sequence[Any]) -> Masks:
    for mask in masks:
        if mask is not None:
            return masks
    return None
