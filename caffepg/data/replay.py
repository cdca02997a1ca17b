"""The replay buffer, which draws past transitions, demonstrations and relabelled goals."""

from __future__ import annotations

import math
import threading
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
from numpy.typing import ArrayLike

from caffepg import kernels, limits, process, tracing
from caffepg.comm import Comm
from caffepg.config.options import whole_number
from caffepg.data import logs
from caffepg.data.hindsight import Episodes, Goals
from caffepg.data.rollout import Rollout
from caffepg.data.samples import Samples
from caffepg.data.storage import Storage
from caffepg.envs.normalizers import RewardNormalizer
from caffepg.errors import CaffePGError
from caffepg.estimators.checks import floats, fraction, shaped, singles
from caffepg.spaces.compatibility import Codecs
from caffepg.spaces.observations import Inputs


class _Fields(NamedTuple):
    samples: Samples
    rewards: np.ndarray
    terminated: np.ndarray
    next_samples: Samples


class Transitions(_Fields):
    """Transitions from a replay buffer, with a row for each. It unpacks as its first four fields.

    Attributes:
        samples: The observations, and the actions that were taken.
        rewards: The discounted sum of the rewards of up to `n_steps` steps, with the shape (rows,).
        terminated: Whether those steps led to a terminal state. A time limit does not count.
        next_samples: The observations that those steps led to. Their actions have no meaning.
        discounts: γ to the power of the number of those steps, for the value of `next_samples`.
        indices: The place of each transition in the buffer, or -1 for one of the option `demos`.
    """

    discounts: np.ndarray
    indices: np.ndarray
    _traced_fields = (*_Fields._fields, "discounts", "indices")


class ReplayContext(NamedTuple):
    """What a replay buffer needs of its agent."""

    settings: Any
    codecs: Codecs
    normalized: Callable[[Inputs], Inputs]  # It applies the current observation normaliser.
    reencode: Callable[[Rollout], Rollout]  # It checks a rollout, and encodes it as the agent does.
    observe: Callable[[Rollout], None]  # It lets new normalisers see logged transitions.
    obeys_masks: bool
    reward_normalizer: RewardNormalizer | None
    goals: Goals | None  # with hindsight replay
    rng: np.random.Generator
    comm: Comm


class _Source(NamedTuple):
    """The agent's own transitions, or the demonstrations."""

    storage: Storage
    episodes: Episodes | None  # with hindsight replay
    has_raw_rewards: bool  # whether its rewards are still to be normalised and scaled


class _Drawn(NamedTuple):
    inputs: Inputs
    next_inputs: Inputs
    arrays: dict[str, np.ndarray]


