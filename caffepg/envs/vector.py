"""A Gymnasium VectorEnv as a pool, in any autoreset mode. All of its envs step together."""

from __future__ import annotations

from typing import Any, Sequence

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from caffepg.envs import contract
from caffepg.envs.games import Game
from caffepg.envs.pools import TIME_LIMIT, Masks, Result, Start, unless_empty
from caffepg.errors import CaffePGError, log

_FINAL_OBS = ("final_obs", "terminal_observation")  # Gymnasium's name, and SuperSuit's


class VectorPool:
    independent = False

    def __init__(self, env: Any, owned: bool) -> None:
        self.env, self.size, self._owned = env, env.num_envs, owned
        # SuperSuit's vector envs have the spaces of one agent, under the names of the batch's.
        prefix = "single_" if hasattr(env, "single_observation_space") else ""
        self.observation_space, self.action_space = contract.spaces_of(env, prefix)
        self._batch_space = gym.vector.utils.batch_space(self.observation_space, self.size)
        contract.check_wrappers(env)
        core = env.unwrapped
        # The metadata is shared between instances, so it comes second.
        mode = getattr(core, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode) if mode else None  # else its first ending will show
        self.seeds_each = isinstance(core, (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv))
        self.has_time_limit = self.seeds_each and all(self._call("has_wrapper_attr", TIME_LIMIT))
        self._asks = False  # whether the envs have `action_masks`
        self._latest: Start = ([], None)
        self._latest_info: Any = {}
        self._awaits_reset = False

    def start(self, seeds: Sequence[int]) -> Start:
        seed = list(seeds) if self.seeds_each else seeds[0]
        if self._awaits_reset and getattr(self.env.unwrapped, "shared_memory", True) is False:
            self._drop_pending_resets(seed)
        if len(self._latest[0]):
            obs, info = self.env.reset(seed=seed)
        else:
            with contract.first_call(contract.RESET):
                obs, info = self.env.reset(seed=seed)
            self._asks = self.seeds_each and all(self._call("has_wrapper_attr", "action_masks"))
        self._latest, self._awaits_reset = self._read(obs, info), False
        return self._latest

    def _drop_pending_resets(self, seed: Any) -> None:
        """Without shared memory, AsyncVectorEnv's reset forgets to cancel an autoreset that is
        due, and the next step would be no transition. So a step is spent on it first."""
        masks = self._read(*self.env.reset(seed=seed))[1] or [None] * self.size
        actions = [self.action_space.sample() for _ in masks]
        if isinstance(self.action_space, gym.spaces.Discrete):
            start = self.action_space.start
            actions = [a if m is None else start + np.argmax(m) for a, m in zip(actions, masks)]
        _, _, terminated, truncated, _ = self.env.step(self._batched(actions))
        if np.any(terminated) or np.any(truncated):
            raise CaffePGError(
                "an AsyncVectorEnv with shared_memory=False cannot start new episodes that may "
                "end in one step; use shared memory, or autoreset_mode='SameStep'"
            )

    def restart(self, slots: Sequence[int], seeds: Sequence[int]) -> Start | None:
        if self._mode is AutoresetMode.NEXT_STEP:
            return None
        if self._mode is AutoresetMode.DISABLED:
            seed = [dict(zip(slots, seeds)).get(slot) for slot in range(self.size)]
            options = {"reset_mask": np.isin(np.arange(self.size), slots)}
            result = self.env.reset(seed=seed if self.seeds_each else None, options=options)
            obs, masks = self._read(*result)
        else:
            obs, masks = self._latest
        return [obs[slot] for slot in slots], masks and [masks[slot] for slot in slots]

    def step(self, slots: Sequence[int], actions: Sequence[Any]) -> Result:
        result = self.env.step(self._batched(actions))
        if len(result) != 5:
            raise CaffePGError(f"a vector env must have {contract.STEP}")
        raw, rewards, terminated, truncated, info = result
        ended = np.logical_or(terminated, truncated).nonzero()[0].tolist()
        masks_before, self._latest_info = self._latest[1], info
        obs, masks = self._latest = self._read(raw, info)
        if ended and self._mode is None:
            self._mode = self._mode_shown_by(info, ended[0])
        self._awaits_reset = bool(ended) and self._mode is AutoresetMode.NEXT_STEP
        if ended and self._mode is AutoresetMode.SAME_STEP:
            obs = [self._final_obs(info, s) if s in ended else obs[s] for s in slots]
            if masks and masks_before:
                masks = [
                    _final_mask(info, s, masks_before[s]) if s in ended else masks[s] for s in slots
                ]
        rewards, terminated, truncated = map(np.asarray, (rewards, terminated, truncated))
        return obs, rewards.tolist(), terminated.tolist(), truncated.tolist(), masks

    def _batched(self, actions: Sequence[Any]) -> Any:
        space = self.action_space
        if isinstance(space, (gym.spaces.Dict, gym.spaces.Tuple)):
            return concatenate(space, actions, create_empty_array(space, self.size))
        return np.array(actions, space.dtype)

    def infos(self, slots: Sequence[int], keys: Sequence[str]) -> Sequence[dict[str, Any]]:
        found = []
        for slot in slots:
            info = _entry(self._latest_info, slot, "final_info")  # the others are then the reset's
            if info is None:
                info = {key: _entry(self._latest_info, slot, key) for key in keys}
            found.append({key: info[key] for key in keys if info.get(key) is not None})
        return found

    def _mode_shown_by(self, info: Any, slot: int) -> AutoresetMode:
        if any(_entry(info, slot, key) is not None for key in _FINAL_OBS):
            return AutoresetMode.SAME_STEP
        log.warning(
            "the vector env has no metadata['autoreset_mode'], and gives no final observation. "
            "So its next step after an episode's end is taken to be a reset"
        )
        return AutoresetMode.NEXT_STEP

    def _final_obs(self, info: Any, slot: int) -> Any:
        for key in _FINAL_OBS:
            if _entry(info, slot, key) is not None:
                return _entry(info, slot, key)
        raise CaffePGError("a SAME_STEP vector env must give info['final_obs']")

    def _read(self, obs: Any, info: Any) -> Start:
        if isinstance(obs, (dict, tuple)):
            obs = list(iterate(self._batch_space, obs))
        return obs, self._masks(info)

    def _masks(self, info: Any) -> Masks:
        if self._asks:
            return self._call("action_masks")
        if isinstance(info, dict) and "action_mask" not in info:
            return None
        return unless_empty([_entry(info, slot, "action_mask") for slot in range(self.size)])

    def _call(self, name: str, *arguments: Any) -> Sequence[Any]:
        return self.env.unwrapped.call(name, *arguments)

    def take_games(self) -> list[Game]:
        """Gymnasium's recorder for vector envs miscounts in some modes, so it is not asked."""
        return []

    def close(self) -> None:
        if self._owned:
            self.env.close()


def _final_mask(info: Any, slot: int, mask_before: Any) -> Any:
    """After the reset, `action_masks` cannot be asked for it, so the one before stands in."""
    final = (_entry(info, slot, "final_info") or {}).get("action_mask")
    return mask_before if final is None else final


def _entry(info: Any, slot: int, key: str) -> Any:
    """One env's value, or None. `info` is a list with a dict for each env, or a dict of arrays."""
    if isinstance(info, (list, tuple)):
        return info[slot].get(key)
    if key not in info or not info.get(f"_{key}", {slot: True})[slot]:
        return None
    if isinstance(info[key], dict):  # such as final_info, which has arrays of its own
        return {name: _entry(info[key], slot, name) for name in info[key] if name[:1] != "_"}
    return info[key][slot]
