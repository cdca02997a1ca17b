"""Adapts a Gymnasium VectorEnv in any autoreset mode to `VecEnv`. All its envs step together."""

from __future__ import annotations

import copy
import functools
from typing import Any, Callable, Sequence

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from caffepg.envs import contract, episode_scores, time_limit
from caffepg.envs.vec_env import MASKS, TIME_LIMIT, Masks, Result, Start, unless_empty
from caffepg.envs.vector_attributes import VectorAttributes
from caffepg.errors import CaffePGError, log
from caffepg.spaces import batches

_FINAL_OBS = ("final_obs", "terminal_observation")  # These are Gymnasium's and SuperSuit's names.
_NEXT_STEP, _SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP


class GymVecEnv(VectorAttributes):
    independent = False

    def __init__(self, env: Any, owned: bool) -> None:
        self.env, self.size, self._owned = env, env.num_envs, owned
        # SuperSuit's vector envs have the spaces of one agent, under the names of the batch's.
        prefix = "single_" if hasattr(env, "single_observation_space") else ""
        self.observation_space, self.action_space = contract.spaces_of(env, prefix)
        self._modes = _stated_modes(env)
        self._mode = self._modes[0] if len(self._modes) == 1 else None  # The first end will tell.
        self.seeds_each, self.time_limit = self.has_single_envs, None
        if not self.has_single_envs:
            self.time_limit = time_limit.stated_by(env)
        elif self.has_attr(TIME_LIMIT):
            self.time_limit = self.call(TIME_LIMIT)[0]
        self.guard: time_limit.Guard | None = None
        self._own_masks: Callable[[], Masks] | None = None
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
            self._own_masks = self._find_masks()
        self._latest, self._awaits_reset = self._read(obs, info), False
        if self.guard:
            self.guard.restart()
        return self._latest

    def _find_masks(self) -> Callable[[], Masks] | None:
        """Return a function that reads the attribute MASKS, which the first reset may have made."""
        owner, core = self.owner(MASKS), self.env.unwrapped
        if owner is not None:
            return functools.partial(self._masks_of_all, owner)
        found = core.call("has_wrapper_attr", MASKS) if self.has_single_envs else ()
        if any(found) and not all(found):
            raise CaffePGError(f"only some envs of the vector env have {MASKS}; give it to all")
        return (lambda: copy.deepcopy(core.call(MASKS))) if any(found) else None

    def _masks_of_all(self, owner: Any) -> Masks:
        given = getattr(owner, MASKS)
        given = copy.deepcopy(given() if callable(given) else given)  # The next step may reuse it.
        masks = batches.of_vector_env(self.action_space, given, self.size)
        if not (hasattr(masks, "__len__") and len(masks) == self.size):
            cause = f"must have a mask for each of its {self.size} envs, and is {given!r:.80}"
            raise CaffePGError(f"the vector env's {MASKS} {cause}")
        return masks

    def _drop_pending_resets(self, seed: Any) -> None:
        """Spend a step on the autoresets that are due.

        Without shared memory, AsyncVectorEnv's reset does not cancel them, so the first step of the
        new episodes would be no transition.
        """
        space, masks = self.action_space, self._read(*self.env.reset(seed=seed))[1]
        actions = [space.sample() for _ in range(self.size)]
        if masks is not None and isinstance(space, gym.spaces.Discrete):
            pairs = zip(actions, masks)
            actions = [a if mask is None else space.start + np.argmax(mask) for a, mask in pairs]
        batch = concatenate(space, actions, create_empty_array(space, self.size))
        _, _, terminated, truncated, _ = self.env.step(batch)
        if np.any(terminated) or np.any(truncated):
            raise CaffePGError(
                "an AsyncVectorEnv with shared_memory=False cannot start new episodes that may "
                "end in one step; use shared memory, or autoreset_mode='SameStep'"
            )

    def restart(self, slots: Sequence[int], seeds: Sequence[int | None]) -> Start | None:
        if self._mode is _NEXT_STEP:
            return None
        if self._mode is AutoresetMode.DISABLED:
            seed = list(map(dict(zip(slots, seeds)).get, range(self.size)))
            options = {"reset_mask": np.isin(np.arange(self.size), slots)}
            result = self.env.reset(seed=seed if self.seeds_each else None, options=options)
            obs, masks = self._read(*result)
        else:
            obs, masks = self._latest
        return batches.rows(obs, slots), None if masks is None else batches.rows(masks, slots)

    def step(self, slots: Sequence[int], actions: Any) -> Result:
        result = self.env.step(batches.cast(self.action_space, actions))
        if len(result) != 5:
            raise CaffePGError(f"a vector env must have {contract.STEP}")
        raw, rewards, terminated, truncated, info = result
        masks_before, self._latest_info = self._latest[1], info
        obs, masks = self._latest = self._read(raw, info)
        over = np.logical_or(terminated, truncated).nonzero()[0].tolist()
        if self.guard:
            self.guard.count_step(over)
        if not over:
            self._awaits_reset = False
            return obs, np.asarray(rewards), {}, masks

        if self._mode is None:
            self._mode = self._mode_shown_by(info, over[0])
        self._awaits_reset = self._mode is _NEXT_STEP
        if self._mode is _SAME_STEP:
            obs = batches.replaced(obs, {slot: self._final_obs(info, slot) for slot in over})
            if masks is not None and masks_before is not None:
                finals = {slot: _final_mask(info, slot, masks_before[slot]) for slot in over}
                masks = batches.replaced(masks, finals)
        return obs, np.asarray(rewards), {slot: bool(terminated[slot]) for slot in over}, masks

    def infos(self, slots: Sequence[int], keys: Sequence[str]) -> Sequence[dict[str, Any]]:
        latest, found = self._latest_info, []
        if isinstance(latest, dict) and latest.keys().isdisjoint(("final_info", *keys)):
            return [{}] * len(slots)
        for slot in slots:
            info = {key: _entry(latest, slot, key) for key in keys}
            final = _entry(latest, slot, "final_info")
            if final is not None:  # The rest is from the reset, except for a vector env's record.
                info = {episode_scores.KEY: info.get(episode_scores.KEY), **final}
            found.append({key: info[key] for key in keys if info.get(key) is not None})
        return found

    def _mode_shown_by(self, info: Any, slot: int) -> AutoresetMode:
        if any(_entry(info, slot, key) is not None for key in _FINAL_OBS):
            return _SAME_STEP
        if self._modes:
            return next(mode for mode in self._modes if mode is not _SAME_STEP)
        log.warning(
            "the vector env has no metadata['autoreset_mode'], and gives no final observation. "
            "So its next step after an episode's end is taken to be a reset"
        )
        return _NEXT_STEP

    def _final_obs(self, info: Any, slot: int) -> Any:
        for key in _FINAL_OBS:
            if _entry(info, slot, key) is not None:
                return _entry(info, slot, key)
        raise CaffePGError("a SAME_STEP vector env must give info['final_obs']")

    def _read(self, obs: Any, info: Any) -> Start:
        return batches.of_vector_env(self.observation_space, obs, self.size), self._masks(info)

    def _masks(self, info: Any) -> Masks:
        if self._own_masks:
            return self._own_masks()
        if isinstance(info, dict):
            if "action_mask" not in info:
                return None
            masks: Any = info["action_mask"]
            is_table = isinstance(masks, np.ndarray) and masks.dtype != object
            if is_table and np.all(info.get("_action_mask", True)):
                return masks
        return unless_empty([_entry(info, slot, "action_mask") for slot in range(self.size)])

    def close(self) -> None:
        if self._owned:
            self.env.close()


