"""The backward pass. An algorithm says what the weights w are; Caffe descends −Σ w log π(a|s)."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, NamedTuple

import numpy as np

from caffepg.agent.model import ACTION, Model
from caffepg.backend import heads
from caffepg.backend.solver import Solver
from caffepg.comm import Comm
from caffepg.data.rollout import Samples
from caffepg.envs.observations import Inputs
from caffepg.errors import CaffePGError
from caffepg.estimators.diagnostics import mean
from caffepg.settings import Settings


class Batch(NamedTuple):
    """The real rows of one batch, in the middle of its forward pass."""

    rows: np.ndarray  # their indices among the samples
    advantages: np.ndarray  # normalised, if the settings say so
    log_probs: np.ndarray  # of the actions taken, under the weights of now; C51 has each atom's
    values: np.ndarray  # V(s) or Q(s, a); empty without a critic
    entropies: np.ndarray


class Weights(NamedTuple):
    """An algorithm's answer to a batch. The learner divides by the number of rows."""

    policy: np.ndarray  # (rows,), or (rows, atoms) for C51
    targets: np.ndarray | None = None  # for the critic's squared error,
    critic: np.ndarray | float = 0.0  # and that error's weight
    kl: np.ndarray | None = None  # terms whose mean is held against `max_kl`


Weigh = Callable[[Batch], Weights]
_EMPTY = np.zeros(0, np.float32)


class _TooFar(Exception):
    """Cancels a solver step."""


