"""Filling the batch slots: the policy acts, the envs step, and a rollout comes out."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from caffepg import limits
from caffepg.agent.actor import Actor
from caffepg.agent.model import Model
from caffepg.agent.part_rewards import PartRewards
from caffepg.comm import Comm
from caffepg.config.settings import AgentSettings
from caffepg.data.episodes import Episode, EpisodeTracker
from caffepg.data.rollout import Rollout, Step, assemble
from caffepg.envs.infos import FinalInfoReader, InfoMetrics
from caffepg.envs.normalizers import RewardNormalizer
from caffepg.envs.slots import EpisodeEnds, Slots
from caffepg.envs.vec_env import VecEnv
from caffepg.errors import CaffePGError, log
from caffepg.outputs.sampling import Sampling
from caffepg.spaces.observations import Inputs

_BOOKKEEPING_BYTES = 64  # a row's reward, flags and indices
_OWN_REWARDS = "own_rewards"  # among a step's extras


def check_rollout_size(steps: int, slots: int, row_bytes: int = 0) -> None:
    """`row_bytes` are those of an observation and an action, once they are known."""
    size = steps * slots * (row_bytes + _BOOKKEEPING_BYTES)
    advice = "use fewer n_envs or n_steps, or a time limit"
    limits.check("a rollout", size, limits.BUFFER_BYTES, "bytes", advice)


class Collector:
    def __init__(
        self, model: Model, vec_env: VecEnv, own_slots: range, settings: AgentSettings, comm: Comm
    ) -> None:
        self._model, self._settings, self._comm = model, settings, comm
        self._rng = np.random.default_rng([settings.seed, 1, comm.rank])
        self._size = vec_env.size
        self._row_bytes = model.observations.row_bytes + 8 * model.actions.width
        self._row_bytes += 4 * model.recurrent_state.size if model.recurrent_state else 0
        self._check_size(settings.steps_per_rollout() or 1)
        if settings.slots_per_group() > 1 and not vec_env.seeds_each:
            raise CaffePGError("a group's envs need one seed, and this vector env takes no list")

        self._episodes = EpisodeTracker(settings.seed, own_slots, settings.slots_per_group())
        self.slots = Slots(vec_env, *model.codecs, self._episodes.next_seed, own_slots.start)
        self.slots.start()
        self._mid_episode = True  # whether the slots can go on from where they are
        self._saved_obs: Inputs | None = None  # where they were at a checkpoint, until replayed
        self._actor = Actor(model, vec_env.size)
        self._final_infos = FinalInfoReader(settings.info_keys)
        self._info_metrics: list[InfoMetrics] = []
        self._part_rewards = None
        if settings.part_rewards:
            self._part_rewards = PartRewards(settings, model.outputs.policy.parts)
        self._rewards = RewardNormalizer(settings.gamma) if settings.normalize_reward else None
        self._groups_checked = settings.slots_per_group() == 1

    def collect(self, n_steps: int | None, epsilon: float) -> tuple[Rollout, list[Episode]]:
        """`n_steps` in each slot, or one whole episode. Also returns the episodes that ended."""
        slots, act, normalizer = self.slots, self._actor.act, self._model.normalizer
        has_extras = self._model.recurrent_state or self._part_rewards
        if n_steps is None:
            self._start_episodes(once=True)
            self._check_groups()
        else:
            self._check_size(n_steps)
            self._continue_episodes()

        first_states = self._actor.copy_states()
        self._mid_episode, steps = False, []  # an exception would leave steps unrecorded
        for noise in self._noise(n_steps, epsilon):
            raw_inputs = inputs = slots.obs
            action_mask, idle = slots.action_mask, slots.idle
            if normalizer:
                normalizer.observe(raw_inputs, idle)
                inputs = normalizer(raw_inputs)
            actions = act(inputs, action_mask, noise)
            rewards, ends = slots.step(actions)
            if ends:
                self._info_metrics += self._final_infos.of(slots, ends.slots)
            extras = self._after_step(idle, ends) if has_extras else {}
            steps.append(
                Step(raw_inputs, inputs, action_mask, idle, actions, rewards, ends, extras)
            )
        self._mid_episode = n_steps is not None

        rollout = assemble(self._model.codecs, steps, slots.obs, slots.action_mask)
        if normalizer:
            normalizer.merge(self._comm.allreduce)
            last = {name: array[len(rollout) :] for name, array in rollout.raw_inputs.items()}
            for name, array in normalizer(last).items():
                rollout.inputs[name][len(rollout) :] = array
        return rollout, self._complete(rollout, first_states)

    def _after_step(self, idle: list[int], ends: EpisodeEnds | None) -> Inputs:
        """The step's extras. A slot forgets at an episode's end, and in a step spent on a reset."""
        extras = self._actor.copy_states()
        if ends or idle:
            self._actor.forget([*idle, *(ends.slots if ends else ())])
        if self._part_rewards:
            extras[_OWN_REWARDS] = self.slots.info_numbers(self._part_rewards.keys, idle)
        return extras

    def _complete(self, rollout: Rollout, first_states: Inputs) -> list[Episode]:
        """Add what does not follow from the steps alone. Returns the episodes that ended."""
        extras, rollout.extras = rollout.extras, {}
        rollout.from_start = self._episodes.from_start(rollout)
        rollout.version = self._model.version
        if self._model.recurrent_state:
            states = self._model.recurrent_state.of_rollout(rollout, first_states, extras)
            rollout.inputs = {**rollout.inputs, **states}
        ended = self._episodes.record(rollout)
        rollout.episode_returns = np.array([episode.total for episode in ended])
        rollout.rewards = self._shaped(rollout)
        if self._part_rewards:
            rollout.part_rewards = self._part_rewards.table(rollout.rewards, extras[_OWN_REWARDS])
        return ended

    def take_episode_scores(self) -> list[Episode]:
        """The episodes that the envs have recorded themselves since the last call."""
        return [
            Episode(score.total, score.length) for score in self.slots.vec_env.take_episode_scores()
        ]

    def take_info_metrics(self) -> list[InfoMetrics]:
        """Those of the episodes that have ended since the last call."""
        taken, self._info_metrics = self._info_metrics, []
        return taken

    def _start_episodes(self, once: bool = False) -> None:
        self._saved_obs = None
        self._episodes.abandon()
        self._actor.forget()
        self.slots.start(once)

    def _continue_episodes(self) -> None:
        saved, self._saved_obs = self._saved_obs, None
        if not self._mid_episode:
            self._start_episodes()
        elif saved is not None and not self._replay(saved):
            log.warning(
                "the env cannot be replayed from its seeds and actions, so the unfinished "
                "episodes start again, and this run will differ from one that never stopped"
            )
            self._start_episodes()

    def _noise(self, n_steps: int | None, epsilon: float) -> Iterator[Any]:
        """The noise for each step of one rollout."""
        slots = self.slots
        if n_steps == 1 and len(slots.idle) == slots.size:
            n_steps = 2  # a vector env spends the first on resets
        sampling = Sampling(self._rng, slots.size, n_steps, epsilon, self._settings.sde_sample_freq)
        noise = self._model.outputs.policy.noise(sampling)
        return self._until_all_end(noise) if n_steps is None else noise

    def _until_all_end(self, noise: Iterator[Any]) -> Iterator[Any]:
        slots, start = self.slots, self.slots.clock
        while slots.playing:
            limits.check_episode(slots.clock - start)
            self._check_size(slots.clock - start)
            yield next(noise)

    def _shaped(self, rollout: Rollout) -> np.ndarray:
        """The rewards to learn from. Reported returns are the env's own."""
        rewards, settings = rollout.rewards, self._settings
        if settings.clip_reward:
            rewards = rewards.clip(-settings.clip_reward, settings.clip_reward)
        if self._rewards:
            carried = self._episodes.discounted
            before = carried[rollout.slots] * rollout.first_of_slot
            returns = self._rewards.running_returns(rewards, rollout.starts, before)
            ends = returns[rollout.starts + rollout.lengths - 1]
            carried[rollout.slots] = ends * ~rollout.finished  # a slot's last piece stays
            rewards = self._rewards(rewards, returns, self._comm.allreduce)
        return rewards * settings.reward_scale

    def _check_size(self, steps: int) -> None:
        check_rollout_size(steps, self._size, self._row_bytes)

    def _check_groups(self) -> None:
        if not self._groups_checked:
            self._groups_checked, size = True, self._settings.slots_per_group()
            groups = [a.reshape(len(a) // size, size, -1) for a in self.slots.obs.values()]
            if any((group != group[:, :1]).any() for group in groups):
                log.warning("the env ignores reset's seed, so a group's episodes start apart")

    def state(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "clock": self.slots.clock,
            "obs": self._saved_obs or self.slots.obs,
            "mid_episode": self._mid_episode,
            "memory": list(self._actor.states.values()),
            "episodes": self._episodes.state(),
            "rewards": self.reward_statistics(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """The unfinished episodes are replayed only when a rollout goes on with them."""
        self._restore_statistics(state)
        self._rng.bit_generator.state = state["rng"]
        self._episodes.restore(state["episodes"])
        for ours, saved in zip(self._actor.states.values(), state.get("memory", ())):
            ours[...] = saved
        self._mid_episode, self._saved_obs = state["mid_episode"], state["obs"]

    def restart(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Go on from the states of another number of processes, with new episodes."""
        self._restore_statistics(states[0])
        self._episodes.abandon(max(max(state["episodes"]["started"]) for state in states))
        self.slots.start()

    def _restore_statistics(self, state: Mapping[str, Any]) -> None:
        self.slots.clock = state["clock"]
        self.restore_reward_statistics(state["rewards"])

    def reward_statistics(self) -> dict[str, Any] | None:
        return self._rewards.moments.state() if self._rewards else None

    def restore_reward_statistics(self, state: Mapping[str, Any] | None) -> None:
        if self._rewards and state:
            self._rewards.moments.restore(state)

    def _replay(self, expected: Mapping[str, np.ndarray]) -> bool:
        slots, episodes = self.slots, self._episodes
        if not slots.vec_env.independent or episodes.lengths.max() > limits.REPLAYED_STEPS:
            return False
        for slot in range(slots.size):
            earned = slots.replay(slot, episodes.seed(slot), episodes.actions(slot))
            if earned is None or not np.isclose(earned, episodes.returns[slot]):
                return False
        pairs = [(slots.obs[name], array) for name, array in expected.items()]
        if all(np.array_equal(*pair) for pair in pairs):
            return True
        is_close = all(np.allclose(*pair, rtol=1e-4, atol=1e-5) for pair in pairs)
        if is_close:  # another numpy, for one, makes Pendulum round differently
            log.info("the env rounds differently here, so the resume is not exact to the bit")
        return is_close
