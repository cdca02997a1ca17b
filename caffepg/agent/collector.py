"""Collects rollouts: the policy acts for all envs in one forward pass, and the envs step.

A slot is one env together with its row in the net's batch. The clock counts the steps that all
slots have taken together. A slot is idle in a step that is not a transition, either because it has
played its one episode or because a vector env spends that step on a reset. A piece is the part of
an episode that lies within one rollout.

A checkpoint does not hold the envs. So after a resume, the collector replays the unfinished
episodes: it resets each env with the episode's seed, and repeats the recorded actions. It also
repeats the changes, which are the calls that a callback has made through `agent.envs`.
"""

from __future__ import annotations

import math
import operator
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np

from caffepg import limits
from caffepg.agent import replaying
from caffepg.agent.actor import Actor
from caffepg.agent.assembler import Assembler
from caffepg.agent.model import Model
from caffepg.comm import Comm
from caffepg.config.settings import AgentSettings
from caffepg.data.episodes import EpisodeTracker
from caffepg.data.rollout import ACTIONS, INFO, REWARDS, Rollout, RolloutBuffer
from caffepg.distributions.base import Sampling
from caffepg.distributions.exploration import Exploration
from caffepg.envs.changes import Change
from caffepg.envs.episode_scores import Episode, recorded
from caffepg.envs.infos import FinalInfoReader, InfoMetrics
from caffepg.envs.slots import EpisodeEnds, Slots
from caffepg.envs.vec_env import VecEnv
from caffepg.errors import CaffePGError, log
from caffepg.spaces.observations import Inputs

_BOOKKEEPING_BYTES = 64  # This covers a row's reward, flags and indices.
_FIRST_CAPACITY = 16  # A buffer for whole episodes starts with room for this many steps.


def check_rollout_size(steps: int, slots: int, row_bytes: int = 0) -> None:
    """Refuse a rollout that is too large. `row_bytes` counts an observation and an action."""
    size = steps * slots * (row_bytes + _BOOKKEEPING_BYTES)
    advice = "use fewer n_envs or n_steps, or a time limit"
    limits.check("a rollout", size, limits.BUFFER_BYTES, "bytes", advice)


