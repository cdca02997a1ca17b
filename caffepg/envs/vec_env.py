"""Many envs behind one interface, in which the caller decides when and how each one resets."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Dict, Iterable, Optional, Protocol, Sequence, Tuple

import gymnasium as gym

from caffepg.envs import contract, episode_scores
from caffepg.envs.episode_scores import EpisodeScore
from caffepg.errors import CaffePGError

TIME_LIMIT = "_max_episode_steps"  # This is the attribute of Gymnasium's TimeLimit.
Masks = Optional[Sequence[Any]]  # It is None if no env gave an action mask.
Start = Tuple[Sequence[Any], Masks]  # It has the first observations and their masks.
Ended = Dict[int, bool]  # For each slot whose episode has ended, it says if that was terminated.
# A result has the observations, the rewards, the ends and the masks. At the end of an episode, the
# observation is that episode's final one.
Result = Tuple[Sequence[Any], Any, Ended, Masks]


class VecEnv(Protocol):
    """Several envs with the same spaces, which never reset by themselves if that can be avoided.

    Attributes:
        independent: Whether some of the envs can be stepped and seeded without the others.
        has_time_limit: Whether the envs are known to have a time limit.
        seeds_each: Whether `start` gives each env its own seed.
    """

    size: int
    observation_space: Any
    action_space: Any
    independent: bool
    has_time_limit: bool
    seeds_each: bool

    def start(self, seeds: Sequence[int]) -> Start:
        """Reset every env."""

    def restart(self, slots: Sequence[int], seeds: Sequence[int]) -> Start | None:
        """Reset the envs whose episodes have just ended, or return None if their next step does."""

    def step(self, slots: Sequence[int], actions: Any) -> Result:
        """Take a step. Independent envs get a sequence of actions, and others get a batch."""

    def infos(self, slots: Sequence[int], keys: Sequence[str]) -> Sequence[dict[str, Any]]:
        """Return those of `keys` that each slot's info had in the latest step."""

    def take_episode_scores(self) -> list[EpisodeScore]:
        """Return the scores that the envs have recorded since the last call."""

    def close(self) -> None: ...


class SerialVecEnv:
    """Plain envs in this process. Gymnasium's vector wrappers cost more than a small env does."""

    independent = seeds_each = True

    def __init__(self, envs: Sequence[gym.Env], owned: bool) -> None:
        self.envs, self.size, self._owned = list(envs), len(envs), owned
        self.observation_space, self.action_space = contract.spaces_of(envs[0])
        self.has_time_limit = envs[0].has_wrapper_attr(TIME_LIMIT)
        self._steps = [self._first_step, *(env.step for env in envs[1:])]
        self._resets: list[Any] = [self._first_reset, *(env.reset for env in envs[1:])]
        self._has_action_masks = False  # The attribute may appear only in the first reset.
        self._episode_scores: list[EpisodeScore] = []
        self._latest_infos: dict[int, Any] = {}  # It leaves out the slots with empty infos.

    def wrapped(self, wrap: Callable[[gym.Env], gym.Env]) -> SerialVecEnv:
        """Return the same envs in wrappers. This object still has to close them."""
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
        if self._has_action_masks:  # It may be a method, a property or a plain attribute.
            found = [self.envs[slot].get_wrapper_attr("action_masks") for slot in slots]
            return [mask() if callable(mask) else mask for mask in found]
        return unless_empty([info.get("action_mask") if info else None for info in infos])

    def close(self) -> None:
        if self._owned:
            for env in self.envs:
                env.close()


def unless_empty(masks: Sequence[Any]) -> Masks:
    """Return the masks, or None if all of them are None."""
    for mask in masks:
        if mask is not None:
            return masks
    return None
