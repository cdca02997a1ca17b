"""A minibatch between its forward and its backward pass."""

from __future__ import annotations

from typing import Any, Callable, ContextManager, Iterator, Mapping, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from caffepg import kernels
from caffepg.agent.learner import Learner, LossRecord
from caffepg.backend.prototxt import heads
from caffepg.data.samplers import Minibatch
from caffepg.data.samples import Samples
from caffepg.errors import CaffePGError, unknown
from caffepg.estimators.checks import number, singles
from caffepg.nn.parameters import DIVERGED
from caffepg.spaces.observations import Inputs

_FLOAT32 = np.dtype(np.float32)


class _Epoch(NamedTuple):
    """What the batches of one epoch share."""

    samples: Samples
    inputs: Inputs
    columns: np.ndarray  # (samples, picks): the terms that each row's action selects
    critic_columns: np.ndarray  # (samples, 1): the same for the critic's output
    critic_width: int
    records: list[LossRecord]
    lock: ContextManager[Any]  # the agent's
    require_open: Callable[[], None]  # It raises an error once the agent is closed.


def batches(
    learner: Learner,
    samples: Samples,
    size: int | None,
    rng: np.random.Generator,
    lock: ContextManager[Any],
    require_open: Callable[[], None],
) -> Iterator[Batch]:
    """Yield batches of `size` rows on each rank, or without a size one batch of all rows."""
    model, actions = learner.model, samples.raw_actions
    width = model.outputs.critic_width  # Above 1, the critic has a Q value for each action.
    critic_columns = actions if width > 1 else np.zeros((len(actions), 1), np.intp)
    epoch = _Epoch(
        samples=samples,
        inputs=learner.inputs(samples),
        columns=model.distribution.columns(actions),
        critic_columns=critic_columns,
        critic_width=width,
        records=[],
        lock=lock,
        require_open=require_open,
    )
    for minibatch in learner.sampler.sample(samples, size, rng):
        yield Batch(learner, epoch, minibatch)


