"""A minibatch between its forward and its backward pass."""

from __future__ import annotations

from typing import Any, Callable, ContextManager, Iterator, Mapping, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from caffepg import kernels, tracing
from caffepg.agent.learner import Learner
from caffepg.backend.prototxt import heads
from caffepg.data.samplers import Minibatch
from caffepg.data.samples import Samples
from caffepg.errors import CaffePGError, unknown
from caffepg.estimators.checks import number, singles
from caffepg.nn.base_network import ForwardPass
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
        lock=lock,
        require_open=require_open,
    )
    tracing.call(setattr, learner, "has_new_epoch", True)
    for minibatch in learner.sampler.sample(samples, size, tracing.traced(rng)):
        yield Batch(learner, epoch, minibatch)


@tracing.recordable(
    *("rows", "log_probs", "values", "entropies", "outputs", "inputs", "part_log_probs"),
    *("backward", "__len__"),
)
class Batch:
    """Rows whose forward pass is done. `Agent.batches` yields these, and padding never shows."""

    def __init__(self, learner: Learner, epoch: _Epoch, minibatch: Minibatch) -> None:
        epoch.require_open()
        rows, chunks, self._total = minibatch
        self._learner = learner
        self._epoch = epoch
        self._rows = rows
        self._columns = epoch.columns
        self._critic_columns = epoch.critic_columns
        self._pass = ForwardPass(epoch.inputs, chunks)
        network = learner.network
        with epoch.lock:
            outputs = self._outputs = network.run(self._pass, network.net, network.views)
            tracing.call(setattr, learner, "latest", self._pass)

        distribution = learner.model.distribution
        self._picked = tracing.call(kernels.pick, outputs[distribution.terms], epoch.columns, rows)
        self._terms = distribution.combine(self._picked)
        tracing.call(kernels.require_finite, self._terms, _refuse, "log-probabilities")
        self._entropies = outputs[heads.ENTROPY].ravel() if heads.ENTROPY in outputs else None
        self._values = None
        if critic := learner.model.outputs.critic:
            picked = tracing.call(kernels.pick, outputs[critic], epoch.critic_columns, rows)
            self._values = picked.ravel()

    def __len__(self) -> int:
        return len(self._rows)

    def _kind(self) -> tuple[Any, ...]:
        """Return what two batches have in common if one recording can serve both."""
        return self._learner, len(self._rows), self._total

    @property
    def _locks(self) -> list[Any]:
        return [self._epoch.lock]

    @property
    def rows(self) -> np.ndarray:
        """The indices of the rows among the samples."""
        return tracing.field(self, "_rows")

    @property
    def log_probs(self) -> Any:
        """The log π(a|s) of the actions taken, under the current parameters.

        With `Atoms` it has a column for each atom, and with the output "q" or "mean" alone it is
        None.
        """
        has_log_probs = self._learner.model.distribution.terms == heads.LOG_PROBS
        return tracing.field(self, "_terms") if has_log_probs else None

    @property
    def values(self) -> Any:
        """V(s) or Q(s, a), or None without a critic."""
        return tracing.field(self, "_values")

    @property
    def entropies(self) -> Any:
        """The entropy of π(·|s), or None for a greedy or deterministic policy."""
        return tracing.field(self, "_entropies")

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        """The net's outputs for these rows, as `Agent.forward` returns them."""
        outputs = self._learner.model.shaped(tracing.field(self, "_outputs"))
        return {name: array.copy() for name, array in outputs.items()}

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        """These rows of the samples' `inputs`, as the mapping that `Network.forward` takes."""
        return tracing.field(self, "_inputs")

    @property
    def _inputs(self) -> Inputs:
        inputs = self._epoch.samples.inputs
        return {name: np.take(array, self._rows, 0) for name, array in inputs.items()}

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
        return tracing.field(self, "_picked") @ is_of_part

    @property
    def mask(self) -> np.ndarray:
        """The advantage mask of the latest `backward` as Caffe got it, with the rows of padding.

        A recurrent net's mask has the first steps of all sequences, then their second steps, and so
        on.

        Raises:
            CaffePGError: There has been no `backward` with weights.
        """
        if self._pass.weights is None:
            raise CaffePGError(
                "a batch has no mask until its backward has been called with weights"
            )
        weights, scale = self._pass.weights
        dense = self._dense_mask(self._of_picks(weights), scale)
        chunks = self._pass.chunks
        start = 0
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
        learner = self._learner
        scale = 1 / (self._total if divisor is None else tracing.call(_summed, learner, divisor))
        # Each loss head takes the negated gradient of its output.
        masks: Inputs = {}
        terms = errors = None
        if weights is not None:
            terms, weights = self._checked_weights(weights)
            if learner.settings.select == "mask":
                masks[heads.MASK] = self._dense_mask(self._of_picks(weights), scale)
            else:
                given = (self._of_picks(weights), scale, *self._selection("_columns"))
                masks[heads.COLUMNS], masks[heads.WEIGHTS] = tracing.call(_gather_inputs, *given)
        if targets is not None:
            critic = learner.model.outputs.critic
            if critic is None:
                raise CaffePGError("targets need a critic; add 'value' to the outputs")
            errors = singles("targets", targets, self._rows.shape) - self.values
            factor = self._coefficient("vf_coef", vf_coef, 2 * scale)
            scaled = (errors, factor) if isinstance(factor, float) else (errors * factor, 1.0)
            selection = self._selection("_critic_columns")
            masks[heads.mask_of(critic)] = tracing.call(
                kernels.scatter, *scaled, *selection, self._epoch.critic_width
            )
        if grads is not None:
            self._add_grads(masks, grads, scale)
        bonus = self._coefficient("ent_coef", ent_coef, scale)

        has_only_grads = terms is None and errors is None and grads is not None
        entropies = None if has_only_grads else tracing.reference(self, "_entropies")
        forward_pass = tracing.reference(self, "_pass")
        with self._epoch.lock:
            self._epoch.require_open()
            record = (terms, weights, entropies, errors)
            tracing.call(learner.backpropagate, forward_pass, masks, bonus, scale, *record)

    def _checked_weights(self, given: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the terms that the weights multiply, and the weights."""
        parts = self._learner.model.distribution.parts
        if parts and np.ndim(given) == 2:
            return self.part_log_probs, singles("weights", given, (len(self), len(parts)))
        if self._learner.settings.part_rewards:
            raise CaffePGError(
                "part_rewards needs an algorithm that gives each part its own weights, as "
                "reinforce and rloo do"
            )
        return tracing.reference(self, "_terms"), singles("weights", given, self._terms.shape)

    def _of_picks(self, weights: np.ndarray) -> np.ndarray:
        """Return a weight for each row, or for each term that the row's action selects."""
        distribution = self._learner.model.distribution
        is_by_part = distribution.parts and weights.ndim == 2
        return weights[:, distribution.part_of_pick] if is_by_part else weights

    def _selection(self, columns: str) -> tuple[np.ndarray, np.ndarray]:
        return tracing.reference(self, columns), tracing.reference(self, "_rows")

    def _dense_mask(self, pick_weights: np.ndarray, scale: float) -> np.ndarray:
        width = self._learner.model.distribution.width
        selection = self._selection("_columns")
        return tracing.call(kernels.scatter, pick_weights, scale, *selection, width)

    def _add_grads(self, masks: Inputs, grads: Mapping[str, ArrayLike], scale: float) -> None:
        if not isinstance(grads, (dict, Mapping)):
            raise CaffePGError(f"grads must be a dict from outputs to arrays, not {grads!r:.80}")
        outputs = self._learner.model.shaped(self._pass.outputs)
        for name, values in grads.items():
            if name not in outputs:
                raise CaffePGError(f"grads: {unknown('output', name, outputs)}")
            gradient = singles(f"grads[{name!r}]", values, outputs[name].shape)
            mask, key = gradient.reshape(self._pass.outputs[name].shape), heads.mask_of(name)
            mask *= -scale
            masks[key] = masks[key] + mask if key in masks else mask

    def _coefficient(self, name: str, values: ArrayLike, scale: float) -> np.ndarray | float:
        if isinstance(values, float) or np.ndim(values) == 0:
            return number(name, values) * scale
        return singles(name, values, self._rows.shape) * scale


def _refuse(name: str) -> None:
    raise CaffePGError(DIVERGED.format(f"weights, or the {name},"))


def _summed(learner: Learner, divisor: float) -> float:
    (total,) = learner.comm.allreduce_scalars(number("divisor", divisor, 0))
    if not total:
        raise CaffePGError("divisor must be above 0")
    return total


def _gather_inputs(
    weights: np.ndarray, scale: float, columns: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns and the weights that the gather layer takes."""
    scaled = np.empty((len(rows), columns.shape[1]), _FLOAT32)
    scaled.T[...] = weights.T * scale  # A row's one weight goes to all its picks.
    return columns.take(rows, 0), scaled
