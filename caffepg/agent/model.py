"""A policy net with its spaces, outputs and normaliser."""

from __future__ import annotations

import dataclasses
import weakref
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from caffepg import kernels, tracing
from caffepg.agent import model_format
from caffepg.agent.model_format import StoredModel
from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.data.rollout import Rollout
from caffepg.data.samples import Samples
from caffepg.distributions.base import Mask, Sampling
from caffepg.distributions.greedy import EPSILON, Greedy
from caffepg.envs.action_map import ActionMap
from caffepg.envs.normalizers import ObservationNormalizer
from caffepg.errors import CaffePGError
from caffepg.nn.base_network import BaseNetwork
from caffepg.nn.outputs import Outputs
from caffepg.nn.parameters import Parameters
from caffepg.nn.recurrent_state import RecurrentState
from caffepg.spaces import compatibility
from caffepg.spaces.actions import BoxActions
from caffepg.spaces.compatibility import Codecs
from caffepg.spaces.masks import ObservedMasks
from caffepg.spaces.observations import Inputs, Observations, count_rows


class Model:
    """The net, and what can be computed with it from encoded observations. Nothing here learns.

    Attributes:
        graph: The net without heads. It has our names for its blobs, and the shapes of the spaces.
        network: The net with the head of its distribution.
        params: A view of each parameter.
        reward_factor: Dividing the net's values by this number gives them the rewards' own units.
        env_space: The env's observation space, if the net reads it as a space of other dtypes.
        action_map: What the run's wrappers do to an action, if they only rescale or clip it.
        obeys_masks: Whether the env's action masks are used.
        longest_episode: The steps of the longest episode that has ended in training. It is infinite
            once the env has truncated an episode, since the env then has a time limit of its own.
    """

    def __init__(
        self, graph: Graph, observations: Observations, outputs: Outputs, fast: bool, seed: int = 0
    ) -> None:
        self.graph, self.outputs, self.distribution = graph, outputs, outputs.distribution
        self.observations, self.actions = observations, self.distribution.actions
        self.codecs = Codecs(observations, self.actions)
        self.recurrent_state, self.output_blobs = RecurrentState(graph), outputs.blobs
        self.normalizer: ObservationNormalizer | None = None
        self.reward_factor = 1.0
        self.env_space: Any = None
        self.action_map: ActionMap | None = None
        self.obeys_masks = True
        self.longest_episode = 0.0
        self.parameters = Parameters(graph.bind(1), fast, seed)
        self.params, with_head = self.parameters.arrays, graph.copy()
        self.distribution.add_head(with_head, has_mask=True)
        self.network = BaseNetwork(with_head, self.parameters)
        self.acting_blobs = (*self.distribution.sample_blobs, *self.recurrent_state.next_blobs)
        self.observed_masks = ObservedMasks(observations.space, self.actions)
        self._scratch_model: Model | None = None
        self._readable: weakref.WeakSet[Observations] = weakref.WeakSet()  # of other models
        self.is_squashed = type(self.actions) is BoxActions and self.actions.squash

    def normalized(self, inputs: Inputs) -> Inputs:
        return self.normalizer(inputs) if self.normalizer else inputs

    def reencode(self, samples: Any) -> Any:
        """Return samples as this model sees them, through its normaliser and recurrent state."""
        if not isinstance(samples, Samples):
            raise CaffePGError(f"expected what collect or samples returns, not {samples!r:.80}")
        if samples.codecs is self.codecs:
            return samples
        self.check_reads(samples.codecs, "the samples' env")
        tracing.give_up("gives samples to a policy that has not collected them")
        inputs = self.normalized(samples.raw_inputs)
        samples = dataclasses.replace(samples, codecs=self.codecs, net_inputs=inputs)
        if self.recurrent_state:
            return self.recurrent_state.recomputed(self.network, samples, from_stored=False)
        return samples

    def with_params(self, params: Mapping[str, Any]) -> Model:
        """Return this model with other parameters and no normaliser, until the next call."""
        if self._scratch_model is None:
            self._scratch_model = Model(
                self.graph, self.observations, self.outputs, self.parameters.fast
            )
            self._scratch_model.network.batch_sizes = self.network.batch_sizes
        tracing.call(self._scratch_model.parameters.borrow, params)
        return self._scratch_model

    def follow_schedules(self, settings: AgentSettings, remaining: float) -> None:
        """Set the parameters that a schedule decides, and that are not learnt."""
        for leaf in self.distribution.leaves:
            for name, value in leaf.scheduled(self.graph, settings, remaining).items():
                if (self.params[name] != np.float32(value)).any():
                    self.parameters.assign({name: np.full(self.params[name].shape, value)})

    # Forward passes

    def act(
        self, inputs: Inputs, action_mask: Mask, noise: Any = None
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return each row's raw action and next states. Without noise it is the likeliest one."""
        self.parameters.check_finite()
        blobs = self.network.predict(self.acting_blobs, inputs, count_rows(inputs))
        if not all(map(kernels.all_finite, blobs)) and any(np.isnan(x).any() for x in blobs):
            raise CaffePGError("the policy's net gives NaN for this observation")
        count = len(self.distribution.sample_blobs)
        return self.distribution.sample(blobs[:count], action_mask, noise), blobs[count:]

    def noise(self, rng: np.random.Generator, rows: int, steps: int | None = 1) -> Any:
        """Return an iterator over the noise for `act` outside training, new in each step."""
        return self.distribution.noise(Sampling(rng, rows, steps, EPSILON, hold=1))

    def predict(
        self, blobs: Sequence[str], inputs: Inputs, actions: np.ndarray, action_mask: Mask = None
    ) -> list[np.ndarray]:
        """Return blobs of the net or of its head, with a row for each of these raw actions."""
        inputs = {**inputs, **self.outputs.action_inputs(actions)}
        if any(name.startswith(heads.LOG_PROBS) for name in blobs):
            inputs.update(self.distribution.head_inputs(actions, action_mask))
        return self.network.predict(tuple(blobs), inputs, len(actions))

    def shaped(self, outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the agent's outputs as a user sees them, from flat blobs.

        An extra output has the shape of its blob, without a recurrent net's axis for the stream.
        """
        shaped = {name: outputs[name] for name in self.output_blobs}
        for name in self.outputs.extras:
            row = self.parameters.owner.shape(name)[1:]
            has_stream = self.recurrent_state and len(row) > 1 and row[0] == 1
            shaped[name] = shaped[name].reshape(-1, *(row[1:] if has_stream else row))
        return shaped

    def log_probs(self, terms: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return what an algorithm weighs for these raw actions, from the blob of all terms."""
        columns, rows = self.distribution.columns(actions), np.arange(len(actions))[:, None]
        return self.distribution.combine(terms[rows, columns])

    def probs(self, inputs: Inputs, action_mask: Mask) -> np.ndarray:
        """Return the probability of sampling each discrete choice, laid out as an action mask."""
        distribution, rows = self.distribution, count_rows(inputs)
        if isinstance(distribution, Greedy):
            blobs = self.network.predict(distribution.sample_blobs, inputs, rows)
            return distribution.probs(blobs, action_mask)
        if not self.actions.mask_width:
            cause = "for an action in a Box, log_prob gives the density"
            raise CaffePGError(f"probs needs discrete actions; {cause}")
        parts = [leaf.part for leaf in distribution.leaves if not leaf.is_continuous]
        names = [heads.of_part(heads.LOG_PROBS, part) for part in parts]
        return np.exp(np.hstack(self.predict(names, inputs, self._no_actions(rows), action_mask)))

    def state_values(self, inputs: Inputs, action_mask: Mask = None) -> np.ndarray:
        """Return the expected return from each observation."""
        distribution, outputs, rows = self.distribution, self.outputs, count_rows(inputs)
        if isinstance(distribution, Greedy):
            blobs = self.network.predict(distribution.sample_blobs, inputs, rows)
            is_allowed = True if action_mask is None else action_mask
            return distribution.exported(blobs).max(axis=1, where=is_allowed, initial=-np.inf)
        if not outputs.critic:
            raise CaffePGError(
                "this policy has no value: it was trained without a critic of the state. For a "
                "critic of the action, as in SAC, use q_values"
            )
        actions = self._no_actions(rows)
        if outputs.q_takes_action:
            actions, _ = self.act(inputs, action_mask)
        (blob,) = self.predict([outputs.critic], inputs, actions)
        if blob.shape[1] == 1:
            return blob[:, 0]
        return (self.probs(inputs, action_mask) * blob).sum(axis=1)

    def action_values(self, inputs: Inputs, actions: np.ndarray | None) -> np.ndarray:
        """Return the net's own Q of these raw actions, or without them of all or of its choice."""
        rows = count_rows(inputs)
        if isinstance(self.distribution, Greedy):
            blobs = self.network.predict(self.distribution.sample_blobs, inputs, rows)
            table = self.distribution.exported(blobs)
        elif self.outputs.critic == "q":
            if actions is None and self.outputs.q_takes_action:
                actions = self.act(inputs, None)[0]
            (table,) = self.predict(
                ["q"], inputs, self._no_actions(rows) if actions is None else actions
            )
        else:
            raise CaffePGError(
                "this policy has no Q-function: it was trained without one, or it is a best model "
                "or from agent.save, which do not keep a separate critic"
            )
        return table if actions is None else self.outputs.critic_estimates(table, actions)

    def with_last_actions(self, rollout: Rollout, rng: np.random.Generator) -> np.ndarray:
        """Return a raw action for each row of a rollout's inputs, the last observations included.

        No action was taken at a last observation. The policy draws one if the critic is Q.
        """
        steps, mask = len(rollout), rollout.action_mask
        last = self._no_actions(len(rollout.starts))
        if self.outputs.critic == "q":
            inputs = {name: array[steps:] for name, array in rollout.net_inputs.items()}
            noise = next(self.noise(rng, len(last)))
            last = self.act(inputs, None if mask is None else mask[steps:], noise)[0]
        return np.concatenate([rollout.raw_actions, last], dtype=rollout.raw_actions.dtype)

    def _no_actions(self, rows: int) -> np.ndarray:
        """Return valid raw actions, for a pass whose results do not depend on them."""
        return np.zeros((rows, self.actions.entries), np.int8)

    # Saving

    def to_files(self) -> dict[str, bytes]:
        stored = StoredModel(
            self.graph,
            self.observations,
            self.outputs,
            self.normalizer,
            {name: getattr(self, name) for name in model_format.OF_THE_ENV},
            self.parameters.fast,
        )
        return model_format.write(stored, self.params)

    @classmethod
    def from_files(
        cls, files: Mapping[str, bytes], origin: str, source: Path | None = None
    ) -> Model:
        """Rebuild what `to_files` returned. Stored pickles name this method and its module."""
        stored = model_format.read(files, origin, source)
        model = cls(stored.graph, stored.observations, stored.outputs, stored.fast)
        model.normalizer = stored.normalizer
        vars(model).update(stored.of_the_env)
        model_format.read_params(files, origin, stored.graph, model.params)
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        """Support `pickle` and `copy`, which Caffe's own objects do not."""
        return Model.from_files, (self.to_files(), "a copied policy")

    def check_fits(self, observation_space: Any, action_space: Any, what: str) -> None:
        """Refuse spaces that this model was not made for. `what` names their owner in the error."""
        compatibility.check_spaces(self.codecs, observation_space, action_space, what)

    def check_reads(self, codecs: Codecs, what: str) -> None:
        """Refuse data whose encoding would give this model's weights another meaning."""
        if codecs.observations not in self._readable:
            compatibility.check_encoding(self.codecs, codecs, what)
            self._readable.add(codecs.observations)

    def check_stands_for(self, other: Model, what: str) -> None:
        """Refuse another model if this one's weights would mean something else in its place."""
        self.check_reads(other.codecs, what)
        ours, theirs = (getattr(model.distribution, "support", None) for model in (self, other))
        if not (ours is None or theirs is None or np.array_equal(ours, theirs)):
            own, given = (f"{len(x)} atoms from {x[0]:g} to {x[-1]:g}" for x in (ours, theirs))
            raise CaffePGError(f"{what} has {given}, and the policy has {own}")
