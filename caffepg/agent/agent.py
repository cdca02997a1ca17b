"""The step-by-step interface with which the shipped algorithms and users' own are written."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import math
import os
from typing import Any, Iterator, Mapping, Sequence, Union

import numpy as np
from numpy.typing import ArrayLike

from caffepg import comm, estimators, kernels
from caffepg.agent import saving
from caffepg.agent.batch import Batch, batches
from caffepg.agent.components import Components, settings_for
from caffepg.agent.learner import CLOSED
from caffepg.agent.model import Model
from caffepg.agent.policy import Policy, encode
from caffepg.backend.prototxt import heads
from caffepg.config import kinds, sources
from caffepg.config.kinds import Schedule
from caffepg.config.options import Option, option, scheduled, whole_number
from caffepg.config.settings import AgentSettings
from caffepg.data.replay import ReplayBuffer
from caffepg.data.rollout import Rollout
from caffepg.data.samples import Samples
from caffepg.data.standardize import standardized, standardized_within
from caffepg.distributions.greedy import Greedy, GreedyAtoms
from caffepg.envs.make import EnvFactory
from caffepg.errors import CaffePGError, log
from caffepg.estimators import checks
from caffepg.nn.network import Network
from caffepg.nn.recurrent_state import NEEDS_ROLLOUTS

Under = Union[Mapping[str, np.ndarray], Policy, None]
_FEW_ROWS = 100  # Fewer rows than this give a normaliser poor statistics.
_SCHEDULE = Option("a schedule", kinds.SCHEDULE)
_INFO_KEYS = Option("info_keys", kinds.kind_of(Sequence[str]))


@dataclasses.dataclass
class _Settings(AgentSettings):
    group_size: int = option(1, "neighbouring slots that start from the same seeds", at_least=1)


class Agent:
    """Envs in batch slots, a net and its solver. docs/own-algorithm.md is a guide to this class.

    Under MPI each rank has its own slots and rollouts, and all ranks must make the same calls. Once
    the agent is closed, its methods raise `CaffePGError`.

    Args:
        env: A Gymnasium id, a function that returns an env, an env, or a VectorEnv.
        outputs: What the net predicts: "policy", alone or with the critic "value" or "q"; or, for
            a greedy policy, "q" or `caffepg.Atoms` without "policy". Any other name is a blob of
            the net that is kept, and that `grads` in `Batch.backward` can train.
        **options: The options of `train` for the env, the net and the solver, and `group_size`.
            No preset applies.

    Raises:
        CaffePGError: An option, the env or one of the files is wrong.
    """

    def __init__(
        self, env: Any, *, outputs: Sequence[Any] = ("policy", "value"), **options: Any
    ) -> None:
        self._stack = contextlib.ExitStack()
        if not isinstance(env, Components):  # `train` builds the components, and closes them.
            world = comm.world()
            with world.guard(), contextlib.ExitStack() as stack:
                settings = settings_for(_Settings, env, options, world)
                factory = EnvFactory.of(env, vars(settings))
                env = Components(settings, outputs, env, factory, world, stack)
                self._stack = stack.pop_all()
            atexit.register(self.close)  # Python would wait for the workers, and MPI for a rank.
        self._components, self._learner = env, env.learner

    @property
    def _open(self) -> Components:
        if self._learner.is_closed:
            raise CaffePGError(CLOSED)
        return self._components

    def __enter__(self) -> Agent:
        self._stack.enter_context(self._open.comm.guard())
        return self

    def __exit__(self, *exception: Any) -> None:
        if not self._learner.is_closed and exception[0] is None:
            self._components.comm.allgather(None, "closing")
        self._learner.is_closed = True
        atexit.unregister(self.close)
        self._stack.__exit__(*exception)

    def close(self) -> None:
        """Close the envs that the agent has made."""
        self.__exit__(None, None, None)

    @property
    def policy(self) -> Policy:
        """The live policy, which each `step` changes. It still works after `close`."""
        return self._components.policy

    @property
    def steps(self) -> int:
        """The number of env steps that all slots on all ranks have collected."""
        return self._components.stats.steps

    @property
    def rng(self) -> np.random.Generator:
        """A generator for an algorithm's own random numbers. Checkpoints keep its state."""
        return self._open.rng

    def scheduled(self, value: Schedule) -> float:
        """Read a schedule.

        Args:
            value: A constant, or text such as "lin_0.2", which falls linearly from 0.2 to 0 over
                the option `steps`.

        Returns:
            The constant, or the value that the schedule had at the start of the latest rollout.

        Raises:
            CaffePGError: `value` is no schedule.
        """
        return scheduled(_SCHEDULE.convert(value), self._open.stats.remaining)

    # Data

    def collect(
        self, n_steps: int | None = None, *, epsilon: float = 0.0, info_keys: Sequence[str] = ()
    ) -> Rollout:
        """Act in the envs.

        Args:
            n_steps: The steps to play in each slot, going on from the last rollout. Without it,
                each slot plays one new whole episode.
            epsilon: For a greedy policy, the share of actions that are taken at random.
            info_keys: The keys of `info` to keep in `rollout.infos`. Each step must have a number
                or an array of numbers under each of them.

        Returns:
            The transitions.

        Raises:
            CaffePGError: An argument is wrong, the env breaks its contract, or an update has made
                the parameters NaN.
        """
        own, model = self._open, self._components.model
        if n_steps is not None:
            n_steps = whole_number("n_steps", n_steps, at_least=1)
        if checks.fraction("epsilon", epsilon) and not isinstance(model.distribution, Greedy):
            raise CaffePGError("epsilon is for Atoms, or 'q' alone; a policy explores by sampling")
        keys = _INFO_KEYS.convert(info_keys) if info_keys else ()
        model.parameters.check_finite()
        own.stats.read_schedules()
        model.follow_schedules(own.settings, own.stats.remaining)
        rollout, *episodes = own.collector.collect(n_steps, epsilon, keys)
        for of_rank in own.comm.allgather((len(rollout), *episodes), "rollout"):
            own.stats.add(*of_rank)
        return rollout

    def samples(self, obs: Any, actions: Any, action_mask: Any = None) -> Samples:
        """Make samples from outside data, for `batches`, `log_probs` and `forward`.

        An observation normaliser that has seen nothing yet takes its statistics from them.

        Args:
            obs: Observations as the env gives them.
            actions: The action for each observation, as the env takes it.
            action_mask: One action mask, or one for each observation.

        Returns:
            The samples.

        Raises:
            CaffePGError: The data does not fit the spaces, or the net is recurrent.
        """
        model, allreduce = self._open.model, self._components.comm.allreduce
        if model.recurrent_state:
            raise CaffePGError(f"{NEEDS_ROLLOUTS}, so it cannot learn from single samples")
        given = encode(model, obs, action_mask)
        if not given.rows:
            raise CaffePGError("samples needs at least one observation")
        raw_actions = model.actions.encode([actions] if given.single else actions, given.rows)
        if given.action_mask is not None:
            model.actions.check_allowed(raw_actions, given.action_mask)
        if model.normalizer and model.normalizer.is_fresh:
            if given.rows < _FEW_ROWS:
                log.warning("the normaliser takes its statistics from only %d rows", given.rows)
            model.normalizer.centre(given.raw_inputs, allreduce)
            model.normalizer.observe(given.raw_inputs, skip=[])
            model.normalizer.merge(allreduce)
        inputs = model.normalized(given.raw_inputs)
        return Samples(model.codecs, inputs, given.raw_inputs, given.action_mask, raw_actions)

    def replay_buffer(self, capacity: int) -> ReplayBuffer:
        """Make an empty replay buffer.

        Args:
            capacity: How many of the latest transitions it keeps.

        Returns:
            A buffer with `add(rollout)` and `sample(size)`.

        Raises:
            CaffePGError: The buffer is too large, the net is recurrent, or there are MPI ranks.
        """
        return self._open.replay_buffer(capacity)

    def network(self, prototxt: str | os.PathLike[str], **options: Any) -> Network:
        """Make another network, whose `forward` takes the `inputs` of this agent's samples.

        It shares the run's threads and MPI ranks, and a linear schedule follows the run's steps.

        Args:
            prototxt: The path of a net, or the name of a shipped net.
            **options: The arguments of `Network`. By default `fast` is the run's, and so is
                `learning_rate` unless `solver` is a file. Each network gets a `seed` of its own
                from the run's.

        Returns:
            The network. An algorithm keeps it in its `state()`.

        Raises:
            CaffePGError: An option or one of the files is wrong.
        """
        own, settings = self._open, self._components.settings
        seed = np.random.SeedSequence([settings.seed, 4, own.networks_made]).generate_state(1)[0]
        defaults: dict[str, Any] = {"seed": int(seed), "fast": settings.fast}
        if not sources.is_own_file("solver", options.get("solver")):
            defaults["learning_rate"] = settings.learning_rate
        network = Network(prototxt, **{**defaults, **options}, _run=own.run_context)
        own.networks_made += 1
        return network

    # Forward passes

    def forward(self, samples: Samples, *, under: Under = None) -> dict[str, np.ndarray]:
        """Compute the net's outputs.

        Args:
            samples: A rollout, or other samples.
            under: Parameters to use in place of the agent's own: a dict like the one from
                `policy.params()`, or another policy that `check_fits` accepts.

        Returns:
            An array with a row for each sample under each of `logits`, or `mean` and `log_std`,
            or `atom_logits`; under `value` or `q`; and under each extra output. The logits are
            those before any action mask.

        Raises:
            CaffePGError: The samples or `under` do not fit this agent.
        """
        model, samples = self._seen(samples, under)
        blobs = model.predict(model.outputs.blobs, samples.net_inputs, samples.raw_actions)
        return model.shaped(dict(zip(model.outputs.blobs, map(_finite, blobs))))

    def log_probs(self, samples: Samples, *, under: Under = None) -> np.ndarray:
        """Compute log π(a|s) of the actions taken.

        Args:
            samples: A rollout, or other samples.
            under: As for `forward`.

        Returns:
            An array with the shape (rows,), or with `Atoms` (rows, atoms).

        Raises:
            CaffePGError: The samples or `under` do not fit, or the only output is "q".
        """
        model, samples = self._seen(samples, under)
        if model.distribution.terms != heads.LOG_PROBS:
            raise CaffePGError("with the output 'q' alone there are no log_probs; use values")
        blobs, actions = [heads.LOG_PROBS], samples.raw_actions
        # A new rollout's values are wanted next, and the same pass gives them.
        rollout: Any = samples if self._has_acted(model, samples) else None
        if rollout and rollout.old_values is None and model.outputs.critic == "value":
            blobs, actions = [*blobs, "value"], model.with_last_actions(rollout, self.rng)
        terms, *values = model.predict(blobs, samples.net_inputs, actions, samples.action_mask)
        if values:
            rollout.old_values = values[0][:, 0]
        return _finite(model.log_probs(terms, samples.raw_actions))

    def values(self, rollout: Rollout, *, under: Under = None) -> tuple[np.ndarray, np.ndarray]:
        """Compute the critic's estimates before and after each step.

        Args:
            rollout: What `collect` returned.
            under: As for `forward`.

        Returns:
            V(s) and V(s′), or Q(s, a) and Q(s′, a′), each with the shape (rows,). a′ is the action
            that came next, or one that the policy draws where the rollout has none.

        Raises:
            CaffePGError: There is no critic, or its estimates are not finite.
        """
        model, rollout = self._seen(rollout, under)
        critic, has_acted = model.outputs.critic, self._has_acted(model, rollout)
        if not isinstance(rollout, Rollout):
            raise CaffePGError("values and advantages need a rollout, which collect returns")
        if critic is None:
            raise CaffePGError("values and advantages need a critic; add 'value' to the outputs")
        estimates = rollout.old_values if has_acted else None
        if estimates is None:
            actions = model.with_last_actions(rollout, self.rng)
            (blob,) = model.predict([critic], rollout.net_inputs, actions)
            estimates = model.outputs.critic_estimates(blob, actions)
            if has_acted and critic == "value":
                rollout.old_values = estimates
        if not kernels.all_finite(estimates):
            raise CaffePGError("the critic gives NaN or infinity; try normalize_obs")
        return estimates[: len(rollout)].copy(), estimates[rollout.next_row]

    def advantages(
        self,
        rollout: Rollout,
        gamma: float | None = None,
        lam: float = 0.95,
        *,
        under: Under = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Estimate the advantages by GAE(λ).

        Args:
            rollout: What `collect` returned.
            gamma: The discount; by default, the agent's option.
            lam: λ, from 0 for TD(0) to 1 for the return up to the end of each piece.
            under: As for `forward`.

        Returns:
            The advantages and the critic's targets, which are advantage + value. Each has the
            shape (rows,).

        Raises:
            CaffePGError: There is no critic, or an argument is out of range.
        """
        values, next_values = self.values(rollout, under=under)
        gamma = self._components.settings.gamma if gamma is None else gamma
        steps = (rollout.rewards, values, next_values, rollout.terminated, rollout.truncated)
        advantages = estimators.gae(*steps, gamma=gamma, lam=lam)
        return advantages, advantages + values

    def best_atoms(self, samples: Samples, *, under: Under = None) -> np.ndarray:
        """With `Atoms`, compute the distribution of the return of each row's best allowed action.

        Args:
            samples: A rollout, or other samples.
            under: As for `forward`.

        Returns:
            The probabilities, with the shape (rows, atoms).

        Raises:
            CaffePGError: The agent's output is not `Atoms`.
        """
        distribution = (under if isinstance(under, Policy) else self.policy).model.distribution
        if not isinstance(distribution, GreedyAtoms):
            raise CaffePGError("only an agent whose output is Atoms has a return distribution")
        logits, mask = self.forward(samples, under=under)["atom_logits"], samples.action_mask
        return distribution.best_atoms([logits], None if mask is None else mask[: len(logits)])

    def check_fits(self, other: Policy) -> None:
        """Check that a policy can be given as `under`.

        Args:
            other: The policy.

        Raises:
            CaffePGError: The policy is for other spaces, or predicts something else.
        """
        if not isinstance(other, Policy):
            raise CaffePGError(f"check_fits takes a policy, not {other!r:.80}")
        other.model.check_reads(self._open.model.codecs, "the agent's env")
        ours, theirs = self.policy.model.distribution.sizes, other.model.distribution.sizes
        if theirs != ours:
            raise CaffePGError(f"the other policy predicts {theirs}, and the agent {ours}")

    def _seen(self, samples: Any, under: Under) -> tuple[Model, Any]:
        """Return the model that `under` stands for, and the samples as that model sees them."""
        model = self._open.model
        if isinstance(under, Policy):
            self.check_fits(under)
            model, under = under.model, None
        is_own = getattr(samples, "codecs", None) is model.codecs
        samples = model.adopted(samples)
        if under is not None:
            model = model.with_params(under)
        # A rollout holds the recurrent states of the parameters that acted.
        is_outdated = under is not None or (is_own and not self._has_acted(model, samples))
        if model.recurrent_state and is_outdated:
            samples = model.recurrent_state.recomputed(model.network, samples, from_stored=True)
        return model, samples

    @staticmethod
    def _has_acted(model: Model, samples: Any) -> bool:
        """Return whether the samples are a rollout that the model's current parameters played."""
        is_own = samples.codecs is model.codecs and isinstance(samples, Rollout)
        return is_own and samples.version == model.parameters.version

    # Learning

    def batches(self, samples: Samples) -> Iterator[Batch]:
        """Go through the samples once, in shuffled batches of `batch_size` rows.

        With `update="accumulate"` or `batch_size=None` there is one batch, which has all rows.

        Args:
            samples: A rollout, or other samples.

        Returns:
            An iterator over the batches, each with its forward pass done.

        Raises:
            CaffePGError: The samples do not fit this agent.
        """
        own, size = self._open, None
        if own.settings.update == "sequential" and own.settings.batch_size:
            size = math.ceil(own.settings.batch_size / own.comm.size)
        return batches(own.learner, own.model.adopted(samples), size, own.rng)

    def step(self) -> None:
        """Clip the gradients that have been added up, update the parameters, and clear them.

        Raises:
            CaffePGError: No gradient has been added since the last step.
        """
        self._open.learner.optimizer.step()

    def gradients(self) -> dict[str, np.ndarray]:
        """Read the gradients that `step` would clip and apply.

        Returns:
            A copy of each parameter's gradient, summed over the ranks and named as in
            `policy.params()`.
        """
        return self._open.learner.optimizer.gradients()

    def clear_gradients(self) -> None:
        """Drop the gradients that have been added up, without a step."""
        self._open.learner.optimizer.clear_gradients()

    def mean(self, values: ArrayLike) -> float:
        """Average over all ranks, so that all of them can take the same decision.

        Args:
            values: This rank's numbers.

        Returns:
            The mean of all ranks' numbers, or NaN if there are none.

        Raises:
            CaffePGError: `values` does not hold numbers.
        """
        return self._open.comm.mean(checks.shaped("values", np.ravel(values)))

    def standardized(self, values: ArrayLike, within: ArrayLike | None = None) -> np.ndarray:
        """Compute (values − mean) / (std + 1e-8), with the mean and the std of all ranks' values.

        Args:
            values: This rank's numbers. A single number is returned unchanged.
            within: The number of each row's group, from 0. Each group then has its own mean and
                std, and a value that is alone in its group becomes 0.

        Returns:
            A float32 array in the shape of `values`.

        Raises:
            CaffePGError: A value is not finite, or `within` does not fit.
        """
        if within is None:
            return standardized(values, self._open.comm)
        return standardized_within(values, within, self._open.comm)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy as a run, which `load`, `caffepg eval` and `caffepg export` open.

        Args:
            path: A directory that is new or empty.

        Raises:
            CaffePGError: The directory is in use or cannot be written, or a parameter is NaN.
        """
        saving.save(self._open, path)


def _finite(array: np.ndarray) -> np.ndarray:
    if not kernels.all_finite(array):
        raise CaffePGError(
            "the net gives NaN or infinity; try normalize_obs or a lower learning_rate"
        )
    return array
