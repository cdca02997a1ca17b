"""Steps the envs in the batch slots, and checks and encodes what they return.

Each slot plays one trajectory, and has one row in the net that acts.
"""

from __future__ import annotations

import copy
import math
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from caffepg import kernels
from caffepg.envs.vec_env import Ended, Masks, VecEnv
from caffepg.errors import CaffePGError, log
from caffepg.spaces.composite import Actions
from caffepg.spaces.masks import ObservedMasks, has_key
from caffepg.spaces.observations import Inputs, Observations, first_bad_row


class EpisodeEnds(NamedTuple):
    """The episodes that ended in one step, and their final observations."""

    slots: list[int]
    terminated: list[bool]  # An episode that was not terminated was truncated.
    obs: Inputs
    action_mask: np.ndarray | None
    infos: Sequence[dict[str, Any]] = ()  # Each has the `Slots.final_keys` that the env gave.


class Slots:
    """The envs of one rank, seen as the arrays that a net takes and gives.

    Args:
        vec_env: The envs.
        observations: Encodes their observations.
        actions: Decodes the policy's raw actions.
        next_seed: Returns the seed for a slot's next episode. It is called once for each episode.
        final_keys: The keys to keep of each episode's last info.
        obeys_masks: Whether the envs' action masks are used.
        first: The number of the first slot among those of all ranks, for errors.

    Attributes:
        obs: What each slot sees. A step replaces the arrays with new ones.
        action_mask: The actions that each slot may take, or None if the envs give no masks.
        idle: The slots whose next step is no transition. Such a slot has played its one episode, or
            its vector env spends that step on a reset.
        clock: The number of steps so far.
        step_keys: The keys of `info` to read in every step.
        step_infos: The value of each of those keys in the latest step, with a row for each slot.
            The rows of idle slots are zeros. If all slots were idle, there are no arrays.
    """

    def __init__(
        self,
        vec_env: VecEnv,
        observations: Observations,
        actions: Actions,
        next_seed: Callable[[int], int],
        final_keys: Sequence[str],
        obeys_masks: bool,
        first: int = 0,
    ) -> None:
        self.vec_env, self.size, self.clock = vec_env, vec_env.size, 0
        self._encode, self._actions = observations.encode, actions
        self._commands = actions.commands if vec_env.independent else actions.decode
        row = None if observations.float64_inputs else observations.plain_shape
        self._plain_shape: Any = row and (vec_env.size, *row)
        self._observed_masks = ObservedMasks(observations.space, actions)
        self._obeys_masks = obeys_masks
        may_have_masks = obeys_masks and actions.mask_width and has_key(observations.space)
        if may_have_masks and not self._observed_masks:
            log.warning(
                "the observation's action_mask is not used as a mask, because it is a %s and a "
                "mask needs %d values",
                *(observations.space["action_mask"], actions.mask_width),
            )
        self.final_keys = final_keys
        self.step_keys: Sequence[str] = ()
        self.step_infos: Inputs = {}
        self._next_seed, self._first = next_seed, first
        self._all = list(range(vec_env.size))
        self.obs: Inputs = {}
        self.action_mask: np.ndarray | None = None
        self.idle: list[int] = []
        self._finished: set[int] = set()
        self._resetting: list[int] = []  # After an end, the next step of these slots is a reset.
        self._info_shapes: dict[str, tuple[int, ...]] = {}
        self._once = False  # whether each slot plays one episode, and then waits

    @property
    def playing(self) -> bool:
        return len(self._finished) < self.size

    def start(self, once: bool = False) -> None:
        """Start an episode in every slot. With `once`, no other episode follows it."""
        obs, masks = self.vec_env.start([self._next_seed(slot) for slot in self._all])
        self._once, self._finished, self.idle = once, set(), []
        if self._obeys_masks and (masks is not None or self._observed_masks) and not self.obs:
            self.action_mask = np.ones((self.size, self._actions.mask_width), bool)
        self._see(self._all, obs, masks)
        if self.action_mask is not None:
            self._check_masks(self.action_mask)

    def step(
        self, raw_actions: np.ndarray, commands: Any = None
    ) -> tuple[np.ndarray, EpisodeEnds | None]:
        """Take each slot's action, and start a new episode where one has ended.

        `commands` are the actions as the envs take them, if the caller has decoded them.
        """
        slots = self._all
        if commands is None:
            commands = self._commands(raw_actions)
        if self._finished and self.vec_env.independent:
            slots = [slot for slot in slots if slot not in self._finished]
            commands = [commands[slot] for slot in slots]
            self.obs = {name: array.copy() for name, array in self.obs.items()}
        self.clock += 1
        obs, given, ended, masks = self.vec_env.step(slots, commands)
        # The usual case takes two calls. The general methods also find the cause of an error.
        is_usual = self._plain_shape and masks is self.action_mask is None and slots is self._all
        stacked = kernels.finite_copy(obs, self._plain_shape) if is_usual else None
        if stacked is None:
            self._see(slots, obs, masks)
        else:
            self.obs = {"obs": stacked}
        rewards = kernels.finite_numbers(given, self.size)
        if rewards is None:
            rewards = self._checked(slots, given)
        if self.step_keys:  # The infos are read before any reset, which may reuse their arrays.
            self.step_infos = self._info_arrays()
        if self.idle:
            self.idle = list(self._finished)
        ends = self._end(ended) if ended else None
        if self.action_mask is not None:
            self._check_masks(self.action_mask)
        return rewards, ends

    def _end(self, ended: Ended) -> EpisodeEnds | None:
        over = list(ended)
        if self.action_mask is not None:  # A final state may allow no action, as none is taken.
            blocked = self._actions.rows_without_action(self.action_mask)
            self.action_mask[[slot for slot in blocked if slot in ended]] = True
        if not self._once:
            ends = self._ends(ended)
            self._restart(over, list(map(self._next_seed, over)))
            return ends

        counted = {slot: ended[slot] for slot in over if slot not in self._finished}
        first_ends = self._ends(counted) if counted else None
        self._finished.update(counted)
        self.idle = list(self._finished)
        if not self.vec_env.independent:  # A vector env cannot let these envs rest.
            self._restart(over, [0] * len(over))
        return first_ends

    def _ends(self, ended: Ended) -> EpisodeEnds:
        slots = list(ended)
        final = {name: array.take(slots, 0) for name, array in self.obs.items()}
        action_mask = None if self.action_mask is None else self.action_mask[slots]
        infos = self.vec_env.infos(slots, self.final_keys)
        if any(infos):  # The reset may reuse an info's arrays.
            infos = copy.deepcopy(infos)
        return EpisodeEnds(slots, list(ended.values()), final, action_mask, infos)

    def _restart(self, slots: list[int], seeds: Sequence[int | None]) -> None:
        start = self.vec_env.restart(slots, seeds)
        if start is not None:
            self._see(slots, *start)
        self._resetting = slots if start is None else []
        if start is None and not self._once:
            self.idle = slots

    def rest(self, slots: Sequence[int]) -> None:
        """After `start(once=True)`, treat these slots as if they had played their episodes."""
        self._finished.update(slots)
        self.idle = list({*self.idle, *slots})

    def play_on(self, slot: int) -> None:
        """After `start(once=True)`, let a slot whose episode has just ended play another."""
        self._finished.remove(slot)
        if self.vec_env.independent:
            self._restart([slot], [None])
        if slot not in self._resetting:
            self.idle = [other for other in self.idle if other != slot]

    def _info_arrays(self) -> Inputs:
        arrays: Inputs = {}
        keys, slots = self.step_keys, [slot for slot in self._all if slot not in self.idle]
        for slot, info in zip(slots, self.vec_env.infos(slots, keys)):
            for key in keys:
                value = np.asarray(info.get(key))
                if value.dtype.kind not in "biuf" or not np.isfinite(value).all():
                    raise self._error(slot, f"no finite number as info[{key!r}]")
                shape = self._info_shapes.setdefault(key, value.shape)
                if value.shape != shape:
                    raise self._error(slot, f"info[{key!r}] the shape {value.shape}, not {shape}")
                arrays.setdefault(key, np.zeros((self.size, *shape)))[slot] = value
        return arrays

    def replay(
        self, slot: int, seed: int, raw_actions: np.ndarray, may_step: Callable[[int], bool]
    ) -> float | None:
        """Play the start of an episode again, and return the sum of its rewards.

        `may_step` is asked before each action, while `obs` has what the slot sees. The result is
        None if it says no, or if the episode ends.
        """
        start = self.vec_env.restart([slot], [seed])
        assert start is not None
        self._see([slot], *start)
        total = 0.0
        commands = self._actions.commands(raw_actions) if len(raw_actions) else []
        for step, command in enumerate(commands):
            if not may_step(step):
                return None
            obs, rewards, ended, masks = self.vec_env.step([slot], [command])
            total += as_number(rewards[0])
            if ended:
                return None
            self._see([slot], obs, masks)
        return total

    def _see(self, slots: list[int], obs: Sequence[Any], masks: Masks) -> None:
        """Take in the slots' observations and masks. For fewer than all, `obs` changes in place."""
        inputs = self._encode(obs)
        bad = first_bad_row(inputs)
        if bad is not None:
            raise self._error(slots[bad], "an observation with NaN or infinity")
        if len(slots) == self.size:
            self.obs = inputs
        else:
            rows = slots[0] if len(slots) == 1 else slots  # A list is a slow index.
            for name, array in inputs.items():
                self.obs[name][rows] = array
        if self.action_mask is not None:
            if masks is None:
                masks = self._observed_masks.of(obs)
            self.action_mask = self.action_mask.copy()
            self.action_mask[slots] = True if masks is None else self._actions.encode_masks(masks)
        elif masks is not None and self._obeys_masks:
            raise self._error(slots[0], "an action mask, although its first reset gave none")

    def _checked(self, slots: list[int], given: Any) -> np.ndarray:
        """Return a finite reward for every slot, given the rewards of `slots`."""
        rewards = np.zeros(self.size)
        if type(given) is np.ndarray:  # This comes from a vector env.
            if given.shape[:1] != (self.size,):
                raise self._error(0, f"rewards of the shape {given.shape} for {self.size} envs")
            given = given.tolist()
        for slot, value in zip(slots, given):
            rewards[slot] = reward = float(value) if isinstance(value, float) else as_number(value)
            if not math.isfinite(reward):
                raise self._error(slot, f"the reward {value!r} (NaN, infinite or not a number)")
        return rewards

    def _check_masks(self, action_mask: np.ndarray) -> None:
        rows_without_action = self._actions.rows_without_action(action_mask)
        if len(rows_without_action):
            cause = "an action mask with no legal action, in an unfinished episode"
            raise self._error(rows_without_action[0], cause)

    def _error(self, slot: int, what: str) -> CaffePGError:
        return CaffePGError(f"slot {self._first + slot}, step {self.clock}: the env gave {what}")


def as_number(value: Any) -> float:
    """Return a value as a float, or NaN if it is no number."""
    try:
        return float(np.asarray(value).item())  # In numpy 2.5, float() takes only 0-d arrays.
    except (TypeError, ValueError):
        return math.nan
