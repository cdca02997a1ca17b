"""Finds what would make an env hard to learn on, and names the option that helps.

`caffepg check-env` and the first rollouts of `train` give the same advice. The thresholds are wide,
so that ordinary envs such as Gymnasium's classic control get none.
"""

from __future__ import annotations

from typing import Any, Callable, Iterator

import numpy as np
from gymnasium import spaces

from caffepg.agent.model import Model
from caffepg.config.settings import AgentSettings
from caffepg.data.rollout import Rollout
from caffepg.envs.episode_scores import Episode
from caffepg.envs.vec_env import VecEnv
from caffepg.errors import log
from caffepg.spaces import structure
from caffepg.spaces.actions import BoxActions
from caffepg.spaces.images import is_byte_image, is_image

STEPS = 1_000  # The advice rests on this many steps of each slot.
_FEW_ROWS = 32  # With fewer rows, small numbers or a long episode may be chance.
_OBSERVATION_SIZES = (0.01, 30)  # the usual root mean square of the largest value
_REWARD_SIZES = (0.001, 50)  # the lowest usual maximum, and the highest usual mean
_HALF_RANGES = (0.2, 3)  # of an action. A new Gaussian policy's actions are standard normal.
_NO_BOUND = 1e6  # Some envs write a huge number where they mean that an action has no bound.
_HIGHEST_CODE = 31  # A picture has some pixels that are brighter than this.
_SHORT_EPISODE = 10  # An env whose episodes are all this short needs no time limit.
_OWN_LIMITS = ("max_steps", "ale")  # MiniGrid and the Atari games truncate episodes themselves.


def of_actions(model: Model) -> Iterator[str]:
    """Yield the advice on action bounds, which needs no rollout."""
    for box in (leaf.actions for leaf in model.distribution.leaves):
        if type(box) is not BoxActions or box.squash or not box.space.is_bounded():
            continue
        half_range = box.high / 2 - box.low / 2
        is_odd = (half_range < _HALF_RANGES[0]) | (half_range > _HALF_RANGES[1])
        has_bounds = (half_range > 0) & (half_range < _NO_BOUND)
        if (has_bounds & (is_odd | (box.low > 0) | (box.high < 0))).any():
            yield (
                "the policy starts with actions near 0 and a deviation of 1, which suit the "
                f"action bounds of {box.space} badly. Set squash (--squash), or wrap the env in "
                "RescaleAction"
            )