def _stated_modes(env: Any) -> list[AutoresetMode]:
    """Return the autoreset mode that a vector env states, or two if it contradicts itself.

    The outermost metadata decides. But in Gymnasium 1.1, all vector envs of one class of envs share
    one metadata dict. So the attribute `autoreset_mode` counts too, unless a wrapper has a dict of
    its own.
    """
    stated, core = env.metadata.get("autoreset_mode"), env.unwrapped
    is_wrappers_own = stated and env.metadata is not core.metadata
    modes = [stated] if is_wrappers_own else [getattr(core, "autoreset_mode", None), stated]
    return list(dict.fromkeys(AutoresetMode(mode) for mode in modes if mode))


def _final_mask(info: Any, slot: int, mask_before: Any) -> Any:
    """Return the mask of a final observation, or the mask before it if the reset has lost it."""
    final = (_entry(info, slot, "final_info") or {}).get("action_mask")
    return mask_before if final is None else final


def _entry(info: Any, slot: int, key: str) -> Any:
    """Return one env's value or None, from a list of dicts or from a dict of arrays."""
    if isinstance(info, (list, tuple)):
        return info[slot].get(key)
    if key not in info or not info.get(f"_{key}", {slot: True})[slot]:
        return None
    if isinstance(info[key], dict):  # An entry such as final_info has arrays of its own.
        return {name: _entry(info[key], slot, name) for name in info[key] if name[:1] != "_"}
    return info[key][slot]
