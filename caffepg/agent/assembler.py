"""Turns the steps that have been played into a rollout, with its rewards ready to learn from."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from caffepg import tracing
from caffepg.agent.model import Model
from caffepg.comm import Comm
from caffepg.config.settings import AgentSettings
from caffepg.data.rollout import (
    Layout,
    Rollout,
    RolloutBuffer,
    gathered,
)
from caffepg.distributions.base import Mask
from caffepg.envs.normalizers import RewardNormalizer
from caffepg.errors import CaffePGError, unknown
from caffepg.estimators.checks import floats
from caffepg.recording.decorator import jit_part
from caffepg.spaces.observations import Inputs


class Assembler:
    """Orders the rows, completes the normalisers' work, and clips and scales the rewards.

    Attributes:
        reward_normalizer: The normaliser that `normalize_reward` asks for.
    """

    def __init__(
        self, model: Model, settings: AgentSettings, normalize_reward: bool | str, comm: Comm
    ) -> None:
        _check_part_rewards(settings, model.distribution.parts)
        self._model = model
        self._settings = settings
        self._comm = comm
        self.reward_normalizer = None
        if normalize_reward:
            self.reward_normalizer = RewardNormalizer(settings.gamma, normalize_reward)

    def finish(
        self, buffer: RolloutBuffer, inputs: Inputs, action_mask: Mask, discounted: np.ndarray
    ) -> tuple[Rollout, np.ndarray]:
        """Return the rollout, and the env's own rewards.

        Args:
            buffer: The steps.
            inputs: What the slots see after them.
            action_mask: The actions that the slots may take then.
            discounted: Each slot's discounted return so far, which this brings up to date.
        """
        layout = buffer.layout()
        make = self._recorded_fields if buffer.has_common_layout() else self._fields
        finals = buffer.final_observations()
        found = make(layout, buffer.columns, finals, inputs, action_mask, discounted)
        fields, own_rewards, carried = found
        if carried is not None:
            discounted[...] = carried
        if self.reward_normalizer:
            self.publish_reward_factor()
        rollout = Rollout(self._model.codecs, **fields, pieces=layout.pieces)
        if self._settings.part_rewards:
            rollout.part_rewards = self._part_rewards(rollout)
        return rollout, own_rewards

    @jit_part
    def _recorded_fields(self, layout: Layout, columns: dict[Any, np.ndarray], *rest: Any) -> Any:
        """Do what `_fields` does, but leave the buffer its columns."""
        return self._fields(layout, dict(columns), *rest)

    def _fields(
        self,
        layout: Layout,
        columns: dict[Any, np.ndarray],
        finals: Mapping[Any, list[np.ndarray]],
        inputs: Inputs,
        action_mask: Mask,
        discounted: np.ndarray,
    ) -> tuple[dict[str, Any], np.ndarray, np.ndarray | None]:
        """Return the rollout's fields, the env's own rewards, and any new `discounted`."""
        fields = gathered(columns, layout, finals, inputs, action_mask, self._model.codecs)
        steps = len(layout.cells)
        if normalizer := tracing.watch(self._model, "normalizer"):
            normalizer.merge(self._comm.allreduce)
            last = normalizer({name: x[steps:] for name, x in fields["raw_inputs"].items()})
            for name in normalizer.affine:
                fields["net_inputs"][name][steps:] = last[name]

        own_rewards = fields["rewards"]
        rewards = self._clipped(own_rewards)
        scale = self._settings.reward_scale
        carried = None
        if normalizer := self.reward_normalizer:
            seen = rewards
            if normalizer.needs_returns:
                seen, carried = tracing.call(self._returns, rewards, layout, discounted)
            normalizer.observe(seen, self._comm.allreduce)
            normalized = normalizer.scaled(rewards)
            factor = tracing.read(normalizer, "factor") * scale
            fields["normalization"] = (rewards, normalized * scale, factor)
            rewards = normalized
        fields["rewards"] = rewards * scale
        return fields, own_rewards, carried

    def _returns(
        self, rewards: np.ndarray, layout: Layout, discounted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each episode's discounted sum of rewards up to each step, and `discounted`."""
        assert self.reward_normalizer
        slots = layout.slots
        before = discounted[slots] * (np.diff(slots, prepend=-1) != 0)  # for a slot's first piece
        returns = self.reward_normalizer.running_returns(rewards, layout.starts, before)
        carried = discounted.copy()  # Of a slot's pieces, the last one is assigned last.
        carried[slots] = returns[layout.starts + layout.lengths - 1] * ~layout.finished
        return returns, carried

    def _clipped(self, rewards: np.ndarray) -> np.ndarray:
        limit = self._settings.clip_reward
        return rewards.clip(-limit, limit) if limit else rewards

    def _part_rewards(self, rollout: Rollout) -> np.ndarray:
        parts = self._model.distribution.parts
        table = np.repeat(rollout.rewards[:, None], len(parts), axis=1)
        for part, key in self._settings.part_rewards.items():
            own = floats(f"info[{key!r}]", np.ravel(rollout.infos[key]), rollout.rewards.shape)
            table[:, parts.index(part)] = self._clipped(own) * self._settings.reward_scale
        return table

    def publish_reward_factor(self) -> None:
        if self.reward_normalizer and self.reward_normalizer.is_linear:
            self._model.reward_factor = self.reward_normalizer.factor


def _check_part_rewards(settings: AgentSettings, parts: Sequence[str]) -> None:
    for part in settings.part_rewards:
        if not parts:
            raise CaffePGError("part_rewards needs a Dict or Tuple action")
        if part not in parts:
            raise CaffePGError(f"part_rewards: {unknown('part', part, parts)}")
        if settings.normalize_reward:
            raise CaffePGError(
                "normalize_reward scales a single reward, so it cannot be used with part_rewards"
            )