class Advisor:
    """Gathers statistics of the first rollouts, and logs each kind of advice on them once."""

    def __init__(self, model: Model, vec_env: VecEnv, settings: AgentSettings) -> None:
        self._model, self._settings, self._slots = model, settings, vec_env.size
        self._rows = self._sampled_rows = self._next_look = 0
        self._squares: dict[int, Any] = {}  # of the values in each leaf of the observations
        self._highest: dict[int, int] = {}  # of each leaf that is an image
        self._reward_sum = self._highest_reward = 0.0
        self._lengths: set[int] = set()
        self._has_limit = vec_env.time_limit is not None or any(map(vec_env.has_attr, _OWN_LIMITS))
        self._n_episodes = 0
        self._warned: set[str] = set()
        self.is_done = False
        observations = model.observations
        self._names = [name for name in observations.spaces if name not in observations.indices]
        self._leaves = [
            x for name in self._names for x in structure.leaves(observations.spaces[name])
        ]

    def see(self, rollout: Rollout, ended: list[Episode]) -> None:
        """Add a rollout and the episodes that ended in it, and warn of any new problem."""
        self._rows, self._n_episodes = self._rows + len(rollout), self._n_episodes + len(ended)
        self._lengths.update(episode.length for episode in ended)
        last_rows = (rollout.starts + rollout.lengths - 1)[rollout.finished]
        self._has_limit |= bool(rollout.truncated[last_rows].any())
        sizes = np.abs(rollout.rewards)
        self._reward_sum += sizes.sum()
        self._highest_reward = max(self._highest_reward, sizes.max(initial=0))
        if self._sampled_rows < STEPS:
            self._see_observations(rollout, slice(0, len(rollout), len(rollout) // 256 + 1))
        if self._rows >= STEPS * (1 if self._has_limit else self._slots):
            self.finish()
        elif self._rows >= self._next_look:
            self._next_look = 2 * self._rows
            self._warn(self._of_observations, self._of_rewards, self._of_codes)

    def finish(self) -> None:
        """Give the last advice. Only now has the env had its chance to show a time limit."""
        if not self.is_done:
            self.is_done = True
            self._warn(self._of_observations, self._of_rewards, self._of_codes, self._of_time_limit)

    def _warn(self, *checks: Callable[[], str | None]) -> None:
        for check in checks:
            if check.__name__ not in self._warned and (text := check()):
                self._warned.add(check.__name__)
                log.warning("%s", text)

    def _see_observations(self, rollout: Rollout, rows: slice) -> None:
        observations = self._model.observations
        batch = observations.decode({name: x[rows] for name, x in rollout.raw_inputs.items()})
        parts = {name: batch[name] if observations.per_key else batch for name in self._names}
        arrays = [x for n in parts for x in structure.leaf_values(observations.spaces[n], parts[n])]
        self._sampled_rows += len(range(len(rollout))[rows])
        for index, (leaf, array) in enumerate(zip(self._leaves, arrays)):
            if is_byte_image(leaf):
                self._highest[index] = max(self._highest.get(index, 0), int(array.max(initial=0)))
            elif isinstance(leaf, spaces.Box) and not is_image(leaf):
                squares = np.square(array, dtype=float).sum(axis=0)
                self._squares[index] = self._squares.get(index, 0) + squares

    def _of_observations(self) -> str | None:
        if self._settings.normalize_obs or not (self._squares and self._sampled_rows):
            return None
        size = np.sqrt(max(np.max(x) for x in self._squares.values()) / self._sampled_rows)
        is_tiny = 0 < size < _OBSERVATION_SIZES[0] and self._rows >= _FEW_ROWS
        if not (is_tiny or size > _OBSERVATION_SIZES[1]):
            return None
        return (
            f"the observations are badly scaled: their largest value is typically {size:.3g}, and "
            "a net learns best from values near 1. Set normalize_obs (--normalize-obs)"
        )

    def _of_rewards(self) -> str | None:
        if self._settings.normalize_reward or self._rows < _FEW_ROWS:
            return None
        mean, highest = self._reward_sum / self._rows, self._highest_reward
        if not (mean > _REWARD_SIZES[1] or 0 < highest < _REWARD_SIZES[0]):
            return None
        return (
            f"the rewards are badly scaled: their mean size is {mean:.3g}, and a critic learns "
            "best from rewards near 1. Set normalize_reward (--normalize-reward), or reward_scale"
        )

    def _of_codes(self) -> str | None:
        has_cnn = any(layer.type == "Convolution" for layer in self._model.graph.layers)
        if not (has_cnn and self._settings.net is None and self._rows >= _FEW_ROWS):
            return None
        for index, highest in self._highest.items():
            if 0 < highest <= _HIGHEST_CODE:
                return (
                    f"the observation {self._leaves[index]} looks like an image, so it gets a CNN "
                    f"and is divided by 255. But its values are at most {highest}, so they are "
                    "probably codes. Flatten them for an MLP, with wrappers (--wrappers "
                    "FlattenObservation)"
                )
        return None

    def _of_time_limit(self) -> str | None:
        has_fixed_length = len(self._lengths) == 1 and self._n_episodes >= self._slots
        is_short = self._lengths and max(self._lengths) <= _SHORT_EPISODE
        if self._has_limit or has_fixed_length or is_short or self._rows < _FEW_ROWS * self._slots:
            return None
        return (
            "the env has no known time limit, and has truncated no episode in "
            f"{self._rows // self._slots:,} steps. An episode may then never end, in training or "
            "in an evaluation. Set max_episode_steps (--env-kwargs max_episode_steps=N), or wrap "
            "the env in TimeLimit"
        )