class Collector:
    """The slots of this process, whose episodes and recurrent states continue across rollouts."""

    def __init__(
        self,
        model: Model,
        vec_env: VecEnv,
        own_slots: range,
        settings: AgentSettings,
        normalize_reward: bool | str,
        comm: Comm,
    ) -> None:
        self._model, self._settings, self._comm, self._size = model, settings, comm, vec_env.size
        self._rng = np.random.default_rng([settings.seed, 1, comm.rank])
        self._row_bytes = model.observations.row_bytes + 8 * model.actions.width
        self._row_bytes += 4 * model.recurrent_state.size
        self._checked_steps = 0
        self._check_size(settings.steps_per_rollout() or 1)
        if settings.slots_per_group() > 1 and not vec_env.seeds_each:
            raise CaffePGError(
                "the envs of a group need the same seed, and this vector env takes no list of seeds"
            )

        self._episodes = EpisodeTracker(settings.seed, own_slots, settings.slots_per_group())
        self._final_infos = FinalInfoReader(settings.info_keys)
        next_seed, keys = self._episodes.next_seed, self._final_infos.keys
        self.slots = Slots(
            vec_env, *model.codecs, next_seed, keys, model.obeys_masks, own_slots.start
        )
        self.slots.start()
        self._can_continue = True  # If this is False, the next rollout starts new episodes.
        # These two are set while a replay is due. The replay must end on the saved observations.
        self._saved_obs: Inputs | None = None
        self._pending_changes: list[Change] = []
        self._is_outdated = False  # whether the envs have been changed since their first reset
        self._is_replayable = True  # An env that has once taken another path is not tried again.
        self._started_at = 0  # the clock at which all episodes were last started
        self._actor = Actor(model, vec_env.size, self._rng)
        self._assembler = Assembler(model, settings, normalize_reward, comm)
        self.reward_normalizer = self._assembler.reward_normalizer
        self.check_rewards: Callable[[Rollout, np.ndarray], None] | None = None  # the env's own
        self._buffer: RolloutBuffer | None = None
        self._groups_checked = settings.slots_per_group() == 1

    def collect(
        self, n_steps: int | None, exploration: Exploration, info_keys: Sequence[str]
    ) -> tuple[Rollout, list[Episode], list[Episode], list[InfoMetrics]]:
        """Play `n_steps` steps in each slot, or one whole episode if `n_steps` is None.

        Returns the rollout, the episodes that ended in it, the episodes that the envs recorded
        themselves, and the metrics from the episodes' last infos.
        """
        model = self._model
        slots = self.slots
        actor = self._actor
        normalizer = model.normalizer
        if n_steps is None:
            self._can_continue = self._is_outdated = False
            self.restore_envs()
            self._start_episodes(once=True)
            self._check_groups()
        else:
            self._check_size(n_steps)
            self._continue_episodes()

        buffer = self._empty_buffer(n_steps, info_keys)
        keys = info_keys
        if self._settings.part_rewards:
            keys = list(dict.fromkeys([*info_keys, *self._settings.part_rewards.values()]))
        slots.step_keys = keys
        self._can_continue = False  # It stays False if an exception leaves steps unrecorded.
        explores = actor.action_noise and (exploration.epsilon or exploration.action_noise)
        added_noise = exploration if explores else None
        first_clock = slots.clock
        for noise in self._noise(n_steps, exploration.epsilon or 0.0):
            idle = slots.idle
            inputs = {**slots.obs, **actor.states} if actor.states else slots.obs
            observes = not (idle and normalizer)
            if normalizer and not observes:
                normalizer.observe(slots.obs, idle)
            row, commands = actor.act(inputs, slots.action_mask, noise, added_noise, observes)
            row[REWARDS], ends = slots.step(row[ACTIONS], commands)
            if actor.states or (actor.action_noise and (ends or idle)):
                actor.advance(idle, ends)
            if keys:
                row.update({(INFO, key): x for key, x in slots.step_infos.items()})
            buffer.add(row, idle, ends)
        self._can_continue = n_steps is not None

        inputs = {**slots.obs, **actor.states}
        discounted = self._episodes.discounted
        rollout, rewards = self._assembler.finish(buffer, inputs, slots.action_mask, discounted)
        ended = self._episodes.record(rollout, rewards)
        if self.check_rewards:
            self.check_rewards(rollout, rewards)
        rollout.clocks = (first_clock, slots.clock)
        rollout.version = model.parameters.version
        if keys is not info_keys:
            rollout.infos = {key: rollout.infos[key] for key in info_keys}
        if not ended:
            return rollout, ended, [], []
        self._note_lengths(ended, buffer.ends)
        rollout.episode_returns = np.array([episode.total for episode in ended])
        return (rollout, ended, *self._read_final_infos(buffer.ends, ended))

    def _empty_buffer(self, n_steps: int | None, info_keys: Sequence[str]) -> RolloutBuffer:
        """Return the last rollout's buffer if it can serve again, as those of short ones can."""
        buffer = self._buffer
        is_alike = buffer and buffer.steps == n_steps and not info_keys
        if buffer and is_alike and buffer.columns:
            buffer.empty()
        else:
            buffer = RolloutBuffer(self._size, n_steps or _FIRST_CAPACITY)
        self._buffer = None if info_keys else buffer
        return buffer

    def _note_lengths(self, ended: list[Episode], all_ends: list[EpisodeEnds]) -> None:
        """Tell the model how long episodes get, so that no evaluation cuts such episodes off."""
        is_truncated = not all(all(ends.terminated) for ends in all_ends)
        longest = math.inf if is_truncated else max(episode.length for episode in ended)
        self._model.longest_episode = max(self._model.longest_episode, longest)

    def _read_final_infos(
        self, all_ends: list[EpisodeEnds], ended: list[Episode]
    ) -> tuple[list[Episode], list[InfoMetrics]]:
        """Return the scores that the envs have recorded, and the metrics in the last infos."""
        finals = [pair for ends in all_ends for pair in zip(ends.slots, ends.infos)]
        metrics = self._final_infos.metrics(info for _, info in finals)
        finals.sort(key=operator.itemgetter(0))  # This is the order of `ended`.
        scores = [recorded(info, played) for (_, info), played in zip(finals, ended) if info]
        return [score for score in scores if score], metrics

    def _start_episodes(self, once: bool = False) -> None:
        self._saved_obs = None
        self._actor.start_episodes()
        self._episodes.abandon()
        self._started_at = self.slots.clock
        self.slots.start(once)

    def _continue_episodes(self) -> None:
        self.restore_envs()
        self.renew_first_episodes()
        if not self._can_continue:
            self._start_episodes()

    def restore_envs(self) -> None:
        """Replay the unfinished episodes and repeat the changes, if a replay is due."""
        saved, changes = self._saved_obs if self._can_continue else None, self._pending_changes
        if saved is not None or changes:
            self._saved_obs, self._pending_changes = None, []
            self._can_continue = False  # It stays False if an exception interrupts the replay.
            is_possible = replaying.can_replay(self.slots, self._episodes)
            arguments = (saved if self._is_replayable else None, changes, self._started_at)
            self._can_continue = replaying.replay(self.slots, self._episodes, *arguments)
            if saved is not None and not self._can_continue:
                self._is_replayable &= not is_possible
                log.warning(
                    "the env cannot be replayed from its seeds and actions, so the unfinished "
                    "episodes start again, and this run will differ from one that never stopped"
                )

    def repeat_changes(self, changes: list[Change]) -> None:
        """Make a checkpoint's changes to the envs again, once a rollout needs the envs."""
        self._pending_changes = changes

    def note_change(self) -> None:
        """Record a change of the envs. If no step has been taken, their first reset is outdated."""
        self._is_outdated = not self.slots.clock

    def renew_first_episodes(self) -> None:
        """Reset the envs again with their first seeds, if their first reset is outdated."""
        if self._is_outdated:
            self._is_outdated, self._can_continue = False, True
            self._episodes.rewind()
            self._start_episodes()

    def give_up_envs(self) -> None:
        """Let an evaluation use the envs. The next rollout replays the unfinished episodes."""
        if self._pending_changes:
            self.restore_envs()
        self._saved_obs = self._saved_obs or {n: x.copy() for n, x in self.slots.obs.items()}

    def steps_to_replay(self) -> int:
        will_replay = self._is_replayable and self._can_continue and self._saved_obs is not None
        is_possible = replaying.can_replay(self.slots, self._episodes)
        return sum(self._episodes.lengths) if will_replay and is_possible else 0

    def skip_replay(self) -> None:
        self._can_continue = False

    def first_replayed_clock(self) -> int:
        """Return the clock at the start of the oldest episode that a resume would replay."""
        is_possible = replaying.can_replay(self.slots, self._episodes)
        return self.slots.clock - (max(self._episodes.lengths) if is_possible else 0)

    def _noise(self, n_steps: int | None, epsilon: float) -> Iterator[Any]:
        """Return an iterator with the noise for each step of one rollout."""
        slots = self.slots
        if n_steps == 1 and len(slots.idle) == slots.size:
            n_steps = 2  # A vector env spends the first step on resets.
        hold = self._settings.sde_sample_freq
        sampling = Sampling(self._rng, slots.size, n_steps, epsilon, hold)
        if n_steps and n_steps < hold:  # A draw then outlasts a rollout, so the clock decides it.
            stream = (self._settings.seed, 5, self._comm.rank)
            sampling = sampling._replace(clock=slots.clock, stream=stream)
        noise = self._model.distribution.noise(sampling)
        return self._until_all_end(noise) if n_steps is None else noise

    def _until_all_end(self, noise: Iterator[Any]) -> Iterator[Any]:
        slots, start = self.slots, self.slots.clock
        while slots.playing:
            limits.check_episode(slots.clock - start)
            self._check_size(slots.clock - start)
            yield next(noise)

    def _check_size(self, steps: int) -> None:
        if steps > self._checked_steps:
            check_rollout_size(steps, self._size, self._row_bytes)
            self._checked_steps = steps

    def _check_groups(self) -> None:
        if not self._groups_checked:
            self._groups_checked, size = True, self._settings.slots_per_group()
            groups = [a.reshape(len(a) // size, size, -1) for a in self.slots.obs.values()]
            if any((group != group[:, :1]).any() for group in groups):
                log.warning(
                    "the env ignores reset's seed, so the episodes of a group start from "
                    "different states"
                )

    def state(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "clock": self.slots.clock,
            "obs": self._saved_obs or self.slots.obs,
            "is_replayable": self._is_replayable,
            "mid_episode": self._can_continue,
            "started_at": self._started_at,
            "memory": list(self._actor.states.values()),
            "episodes": self._episodes.state(),
            "rewards": self.reward_statistics(),
            "action_noise": self._actor.action_noise and self._actor.action_noise.state,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Load a checkpoint. Its unfinished episodes are replayed once a rollout needs them."""
        self._restore_statistics(state)
        self._rng.bit_generator.state = state["rng"]
        self._episodes.restore(state["episodes"])
        self._actor.states.update(zip(self._actor.states, state["memory"]))
        if self._actor.action_noise:
            self._actor.action_noise.state[...] = state["action_noise"]
        self._can_continue = state["mid_episode"]
        self._saved_obs = state["obs"]
        self._started_at = state["started_at"]

    def restart(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Load the statistics of a checkpoint from another number of MPI ranks, but no episodes."""
        self._restore_statistics(states[0])
        self._episodes.abandon(max(max(state["episodes"]["started"]) for state in states))
        self._can_continue = False

    def _restore_statistics(self, state: Mapping[str, Any]) -> None:
        self.slots.clock = state["clock"]
        self._is_replayable = state["is_replayable"]
        self.restore_reward_statistics(state["rewards"])

    def reward_statistics(self) -> dict[str, Any] | None:
        return self.reward_normalizer.moments.state() if self.reward_normalizer else None

    def restore_reward_statistics(self, state: Mapping[str, Any] | None) -> None:
        if self.reward_normalizer and state:
            self.reward_normalizer.restore(state)
            self._assembler.publish_reward_factor()
