"""Finds what would make an env hard to learn on, where only the user can decide what is right.

`caffepg check-env` and the first rollouts of `train` give the same advice.
"""

from __future__ import annotations

from caffepg.agent.model import Model
from caffepg.agent.scaling import HIGHEST_CODE
from caffepg.config.settings import AgentSettings
from caffepg.data.rollout import Rollout
from caffepg.envs.episode_scores import Episode
from caffepg.envs.vec_env import VecEnv
from caffepg.errors import log
from caffepg.spaces.images import is_byte_image

STEPS = 1_000  # The advice rests on this many steps of each slot.
_FEW_ROWS = 32  # With fewer rows, dark images or a long episode may be chance.
_SHORT_EPISODE = 10  # An env whose episodes are all this short needs no time limit.
_OWN_LIMITS = ("max_steps", "ale")  # MiniGrid and the Atari games truncate episodes themselves.


class Advisor:
    """Watches the first rollouts, and logs each kind of advice on them once."""

    def __init__(self, model: Model, vec_env: VecEnv, settings: AgentSettings) -> None:
        self._observations = model.observations
        self._slots = vec_env.size
        self._rows = 0
        self._episodes = 0
        self._lengths: set[int] = set()
        self._has_limit = vec_env.time_limit is not None or any(map(vec_env.has_attr, _OWN_LIMITS))
        has_cnn = any(layer.type == "Convolution" for layer in model.graph.layers)
        spaces = model.observations.spaces if has_cnn and settings.net is None else {}
        self._highest = {name: 0 for name, space in spaces.items() if is_byte_image(space)}
        self.is_done = False

    def see(self, rollout: Rollout, ended: list[Episode]) -> None:
        """Add a rollout and the episodes that ended in it."""
        self._rows += len(rollout)
        self._episodes += len(ended)
        self._lengths.update(episode.length for episode in ended)
        last_rows = (rollout.starts + rollout.lengths - 1)[rollout.finished]
        self._has_limit |= bool(rollout.truncated[last_rows].any())
        for name, highest in self._highest.items():
            if highest <= HIGHEST_CODE:
                self._highest[name] = max(highest, int(rollout.raw_inputs[name].max(initial=0)))
        if self._rows >= STEPS * (1 if self._has_limit else self._slots):
            self.finish()

    def finish(self) -> None:
        """Give the advice, unless that has been done."""
        if not self.is_done:
            self.is_done = True
            for text in filter(None, (self._of_codes(), self._of_time_limit())):
                log.warning("%s", text)

    def _of_codes(self) -> str | None:
        for name, highest in self._highest.items():
            if 0 < highest <= HIGHEST_CODE and self._rows >= _FEW_ROWS:
                return (
                    f"the observation {self._observations.spaces[name]} gets a CNN and is divided "
                    f"by 255, but its values are at most {highest}. If they are codes, give the "
                    "space their real upper bound"
                )
        return None

    def _of_time_limit(self) -> str | None:
        has_fixed_length = len(self._lengths) == 1 and self._episodes >= self._slots
        is_short = self._lengths and max(self._lengths) <= _SHORT_EPISODE
        if self._has_limit or has_fixed_length or is_short or self._rows < _FEW_ROWS * self._slots:
            return None
        return (
            "the env has no known time limit, and has truncated no episode in "
            f"{self._rows // self._slots:,} steps. An episode may then never end, in training or "
            "in an evaluation. Set max_episode_steps (--env-kwargs max_episode_steps=N), or wrap "
            "the env in TimeLimit"
        )
