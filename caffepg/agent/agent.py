"""The step-by-step interface, which the shipped algorithms and users' ones are written with."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import math
import os
from typing import Any, Iterator, Mapping, Sequence, Union

import numpy as np
from numpy.typing import ArrayLike

from caffepg import comm, estimators
from caffepg.agent import saving, standardizing
from caffepg.agent.batch import Batch, epoch
from caffepg.agent.memory import NEEDS_ROLLOUTS
from caffepg.agent.model import Model
from caffepg.agent.parts import Parts, assemble, settings_for
from caffepg.agent.policy import Policy, encode
from caffepg.config import kinds
from caffepg.config.kinds import Schedule
from caffepg.config.options import Option, option, scheduled, whole_number
from caffepg.config.settings import AgentSettings
from caffepg.data.replay import ReplayBuffer
from caffepg.data.rollout import Rollout
from caffepg.data.samples import Samples
from caffepg.envs.make import EnvFactory
from caffepg.errors import CaffePGError, log
from caffepg.estimators import checks

# Weights to use in place of the agent's own: a dict from `policy.params()`, or another policy.
Under = Union[Mapping[str, np.ndarray], Policy, None]
_FEW_ROWS = 100
_SCHEDULE = Option("a schedule", kinds.SCHEDULE)


@dataclasses.dataclass
class _Settings(AgentSettings):
    group_size: int = option(1, "neighbouring slots that start from the same seeds", at_least=1)


class Agent:
    """Envs in batch slots, a net, and its solver. docs/own-algorithm.md walks through it.

    `env` and `options` are `train`'s for the env, the net and the solver; no preset applies.
    `outputs` is "policy", alone or with the critic "value" or "q", or else `caffepg.Atoms`.

    Under MPI each rank has its own slots and rollouts, and all must make the same calls.
    """

    def __init__(
        self, env: Any, *, outputs: Sequence[Any] = ("policy", "value"), **options: Any
    ) -> None:
        world = comm.world()
        with world.guard(), contextlib.ExitStack() as stack:
            settings = settings_for(_Settings, env, options, world)
            parts = assemble(
                settings, outputs, env, EnvFactory.of(env, vars(settings)), world, stack
            )
            self._adopt(parts, stack.pop_all())
        atexit.register(self.close)  # or Python would wait for the env workers, and MPI for a rank

    @classmethod
    def around(cls, parts: Parts) -> Agent:
        """For the training loop, which owns the parts."""
        agent = cls.__new__(cls)
        agent._adopt(parts, contextlib.ExitStack())  # noqa: SLF001
        return agent

    def _adopt(self, parts: Parts, stack: contextlib.ExitStack) -> None:
        self._open_parts, self._stack = parts, stack
        self._warned_of_rate = False

    @property
    def _parts(self) -> Parts:
        self._open_parts.learner.check_open()
        return self._open_parts

    def __enter__(self) -> Agent:
        self._stack.enter_context(self._parts.comm.guard())
        return self

    def __exit__(self, *exception: Any) -> None:
        learner = self._open_parts.learner
        if not learner.is_closed and exception[0] is None:
            self._open_parts.comm.allgather(None, "closing")
        learner.is_closed = True
        atexit.unregister(self.close)
        self._stack.__exit__(*exception)

    def close(self) -> None:
        """Close the envs that the agent made."""
        self.__exit__(None, None, None)

    @property
    def policy(self) -> Policy:
        """The live policy, which each `step` changes. It outlives `close`."""
        return self._open_parts.policy

    @property
    def steps(self) -> int:
        """The env steps collected so far, over all slots and ranks."""
        return self._open_parts.stats.steps

    @property
    def rng(self) -> np.random.Generator:
        """For an algorithm's own random numbers. Checkpoints keep its state."""
        return self._parts.rng

    def scheduled(self, value: Schedule) -> float:
        """A number as it is, and "lin_0.2" as it stood when the latest rollout began."""
        return scheduled(_SCHEDULE.convert(value), self._parts.stats.remaining)

    # Data

    def collect(self, n_steps: int | None = None, *, epsilon: float = 0.0) -> Rollout:
        """Play `n_steps` in each slot, going on from the last rollout; or one new whole episode.

        `epsilon` is the share of random actions, for an agent whose output is `Atoms`.
        """
        parts = self._parts
        if n_steps is not None:
            n_steps = whole_number("n_steps", n_steps, at_least=1)
        if checks.fraction("epsilon", epsilon) and parts.model.outputs.policy.epsilon is None:
            raise CaffePGError("epsilon is for Atoms; a policy explores by sampling")
        parts.learner.check_finite()
        parts.stats.read_schedules()
        parts.model.follow_schedules(parts.settings, parts.stats.remaining)
        rollout, ended = parts.collector.collect(n_steps, epsilon)
        recorded_scores, metrics = (
            parts.collector.take_episode_scores(),
            parts.collector.take_info_metrics(),
        )
        for news in parts.comm.allgather(
            (len(rollout), ended, recorded_scores, metrics), "rollout"
        ):
            parts.stats.add(*news)
        return rollout

    def samples(self, obs: Any, actions: Any, action_mask: Any = None) -> Samples:
        """Outside data for `batches` and `log_probs`, in the form that the env gives and takes.

        An observation normaliser that has seen nothing yet takes its statistics from them.
        """
        model, total = self._parts.model, self._parts.comm.allreduce
        if model.recurrent_state:
            raise CaffePGError(f"{NEEDS_ROLLOUTS}, so it cannot learn from single samples")
        given = encode(model, obs, action_mask)
        if not given.rows:
            raise CaffePGError("samples needs at least one observation")
        raw_actions = model.actions.encode([actions] if given.single else actions, given.rows)
        if given.action_mask is not None:
            model.actions.check_legal(raw_actions, given.action_mask)
        if model.normalizer and model.normalizer.is_fresh:
            if given.rows < _FEW_ROWS:
                log.warning("the normaliser takes its statistics from only %d rows", given.rows)
            model.normalizer.centre(given.raw_inputs, total)
            model.normalizer.observe(given.raw_inputs, skip=[])
            model.normalizer.merge(total)
        inputs = model.normalized(given.raw_inputs)
        return Samples(model.codecs, inputs, given.raw_inputs, given.action_mask, raw_actions)

    def replay_buffer(self, capacity: int) -> ReplayBuffer:
        """A ring of the latest `capacity` transitions, with `add(rollout)` and `sample(size)`."""
        return self._parts.replay_buffer(capacity)

    # Forward passes

    def log_probs(self, samples: Samples, *, under: Under = None) -> np.ndarray:
        """(rows,): log π(a|s) of the actions taken."""
        model, samples = self._seen(samples, under)
        policy = model.outputs.policy
        return policy.log_probs(model, samples.inputs, samples.action_mask, samples.raw_actions)

    def values(self, rollout: Rollout, *, under: Under = None) -> tuple[np.ndarray, np.ndarray]:
        """(rows,) twice: the critic's estimates before and after each step.

        They are V(s) and V(s′), or Q(s, a) and Q(s′, a′). a′ is the action that came next; where
        the rollout has none, the policy draws one.
        """
        model, rollout = self._seen(rollout, under)
        if not isinstance(rollout, Rollout):
            raise CaffePGError("values and advantages need a rollout, which collect returns")
        if model.outputs.critic is None:
            raise CaffePGError("values and advantages need a critic; add 'value' to the outputs")
        estimates = model.outputs.critic.of_rollout(model, rollout, self.rng)
        if not checks.all_finite(estimates):
            raise CaffePGError("the critic gives NaN or infinity; try normalize_obs")
        return estimates[: len(rollout)], estimates[rollout.next_row]

    def advantages(
        self,
        rollout: Rollout,
        gamma: float | None = None,
        lam: float = 0.95,
        *,
        under: Under = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """(rows,) twice: the advantages by GAE(λ), and the critic's targets, advantage + value.

        `gamma` is the agent's option unless it is given.
        """
        values, next_values = self.values(rollout, under=under)
        gamma = self._parts.settings.gamma if gamma is None else gamma
        ends = (rollout.terminated, rollout.truncated)
        advantages = estimators.gae(
            rollout.rewards, values, next_values, *ends, gamma=gamma, lam=lam
        )
        return advantages, advantages + values

    def best_atoms(self, samples: Samples, *, under: Under = None) -> np.ndarray:
        """(rows, atoms): with `Atoms`, the return distribution of each row's best legal action."""
        model, samples = self._seen(samples, under)
        return model.outputs.policy.best_atoms(
            model, samples.inputs, samples.action_mask, len(samples)
        )

    def check_fits(self, other: Policy) -> None:
        """Refuse a policy that cannot be given as `under`."""
        if not isinstance(other, Policy):
            raise CaffePGError(f"check_fits takes a policy, not {other!r:.80}")
        ours, theirs = self._parts.model, other.model
        theirs.check_reads(ours.codecs, "the agent's env")
        if theirs.outputs.policy.sizes != ours.outputs.policy.sizes:
            raise CaffePGError(
                f"the other policy predicts {theirs.outputs.policy.sizes}, and the agent "
                f"{ours.outputs.policy.sizes}"
            )

    def _seen(self, samples: Any, under: Under) -> tuple[Model, Any]:
        """The model that `under` stands for, and the samples as it sees them."""
        model = self._parts.model
        if isinstance(under, Policy):
            self.check_fits(under)
            model, under = under.model, None
        is_own = getattr(samples, "codecs", None) is model.codecs
        samples = model.adopted(samples)
        if under is not None:
            model = model.with_params(under)
        # A rollout has the states of the weights that acted.
        if model.recurrent_state and (
            under is not None or (is_own and samples.version != model.version)
        ):
            samples = model.recurrent_state.replayed(model, samples, from_stored=True)
        return model, samples

    # Learning

    def batches(self, samples: Samples) -> Iterator[Batch]:
        """One shuffled pass over the samples, `batch_size` rows at a time.

        With `update="accumulate"` or `batch_size=None` there is one batch, of all rows.
        """
        parts, own_size = self._parts, None
        if parts.settings.update == "sequential" and parts.settings.batch_size:
            own_size = math.ceil(parts.settings.batch_size / parts.comm.size)
        return epoch(parts.learner, parts.model.adopted(samples), own_size, parts.rng)

    def step(self) -> None:
        """Caffe's solver clips the gradients that have been added up, updates, and clears them."""
        parts = self._parts
        if not parts.learner.has_gradients:
            raise CaffePGError("there is no gradient to step with; call batch.backward first")
        factor = parts.rate_factor
        if not (factor or self._warned_of_rate):
            self._warned_of_rate = True
            log.warning("the learning rate has fallen to 0; `steps` sets its schedule's length")
        parts.learner.step(factor)

    def gradients(self) -> dict[str, np.ndarray]:
        """Copies of what has been added up on all ranks, before clipping, named as in `params`."""
        return self._parts.learner.gradients()

    def clear_gradients(self) -> None:
        """Drop what has been added up, without a step."""
        self._parts.learner.clear_gradients()

    def mean(self, values: ArrayLike) -> float:
        """The mean over all ranks, so that they all decide alike on it."""
        return self._parts.comm.mean(checks.shaped("values", np.ravel(values)))

    def standardized(self, values: ArrayLike, within: ArrayLike | None = None) -> np.ndarray:
        """(values − mean) / (std + 1e-8) over all ranks, in float32. A lone value is kept.

        `within` numbers each row's group, from 0. Each group then has its own mean and deviation,
        and a value that is alone in its group becomes 0.
        """
        if within is None:
            return standardizing.overall(values, self._parts.comm)
        return standardizing.within(values, within, self._parts.comm)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy into a new directory, which `load`, `eval` and `export` take."""
        saving.save(self._parts, path)
