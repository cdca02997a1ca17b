"""The step-by-step interface with which the shipped algorithms and users' own are written."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import weakref
from typing import Any, Iterator, Mapping, Sequence, Union

import numpy as np
from numpy.typing import ArrayLike

from caffepg import comm, estimators, kernels, tracing, trust
from caffepg.agent import build, saving, scaling
from caffepg.agent.base_agent import BaseAgent
from caffepg.agent.batch import Batch, batches
from caffepg.agent.env_access import EnvAccess
from caffepg.agent.model import Model
from caffepg.agent.policy import Policy, encode
from caffepg.backend.prototxt import heads
from caffepg.config import kinds
from caffepg.config.kinds import Schedule
from caffepg.config.off_policy import ACTION_NOISES, ReplayOptions
from caffepg.config.options import Option, option, scheduled, whole_number
from caffepg.config.resolve import OptionSources
from caffepg.data.episodes import EpisodeStats
from caffepg.data.replay import ReplayBuffer
from caffepg.data.rollout import Rollout
from caffepg.data.samples import Samples
from caffepg.data.standardize import standardized, standardized_within
from caffepg.distributions.exploration import Exploration
from caffepg.distributions.greedy import Greedy, GreedyAtoms
from caffepg.envs.source import EnvSource
from caffepg.errors import CaffePGError, log, unknown
from caffepg.estimators import checks
from caffepg.nn.network import Network
from caffepg.nn.parameters import polyak_update
from caffepg.nn.recurrent_state import NEEDS_ROLLOUTS
from caffepg.process import takes_turns
from caffepg.runs import directory

Under = Union[Mapping[str, np.ndarray], Policy, None]
_FEW_ROWS = 100  # Fewer rows than this give a normaliser poor statistics.
_NOT_FINITE = (
    "the {} gives NaN or infinity. Lower learning_rate, or switch on normalize_obs if it is off"
)
_NO_EXPLORATION = Exploration()
_SCHEDULE = Option("a schedule", kinds.SCHEDULE)
_INFO_KEYS = Option("info_keys", kinds.kind_of(Sequence[str]))


@dataclasses.dataclass
class _Settings(ReplayOptions):
    group_size: int = option(1, "neighbouring slots that start from the same seeds", at_least=1)


@tracing.recordable(
    *("steps", "rng", "scheduled", "sets_anew", "check_fits", "forward", "log_probs", "best_atoms"),
    *("kl_divergence", "batches", "step", "clear_gradients", "polyak_update", "mean"),
    *("standardized", "restrained", "observation_space", "action_space"),
)
class Agent(BaseAgent):
    """Envs, a net and its solver. docs/how-to/own-algorithm.md is a guide to this class.

    Under MPI each rank has its own slots and rollouts, and all ranks must make the same calls.
    Calls from several threads take turns. Once the agent is closed, its methods raise
    `CaffePGError`.

    Args:
        env: A Gymnasium id, an env, a VectorEnv, or a function that returns one of the two.
        outputs: What the net predicts: "policy", alone or with the critic "value" or "q"; or else
            "q" or `caffepg.Atoms` for a greedy policy, and "mean" for a deterministic one. Any
            other name is a blob of the net that is kept, and that `grads` in `Batch.backward` can
            train.
        trust_code: As for `load`, for the run that `start_from` names.
        **options: The options of `train` for the env, the net, the solver, demonstrations and
            hindsight replay, and `group_size`. No preset applies.

    Raises:
        CaffePGError: An option, the env or one of the files is wrong.
    """

    def __init__(
        self,
        env: Any,
        *,
        outputs: Sequence[Any] = ("policy", "value"),
        trust_code: bool = False,
        **options: Any,
    ) -> None:
        world = comm.world()
        with world.guard(), trust.trusting(trust_code), contextlib.ExitStack() as stack:
            setup = build.set_up(OptionSources(_Settings, options, EnvSource(env)), world, stack)
            super().__init__(setup, outputs, keeps_journal=False)
            self._stack.push(stack.pop_all())
        if world.rank == 0 and (choices := scaling.described(self.chosen)):
            log.info("the agent %s", choices)
        # This runs at exit too, where Python would otherwise wait for the workers.
        weakref.finalize(self, _close_in_owner, self._stack, os.getpid())

    def __enter__(self) -> Agent:
        self._require_open()
        self._stack.enter_context(self._comm.guard())
        return self

    @takes_turns
    def __exit__(self, *exception: Any) -> None:
        if not self._is_closed and exception[0] is None:
            self._comm.allgather(None, "closing")
        self._is_closed = True
        self._stack.__exit__(*exception)

    def close(self) -> None:
        """Close the envs that the agent has made."""
        self.__exit__(None, None, None)

    @property
    def policy(self) -> Policy:
        """The live policy, which each `step` changes. It still works after `close`."""
        return self._policy

    @property
    def envs(self) -> EnvAccess:
        """The envs, with the methods `call`, `get_attr` and `set_attr`."""
        self._require_open()
        return self._envs

    @property
    def observation_space(self) -> Any:
        """The observation space of one env, after the run's wrappers."""
        return self.vec_env.observation_space

    @property
    def action_space(self) -> Any:
        """The action space of one env."""
        return self.vec_env.action_space

    @property
    def steps(self) -> int:
        """The number of env steps that all slots on all ranks have collected."""
        return tracing.watch(self._stats, "steps")

    @property
    def rng(self) -> np.random.Generator:
        """A generator for an algorithm's own random numbers. Checkpoints keep its state."""
        self._require_open()
        return tracing.traced(self._rng)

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
        self._require_open()
        if tracing.is_traced(value) or isinstance(value, str):
            return tracing.call(_scheduled, value, self._stats)
        return _scheduled(value, self._stats)

    def sets_anew(self, option: str) -> bool:
        """Tell whether an option that is only the first value of something learnt is to be applied.

        Args:
            option: The option's name.

        Returns:
            False if the run starts from a trained policy, and the option has only its default, or
                the value of the earlier run.
        """
        settings = self._settings
        if self._warm_start:
            return self._warm_start.sets_anew(option, settings)
        return not settings.weights or getattr(settings, option) != getattr(type(settings), option)

    # Data

    def collect(
        self,
        n_steps: int | None = None,
        *,
        epsilon: float = 0.0,
        action_noise: str | None = None,
        noise_std: float = 0.1,
        info_keys: Sequence[str] = (),
    ) -> Rollout:
        """Act in the envs.

        Args:
            n_steps: The steps to play in each slot, going on from the last rollout. Without it,
                each slot plays one new whole episode.
            epsilon: The share of actions that are drawn uniformly. It is for a greedy policy, or
                for a Box with the option `squash`.
            action_noise: For such a Box, "normal" or "ornstein-uhlenbeck" noise that is added to
                each action while that is scaled to [-1, 1]. The sum is clipped, and is what the
                rollout records. The second kind starts at zero in each episode.
            noise_std: The σ of that noise.
            info_keys: The keys of `info` to keep in `rollout.infos`. Each step must have a number
                or an array of numbers under each of them.

        Returns:
            The transitions.

        Raises:
            CaffePGError: An argument is wrong, the env breaks its contract, or an update has made
                the parameters NaN.
        """
        if n_steps is not None:
            n_steps = whole_number("n_steps", n_steps, at_least=1)
        exploration = _exploration(self.model, epsilon, action_noise, noise_std)
        keys = _INFO_KEYS.convert(info_keys) if info_keys else ()
        with self._lock:
            return self._collect(n_steps, exploration, keys)

    @takes_turns
    def samples(self, obs: Any, actions: Any, action_mask: Any = None) -> Samples:
        """Make samples from outside data, for `batches`, `log_probs` and `forward`.

        Before the first rollout, they add to the statistics of a new observation normaliser, until
        that has seen 100 observations.

        Args:
            obs: Observations as the env gives them.
            actions: The action for each observation, as the env takes it.
            action_mask: One action mask, or one for each observation.

        Returns:
            The samples.

        Raises:
            CaffePGError: The data does not fit the spaces, or the net is recurrent.
        """
        self._require_open()
        model = self.model
        if model.recurrent_state:
            raise CaffePGError(f"{NEEDS_ROLLOUTS}, so it cannot learn from single samples")
        given = encode(model, obs, action_mask)
        if not given.rows:
            raise CaffePGError("samples needs at least one observation")
        raw_actions = model.actions.encode([actions] if given.single else actions, given.rows)
        if given.action_mask is not None:
            model.actions.check_allowed(raw_actions, given.action_mask)
        is_early = self._has_new_normalizer and not self.steps
        if model.normalizer and is_early and model.normalizer.count < _FEW_ROWS:
            if not model.normalizer.count:
                model.normalizer.centre(given.raw_inputs, self._comm.allreduce)
            model.normalizer.observe(given.raw_inputs, skip=[])
            model.normalizer.merge(self._comm.allreduce)
        inputs = model.normalized(given.raw_inputs)
        return Samples(model.codecs, inputs, given.raw_inputs, given.action_mask, raw_actions)

    @takes_turns
    def replay_buffer(self, capacity: int, *, renormalize: bool | None = None) -> ReplayBuffer:
        """Make a replay buffer.

        It follows the options `her` and `demos`. Only the agent's first buffer has the
        demonstrations, and in a fine-tune the transitions of the earlier run.

        Args:
            capacity: How many of the latest transitions it keeps. Under MPI the ranks share them.
            renormalize: With the option `normalize_reward`, whether to scale each reward by the
                statistics of the time at which it is drawn, and not of the time when it was earned.
                By default it does, unless that option is True.

        Returns:
            A buffer with `add`, `extend` and `sample`.

        Raises:
            CaffePGError: The buffer cannot fit into the RAM, or the net is recurrent.
        """
        self._require_open()
        return self._buffers.new(capacity, renormalize)

    @takes_turns
    def network(self, prototxt: str | os.PathLike[str], **options: Any) -> Network:
        """Make another network, whose `forward` takes the `inputs` of this agent's samples.

        It shares the run's threads and MPI ranks, and a linear schedule follows the run's steps.
        With `start_from`, it starts from the network that the earlier run made at the same point,
        if that has the same parameters.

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
        self._require_open()
        return self._networks.network(prototxt, options)

    @takes_turns
    def critic(self, count: int = 1, size: int = 1) -> Network:
        """Make a network of Q-functions that take the action, as `network` makes any other.

        Its layers are those of the option `critic_net`; or of `net`, if that has a blob `q` that
        depends on an input `action`; or else of a shipped MLP, behind a CNN for images. It has the
        run's `net_arch`, `activation`, `blobs`, solver and batch size. With the output "policy",
        `critic_net` is meant for this method only under `ContinuousControlSettings`.

        Args:
            count: The number of Q-functions, each with parameters of its own.
            size: The number of outputs of each, such as quantiles.

        Returns:
            A network that takes `{**samples.inputs, "action": samples.action_inputs}`, and whose
                output `q` has the shape (rows, count × size), one Q-function after the other.

        Raises:
            CaffePGError: The file is wrong, or is recurrent.
        """
        self._require_open()
        count = whole_number("count", count, at_least=1)
        return self._critic(count, whole_number("size", size, at_least=1))

    # Forward passes

    @takes_turns
    def forward(self, samples: Samples, *, under: Under = None) -> dict[str, np.ndarray]:
        """Compute the net's outputs.

        Args:
            samples: A rollout, or other samples.
            under: Parameters to use in place of the agent's own: a dict like the one from
                `policy.params()`, or another policy that `check_fits` accepts. A recurrent net
                goes through the rollout again with those parameters, to find its states.

        Returns:
            An array with a row for each sample under each of `logits`, or `mean` and `log_std`,
            or `atom_logits`; under `value` or `q`; and under each extra output. The logits are
            those before any action mask.

        Raises:
            CaffePGError: The samples or `under` do not fit this agent.
        """
        model, samples = self._model_and_samples(samples, under)
        blobs = model.predict(model.output_blobs, samples.net_inputs, samples.raw_actions)
        return model.shaped(dict(zip(model.output_blobs, map(_finite, blobs))))

    @takes_turns
    def log_probs(self, samples: Samples, *, under: Under = None) -> np.ndarray:
        """Compute log π(a|s) of the actions taken.

        Args:
            samples: A rollout, or other samples.
            under: As for `forward`.

        Returns:
            An array with the shape (rows,), or with `Atoms` (rows, atoms).

        Raises:
            CaffePGError: The samples or `under` do not fit, or the output is "q" or "mean" alone.
        """
        model, samples = self._model_and_samples(samples, under)
        if model.distribution.terms != heads.LOG_PROBS:
            raise CaffePGError(
                "a greedy or deterministic policy (the output 'q' or 'mean' alone) has no log_probs"
            )
        blobs, actions = [heads.LOG_PROBS], samples.raw_actions
        if isinstance(samples, Rollout):
            tracing.give_up("computes the log-probabilities of a whole rollout")
        # A new rollout's values are wanted next, and the same pass gives them.
        rollout: Any = samples if self._is_on_policy(model, samples) else None
        if rollout and rollout.old_values is None and model.outputs.critic == "value":
            blobs, actions = [*blobs, "value"], model.with_last_actions(rollout, self.rng)
        terms, *values = model.predict(blobs, samples.net_inputs, actions, samples.action_mask)
        if values:
            rollout.old_values = values[0][:, 0]
        return _finite(model.log_probs(terms, samples.raw_actions))

    @takes_turns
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
        model, rollout = self._model_and_samples(rollout, under)
        critic = model.outputs.critic
        is_on_policy = self._is_on_policy(model, rollout)
        if not isinstance(rollout, Rollout):
            raise CaffePGError("values and advantages need a rollout, which collect returns")
        if critic is None:
            raise CaffePGError("values and advantages need a critic; add 'value' to the outputs")
        estimates = rollout.old_values if is_on_policy else None
        if estimates is None:
            actions = model.with_last_actions(rollout, self.rng)
            (blob,) = model.predict([critic], rollout.net_inputs, actions)
            estimates = model.outputs.critic_estimates(blob, actions)
            if is_on_policy and critic == "value":
                rollout.old_values = estimates
        kernels.require_finite(estimates, _refuse, "critic")
        return estimates[: len(rollout)].copy(), estimates[rollout.next_row]

    @takes_turns
    def state_values(self, samples: Samples) -> np.ndarray:
        """Compute the value of each row's state, which does not depend on the action taken.

        Args:
            samples: A rollout, or other samples.

        Returns:
            V(s), or Σ π(a|s) Q(s, a) over the allowed actions, with the shape (rows,). If `q` takes
                the action as an input, it is Q of the likeliest action.

        Raises:
            CaffePGError: There is no critic, or the samples do not fit this agent.
        """
        model, samples = self._model_and_samples(samples, None)
        return model.state_values(samples.net_inputs, samples.action_mask)[: len(samples)]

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
        gamma = self._settings.gamma if gamma is None else gamma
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
        distribution = (under if isinstance(under, Policy) else self).model.distribution
        if not isinstance(distribution, GreedyAtoms):
            raise CaffePGError("only an agent whose output is Atoms has a return distribution")
        logits, mask = self.forward(samples, under=under)["atom_logits"], samples.action_mask
        mask = None if mask is None else mask[: len(logits)]
        return tracing.call(distribution.best_atoms, [logits], mask)

    def kl_divergence(
        self, samples: Samples, outputs: Mapping[str, ArrayLike], reference: Mapping[str, ArrayLike]
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Compute the exact KL divergence between two policies, over the allowed actions.

        Args:
            samples: A rollout, or other samples.
            outputs: What `forward` returns for these samples under the policy π.
            reference: What `forward` returns for them under the policy π_ref.

        Returns:
            KL(π ‖ π_ref) for each row, and its gradient with respect to the policy's `outputs`, in
                the form that `grads` of `Batch.backward` takes.

        Raises:
            CaffePGError: The outputs do not fit the samples, or the policy does not sample.
        """
        self._require_open()
        model = self.model
        samples = model.reencode(samples)
        sizes = model.distribution.sizes

        def checked(what: str, given: Any) -> dict[str, np.ndarray]:
            if not (isinstance(given, Mapping) and sizes.keys() <= given.keys()):
                raise CaffePGError(f"{what} must be what forward returns, with {list(sizes)}")
            shapes = {name: (len(samples), size) for name, size in sizes.items()}
            return {x: checks.floats(f"{what}[{x!r}]", given[x], shapes[x]) for x in shapes}

        both = checked("outputs", outputs), checked("reference", reference)
        return tracing.call(model.distribution.kl, *both, samples.action_masks)

    def check_fits(self, other: Policy) -> None:
        """Check that a policy can be given as `under`.

        Args:
            other: The policy.

        Raises:
            CaffePGError: The policy is for other spaces, encodes them differently, or predicts
                something else.
        """
        if not isinstance(other, Policy):
            raise CaffePGError(f"check_fits takes a policy, not {other!r:.80}")
        self._require_open()
        other.model.check_stands_for(self.model, "the agent")
        ours, theirs = self.model.distribution.sizes, other.model.distribution.sizes
        if theirs != ours:
            raise CaffePGError(f"the other policy predicts {theirs}, and the agent {ours}")

    def _model_and_samples(self, samples: Any, under: Under) -> tuple[Model, Any]:
        """Return the model that `under` stands for, and the samples as that model sees them."""
        self._require_open()
        model = self.model
        if isinstance(under, Policy):
            self.check_fits(under)
            model, under = under.model, None
        is_own = getattr(samples, "codecs", None) is model.codecs
        samples = model.reencode(samples)
        if under is not None:
            model = model.with_params(under)
        if model.recurrent_state:
            tracing.give_up("runs a recurrent net through a rollout")
        # A rollout holds the recurrent states of the parameters that acted.
        is_outdated = under is not None or (is_own and not self._is_on_policy(model, samples))
        if model.recurrent_state and is_outdated:
            samples = model.recurrent_state.recomputed(model.network, samples, from_stored=True)
        return model, samples

    @staticmethod
    def _is_on_policy(model: Model, samples: Any) -> bool:
        """Return whether the samples are a rollout that the model's current parameters played."""
        is_own = samples.codecs is model.codecs and isinstance(samples, Rollout)
        return is_own and samples.version == model.parameters.version

    # Learning

    def batches(self, samples: Samples) -> Iterator[Batch]:
        """Go through the samples once, in shuffled batches of `batch_size` rows.

        With `update="accumulate"` or `batch_size=None` there is one batch, which has all rows.
        A batch that has all rows has them in their order.

        Args:
            samples: A rollout, or other samples.

        Returns:
            An iterator over the batches, each with its forward pass done.

        Raises:
            CaffePGError: The samples do not fit this agent.
        """
        self._require_open()
        settings = self._settings
        batch_size = None
        if settings.update == "sequential" and settings.batch_size:
            batch_size = math.ceil(settings.batch_size / self._comm.size)
        samples = self.model.reencode(samples)
        return batches(
            self._learner, samples, batch_size, self._rng, self._lock, self._require_open
        )

    def restrained(self, batch: Batch, grads: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Protect a trained actor from the gradient of a critic that has only begun to learn.

        Args:
            batch: The batch that `grads` is for.
            grads: The gradient at the actor's outputs, which has an entry "mean".

        Returns:
            `grads` itself, unless the run has started from an actor without a critic. In that case
                it has zeros for `critic_warmup` steps, and then a pull towards that actor that
                fades over 20 times as many.
        """
        restraint = tracing.watch(self, "_restraint")
        if restraint is None:
            return dict(grads)
        inputs = batch.inputs

        def mean_under(params: Mapping[str, np.ndarray]) -> np.ndarray:
            return self.model.with_params(params).network.predict(("mean",), inputs, len(batch))[0]

        return restraint.applied(grads, batch.outputs["mean"], mean_under)

    def step(self) -> None:
        """Clip the gradients that have been added up, update the parameters, and clear them.

        Raises:
            CaffePGError: No gradient has been added since the last step.
        """
        with self._lock, self.model.parameters.lock:
            self._require_open()
            tracing.call(self._learner.optimizer.step)

    @takes_turns
    def gradients(self) -> dict[str, np.ndarray]:
        """Read the gradients that `step` would clip and apply.

        Returns:
            A copy of each parameter's gradient, summed over the ranks and named as in
            `policy.params()`.
        """
        self._require_open()
        return self._learner.optimizer.gradients()

    @takes_turns
    def clear_gradients(self) -> None:
        """Drop the gradients that have been added up, without a step."""
        self._require_open()
        tracing.call(self._learner.optimizer.clear_gradients)

    @takes_turns
    def polyak_update(self, target: dict[str, np.ndarray], tau: float) -> None:
        """Move the parameters of a target net towards the agent's own, in place.

        Args:
            target: What `policy.params()` has returned earlier, for use as `under`.
            tau: The share of the way, from 0 to 1.

        Raises:
            CaffePGError: `target` has other arrays than that, or `tau` is out of range.
        """
        self._require_open()
        parameters = self.model.parameters
        arrays: Any = target.values() if isinstance(target, dict) else [None]
        is_writable = all(isinstance(x, np.ndarray) and x.flags.writeable for x in arrays)
        if not is_writable or {name: x.shape for name, x in target.items()} != parameters.shapes:
            raise CaffePGError(f"target must be a dict from policy.params(), not {target!r:.80}")
        for array in arrays if tracing.state.tape else ():
            tracing.state.tape.will_write(array)
        tracing.call(parameters.check_finite)
        tracing.call(polyak_update, target, parameters.arrays, tau)

    def mean(self, values: ArrayLike) -> float:
        """Average over all ranks, so that all of them can take the same decision.

        Args:
            values: This rank's numbers.

        Returns:
            The mean of all ranks' numbers, or NaN if there are none.

        Raises:
            CaffePGError: `values` does not hold numbers.
        """
        self._require_open()
        return tracing.call(self._comm.mean, checks.shaped("values", np.ravel(values)))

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
        self._require_open()
        if within is None:
            return standardized(values, self._comm)
        return standardized_within(values, within, self._comm)

    @takes_turns
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy as a run, which `load`, `caffepg eval` and `caffepg export` open.

        Args:
            path: A directory that is new or empty.

        Raises:
            CaffePGError: The directory is in use or cannot be written, or a parameter is NaN.
        """
        self._require_open()
        folder = directory.as_path(path)
        self.model.parameters.check_finite()
        if self._comm.rank == 0:
            state = {"steps": self.steps, "rewards": self._collector.reward_statistics()}
            settings = dataclasses.replace(self._settings, **self.chosen)
            saving.write(folder, self._policy, settings, state)
        self._comm.allgather(None, "saved")  # No rank may load the run before it is written.


def _scheduled(value: Schedule, stats: EpisodeStats) -> float:
    return scheduled(_SCHEDULE.convert(value), stats.remaining)


def _close_in_owner(stack: contextlib.ExitStack, owner: int) -> None:
    """Close an agent that nothing refers to. A forked child must leave its parent's envs alone."""
    if os.getpid() == owner:
        stack.close()


def _exploration(model: Model, epsilon: Any, action_noise: Any, noise_std: Any) -> Exploration:
    """Check the arguments of `collect` that say how it explores."""
    epsilon = checks.fraction("epsilon", epsilon)
    if epsilon and not (model.is_squashed or isinstance(model.distribution, Greedy)):
        raise CaffePGError(
            "epsilon is for a greedy policy (the output Atoms, or 'q' alone), or for Box actions "
            "with squash. Any other policy explores by sampling its actions"
        )
    if action_noise is None:
        return Exploration(epsilon) if epsilon else _NO_EXPLORATION
    if action_noise not in ACTION_NOISES:
        raise CaffePGError(unknown("action_noise", action_noise, ACTION_NOISES))
    if not model.is_squashed:
        raise CaffePGError("action_noise needs a Box of actions, with the option squash")
    return Exploration(epsilon or None, action_noise, checks.number("noise_std", noise_std, 0))


def _finite(array: np.ndarray) -> np.ndarray:
    tracing.call(kernels.require_finite, array, _refuse, "net")
    return array


def _refuse(name: str) -> None:
    raise CaffePGError(_NOT_FINITE.format(name))