class Epoch:
    """The batches of one pass over the samples."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.stopped = False  # by `max_kl`

    @functools.cached_property
    def seen(self) -> Batch:
        if len(self.batches) == 1:
            return self.batches[0]
        return Batch(*map(np.concatenate, zip(*self.batches)))

    def metrics(self, targets: np.ndarray | None = None) -> dict[str, float]:
        seen = self.seen
        metrics = {
            "train/policy_loss": -mean(seen.advantages * seen.log_probs),
            "train/entropy_loss": -mean(seen.entropies),
        }
        if targets is not None:
            metrics["train/value_loss"] = mean((seen.values - targets[seen.rows]) ** 2)
        return metrics


class Learner:
    def __init__(
        self,
        model: Model,
        solver: Any,
        settings: Settings,
        masked: bool,
        comm: Comm,
        rng: np.random.Generator,
    ) -> None:
        self._model, self._comm, self._rng = model, comm, rng
        self._accumulate = settings.update == "accumulate"
        self._normalize = settings.policy().normalize_advantage
        self._ent_coef = settings.policy().ent_coef
        self._critic = model.critic if model.critic in ("value", "q") else None
        self._per_action = self._critic == "q" and not model.takes_action
        self.batch = math.ceil(settings.rows_per_batch() / comm.size)
        self.rate_factor = 1.0

        distribution, graph = model.distribution, model.graph.bind(self.batch)
        distribution.attach(graph, masked)
        first_loss = len(graph.layers)
        heads.policy_loss(graph, settings.select, distribution.width, distribution.picks)
        if self._ent_coef:
            heads.entropy_bonus(graph)
        if self._critic:
            heads.critic_loss(graph, self._critic, model.actions.width if self._per_action else 1)
        self.graph = graph
        self.solver = Solver(solver, graph, graph.layers[first_loss].name, model.owner, model.fast)

        net = self._net = self.solver.net
        self._log_probs = net.view(heads.LOG_PROBS).ravel()
        self._entropies = (
            net.view(heads.ENTROPY).ravel() if heads.ENTROPY in graph.blobs else _EMPTY
        )
        self._values = net.view(self._critic).ravel() if self._critic else _EMPTY
        self._into = {name: array.reshape(-1) for name, array in net.inputs.items()}
        self._row_starts = np.arange(self.batch)[:, None] * distribution.width
        self._share_gradients = comm.adder(self.solver.gradients)

    def mean(self, values: np.ndarray) -> float:
        """The mean over all of the run's slots."""
        return self._comm.mean(values)

    def epoch(
        self, samples: Samples, advantages: np.ndarray, weigh: Weigh, max_kl: float | None = None
    ) -> Epoch:
        """One pass over `samples`, with one forward and one backward pass for each batch.

        If the mean of `Weights.kl` in an update is above `max_kl`, the epoch ends without it.
        """
        model, epoch = self._model, Epoch()
        inputs = {**samples.obs, **model.distribution.head_inputs(samples.actions, samples.legal)}
        if model.takes_action:
            inputs[ACTION] = model.actions.features(samples.actions)
        columns = model.distribution.columns(samples.actions)
        advantages = advantages.astype(np.float32)

        # All processes take the same steps, however many rows each has.
        counts = self._comm.gather(len(samples))
        span = max(counts) if self._accumulate else self.batch  # rows of one solver step
        order = (
            self._rng.permutation(len(samples)) if max(counts) > span else np.arange(len(samples))
        )
        starts = range(0, max(counts), span)
        steps = [order[start : start + span] for start in starts]
        totals = [sum([min(max(count - start, 0), span) for count in counts]) for start in starts]
        scaled = self._normalized([advantages.take(rows) for rows in steps], totals)
        try:
            for rows, part, total in zip(steps, scaled, totals):
                self._step(inputs, columns, rows, part, total, weigh, max_kl, epoch)
        except _TooFar:
            epoch.stopped = True
        return epoch

    def _normalized(self, parts: list[np.ndarray], totals: list[int]) -> list[np.ndarray]:
        """Standardise each step's advantages over all processes, with one message for them all."""
        if not self._normalize:
            return parts
        wide = [part.astype(float) for part in parts]  # so that the sums' difference keeps digits
        sums = self._comm.total(np.array([(np.add.reduce(w), w.dot(w)) for w in wide])).tolist()
        return [_standardized(part, n, *both) for part, n, both in zip(parts, totals, sums)]

    def _step(
        self,
        inputs: Inputs,
        columns: np.ndarray,
        rows: np.ndarray,
        advantages: np.ndarray,
        total: int,
        weigh: Weigh,
        max_kl: float | None,
        epoch: Epoch,
    ) -> None:
        """One update from `rows`, which are this process's part of `total`."""
        size, solver = self.batch, self.solver
        last = max(len(rows) - 1, 0) // size * size
        start, kl = 0, 0.0

        def feed() -> None:
            nonlocal start
            for start in range(0, last + 1, size):
                self._net.feed(inputs, rows[start : start + size])
                if start < last:
                    solver.accumulate()

        def at_loss() -> None:
            nonlocal kl
            part = slice(start, start + size)
            batch, weights = self._answer(rows[part], advantages[part], columns, 1 / total, weigh)
            epoch.batches.append(batch)
            if max_kl is not None and weights.kl is not None:
                kl += float(weights.kl.sum())
                if start == last and self._comm.total(np.array([kl]))[0] > max_kl * total:
                    raise _TooFar

        solver.step(feed, at_loss, self._share_gradients, self.rate_factor)

    def _answer(
        self,
        rows: np.ndarray,
        advantages: np.ndarray,
        table: np.ndarray,
        share: float,
        weigh: Weigh,
    ) -> tuple[Batch, Weights]:
        """Ask the algorithm for this batch's weights, and write them into the graph."""
        count, into = len(rows), self._into
        columns = table.take(rows, 0)
        cells = columns + self._row_starts[:count]
        log_probs = self._model.distribution.combine(self._log_probs.take(cells))
        critic_cells = cells[:, 0] if self._per_action else slice(count)
        values = self._values[critic_cells].copy()
        batch = Batch(rows, advantages, log_probs, values, self._entropies[:count].copy())
        weights = weigh(batch)

        policy = weights.policy * share
        policy = policy[:, None] if policy.ndim == 1 else policy
        if heads.MASK in into:
            into[heads.MASK].fill(0)
            into[heads.MASK][cells] = policy
        else:
            self._net.inputs[heads.COLUMNS][:count] = columns
            self._net.inputs[heads.WEIGHTS][:count] = policy
            self._net.inputs[heads.WEIGHTS][count:] = 0
        if self._ent_coef:
            into[heads.ENTROPY_MASK][:count] = self._ent_coef * share
            into[heads.ENTROPY_MASK][count:] = 0
        if self._critic:
            into[heads.CRITIC_MASK].fill(0)
            into[heads.CRITIC_MASK][critic_cells] = weights.critic * share
            into[heads.TARGET][critic_cells] = weights.targets
        return batch, weights

    def check_finite(self) -> None:
        if not np.isfinite(np.concatenate(self.solver.weights)).all():
            raise CaffePGError(
                "an update made the weights NaN or infinite. Lower learning_rate, or set "
                "max_grad_norm, normalize_obs or normalize_reward. The last checkpoint is intact"
            )


def _standardized(part: np.ndarray, count: int, total: float, squares: float) -> np.ndarray:
    """`part` is some of `count` values, which have this `total` and this sum of `squares`."""
    if count < 2:
        return part
    centre = total / count
    deviation = math.sqrt(max(squares - total * centre, 0) / (count - 1))
    return (part - centre) * (1 / (deviation + 1e-8))
