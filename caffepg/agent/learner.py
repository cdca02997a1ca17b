"""The training net and its solver. It is told what the weights w are, and Caffe descends

    −Σ w log π(a|s) + Σ c (V − target)² − Σ e H

one padded batch at a time: `forward` up to the losses, `backward` from there, and `step`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from caffepg.agent.lessons import Lesson, losses
from caffepg.agent.model import Model
from caffepg.agent.seating import Rows, Seats, Sequences
from caffepg.backend.prototxt import adapt, heads
from caffepg.backend.solver import Solver
from caffepg.comm import Comm
from caffepg.config.settings import AgentSettings
from caffepg.data.samples import Samples
from caffepg.errors import CaffePGError
from caffepg.estimators.checks import all_finite
from caffepg.estimators.weights import fill_mask
from caffepg.outputs.base import Places
from caffepg.spaces.observations import Inputs

_DIVERGED = (
    "an update made the {} NaN or infinite. Lower learning_rate, or set max_grad_norm, "
    "normalize_obs or normalize_reward. A run's last checkpoint is intact"
)


class Table(NamedTuple):
    """Samples, with all that the training net takes from them."""

    inputs: Inputs
    states: Inputs  # of a recurrent net, which takes only those of each sequence's first row
    raw_actions: np.ndarray
    columns: np.ndarray  # (samples, picks), of LOG_PROBS


class Pass(NamedTuple):
    """What a forward pass found for its real rows, and where their weights go."""

    log_probs: np.ndarray
    values: np.ndarray | None
    entropies: np.ndarray | None
    picked: np.ndarray  # (rows, picks): the terms of log_probs
    places: Places
    columns: np.ndarray
    cells: np.ndarray  # (rows, picks), in the flat mask
    critic_cells: Any


class Loss(NamedTuple):
    """The terms of the formula above for some rows, each already divided by the divisor."""

    weights: np.ndarray  # w: (rows, picks), or (rows, 1) for the same on each pick
    targets: np.ndarray | None
    critic_weights: np.ndarray | float  # c
    entropy_weights: np.ndarray | float | None  # e

    def part(self, rows: slice) -> Loss:
        return Loss._make(term[rows] if isinstance(term, np.ndarray) else term for term in self)


class Learner:
    def __init__(
        self, model: Model, solver: Any, settings: AgentSettings, has_mask: bool, comm: Comm
    ) -> None:
        """`solver` is a SolverParameter. `has_legal` says whether the env gives action masks."""
        self.model, self.comm, self._has_mask = model, comm, has_mask
        self.has_part_rewards = bool(settings.part_rewards)
        size = math.ceil(settings.rows_in_net() / comm.size)
        self.seating: Any = Rows(size, comm)
        if model.recurrent_state:
            self.seating = Sequences(size, settings.steps_in_sequence(), comm)
        self.size: int = self.seating.size
        self._policy, self._critic = model.outputs

        # The order of the layers is that of a batch: the net and its head, whose results the
        # algorithm reads; the losses; and last the entropy bonus, which most runs never need.
        graph = self.seating.bind(model.graph)
        self._policy.attach(graph, has_mask)
        first_loss = len(graph.layers)
        heads.policy_loss(graph, settings.select, self._policy.width, self._policy.picks)
        if self._critic:
            self._critic.attach_loss(graph)
        first = graph.layers[first_loss].name
        has_entropy = heads.ENTROPY in graph.blobs
        if has_entropy:
            heads.entropy_bonus(graph)
        graph = self.graph = adapt.with_whole_gradients(graph)
        self.solver = Solver(solver, graph, model.owner, model.fast)

        net = self.net = self.solver.net
        self._forward_to_losses = net.forward_until(first)
        self._learn = net.finish_and_return(first, heads.ENTROPY_MASK if has_entropy else None)
        self._learn_with_bonus = net.finish_and_return(first)
        self._had_bonus = False  # until then its layers hold no gradient, and need not run
        self._log_probs = net.view(heads.LOG_PROBS).ravel()
        self._entropies = net.view(heads.ENTROPY).ravel() if has_entropy else None
        self._values = net.view(self._critic.blob).ravel() if self._critic else None
        self._flat_inputs = {name: array.reshape(-1) for name, array in net.inputs.items()}
        self._row_starts = np.arange(self.size)[:, None] * self._policy.width
        self._add_up_ranks = comm.in_place_allreduce(self.solver.gradients)
        self.passes = 0  # counts the forward passes, each of which overwrites the one before
        self.has_gradients = self.is_closed = False
        self.lessons: list[Lesson] = []  # of the latest epoch that had a backward pass
        self._finite_version = model.version

    def table(self, samples: Samples) -> Table:
        actions, action_mask = samples.raw_actions, samples.action_mask
        if action_mask is not None and not self._has_mask:
            raise CaffePGError("these samples have action masks, and the agent's env gives none")
        if action_mask is None and self._has_mask:
            action_mask = np.ones((len(samples), self.model.actions.mask_width), bool)
        inputs = {**samples.inputs, **self._policy.head_inputs(actions, action_mask)}
        if self._critic:
            inputs.update(self._critic.net_inputs(actions))
        inputs.update(self.seating.inputs(samples))
        memory = self.model.recurrent_state
        states = {name: inputs.pop(name) for name in memory.widths} if memory else {}
        return Table(inputs, states, actions, self._policy.columns(actions))

    def forward(self, table: Table, seats: Seats) -> Pass:
        """Run rows of `table` up to the losses."""
        rows, places, fed = seats
        self.passes += 1
        self.net.feed(table.inputs, fed)
        for name, states in table.states.items():
            first_states = self.net.inputs[name]
            first_states[...] = states[fed[: len(first_states)]]
        self._forward_to_losses()

        columns = table.columns.take(rows, 0)
        cells = columns + self._row_starts[places]
        picked = self._log_probs.take(cells)
        log_probs = self._policy.combine(picked)
        if not all_finite(log_probs):
            raise CaffePGError(_DIVERGED.format("weights, or the log-probabilities,"))
        values = entropies = critic_cells = None
        if self._critic and self._values is not None:
            critic_cells = self._critic.cells(table.raw_actions, rows, places)
            values = self._values[critic_cells].copy()
        if self._entropies is not None:
            entropies = self._entropies[places].copy()
        return Pass(log_probs, values, entropies, picked, places, columns, cells, critic_cells)

    def backward(self, latest: Pass, loss: Loss) -> None:
        """Write the losses' inputs, in which padding gets zeros, and add up their gradient."""
        into = self._flat_inputs
        if heads.MASK in into:
            fill_mask(into[heads.MASK], latest.cells, loss.weights)
        else:
            self.net.inputs[heads.COLUMNS][latest.places] = latest.columns
            fill_mask(self.net.inputs[heads.WEIGHTS], latest.places, loss.weights)
        if self._critic:
            fill_mask(into[heads.CRITIC_MASK], latest.critic_cells, loss.critic_weights)
            if loss.targets is not None:
                into[heads.TARGET][latest.critic_cells] = loss.targets
        self._had_bonus = self._had_bonus or loss.entropy_weights is not None
        if self._had_bonus:
            bonus = 0.0 if loss.entropy_weights is None else loss.entropy_weights
            fill_mask(into[heads.ENTROPY_MASK], latest.places, bonus)
            self._learn_with_bonus()
        else:
            self._learn()
        self.has_gradients = True

    def mask(self, done: Pass, loss: Loss) -> np.ndarray:
        """(size, columns): the mask that `backward` wrote, or that the gather layer stands for."""
        mask = np.empty((self.size, self._policy.width), np.float32)
        fill_mask(mask.reshape(-1), done.cells, loss.weights)
        return mask

    def step(self, rate_factor: float) -> None:
        self._add_up_ranks()
        self.solver.step(rate_factor)
        self.model.version += 1
        self.has_gradients = False

    def gradients(self) -> dict[str, np.ndarray]:
        return {
            name: self.comm.allreduce(blob.diff.copy()) for name, blob in self.net.blobs.items()
        }

    def clear_gradients(self) -> None:
        self.solver.clear_gradients()
        self.has_gradients = False

    def take_metrics(self) -> dict[str, float]:
        """Those of the latest epoch since the last call."""
        lessons, self.lessons = self.lessons, []
        return {**losses(lessons), **self._policy.metrics(self.net)} if lessons else {}

    def unapplied(self) -> list[np.ndarray] | None:
        """This rank's gradients that wait for a step, for a checkpoint."""
        return self.solver.gradients if self.has_gradients else None

    def add_unapplied(self, gradients: list[np.ndarray] | None) -> None:
        if gradients is not None:
            for ours, saved in zip(self.solver.gradients, gradients):
                ours += saved

    def check_open(self) -> None:
        if self.is_closed:
            raise CaffePGError("this agent is closed; only its policy can still be used")

    def check_finite(self) -> None:
        if self._finite_version != self.model.version:
            if not all_finite(np.concatenate(self.solver.params)):
                raise CaffePGError(_DIVERGED.format("weights"))
            self._finite_version = self.model.version
