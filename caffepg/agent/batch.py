"""A minibatch between its forward and its backward pass."""

from __future__ import annotations

from typing import Any, Callable, ContextManager, Iterator, Mapping, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from caffepg import kernels, tracing
from caffepg.agent.learner import Learner, LossRecord
from caffepg.backend.prototxt import heads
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
    columns: np.ndarray  # (samples, picks): the terms that each row's action selects
    critic_columns: np.ndarray  # (samples, 1): the same for the critic's output
    critic_width: int
    lock: ContextManager[Any]  # the agent's
    require_open: Callable[[], None]  # It raises an error once the agent is closed.


class _Pass(ForwardPass):
    """The forward pass of a batch.

    Attributes:
        picked: The (rows, picks) terms that the actions select.
        values: The critic's (rows, 1) estimates.
        weights: The sample weights of the latest backward pass, and their factor in the mask.
    """

    picked: np.ndarray
    values: np.ndarray
    weights: tuple[np.ndarray | None, float] = (None, 0.0)


def batches(
    learner: Learner,
    samples: Samples,
    size: int | None,
    rng: np.random.Generator,
    lock: ContextManager[Any],
    require_open: Callable[[], None],
) -> Iterator[Batch]:
    """Yield batches of `size` rows on each rank, or without a size one batch of all rows.

    The forward pass of a batch is put off until its results are needed, so that it can be part of a
    recorded function that is given the batch.
    """
    model = learner.model
    actions = samples.raw_actions
    width = model.outputs.critic_width  # Above 1, the critic has a Q value for each action.
    epoch = _Epoch(
        samples=samples,
        columns=model.distribution.columns(actions),
        critic_columns=actions if width > 1 else np.zeros((len(actions), 1), np.intp),
        critic_width=width,
        lock=lock,
        require_open=require_open,
    )
    inputs = learner.inputs(samples)
    tracing.call(learner.start_epoch)
    is_recorded = tracing.state.tape is not None
    for rows, chunks, total in learner.sampler.sample(samples, size, tracing.traced(rng)):
        require_open()
        forward_pass = _Pass(inputs, chunks)
        batch = Batch(learner, epoch, rows, total, forward_pass)
        if is_recorded or chunks[0].sources is not rows:
            batch._forward()
        else:
            model.parameters.deferred = batch._forward
        yield batch
        if forward_pass.version < 0:
            batch._forward()


