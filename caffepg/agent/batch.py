"""A batch between its forward and its backward pass, and the epoch that deals batches out."""

from __future__ import annotations

from typing import Iterator

import numpy as np
from numpy.typing import ArrayLike

from caffepg.agent.learner import Learner, Loss, Pass, Table
from caffepg.agent.lessons import Lesson
from caffepg.agent.seating import Seats
from caffepg.data.samples import Samples
from caffepg.errors import CaffePGError
from caffepg.estimators.checks import floats, number
from caffepg.spaces.composite import spans


def epoch(
    learner: Learner, samples: Samples, size: int | None, rng: np.random.Generator
) -> Iterator[Batch]:
    """Batches of `size` rows on each rank, or one of all rows."""
    table = learner.table(samples)
    lessons: list[Lesson] = []
    for seated, total in learner.seating.deal(samples, size, rng):
        yield Batch(learner, table, seated, total, lessons)


class Batch:
    """Rows whose forward pass is done. It shows the real ones alone, without padding:

    rows       (rows,) their indices among the samples
    log_probs  (rows,) log π(a|s) of the actions taken, under the weights of now
    values     (rows,) V(s) or Q(s, a); None without a critic
    entropies  (rows,) of π(·|s); None for Atoms
    """

    def __init__(
        self, learner: Learner, table: Table, seated: list[Seats], total: int, lessons: list[Lesson]
    ) -> None:
        """The rows may be `seated` for several passes. `total` is their number on all ranks."""
        self._learner, self._table, self._total, self._lessons = learner, table, total, lessons
        self._loss: Loss | None = None
        learner.check_open()
        self._seats, self._passes = seated, [learner.forward(table, seats) for seats in seated]
        self.rows, shown = seated[0].rows, self._passes[0]
        if len(seated) > 1:
            self.rows, shown = (
                np.concatenate([seats.rows for seats in seated]),
                _joined(self._passes),
            )
        self._picked = shown.picked
        self.log_probs, self.values, self.entropies = shown.log_probs, shown.values, shown.entropies
        self._current_at = (learner.passes, learner.model.version)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def part_log_probs(self) -> np.ndarray:
        """(rows, parts): the terms of `log_probs`, for each part of a Dict or Tuple action."""
        policy = self._learner.model.outputs.policy
        if not policy.parts:
            raise CaffePGError("part_log_probs needs a Dict or Tuple action")
        return self._picked @ np.eye(len(policy.parts), dtype=np.float32)[policy.part_of_pick]

    def backward(
        self,
        weights: ArrayLike,
        targets: ArrayLike | None = None,
        vf_coef: ArrayLike = 0.5,
        ent_coef: ArrayLike = 0.0,
        divisor: float | None = None,
    ) -> None:
        """Add the gradient of (−Σ w log π + vf_coef Σ (V − target)² − ent_coef Σ H) / divisor.

        `weights` has the shape of `log_probs` or of `part_log_probs`, and `targets` that of
        `values`. A coefficient is a number, or one for each row. `divisor` is the batch's rows
        unless it is given; under MPI, the ranks' divisors add up, as their rows do.
        """
        learner = self._learner
        self._check_current()
        weighed, weights, by_pick = self._checked(weights)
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

        # A pass overwrites the one before, and a backward pass can overwrite what it needed.
        is_in_net = len(self._seats) == 1 and self._loss is None
        loss = self._loss = Loss(by_pick * scale, targets, critic_weights, entropy_weights)
        if is_in_net:
            learner.backward(self._passes[0], loss)
        else:
            for seats, own_loss in zip(self._seats, self._shared_out(loss)):
                learner.backward(learner.forward(self._table, seats), own_loss)
            self._current_at = (learner.passes, learner.model.version)
        self._lessons.append(Lesson(weighed, weights, self.entropies, self.values, targets))
        learner.lessons = self._lessons

    def _checked(self, given: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The log-probabilities that the weights are for, the weights, and those of each pick."""
        policy = self._learner.model.outputs.policy
        if policy.parts and np.ndim(given) == 2:
            weights = floats("weights", given, (len(self), len(policy.parts)), np.float32)
            return self.part_log_probs, weights, weights[:, policy.part_of_pick]
        if self._learner.has_part_rewards:
            raise CaffePGError(
                "part_rewards needs an algorithm that gives each part its own weights, as "
                "reinforce and rloo do"
            )
        weights = floats("weights", given, self.log_probs.shape, np.float32)
        return self.log_probs, weights, weights[:, None] if weights.ndim == 1 else weights

    def _shared_out(self, loss: Loss) -> Iterator[Loss]:
        return map(loss.part, spans([len(seats.rows) for seats in self._seats]))

    @property
    def mask(self) -> np.ndarray:
        """(rows and padding, actions): the matrix that Caffe got from the latest `backward`."""
        if self._loss is None:
            raise CaffePGError("a batch has no mask before its backward")
        pairs = zip(self._passes, self._shared_out(self._loss))
        return np.concatenate([self._learner.mask(done, loss) for done, loss in pairs])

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
        (total,) = self._learner.comm.allreduce_scalars(number("divisor", divisor, 0))
        if not total:
            raise CaffePGError("divisor must be above 0")
        return total

    def _per_row(self, name: str, values: ArrayLike) -> np.ndarray | float:
        if isinstance(values, float) or np.ndim(values) == 0:
            return number(name, values)
        return floats(name, values, self.rows.shape)


def _joined(passes: list[Pass]) -> Pass:
    """The figures of all passes, side by side."""
    log_probs, values, entropies, picked, *_ = zip(*passes)
    return passes[0]._replace(
        log_probs=np.concatenate(log_probs),
        values=None if values[0] is None else np.concatenate(values),
        entropies=None if entropies[0] is None else np.concatenate(entropies),
        picked=np.concatenate(picked),
    )
