"""Makes an agent's replay buffers, with their demonstrations, goals and earlier transitions."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import re
from typing import Any

import numpy as np

from caffepg.agent.build import Setup
from caffepg.agent.collector import Collector
from caffepg.agent.model import Model
from caffepg.config.off_policy import ReplayOptions
from caffepg.data import demos
from caffepg.data.hindsight import ACHIEVED, DESIRED, Goals, goal_columns
from caffepg.data.replay import ReplayBuffer, ReplayContext
from caffepg.data.rollout import Rollout
from caffepg.envs.goal_functions import GoalFunctions
from caffepg.envs.vec_env import VecEnv
from caffepg.errors import CaffePGError
from caffepg.nn.recurrent_state import NEEDS_ROLLOUTS

_TRIED_GOALS = 5


class BufferFactory:
    """All buffers use hindsight if `her` is on. The first also gets `demos` and a fine-tune's data.

    Attributes:
        env_name: A hash that tells env objects and functions apart.
    """

    def __init__(
        self, setup: Setup, model: Model, collector: Collector, rng: np.random.Generator
    ) -> None:
        self._setup = setup
        self._model = model
        self._collector = collector
        self._has_made_one = False
        normalizer = collector.reward_normalizer
        self._has_new_rewards = bool(normalizer and not normalizer.moments.count)
        self._has_new_obs = bool(model.normalizer and not model.normalizer.count)
        self._is_new = not setup.checkpoint
        settings: Any = setup.settings
        self._options = settings if isinstance(settings, ReplayOptions) else ReplayOptions()
        self.env_name = None
        if self._options is settings and setup.vec_env.independent:
            self.env_name = _fingerprint(setup.vec_env)
        self._context = ReplayContext(
            settings=settings,
            codecs=model.codecs,
            normalized=model.normalized,
            reencode=model.reencode,
            observe=self._observe,
            obeys_masks=model.obeys_masks,
            reward_normalizer=normalizer,
            goals=self._goals(rng) if self._options.her else None,
            rng=rng,
            comm=setup.comm,
        )

    def _goals(self, rng: np.random.Generator) -> Goals:
        model = self._model
        if self._options.frame_stack > 1:
            raise CaffePGError(
                "her cannot be used with frame_stack, which would stack the goals too"
            )
        columns = goal_columns(model.observations)
        space = copy.deepcopy(model.observations.space[DESIRED])
        space.seed(0)
        seen = model.observations.decode(self._collector.slots.obs)
        achieved = np.array([seen[ACHIEVED][0], *(space.sample() for _ in range(_TRIED_GOALS))])
        desired = np.array([seen[DESIRED][0], *achieved[1:3], *achieved[:2:-1]])
        functions = GoalFunctions(self._setup.vec_env, achieved, desired)
        if model.normalizer and not model.normalizer.has_fixed_epsilon:
            model.normalizer.goals = columns
        goals = Goals(self._options, model.observations, functions, rng)
        self._collector.check_rewards = goals.check_rewards
        return goals

    def new(self, capacity: int, renormalize: bool | None) -> ReplayBuffer:
        setup = self._setup
        is_first = not self._has_made_one
        buffer = self.empty(capacity, renormalize, is_first)
        settings: Any = setup.settings
        if is_first and setup.warm_start and self._options is settings:
            kept = setup.warm_start.copy_into_buffer(
                buffer, settings, setup.env_source, self.env_name
            )
            waits = kept and hasattr(settings, "learning_starts")
            if waits and not setup.warm_start.sets_anew("learning_starts", settings):
                settings.learning_starts = max(settings.learning_starts - kept, 0)
        return buffer

    def empty(self, capacity: int, renormalize: bool | None, has_demos: bool) -> ReplayBuffer:
        if self._model.recurrent_state:
            raise CaffePGError(f"{NEEDS_ROLLOUTS}, so it cannot use a replay buffer")
        buffer = ReplayBuffer(capacity, renormalize, self._context)
        if has_demos and (source := self._options.demos):
            if checkpoint := self._setup.checkpoint:  # The settings name the run's own copy.
                source = str(checkpoint.source.parent / source)
            arrays = demos.read(source)
            try:
                buffer.use_demos(arrays)
            except CaffePGError as error:
                raise CaffePGError(f"{source}: {error}") from None
        self._has_made_one = True
        return buffer

    def _observe(self, logged: Rollout) -> None:
        """Add logged transitions to the statistics of new normalisers, before the first rollout."""
        if self._collector.slots.clock or not self._is_new:
            return
        allreduce = self._setup.comm.allreduce
        if (normalizer := self._model.normalizer) and self._has_new_obs:
            normalizer.observe(logged.raw_inputs, [])
            normalizer.merge(allreduce)
        rewards = self._collector.reward_normalizer
        if rewards and self._has_new_rewards and not rewards.needs_returns:
            rewards.observe(logged.rewards, allreduce)


def _fingerprint(vec_env: VecEnv) -> str:
    """Hash an env's classes, and the arguments from `gym.make`, which may be secret."""
    text = vec_env.call("__str__", slots=[0])[0]
    with contextlib.suppress(CaffePGError):  # A worker cannot send every spec.
        text += repr(getattr(vec_env.call("spec", slots=[0])[0], "kwargs", None))
    incidental = r" at 0x\w+|<PassiveEnvChecker|<OrderEnforcing|>"
    return hashlib.sha256(re.sub(incidental, "", text).encode()).hexdigest()
