"""Filling the batch slots: the policy acts, the envs step, and a rollout comes out."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from caffepg import limits
from caffepg.agent.model import Model
from caffepg.comm import Comm
from caffepg.data.episodes import Episodes
from caffepg.data.rollout import Rollout, assemble
from caffepg.envs.normalizers import RewardNormalizer
from caffepg.envs.pools import Pool
from caffepg.envs.slots import Slots
from caffepg.errors import CaffePGError, log
from caffepg.settings import Settings


class Collector:
    def __init__(
        self,
        model: Model,
        pool: Pool,
        own_slots: range,
        settings: Settings,
        comm: Comm,
        rng: np.random.Generator,
    ) -> None:
        self._model, self._settings, self._comm, self._rng = model, settings, comm, rng
        self._horizon = settings.horizon()
        self._step_bytes = pool.size * (model.observations.row_bytes + 8 * model.actions.width + 64)
        self._check_size(self._horizon or 1)
        if settings.slots_per_group() > 1 and not getattr(pool, "seeds_each", True):
            raise CaffePGError("a group's envs need one seed, and this vector env takes no list")

        self._episodes = Episodes(settings.seed, own_slots, settings.slots_per_group())
        spaces = (model.observations, model.actions)
        self._slots = Slots(pool, *spaces, self._episodes.next_seed, own_slots.start)
        self._slots.start(once=self._horizon is None)
        self.masked = self._slots.legal is not None
        self._act = model.actor(pool.size)
        self._rewards = RewardNormalizer(settings.gamma) if settings.normalize_reward else None
        self._groups_checked = settings.slots_per_group() == 1

    def centre_normalizer(self) -> None:
        if self._model.normalizer:
            self._model.normalizer.centre(self._slots.obs, self._comm.total)

    def collect(self, explore: float = 0.0) -> tuple[Rollout, list[tuple[float, int]]]:
        """A rollout, and the return and length of each episode that ended in it."""
        slots, act, normalizer = self._slots, self._act, self._model.normalizer
        if self._horizon is None:
            slots.start(once=True)
            self._check_groups()
        steps = []
        for noise in self._noise(explore):
            raw_obs = obs = slots.obs
            legal, idle = slots.legal, slots.idle
            if normalizer:
                normalizer.observe(raw_obs, idle)
                obs = normalizer(raw_obs)
            actions = act(obs, legal, noise)
            rewards, ends = slots.step(actions)
            steps.append((raw_obs, obs, legal, idle, actions, rewards, ends))

        rollout = assemble(steps, slots.obs, slots.legal)
        if normalizer:
            normalizer.share(self._comm.total)
            tails = {name: array[len(rollout) :] for name, array in rollout.raw_obs.items()}
            for name, array in normalizer(tails).items():
                rollout.obs[name][len(rollout) :] = array
        ended = self._episodes.record(rollout)
        rollout.rewards = self._shaped(rollout)
        return rollout, ended

    def _noise(self, explore: float) -> Iterator[np.ndarray]:
        """The noise for each step of one rollout, drawn in blocks."""
        slots, draw = self._slots, self._model.distribution.noise
        block = max(1, 2**14 // (slots.size * self._model.actions.width))
        if self._horizon is not None:
            # One step more, if a vector env would spend the only one on resets.
            steps = max(self._horizon, 1 + (len(slots.idle) == slots.size))
            for done in range(0, steps, block):
                yield from draw(self._rng, (min(block, steps - done), slots.size), explore)
            return
        start = slots.clock
        while slots.playing:
            limits.check_episode(slots.clock - start)
            self._check_size(slots.clock - start)
            for noise in draw(self._rng, (min(block, 64), slots.size), explore):
                if slots.playing:
                    yield noise

    def _shaped(self, rollout: Rollout) -> np.ndarray:
        """The rewards to learn from. Reported returns are the env's own."""
        rewards, settings = rollout.rewards, self._settings
        if settings.clip_reward:
            rewards = rewards.clip(-settings.clip_reward, settings.clip_reward)
        if self._rewards:
            carried = self._episodes.discounted
            first_piece = np.diff(rollout.slots, prepend=-1) > 0
            before = carried[rollout.slots] * first_piece
            returns = self._rewards.running_returns(rewards, rollout.starts, before)
            ends = returns[rollout.starts + rollout.lengths - 1]
            carried[rollout.slots] = ends * ~rollout.finished  # a slot's last piece stays
            rewards = self._rewards(rewards, returns, self._comm.total)
        return rewards * settings.reward_scale

    def _check_size(self, steps: int) -> None:
        size, advice = steps * self._step_bytes, "use fewer n_envs or n_steps, or a time limit"
        limits.check("a rollout", size, limits.BUFFER_BYTES, "bytes", advice)

    def _check_groups(self) -> None:
        if not self._groups_checked:
            self._groups_checked, size = True, self._settings.slots_per_group()
            groups = [a.reshape(len(a) // size, size, -1) for a in self._slots.obs.values()]
            if any((group != group[:, :1]).any() for group in groups):
                log.warning("the env ignores reset's seed, so a group's episodes start apart")

    def state(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "clock": self._slots.clock,
            "obs": self._slots.obs,
            "episodes": self._episodes.state(),
            "rewards": self._rewards and self._rewards.moments.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._restore_statistics(state)
        self._rng.bit_generator.state = state["rng"]
        self._episodes.restore(state["episodes"])
        if self._horizon is not None and not self._replay(state["obs"]):
            log.warning(
                "the env cannot be replayed from its seeds and actions, so the unfinished "
                "episodes start again, and this run will differ from one that never stopped"
            )
            self._episodes.abandon()
            self._slots.start()

    def restart(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Go on from the states of another number of processes, with new episodes."""
        self._restore_statistics(states[0])
        self._episodes.abandon(max(max(state["episodes"]["started"]) for state in states))
        self._slots.start()

    def _restore_statistics(self, state: Mapping[str, Any]) -> None:
        self._slots.clock = state["clock"]
        if self._rewards:
            self._rewards.moments.restore(state["rewards"])

    def _replay(self, expected: Mapping[str, np.ndarray]) -> bool:
        slots, episodes = self._slots, self._episodes
        if not slots.pool.independent or episodes.lengths.max() > limits.REPLAYED_STEPS:
            return False
        for slot in range(slots.size):
            earned = slots.replay(slot, episodes.seed(slot), episodes.actions(slot))
            if earned is None or not np.isclose(earned, episodes.returns[slot]):
                return False
        return all(np.array_equal(slots.obs[name], array) for name, array in expected.items())