class Batch:
    """Rows whose forward pass is done. `Agent.batches` yields these, and padding never shows.

    Attributes:
        rows: The indices of the rows among the samples.
        log_probs: log π(a|s) of the actions taken, under the current parameters. With `Atoms` it
            has a column for each atom, and with the output "q" or "mean" alone it is None.
        values: V(s) or Q(s, a), or None without a critic.
        entropies: The entropy of π(·|s), or None for a greedy or deterministic policy.
    """

    def __init__(self, learner: Learner, epoch: _Epoch, minibatch: Minibatch) -> None:
        epoch.require_open()
        self._learner, self._epoch, model = learner, epoch, learner.model
        rows, chunks, self._total = minibatch
        with epoch.lock:
            self._pass = learner.latest = learner.network.run(epoch.inputs, chunks)
        outputs, distribution, critic = self._pass.outputs, model.distribution, model.outputs.critic

        self._picked = kernels.pick(outputs[distribution.terms], epoch.columns, rows)
        self._terms = distribution.combine(self._picked)
        if not kernels.all_finite(self._terms):
            raise CaffePGError(DIVERGED.format("weights, or the log-probabilities,"))
        self.rows: np.ndarray = rows
        self.log_probs: Any = self._terms if distribution.terms == heads.LOG_PROBS else None
        self.entropies: Any = outputs[heads.ENTROPY].ravel() if heads.ENTROPY in outputs else None
        self.values: Any = None
        if critic:
            self.values = kernels.pick(outputs[critic], epoch.critic_columns, rows).ravel()
        self._masks: Inputs = {}

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        """The net's outputs for these rows, as `Agent.forward` returns them."""
        outputs = self._learner.model.shaped(self._pass.outputs)
        return {name: array.copy() for name, array in outputs.items()}

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        """These rows of the samples' `inputs`, as the mapping that `Network.forward` takes."""
        return {name: x.take(self.rows, 0) for name, x in self._epoch.samples.inputs.items()}

    @property
    def part_log_probs(self) -> np.ndarray:
        """The (rows, parts) terms of `log_probs`, for each part of a Dict or Tuple action.

        Raises:
            CaffePGError: The action has no parts.
        """
        distribution = self._learner.model.distribution
        if not distribution.parts:
            raise CaffePGError("part_log_probs needs a Dict or Tuple action")
        is_of_part = np.eye(len(distribution.parts), dtype=_FLOAT32)[distribution.part_of_pick]
        return self._picked @ is_of_part

    @property
    def mask(self) -> np.ndarray:
        """The advantage mask of the latest `backward` as Caffe got it, with the rows of padding.

        A recurrent net's mask has the first steps of all sequences, then their second steps, and so
        on.

        Raises:
            CaffePGError: There has been no `backward` with weights.
        """
        chunks, dense, start = self._pass.chunks, self._masks.get(heads.MASK), 0
        if heads.WEIGHTS in self._masks:
            dense = self._dense_mask(self._masks[heads.WEIGHTS], 1.0)
        if dense is None:
            raise CaffePGError(
                "a batch has no mask until its backward has been called with weights"
            )
        mask = np.zeros((len(chunks), self._learner.sampler.capacity, dense.shape[1]), _FLOAT32)
        for padded, chunk in zip(mask, chunks):
            padded[chunk.places] = dense[start : (start := start + chunk.size)]
        return np.concatenate(mask)

    def backward(
        self,
        weights: ArrayLike | None = None,
        targets: ArrayLike | None = None,
        vf_coef: ArrayLike = 0.5,
        ent_coef: ArrayLike = 0.0,
        divisor: float | None = None,
        grads: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """Add the gradient of this loss to the gradients that wait for `Agent.step`.

            (−Σ w log π + vf_coef Σ (V − target)² − ent_coef Σ H + Σ grads · outputs) / divisor

        Args:
            weights: w, in the shape of `log_probs` or of `part_log_probs`. With the output "q"
                alone they multiply Q(s, a) in place of log π.
            targets: The critic's targets, in the shape of `values`.
            vf_coef: The coefficient of the critic's loss, as a number or one for each row.
            ent_coef: The coefficient of the entropy bonus, as a number or one for each row.
            divisor: By default, the batch's rows. Under MPI the ranks' divisors add up, as their
                rows do.
            grads: ∂loss/∂output of any further loss, for some of `outputs` and in their shapes.

        Raises:
            CaffePGError: An argument has the wrong shape or is not finite, the agent lacks the
                output that it needs, or the batch is stale. A batch is stale once the next batch
                is drawn or the parameters change.
        """
        learner, model = self._learner, self._learner.model
        scale = 1 / (self._total if divisor is None else self._summed(divisor))
        # Each loss head takes the negated gradient of its output.
        masks: Inputs = {}
        terms = errors = None
        if weights is not None:
            terms, weights, pick_weights = self._checked_weights(weights)
            if learner.settings.select == "mask":
                masks[heads.MASK] = self._dense_mask(pick_weights, scale)
            else:
                columns = masks[heads.COLUMNS] = self._epoch.columns.take(self.rows, 0)
                scaled = masks[heads.WEIGHTS] = np.empty(columns.shape, _FLOAT32)
                scaled.T[...] = pick_weights.T * scale  # A row's one weight goes to all its picks.
        if targets is not None:
            critic = model.outputs.critic
            if critic is None:
                raise CaffePGError("targets need a critic; add 'value' to the outputs")
            errors = singles("targets", targets, self.values.shape) - self.values
            factor, values = self._coefficient("vf_coef", vf_coef, 2 * scale), errors
            if not isinstance(factor, float):
                factor, values = 1.0, errors * factor
            masks[heads.mask_of(critic)] = kernels.scatter(
                values, factor, self._epoch.critic_columns, self.rows, self._epoch.critic_width
            )
        if isinstance(ent_coef, np.ndarray) or ent_coef != 0:
            if self.entropies is None:
                raise CaffePGError("ent_coef needs the output 'policy'; this agent has no entropy")
            mask = masks[heads.mask_of(heads.ENTROPY)] = np.empty((len(self.rows), 1), _FLOAT32)
            mask[:, 0] = self._coefficient("ent_coef", ent_coef, scale)
        if grads is not None:
            self._add_grads(masks, grads, scale)
        if not masks:
            raise CaffePGError("backward needs weights, targets, ent_coef or grads")

        with self._epoch.lock:
            self._epoch.require_open()
            learner.network.check_current(self._pass, learner.latest)
            learner.network.backpropagate(self._pass, masks)
        self._masks, learner.records = masks, self._epoch.records
        has_only_grads = terms is None and errors is None and grads is not None
        learner.records.append((terms, weights, None if has_only_grads else self.entropies, errors))

    def _checked_weights(self, given: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the terms that the weights multiply, the weights, and the weight of each pick."""
        distribution = self._learner.model.distribution
        if distribution.parts and np.ndim(given) == 2:
            weights = singles("weights", given, (len(self), len(distribution.parts)))
            return self.part_log_probs, weights, weights[:, distribution.part_of_pick]
        if self._learner.settings.part_rewards:
            raise CaffePGError(
                "part_rewards needs an algorithm that gives each part its own weights, as "
                "reinforce and rloo do"
            )
        weights = singles("weights", given, self._terms.shape)
        return self._terms, weights, weights

    def _dense_mask(self, pick_weights: np.ndarray, scale: float) -> np.ndarray:
        width = self._learner.model.distribution.width
        return kernels.scatter(pick_weights, scale, self._epoch.columns, self.rows, width)

    def _add_grads(self, masks: Inputs, grads: Mapping[str, ArrayLike], scale: float) -> None:
        if not isinstance(grads, (dict, Mapping)):
            raise CaffePGError(f"grads must be a dict from outputs to arrays, not {grads!r:.80}")
        outputs = self._learner.model.shaped(self._pass.outputs)
        for name, values in grads.items():
            if name not in outputs:
                raise CaffePGError(f"grads: {unknown('output', name, outputs)}")
            gradient = singles(f"grads[{name!r}]", values, outputs[name].shape)
            mask, key = gradient.reshape(self._pass.outputs[name].shape), heads.mask_of(name)
            mask *= np.array(-scale, _FLOAT32)
            masks[key] = masks[key] + mask if key in masks else mask

    def _summed(self, divisor: float) -> float:
        (total,) = self._learner.comm.allreduce_scalars(number("divisor", divisor, 0))
        if not total:
            raise CaffePGError("divisor must be above 0")
        return total

    def _coefficient(self, name: str, values: ArrayLike, scale: float) -> np.ndarray | float:
        if isinstance(values, float) or np.ndim(values) == 0:
            return number(name, values) * scale
        return singles(name, values, self.rows.shape) * np.float32(scale)
