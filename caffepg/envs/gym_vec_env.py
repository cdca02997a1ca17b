"""Adapts a Gymnasium VectorEnv in any autoreset mode to `VecEnv`. All its envs step together."""

from __future__ import annotations

from typing import Any, Sequence

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from caffepg.envs import contract
from caffepg.envs.episode_scores import EpisodeScore
from caffepg.envs.vec_env import TIME_LIMIT, Masks, Result, Start, unless_empty
from caffepg.errors import CaffePGError, log
from caffepg.spaces import batches

_FINAL_OBS = ("final_obs", "terminal_observation")  # These are Gymnasium's and SuperSuit's names.
_NEXT_STEP, _SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP


class GymVecEnv:
    independent = False

    def __init__(self, env: Any, owned: bool) -> None:
        self.env, self.size, self._owned = env, env.num_envs, owned
        # SuperSuit's vector envs have the spaces of one agent, under the names of the batch's.
        prefix = "single_" if hasattr(env, "single_observation_space") else ""
        self.observation_space, self.action_space = contract.spaces_of(env, prefix)
        contract.check_wrappers(env)
        core = env.unwrapped
        # The metadata is shared between instances, so it comes second.
        mode = getattr(core, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode) if mode else None  # Otherwise the first end tells.
        self.seeds_each = isinstance(core, (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv))
        self.has_time_limit = self._all_have(TIME_LIMIT)
        self._has_action_masks = False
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
            self._has_action_masks = self._all_have("action_masks")
        self._latest, self._awaits_reset = self._read(obs, info), False
        return self._latest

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

    def restart(self, slots: Sequence[int], seeds: Sequence[int]) -> Start | None:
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
            # If there is a final_info, the other entries are from the reset.
            info = _entry(latest, slot, "final_info")
            if info is None:
                info = {key: _entry(latest, slot, key) for key in keys}
            found.append({key: info[key] for key in keys if info.get(key) is not None})
        return found

    def _mode_shown_by(self, info: Any, slot: int) -> AutoresetMode:
        if any(_entry(info, slot, key) is not None for key in _FINAL_OBS):
            return _SAME_STEP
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
        if self._has_action_masks:
            return self.env.unwrapped.call("action_masks")
        if isinstance(info, dict):
            if "action_mask" not in info:
                return None
            masks: Any = info["action_mask"]
            is_table = isinstance(masks, np.ndarray) and masks.dtype != object
            if is_table and np.all(info.get("_action_mask", True)):
                return masks
        return unless_empty([_entry(info, slot, "action_mask") for slot in range(self.size)])

    def _all_have(self, attribute: str) -> bool:
        return self.seeds_each and all(self.env.unwrapped.call("has_wrapper_attr", attribute))

    def take_episode_scores(self) -> list[EpisodeScore]:
        """Return none, because Gymnasium's recorder for vector envs miscounts in some modes."""
        return []

    def close(self) -> None:
        if self._owned:
            self.env.close()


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