@tracing.recordable("sample")
class ReplayBuffer:
    """Keeps the latest transitions for off-policy learning. `Agent.replay_buffer` makes one.

    The public interface is `add`, `extend`, `sample` and `len`. A buffer can be part of an
    algorithm's `state()`. Under MPI each rank has its own buffer, with its share of the capacity.

    Args:
        capacity: The number of transitions to keep, over all ranks.
        renormalize: Whether to normalise rewards when they are drawn, and not when they are added.
        context: The parts of the agent.

    Raises:
        CaffePGError: `capacity` is below 1, or the buffer would need too much RAM.
    """

    def __init__(self, capacity: int, renormalize: bool | None, context: ReplayContext) -> None:
        self.capacity = whole_number("capacity", capacity, at_least=1)
        self._context = context
        normalizer = context.reward_normalizer
        if renormalize is None:
            renormalize = bool(normalizer and normalizer.is_linear)
        size = math.ceil(self.capacity / context.comm.size)
        self._own = self._new_source(size, bool(renormalize and normalizer))
        self._demos: _Source | None = None
        self._lock = threading.RLock()
        self._locks = [self._lock]

    def _new_source(self, size: int, has_raw_rewards: bool) -> _Source:
        context = self._context
        storage = Storage(size, context.codecs, context.settings.frame_stack)
        return _Source(storage, Episodes(storage) if context.goals else None, has_raw_rewards)

    def __len__(self) -> int:
        return len(self._own.storage)

    def add(self, rollout: Rollout) -> np.ndarray:
        """Store a rollout's transitions. Once the buffer is full, they replace the oldest.

        Args:
            rollout: The result of `Agent.collect`.

        Returns:
            The index at which each transition has been stored.

        Raises:
            CaffePGError: `rollout` is not a rollout, or does not fit the agent.
        """
        if not isinstance(rollout, Rollout):
            raise CaffePGError(f"a replay buffer takes what collect returns, not {rollout!r:.80}")
        is_own = rollout.codecs is self._context.codecs
        if not is_own:
            rollout = self._context.reencode(rollout)
        rewards = rollout.rewards
        shape = rollout.next_row.shape
        if self._own.has_raw_rewards and rollout.normalization:
            raw, normalized, factor = rollout.normalization
            added = shaped("rewards", rewards, shape) - normalized  # by the algorithm
            rewards = raw + added / factor if np.count_nonzero(added) else raw
        with self._lock:
            return _stored(self._own, rollout, singles("rewards", rewards, shape), is_own)

    @process.takes_turns
    def extend(
        self,
        obs: Any,
        actions: Any,
        rewards: ArrayLike,
        next_obs: Any,
        terminated: ArrayLike,
        truncated: ArrayLike,
    ) -> np.ndarray:
        """Store logged transitions, which are in the env's own units and in the order played.

        An episode ends at either flag, and also where `next_obs` is not the next row's `obs`.
        Before a new agent's first rollout, the transitions count in the normalisers' statistics.

        Args:
            obs: The observations, as an array or a list. For a Dict it may be a dict of those.
            actions: The actions, as the env takes them.
            rewards: The env's rewards.
            next_obs: The observation that each step led to. At an episode's end, the final one.
            terminated: Whether each step ended its episode in a terminal state.
            truncated: Whether each step ended its episode in any other way.

        Returns:
            The index at which each transition has been stored.

        Raises:
            CaffePGError: The lengths differ, or a value is not finite or lies outside its space.
                Nothing is stored then.
        """
        arrays = dict(zip(logs.NAMES, (obs, actions, rewards, next_obs, terminated, truncated)))
        return self._add_logged(self._own, self._logged(arrays))

    def _logged(self, arrays: Mapping[str, Any]) -> Rollout:
        return logs.as_rollout(arrays, self._context.codecs, self._context.obeys_masks)

    def _add_logged(self, source: _Source, rollout: Rollout) -> np.ndarray:
        rollout.rewards = self._clipped(rollout.rewards)
        self._context.observe(rollout)
        rewards = rollout.rewards if source.has_raw_rewards else self._scaled(rollout.rewards)
        return _stored(source, rollout, singles("rewards", rewards, rewards.shape), False)

    def _clipped(self, rewards: np.ndarray) -> np.ndarray:
        limit = self._context.settings.clip_reward
        return rewards.clip(-limit, limit) if limit else rewards

    def _scaled(self, rewards: np.ndarray) -> np.ndarray:
        """Bring rewards in the env's units into those of the algorithm."""
        normalizer = self._context.reward_normalizer
        normalized = normalizer.scaled(rewards) if normalizer else rewards
        return normalized * self._context.settings.reward_scale

    @process.takes_turns
    def sample(
        self,
        size: int | None = None,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        indices: ArrayLike | None = None,
    ) -> Transitions:
        """Draw transitions uniformly and with replacement, or take those at given indices.

        With the option `demos`, the last rows of a draw are demonstrations. With `her`, the first
        rows of each of the two kinds have new goals.

        Args:
            size: The number of transitions. Under MPI each rank draws its share of them.
            n_steps: The length of the n-step return. It is cut short at the end of an episode, and
                at the latest step that has been added.
            gamma: The discount; by default, the agent's option.
            indices: In place of `size`, the indices to take, as a prioritised replay chooses them.

        Returns:
            `samples, rewards, terminated, next_samples`, with the attributes `discounts` and
                `indices`. The net's inputs are normalised with the current statistics.

        Raises:
            CaffePGError: The buffer is empty, or an argument is out of range.
        """
        context = self._context
        n_steps = whole_number("n_steps", n_steps, at_least=1)
        gamma = tracing.watch(context.settings, "gamma") if gamma is None else gamma
        gamma = fraction("gamma", gamma)
        parts = [self._read(*chosen, n_steps, gamma) for chosen in self._chosen(size, indices)]
        inputs, next_inputs, arrays = parts[0] if len(parts) == 1 else map(_joined, zip(*parts))

        def samples(raw: Inputs, mask: str) -> Samples:
            normalized = context.normalized(raw)
            return Samples(context.codecs, normalized, raw, arrays.get(mask), arrays["actions"])

        first = samples(inputs, "legal")
        last = samples(next_inputs, "next_legal")
        drawn = Transitions(first, arrays["rewards"], arrays["terminated"], last)
        drawn.discounts = arrays["discounts"]
        drawn.indices = arrays["indices"]
        return drawn

    def _chosen(self, size: Any, indices: Any) -> list[tuple[_Source, np.ndarray]]:
        """Return the sources of a draw, each with its rows."""
        own = self._own
        if indices is None:
            size = math.ceil(whole_number("size", size, at_least=1) / self._context.comm.size)
            limits.check("a sample", size * own.storage.sample_bytes, limits.BUFFER_BYTES, "bytes")
        elif size is not None:
            raise CaffePGError("sample takes either a size or indices")
        is_empty = not tracing.watch(self, "_has_rows")
        if is_empty and not (self._demos and indices is None):
            raise CaffePGError("the replay buffer is empty; add a rollout first")
        if indices is not None:
            return [(own, self._checked(indices))]
        counts = [(own, size)]
        if self._demos:
            share = 1 if is_empty else tracing.watch(self._context.settings, "demo_ratio")
            logged = max(round(share * size), 1)
            counts = [(own, size - logged), (self._demos, logged)]
        return [(x, tracing.call(self._drawn, x.storage, count)) for x, count in counts if count]

    @property
    def _has_rows(self) -> bool:
        return self._own.storage.added > 0

    def _drawn(self, storage: Storage, size: int) -> np.ndarray:
        return kernels.integers(self._context.rng, len(storage), size)

    @tracing.as_one_call
    def _checked(self, indices: Any) -> np.ndarray:
        given = floats("indices", indices, (np.size(indices),))
        if not len(given) or ((given < 0) | (given >= len(self)) | (given % 1 != 0)).any():
            raise CaffePGError(f"indices must be some whole numbers from 0 to {len(self) - 1}")
        return given.astype(np.intp)

    def _read(self, source: _Source, first: np.ndarray, n_steps: int, gamma: float) -> _Drawn:
        """Return the n-step transitions that begin in the rows `first` of a source."""
        storage = source.storage
        goals = self._context.goals
        inputs = storage.observations("", first)
        if goals and source.episodes:
            new_goals, is_new = tracing.call(goals.drawn, source.episodes, first)
            goals.put(inputs, new_goals, is_new)

        def step(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, Inputs | None]:
            found = storage.read(rows, "rewards", "terminated")
            rewards = found["rewards"].astype(float)
            rewards = self._scaled(rewards) if source.has_raw_rewards else rewards
            if not goals:
                return rewards, found["terminated"], None
            after = storage.observations("next_", rows)
            given = (after, new_goals, is_new, found["terminated"])
            earned, terminated = tracing.call(goals.outcomes, *given)
            goals.put(after, new_goals, is_new)
            return np.where(is_new, self._scaled(self._clipped(earned)), rewards), terminated, after

        last = first
        rewards, terminated, next_inputs = step(first)
        discounts = np.ones(len(first)) * gamma
        for _ in range(n_steps - 1):
            following = storage.read(last, "following")["following"]
            goes_on = (following >= 0) & ~terminated
            last = np.where(goes_on, following % storage.size, last)
            later, terminated, next_inputs = step(last)
            rewards += goes_on * discounts * later
            discounts = np.where(goes_on, discounts * gamma, discounts)

        arrays = {**storage.read(first, "actions", "legal"), **storage.read(last, "next_legal")}
        arrays.update(rewards=rewards, terminated=terminated, discounts=discounts)
        arrays["indices"] = first if source is self._own else np.full(len(first), -1)
        return _Drawn(inputs, next_inputs or storage.observations("next_", last), arrays)

    # Nothing from here on is public.

    def use_demos(self, arrays: Mapping[str, Any]) -> None:
        """Keep logged transitions apart, so that no later transition replaces or dilutes them.

        Args:
            arrays: The arguments of `extend`.
        """
        rollout = self._logged(arrays)
        self._demos = self._new_source(len(rollout), has_raw_rewards=True)
        self._add_logged(self._demos, rollout)

    def state(self) -> dict[str, Any]:
        """Report the buffer's contents, for a checkpoint.

        Returns:
            Plain data, in which the columns are not copied.
        """
        return {
            "capacity": self.capacity,
            **({"renormalize": True} if self._own.has_raw_rewards else {}),
            **({"has_demos": True} if self._demos else {}),
            **self._own.storage.state(),
        }

    def restore(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Fill an empty buffer from a checkpoint.

        Args:
            states: Each rank's result of `state`. If the number of ranks has changed, this rank
                takes its share of each.
        """
        comm = self._context.comm
        if len(states) == comm.size:
            self._own.storage.restore(states[comm.rank])
        else:
            self._own.storage.add_shares(states, comm.rank, comm.size)
        if self._own.episodes:
            self._own.episodes.rebuild()

    def take_over(self, states: Sequence[Mapping[str, Any]], reward_scale: float) -> None:
        """Fill an empty buffer from that of another run.

        Args:
            states: Each of that run's ranks' result of `state`.
            reward_scale: The factor that the stored rewards have over the env's.
        """
        storage = self._own.storage
        storage.add_shares(states, self._context.comm.rank, self._context.comm.size)
        if storage.added:
            rewards = storage.columns["rewards"][: len(storage)]
            raw = self._clipped(rewards / reward_scale)
            rewards[...] = raw if self._own.has_raw_rewards else self._scaled(raw)
        if self._own.episodes:
            self._own.episodes.rebuild()


def _stored(source: _Source, rollout: Rollout, rewards: np.ndarray, is_own: bool) -> np.ndarray:
    if source.episodes is None:
        return source.storage.add(rollout, rewards, is_own)
    source.episodes.make_room(len(rewards))
    rows = source.storage.add(rollout, rewards, is_own)
    source.episodes.add(rollout)
    return rows


def _joined(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Concatenate the arrays of several sources. One without action masks allows every action."""
    rows = [len(next(iter(part.values()))) for part in parts]
    joined = {}
    for name, like in {name: x for part in parts for name, x in part.items()}.items():
        joined[name] = np.concatenate(
            [
                part[name] if name in part else np.ones((count, *like.shape[1:]), bool)
                for part, count in zip(parts, rows)
            ]
        )
    return joined
