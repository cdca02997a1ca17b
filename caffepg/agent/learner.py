"""An agent's training net, and the losses that it has seen in the latest epoch."""

from __future__ import annotations

import math
from typing import Any, Optional, Tuple

import numpy as np

from caffepg import tracing
from caffepg.agent.model import Model
from caffepg.backend.prototxt import adapt, heads, recurrent
from caffepg.config.settings import AgentSettings
from caffepg.data.rollout import Rollout
from caffepg.data.samplers import MinibatchSampler, SequenceSampler
from caffepg.data.samples import Samples
from caffepg.errors import CaffePGError
from caffepg.estimators.diagnostics import mean
from caffepg.nn.base_network import BaseNetwork, ForwardPass
from caffepg.nn.network import RunContext
from caffepg.nn.optimizer import Optimizer
from caffepg.spaces.observations import Inputs

# The record of a backward pass has the terms that the weights multiply, the weights, the entropies
# and the critic's errors. Each is None if the pass had no such term.
LossRecord = Tuple[Optional[np.ndarray], ...]


class Learner:
    """The model's net with its distribution's head, a loss head for each output, and a solver.

    Args:
        model: The model whose parameters are learnt.
        solver: A SolverParameter.
        settings: The run's settings.
        has_mask: Whether the env gives action masks.
        run: The ranks that learn together, and the progress that a schedule follows.

    Attributes:
        latest: The latest forward pass. Only its batch may still go backward.
        records: The backward passes of the latest epoch that had any.
    """

    def __init__(
        self, model: Model, solver: Any, settings: AgentSettings, has_mask: bool, run: RunContext
    ) -> None:
        self.model, self.settings, self.comm, self._has_mask = model, settings, run.comm, has_mask
        capacity = math.ceil(settings.rows_in_net() / run.comm.size)
        distribution, sizes = model.distribution, model.network.batch_sizes
        if capacity < sizes[-1]:  # Replayed batches are predicted on too, and then need no padding.
            sizes[:] = sorted({*sizes, capacity})
        self.sampler: Any = MinibatchSampler(capacity, run.comm)
        graph = model.graph.bind(capacity)
        if model.recurrent_state:
            self.sampler = SequenceSampler(capacity, settings.steps_in_sequence(), run.comm)
            graph = recurrent.unrolled(graph, self.sampler.steps, self.sampler.sequences)
        distribution.add_head(graph, has_mask)

        def shape(blob: str) -> tuple[int, ...]:
            rows = {heads.LOG_PROBS: (distribution.width,), heads.ENTROPY: ()}
            row = rows[blob] if blob in rows else model.parameters.owner.shape(blob)[1:]
            return (self.sampler.capacity, *row)

        if settings.select == "mask":
            heads.mask_loss(graph, distribution.terms, shape(distribution.terms), heads.MASK)
        else:
            heads.gather_loss(graph, distribution.terms, distribution.picks)
        # The backward pass skips the last heads until they are used, so the rare ones come last.
        entropy = [heads.ENTROPY] if distribution.is_stochastic else []
        critic = [model.outputs.critic] if model.outputs.critic else []
        blobs = dict.fromkeys([*critic, *entropy, *model.outputs.blobs])
        for blob in blobs:
            heads.mask_loss(graph, blob, shape(blob))
        losses = [layer.top[0] for layer in graph.layers if layer.loss_weight]
        graph = adapt.with_whole_gradients(graph.pruned(losses))

        schedule = run.remaining if isinstance(settings.learning_rate, str) else None
        self.optimizer = Optimizer(solver, graph, model.parameters, run.comm, schedule)
        outputs = [distribution.terms, *blobs]
        self.network = BaseNetwork(graph, model.parameters, self.optimizer, outputs)
        self.latest: ForwardPass | None = None
        self._has_new_epoch = False
        self.records: list[LossRecord] = []

    def start_epoch(self) -> None:
        self._has_new_epoch = True

    def backpropagate(self, forward_pass: ForwardPass, masks: Inputs) -> None:
        if not forward_pass.is_recorded_now():  # Only a replay can tell if the pass is current.
            return tracing.call(self.backpropagate, forward_pass, masks)
        self.network.check_current(forward_pass, self.latest)
        return self.network.backpropagate(forward_pass, masks)

    def add_record(self, record: LossRecord) -> None:
        if self._has_new_epoch:
            self._has_new_epoch = False
            self.records = []
        self.records.append(record)

    def inputs(self, samples: Samples) -> Inputs:
        """Return all that the training net takes from the samples."""
        actions, action_mask, model = samples.raw_actions, samples.action_mask, self.model
        if action_mask is not None and not self._has_mask:
            raise CaffePGError("these samples have action masks, and the agent's env gives none")
        inputs = {**samples.net_inputs, **model.outputs.action_inputs(actions)}
        inputs.update(model.distribution.head_inputs(actions, action_mask))
        if model.recurrent_state and isinstance(samples, Rollout):
            cont = inputs[recurrent.CONT] = np.ones(len(samples), np.float32)
            cont[samples.starts[np.array(samples.from_start, bool)]] = 0
        return inputs

    def take_metrics(self) -> dict[str, float]:
        """Return the mean losses of the latest epoch, if there was one since the last call."""
        records, self.records = self.records, []
        if not (records and self.latest):
            return {}
        terms, weights, entropies, errors = (
            [array for array in column if array is not None] for column in zip(*records)
        )
        metrics = {}
        if weights:  # The weights of a Dict action may have other shapes in other batches.
            loss = -sum(map(float, map(np.vdot, terms, weights)))
            metrics["train/policy_loss"] = loss / (sum(map(len, weights)) or math.nan)
        if entropies:
            metrics["train/entropy_loss"] = -mean(np.concatenate(entropies))
        if errors:
            metrics["train/value_loss"] = mean(np.square(np.concatenate(errors)))
        return {**metrics, **self.model.distribution.metrics(self.latest.outputs)}
