"""Many envs behind one interface, in which the caller decides when and how each one resets."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Optional, Protocol, Sequence, Tuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from caffepg.errors import CaffePGError

Masks = Optional[Sequence[Any]]  # None where no env gave one
Start = Tuple[Sequence[Any], Masks]  # observations first
# Observations, rewards, terminated, truncated. At an episode's end, the observation is its last.
Result = Tuple[Sequence[Any], Sequence[Any], Sequence[Any], Sequence[Any], Masks]


class Pool(Protocol):
    size: int
    observation_space: Any
    action_space: Any
    independent: bool  # whether some envs can be stepped and seeded without the others
    seeds_each: bool  # whether `start` gives each env its own seed

    def start(self, seeds: Sequence[int]) -> Start:
        """Reset every env."""

    def restart(self, slots: Sequence[int], seeds: Sequence[int]) -> Start | None:
        """Reset envs whose episodes have just ended. None: their next step will do it instead."""

    def step(self, slots: Sequence[int], actions: Sequence[Any]) -> Result: ...

    def close(self) -> None: ...


class SerialPool:
    """Plain envs in this process. Gymnasium's vector wrappers cost more than a small env does."""

    independent = seeds_each = True

    def __init__(self, envs: Sequence[gym.Env], owned: bool) -> None:
        self.envs, self.size, self._owned = list(envs), len(envs), owned
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        self._steps = [env.step for env in envs]
        self._maskers: list[Any] = []
        if envs[0].has_wrapper_attr("action_masks"):
            self._maskers = [env.get_wrapper_attr("action_masks") for env in envs]

    @classmethod
    def of(cls, make: Callable[[], gym.Env], size: int) -> SerialPool:
        with contextlib.ExitStack() as on_failure:
            envs = [on_failure.enter_context(contextlib.closing(make())) for _ in range(size)]
            if len({id(env.unwrapped) for env in envs}) < size:
                raise CaffePGError("the env function must return a new env each time")
            on_failure.pop_all()
        return cls(envs, owned=True)

    def start(self, seeds: Sequence[int]) -> Start:
        return self.restart(range(self.size), seeds)

    def restart(self, slots: Sequence[int], seeds: Sequence[int]) -> Start:
        results = [self.envs[slot].reset(seed=seed) for slot, seed in zip(slots, seeds)]
        if not (isinstance(results[0], tuple) and isinstance(results[0][-1], dict)):
            raise CaffePGError("the env's reset must return (obs, info), as in Gymnasium")
        obs, infos = zip(*results)
        return obs, self._masks(slots, infos)

    def step(self, slots: Sequence[int], actions: Sequence[Any]) -> Result:
        steps = self._steps
        results = [steps[slot](action) for slot, action in zip(slots, actions)]
        try:
            obs, rewards, terminated, truncated, infos = zip(*results)
        except (ValueError, TypeError):
            raise CaffePGError(
                "the env's step must return (obs, reward, terminated, truncated, info)"
            ) from None
        masks = self._masks(slots, infos) if self._maskers or any(infos) else None
        return obs, rewards, terminated, truncated, masks

    def _masks(self, slots: Sequence[int], infos: Sequence[Any]) -> Masks:
        if self._maskers:
            return [self._maskers[slot]() for slot in slots]
        return unless_empty([info.get("action_mask") if info else None for info in infos])

    def close(self) -> None:
        if self._owned:
            for env in self.envs:
                env.close()


def unless_empty(masks: Sequence[Any]) -> Masks:
    return masks if any(mask is not None for mask in masks) else None


class VectorPool:
    """A VectorEnv, in any autoreset mode. All of its envs step together."""

    independent = False

    def __init__(self, env: Any, owned: bool) -> None:
        self.env, self.size, self._owned = env, env.num_envs, owned
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        core = env.unwrapped
        # The metadata is shared between instances, so it comes second.
        mode = getattr(core, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.seeds_each = isinstance(core, (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv))
        self._asks = self.seeds_each and all(core.call("has_wrapper_attr", "action_masks"))
        self._latest: Start = ([], None)

    def start(self, seeds: Sequence[int]) -> Start:
        return self._read(*self.env.reset(seed=list(seeds) if self.seeds_each else seeds[0]))

    def restart(self, slots: Sequence[int], seeds: Sequence[int]) -> Start | None:
        if self._mode is AutoresetMode.NEXT_STEP:
            return None
        obs, masks = self._latest
        if self._mode is AutoresetMode.DISABLED:
            seed = [dict(zip(slots, seeds)).get(slot) for slot in range(self.size)]
            options = {"reset_mask": np.isin(np.arange(self.size), slots)}
            result = self.env.reset(seed=seed if self.seeds_each else None, options=options)
            obs, masks = self._read(*result)
        return [obs[slot] for slot in slots], masks and [masks[slot] for slot in slots]

    def step(self, slots: Sequence[int], actions: Sequence[Any]) -> Result:
        batch = np.array(actions, self.action_space.dtype)
        raw, rewards, terminated, truncated, info = self.env.step(batch)
        obs, masks = self._latest = self._read(raw, info)
        if self._mode is AutoresetMode.SAME_STEP and (terminated.any() or truncated.any()):
            if "final_obs" not in info:
                raise CaffePGError("a SAME_STEP vector env must give info['final_obs']")
            ended = terminated | truncated
            obs = [info["final_obs"][slot] if ended[slot] else obs[slot] for slot in slots]
            if masks:
                finals = self._masks_in(info.get("final_info", {})) or [None] * self.size
                masks = [finals[slot] if ended[slot] else masks[slot] for slot in slots]
        return obs, rewards.tolist(), terminated.tolist(), truncated.tolist(), masks

    def _read(self, obs: Any, info: dict[str, Any]) -> Start:
        if isinstance(obs, (dict, tuple)):
            obs = list(iterate(self.env.observation_space, obs))
        if self._asks:
            return obs, self.env.unwrapped.call("action_masks")
        return obs, self._masks_in(info)

    def _masks_in(self, info: dict[str, Any]) -> Masks:
        if "action_mask" not in info:
            return None
        given = info.get("_action_mask", [True] * self.size)
        return [mask if valid else None for mask, valid in zip(info["action_mask"], given)]

    def close(self) -> None:
        if self._owned:
            self.env.close()
