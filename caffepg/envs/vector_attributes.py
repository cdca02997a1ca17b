"""Reaches an attribute of a Gymnasium VectorEnv: in a vector wrapper, in itself, or in its envs."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import gymnasium as gym
import numpy as np

from caffepg.errors import CaffePGError


class VectorAttributes:
    """The methods of `VecEnv` for attributes. The outermost object with the attribute is used."""

    env: Any
    size: int

    @property
    def has_single_envs(self) -> bool:
        return isinstance(self.env.unwrapped, (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv))

    def owner(self, name: str) -> Any:
        """Return the vector wrapper or vector env that has an attribute itself, or None.

        What every vector env has, such as `render`, is left to the single envs if there are any.
        """
        if self.has_single_envs and hasattr(gym.vector.VectorEnv, name):
            return None
        layer = self.env
        while not hasattr(layer, name):
            if not isinstance(layer, gym.vector.VectorWrapper):
                return None
            layer = layer.env
        return layer

    def has_attr(self, name: str) -> bool:
        if self.owner(name) is not None:
            return True
        return self.has_single_envs and all(self.env.unwrapped.call("has_wrapper_attr", name))

    def call(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        slots: Sequence[int] | None = None,
    ) -> list[Any]:
        owner = self.owner(name)
        if owner is None:
            return list(self.env.unwrapped.call(name, *args, **(kwargs or {})))
        found = getattr(owner, name)
        result = found(*args, **(kwargs or {})) if callable(found) else found
        return list(result) if self._is_for_each(result) else [result] * self.size

    def set_attr(self, name: str, values: Mapping[int, Any]) -> None:
        owner, given = self.owner(name), list(values.values())
        if owner is None and self.has_single_envs:
            self.env.unwrapped.set_attr(name, given)
            return
        owner = self.env.unwrapped if owner is None else owner
        current = getattr(owner, name, None)
        if self._is_for_each(current):
            setattr(owner, name, np.array(given) if isinstance(current, np.ndarray) else given)
        elif all(value is given[0] or np.array_equal(value, given[0]) for value in given):
            setattr(owner, name, given[0])
        else:
            raise CaffePGError(f"the vector env has one {name} for all its envs, so give one value")

    def _is_for_each(self, value: Any) -> bool:
        is_sequence = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
        return is_sequence and len(value) == self.size