@tracing.recordable(
    *("rows", "log_probs", "values", "entropies", "outputs", "inputs", "part_log_probs"),
    *("backward", "__len__"),
)
class Batch:
    """Rows with the results of their forward pass. `Agent.batches` yields these.

    Padding never shows. Each property returns a new array.
    """

    def __init__(
        self, learner: Learner, epoch: _Epoch, rows: np.ndarray, total: int, forward_pass: _Pass
    ) -> None:
        self._learner = learner
        self._epoch = epoch
        self._rows = rows
        self._total = total  # of the rows on all ranks
        self._pass = forward_pass
        self._version = learner.model.parameters.version

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def _recording_key(self) -> tuple[Any, ...]:
        """What two batches have in common if one recording can serve both."""
        learner = self._learner
        is_deferred = self._pass.version < 0
        is_current = self._version == learner.model.parameters.version
        return learner, len(self._rows), self._total, is_deferred, is_current

    @property
    def _locks(self) -> list[Any]:
        return [self._epoch.lock]

    def _forward(self) -> None:
        learner = self._learner
        network = learner.network
        parameters = network.parameters
        if self._version != parameters.version:
            network.check_current(self._pass, None)  # It refuses the pass as stale.
        tracing.reference(self, "_rows")
        forward_pass = tracing.reference(self, "_pass")
        with self._epoch.lock:
            tracing.call(setattr, parameters, "deferred", None)
            outputs = network.run(forward_pass, network.net, network.views)
            tracing.call(setattr, learner, "latest", forward_pass)
        model = learner.model
        of_terms = (outputs[model.distribution.terms], *self._selection("columns"))
        picked = tracing.keep(forward_pass, "picked", kernels.pick, *of_terms)
        tracing.call(kernels.require_finite, picked, _refuse, "log-probabilities")
        if model.outputs.critic:
            of_critic = (outputs[model.outputs.critic], *self._selection("critic_columns"))
            tracing.keep(forward_pass, "values", kernels.pick, *of_critic)

    def _of_pass(self, name: str) -> Any:
        """Return a result of the forward pass, which must not be changed."""
        if self._pass.version < 0:
            self._forward()
        return tracing.read(tracing.reference(self, "_pass"), name)

    def _selection(self, columns: str) -> tuple[np.ndarray, np.ndarray]:
        epoch = tracing.reference(self, "_epoch")
        return tracing.reference(epoch, columns), tracing.reference(self, "_rows")

    def _terms(self) -> np.ndarray:
        return self._learner.model.distribution.combine(self._of_pass("picked"))

    @property
    def rows(self) -> np.ndarray:
        """The indices of the rows among the samples."""
        return tracing.call(np.ndarray.copy, tracing.reference(self, "_rows"))

    @property
    def log_probs(self) -> Any:
        """The log π(a|s) of the actions taken, under the current parameters.

        With `Atoms` it has a column for each atom, and with the output "q" or "mean" alone it is
        None.
        """
        has_log_probs = self._learner.model.distribution.terms == heads.LOG_PROBS
        return self._terms().copy() if has_log_probs else None

    @property
    def values(self) -> Any:
        """V(s) or Q(s, a), or None without a critic."""
        return self._of_pass("values").flatten() if self._learner.model.outputs.critic else None

    @property
    def entropies(self) -> Any:
        """The entropy of π(·|s), or None for a greedy or deterministic policy."""
        is_stochastic = self._learner.model.distribution.is_stochastic
        return self._of_pass("outputs")[heads.ENTROPY].flatten() if is_stochastic else None

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        """The net's outputs for these rows, as `Agent.forward` returns them."""
        outputs = self._learner.model.shaped(self._of_pass("outputs"))
        return {name: array.copy() for name, array in outputs.items()}

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        """These rows of the samples' `inputs`, as the mapping that `Network.forward` takes."""
        names = self._epoch.samples.raw_inputs
        inputs = tracing.reference(tracing.reference(self, "_pass"), "inputs")
        return tracing.call(_rows_of, inputs, tuple(names), tracing.reference(self, "_rows"))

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
        return self._of_pass("picked") @ is_of_part

    @property
    def mask(self) -> np.ndarray:
        """The advantage mask of the latest `backward` as Caffe got it, with the rows of padding.

        A recurrent net's mask has the first steps of all sequences, then their second steps, and so
        on.

        Raises:
            CaffePGError: There has been no `backward` with weights.
        """
        weights, scale = self._pass.weights
        if weights is None:
            raise CaffePGError(
                "a batch has no mask until its backward has been called with weights"
            )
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
        if self._pass.version < 0:
            self._forward()
        # Each loss head takes the negated gradient of its output.
        masks: Inputs = {}
        terms = errors = None
        if weights is not None:
            terms, weights = self._checked_weights(weights)
            if learner.settings.select == "mask":
                masks[heads.MASK] = self._dense_mask(self._of_picks(weights), scale)
            else:
                given = (self._of_picks(weights), scale, *self._selection("columns"))
                masks[heads.COLUMNS], masks[heads.WEIGHTS] = tracing.call(_gather_inputs, *given)
        if targets is not None:
            critic = learner.model.outputs.critic
            if critic is None:
                raise CaffePGError("targets need a critic; add 'value' to the outputs")
            errors = singles("targets", targets, self._rows.shape) - self._of_pass("values")[:, 0]
            factor = self._coefficient("vf_coef", vf_coef, 2 * scale)
            scaled = (errors, factor) if isinstance(factor, float) else (errors * factor, 1.0)
            masks[heads.mask_of(critic)] = tracing.call(
                kernels.scatter,
                *scaled,
                *self._selection("critic_columns"),
                self._epoch.critic_width,
            )
        if isinstance(ent_coef, (np.ndarray, tracing.Proxy)) or ent_coef != 0:
            self._add_entropy(masks, ent_coef, scale)
        if grads is not None:
            self._add_grads(masks, grads, scale)
        if not masks:
            raise CaffePGError("backward needs weights, targets, ent_coef or grads")

        forward_pass = tracing.reference(self, "_pass")
        with self._epoch.lock:
            self._epoch.require_open()
            learner.backpropagate(forward_pass, masks)
        has_only_grads = terms is None and errors is None and grads is not None
        has_entropies = learner.model.distribution.is_stochastic and not has_only_grads
        record = (
            terms,
            weights,
            self._of_pass("outputs")[heads.ENTROPY] if has_entropies else None,
            errors,
        )
        tracing.call(_note_backward, learner, forward_pass, tracing.fresh(record), scale)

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
        terms = self._terms()
        return terms, singles("weights", given, terms.shape)

    def _of_picks(self, weights: np.ndarray) -> np.ndarray:
        """Return a weight for each row, or for each term that the row's action selects."""
        distribution = self._learner.model.distribution
        is_by_part = distribution.parts and weights.ndim == 2
        return weights[:, distribution.part_of_pick] if is_by_part else weights

    def _dense_mask(self, pick_weights: np.ndarray, scale: float) -> np.ndarray:
        width = self._learner.model.distribution.width
        selection = self._selection("columns")
        return tracing.call(kernels.scatter, pick_weights, scale, *selection, width)

    def _add_entropy(self, masks: Inputs, ent_coef: Any, scale: float) -> None:
        """A recording comes here even for a zero, which adds nothing to any gradient."""
        if not self._learner.model.distribution.is_stochastic:
            if isinstance(ent_coef, np.ndarray) or ent_coef != 0:
                raise CaffePGError("ent_coef needs the output 'policy'; this agent has no entropy")
            return
        mask = tracing.empty((len(self._rows), 1), _FLOAT32)
        mask[:, 0] = self._coefficient("ent_coef", ent_coef, scale)
        masks[heads.mask_of(heads.ENTROPY)] = mask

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


def _rows_of(inputs: Inputs, names: tuple[str, ...], rows: np.ndarray) -> Inputs:
    return {name: inputs[name].take(rows, 0) for name in names}


def _note_backward(learner: Learner, forward_pass: _Pass, record: LossRecord, scale: float) -> None:
    learner.add_record(record)
    forward_pass.weights = (record[1], scale)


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
