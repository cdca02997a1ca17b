"""A batch between its forward and its backward pass, and the epoch that deals batches out."""

from __future__ import annotations

from typing import Iterator

import numpy as np
from numpy.typing import ArrayLike

from caffepg.agent.learner import Learner, Loss, Pass, Table
from caffepg.agent.lessons import Lesson
from caffepg.data.samples import Samples
from caffepg.errors import CaffePGError
from caffepg.estimators.checks import floats, number


def epoch(
    learner: Learner, samples: Samples, size: int | None, rng: np.random.Generator
) -> Iterator[Batch]:
    """Batches of `size` rows on each rank, or one of all rows. Every rank gets the same number of
    them, so one with fewer samples than another may get some that are empty."""
    table, counts = learner.table(samples), learner.comm.gather(len(samples), "epoch")
    size = size or max(counts)
    lessons: list[Lesson] = []
    order = rng.permutation(len(samples)) if max(counts) > size else np.arange(len(samples))
    for start in range(0, max(counts), size):
        total = sum([min(count - start, size) for count in counts if count > start])
        yield Batch(learner, table, order[start : start + size], total, lessons)


class Batch:
    """Rows whose forward pass is done. It shows the real ones alone, without padding:

    rows       (rows,) their indices among the samples
    log_probs  (rows,) log π(a|s) of the actions taken, under the weights of now
    values     (rows,) V(s) or Q(s, a); None without a critic
    entropies  (rows,) of π(·|s); None for Atoms
    """

    def __init__(
        self, learner: Learner, table: Table, rows: np.ndarray, total: int, lessons: list[Lesson]
    ) -> None:
        """`total` is the number of rows that this batch has on all ranks."""
        self._learner, self._table, self._total, self._lessons = learner, table, total, lessons
        self._loss: Loss | None = None
        learner.check_open()
        self.rows = rows
        if len(rows) <= learner.size:
            shown = learner.forward(table, rows)
            self._parts, self._passes = [slice(None)], [shown]
        else:  # they go through the net in parts
            starts = range(0, len(rows), learner.size)
            self._parts = [slice(start, start + learner.size) for start in starts]
            self._passes = [learner.forward(table, rows[part]) for part in self._parts]
            shown = _joined(self._passes)
        self.log_probs, self.values, self.entropies = shown.log_probs, shown.values, shown.entropies
        self._current_at = (learner.passes, learner.model.version)

    def __len__(self) -> int:
        return len(self.rows)

    def backward(
        self,
        weights: ArrayLike,
        targets: ArrayLike | None = None,
        vf_coef: ArrayLike = 0.5,
        ent_coef: ArrayLike = 0.0,
        divisor: float | None = None,
    ) -> None:
        """Add the gradient of (−Σ w log π + vf_coef Σ (V − target)² − ent_coef Σ H) / divisor.

        `weights` has the shape of `log_probs`, and `targets` that of `values`. A coefficient is
        a number, or one for each row. `divisor` is the batch's rows unless it is given; under MPI,
        the ranks' divisors add up, as their rows do.
        """
        learner = self._learner
        self._check_current()
        weights = floats("weights", weights, self.log_probs.shape, np.float32)
        scale = 1 / (self._total if divisor is None else self._summed(divisor))
        critic_weights: np.ndarray | float = 0.0
        if targets is not None:
            if self.values is None:
                raise CaffePGError("targets need a critic; add 'value' to the outputs")
            targets = floats("targets", targets, self.values.shape, np.float32)
            critic_weights = self._per_row("vf_coef", vf_coef) * scale
        entropy_weights = None
        if isinstance(ent_coef, np.ndarray) or ent_coef != 0:
            if self.entropies is None:
                raise CaffePGError("ent_coef needs the output 'policy'; Atoms have no entropy")
            entropy_weights = self._per_row("ent_coef", ent_coef) * scale

        by_pick = weights[:, None] if weights.ndim == 1 else weights
        # A part overwrites the one before, and a backward pass can overwrite what it needed.
        is_in_net = len(self._parts) == 1 and self._loss is None
        loss = self._loss = Loss(by_pick * scale, targets, critic_weights, entropy_weights)
        if is_in_net:
            learner.backward(self._passes[0], loss)
        else:
            for part in self._parts:
                learner.backward(learner.forward(self._table, self.rows[part]), loss.part(part))
            self._current_at = (learner.passes, learner.model.version)
        self._lessons.append(Lesson(self.log_probs, weights, self.entropies, self.values, targets))
        learner.lessons = self._lessons

    @property
    def mask(self) -> np.ndarray:
        """(rows and padding, actions): the matrix that Caffe got from the latest `backward`."""
        if self._loss is None:
            raise CaffePGError("a batch has no mask before its backward")
        parts = zip(self._passes, map(self._loss.part, self._parts))
        return np.concatenate([self._learner.mask(done, loss) for done, loss in parts])

    def _check_current(self) -> None:
        passes, version = self._current_at
        self._learner.check_open()
        if version != self._learner.model.version:
            raise CaffePGError(
                "this batch is stale: the weights have changed since its forward pass. Call "
                "backward before agent.step()"
            )
        if passes != self._learner.passes:
            raise CaffePGError(
                "this batch is stale: a later one has taken its place in the net. Call backward "
                "inside the loop over agent.batches()"
            )

    def _summed(self, divisor: float) -> float:
        (total,) = self._learner.comm.sums(number("divisor", divisor, 0))
        if not total:
            raise CaffePGError("divisor must be above 0")
        return total

    def _per_row(self, name: str, values: ArrayLike) -> np.ndarray | float:
        if isinstance(values, float) or np.ndim(values) == 0:
            return number(name, values)
        return floats(name, values, self.rows.shape)


def _joined(passes: list[Pass]) -> Pass:
    """The figures of all passes, side by side."""
    log_probs, values, entropies, *_ = zip(*passes)
    return passes[0]._replace(
        log_probs=np.concatenate(log_probs),
        values=None if values[0] is None else np.concatenate(values),
        entropies=None if entropies[0] is None else np.concatenate(entropies),
    )
