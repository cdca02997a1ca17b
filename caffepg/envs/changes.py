"""Describes a change that a program has made to the envs, so that a resumed run can repeat it."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from caffepg.envs.vec_env import VecEnv


class Change(NamedTuple):
    """A call of `set_attr` or of `call` in `agent.envs`."""

    clock: int  # the number of steps that each slot had taken
    name: str
    values: list[Any] | None  # the attribute's value for each slot, or None for a method's call
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}

    def apply(self, vec_env: VecEnv, slots: Sequence[int]) -> None:
        if self.values is None:
            vec_env.call(self.name, self.args, self.kwargs, slots)
        else:  # With fewer MPI ranks than before, a rank has more slots than values.
            vec_env.set_attr(self.name, {i: self.values[i % len(self.values)] for i in slots})
