"""Many envs behind one interface, in which the caller decides when and how each one resets."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Dict, Iterable, Mapping, Optional, Protocol, Sequence, Tuple

import gymnasium as gym

from caffepg.envs import contract, copies
from caffepg.errors import CaffePGError

TIME_LIMIT = "_max_episode_steps"  # This is the attribute of Gymnasium's TimeLimit.
MASKS = "action_masks"  # An env may give its mask as a method, a property or a plain attribute.
Masks = Optional[Sequence[Any]]  # It is None if no env gave an action mask.
Start = Tuple[Sequence[Any], Masks]  # It has the first observations and their masks.
Ended = Dict[int, bool]  # For each slot whose episode has ended, it says if that was terminated.
# A result has the observations, the rewards, the ends and the masks. At the end of an episode, the
# observation is that episode's final one.
Result = Tuple[Sequence[Any], Any, Ended, Masks]


class EachRow:
    """As the only argument of `VecEnv.call`, it calls a method with each row, in one request."""

    def __init__(self, rows: Sequence[Sequence[Any]]) -> None:
        self.rows = rows


class VecEnv(Protocol):
    """Several envs with the same spaces, which never reset by themselves if that can be avoided.

    Attributes:
        independent: Whether some of the envs can be stepped and seeded without the others.
        time_limit: The most steps in an episode, or None if no time limit is known.
        seeds_each: Whether `start` gives each env its own seed.
    """

    size: int
    observation_space: Any
    action_space: Any
    independent: bool
    time_limit: int | None
    seeds_each: bool

    def start(self, seeds: Sequence[int]) -> Start:
        """Reset every env."""

    def restart(self, slots: Sequence[int], seeds: Sequence[int | None]) -> Start | None:
        """Reset the envs whose episodes have just ended, or return None if their next step does."""

    def step(self, slots: Sequence[int], actions: Any) -> Result:
        """Take a step. Independent envs get a sequence of actions, and others get a batch."""

    def infos(self, slots: Sequence[int], keys: Sequence[str]) -> Sequence[dict[str, Any]]:
        """Return those of `keys` that each slot's info had in the latest step."""

    def has_attr(self, name: str) -> bool:
        """Return whether each env, or one of its wrappers, has this attribute."""

    def call(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        slots: Sequence[int] | None = None,
    ) -> list[Any]:
        """Return each env's attribute, or its method's result. `slots` needs independent envs."""

    def set_attr(self, name: str, values: Mapping[int, Any]) -> None:
        """Set an attribute to the value for each slot. Only independent envs can be left out."""

    def close(self) -> None: ...


class SerialVecEnv:
    """Plain envs in this process. Gymnasium's vector wrappers cost more than a small env does."""

    independent = seeds_each = True

    def __init__(self, envs: Sequence[gym.Env], owned: bool) -> None:
        self.envs, self.size, self._owned = list(envs), len(envs), owned
        self.observation_space, self.action_space = contract.spaces_of(envs[0])
        self.time_limit = self.call(TIME_LIMIT)[0] if self.has_attr(TIME_LIMIT) else None
        for env in envs:
            copies.keep_copies_of_frames(env)
        self._steps: list[Any] = [functools.partial(self._early_step, i) for i in range(len(envs))]
        self._first_obs: dict[int, Any] = {}
        self._resets: list[Any] = [
            functools.partial(self._first_reset, i) for i in range(len(envs))
        ]
        self._with_masks: set[int] = set()  # These slots' envs have the attribute MASKS.
        self._latest_infos: dict[int, Any] = {}  # It leaves out the slots with empty infos.

    def _first_reset(self, slot: int, **arguments: Any) -> Any:
        env = self.envs[slot]
        if slot:
            result = env.reset(**arguments)
        else:
            with contract.first_call(contract.RESET):
                result = env.reset(**arguments)
            contract.check_reset(result)
        self._resets[slot] = env.reset
        if env.has_wrapper_attr(MASKS):  # The attribute may appear only in the first reset.
            self._with_masks.add(slot)
        return result

    def _early_step(self, slot: int, action: Any) -> Any:
        """Step with checks and with a copy, until the envs are known to share no observation."""
        is_first = not self._first_obs
        with contract.first_call(contract.STEP) if is_first else contextlib.nullcontext():
            result = self.envs[slot].step(action)
        contract.check_step(result)
        self._first_obs[slot] = result[0]
        if len(self._first_obs) == self.size:
            others = [obs for other, obs in self._first_obs.items() if other != slot][:1]
            if not any(copies.have_shared_parts(result[0], obs) for obs in others):
                self._steps[:] = [env.step for env in self.envs]
        return (copies.copied(result[0]), *result[1:])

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

    def restart(self, slots: Sequence[int], seeds: Sequence[int | None]) -> Start:
        obs, infos = [], []
        for slot, seed in zip(slots, seeds):
            first, info = self._resets[slot](seed=seed)
            obs.append(copies.copied(first) if len(slots) > 1 else first)
            infos.append(info)
        return obs, self._masks(slots, infos) if self._with_masks or any(infos) else None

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
                infos[slot] = dict(info)  # Several envs may share one dict.
            if terminated or truncated:
                ended[slot] = bool(terminated)
        if self._with_masks or infos:
            return obs, rewards, ended, self._masks(slots, map(infos.get, slots))
        return obs, rewards, ended, None

    def infos(self, slots: Sequence[int], keys: Sequence[str]) -> Sequence[dict[str, Any]]:
        if not self._latest_infos:
            return [{}] * len(slots)
        latest = [self._latest_infos.get(slot, {}) for slot in slots]
        return [{key: info[key] for key in keys if key in info} for info in latest]

    def _masks(self, slots: Sequence[int], infos: Iterable[Any]) -> Masks:
        masks = [info.get("action_mask") if info else None for info in infos]
        for index, slot in enumerate(slots) if self._with_masks else ():
            if slot in self._with_masks:
                mask = self.envs[slot].get_wrapper_attr(MASKS)
                masks[index] = mask() if callable(mask) else mask
        return unless_empty(masks)

    def has_attr(self, name: str) -> bool:
        return all(env.has_wrapper_attr(name) for env in self.envs)

    def call(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        slots: Sequence[int] | None = None,
    ) -> list[Any]:
        envs = self.envs if slots is None else [self.envs[slot] for slot in slots]
        found = [env.get_wrapper_attr(name) for env in envs]
        given = (tuple(args), dict(kwargs or {}))
        return [_called(x, *copies.copied(given)) if callable(x) else x for x in found]

    def set_attr(self, name: str, values: Mapping[int, Any]) -> None:
        for slot, value in values.items():
            self.envs[slot].set_wrapper_attr(name, copies.copied(value))

    def close(self) -> None:
        if self._owned:
            with contextlib.ExitStack() as stack:  # One env's failure must not leave others open.
                for env in reversed(self.envs):
                    stack.callback(env.close)


def _called(method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if len(args) == 1 and isinstance(args[0], EachRow):
        return [method(*row) for row in args[0].rows]
    return method(*args, **kwargs)


def unless_empty(masks: Sequence[Any]) -> Masks:
    """Return the masks, or None if all of them are None."""
    for mask in masks:
        if mask is not None:
            return masks
    return None
