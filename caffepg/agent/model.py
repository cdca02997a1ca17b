"""One set of weights, and the forward-only nets of several batch sizes that share it."""

from __future__ import annotations

import dataclasses
import json
import threading
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from caffepg import outputs
from caffepg.agent.memory import RecurrentState
from caffepg.backend.net import Net
from caffepg.backend.params import load_caffemodel, to_caffemodel
from caffepg.backend.prototxt import heads, python_layers, recurrent, spec
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.data.samples import Codecs, Samples
from caffepg.envs.normalizers import CLIP, ObservationNormalizer
from caffepg.errors import CaffePGError, unknown
from caffepg.estimators.checks import all_finite
from caffepg.outputs import Outputs, distributions
from caffepg.outputs.base import ACTION
from caffepg.outputs.sampling import Sampling
from caffepg.spaces import structure
from caffepg.spaces.observations import Inputs, Observations, count_rows


def has_action_input(graph: Graph, observations: Observations) -> bool:
    """Whether ACTION is an input, and not just a key of the observation."""
    return ACTION in graph.inputs and ACTION not in observations.shapes


def wired(wanted: Outputs, graph: Graph, observations: Observations) -> Outputs:
    """The outputs as this net has them: a critic may be given the action."""
    takes_action = has_action_input(graph, observations)
    if takes_action and ACTION in graph.pruned(wanted.policy.sizes).inputs:
        raise CaffePGError(f"{graph.origin}: only `q` may depend on the input {ACTION!r}")
    return Outputs(wanted.policy, wanted.critic and wanted.critic.wired(takes_action, graph.origin))


class Model:
    def __init__(
        self, graph: Graph, codecs: Codecs, outputs: Outputs, fast: bool = True, seed: int = 0
    ) -> None:
        """`graph` is resolved: it has our blob names, and the shapes of these spaces."""
        self.graph, self.codecs, self.outputs, self.fast = graph, codecs, outputs, fast
        self.observations, self.actions = codecs
        self.recurrent_state = RecurrentState(graph) if recurrent.states(graph) else None
        self.normalizer: ObservationNormalizer | None = None
        self.owner = Net.load(graph.bind(1), fast, seed=seed)
        self.params = self.owner.params
        self.version = 0  # counts the changes of `params`
        # A batch of any length goes through the smallest of these that holds what is left of it.
        self._batches = (1, 16) if self.observations.row_bytes > 2**14 else (1, 16, 64, 256)
        self._nets: dict[tuple[Any, ...], tuple[Net, list[np.ndarray]]] = {}
        self._twin: Model | None = None
        self._in_use = threading.Lock()  # for `_nets`, whose blobs hold one batch at a time

    def normalized(self, inputs: Inputs) -> Inputs:
        return self.normalizer(inputs) if self.normalizer else inputs

    def adopted(self, samples: Any) -> Any:
        """The samples as this model sees them: each has its own normaliser, and its own memory."""
        if not isinstance(samples, Samples):
            raise CaffePGError(f"expected what collect or samples returns, not {samples!r:.80}")
        if samples.codecs is self.codecs:
            return samples
        self.check_reads(samples.codecs, "the samples' env")
        inputs = self.normalized(samples.raw_inputs)
        samples = dataclasses.replace(samples, codecs=self.codecs, inputs=inputs)
        return (
            self.recurrent_state.replayed(self, samples, from_stored=False)
            if self.recurrent_state
            else samples
        )

    def net(
        self, blobs: tuple[str, ...], batch: int, has_mask: bool = False
    ) -> tuple[Net, list[np.ndarray]]:
        """A new net of the layers that `blobs` need, and a view of each of those."""
        graph, policy = self.graph.bind(batch), self.outputs.policy
        if any(name.startswith(heads.LOG_PROBS) for name in blobs):
            policy.attach(graph, has_mask)
        constants = policy.attach_for_acting(graph)
        net = Net.load(graph.pruned(blobs), self.fast, self.owner)
        for name in constants.keys() & net.params.keys():
            net.params[name][...] = constants[name]
        return net, [net.view(name) for name in blobs]

    def _kept_net(self, *key: Any) -> tuple[Net, list[np.ndarray]]:
        if key not in self._nets:
            self._nets[key] = self.net(*key)
        return self._nets[key]

    def read(self, blobs: tuple[str, ...], inputs: Inputs, rows: int) -> list[np.ndarray]:
        """Each of `blobs` as (rows, values), for the first `rows` rows of `inputs`."""
        parts, start = [], 0
        has_mask = any(name.startswith(heads.PENALTY) for name in inputs)
        with self._in_use:
            if not rows:
                return [view[:0].copy() for view in self._kept_net(blobs, 1, False)[1]]
            while start < rows:
                batch = next((n for n in self._batches if n >= rows - start), self._batches[-1])
                net, views = self._kept_net(blobs, batch, has_mask)
                size = min(batch, rows - start)
                net.feed(inputs, slice(start, start + size))
                net.forward()
                parts.append([view[:size].copy() for view in views])
                start += size
        return parts[0] if len(parts) == 1 else [np.concatenate(part) for part in zip(*parts)]

    def choose(
        self, inputs: Inputs, action_mask: np.ndarray | None, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """A raw action for each row: a sample, or without `rng` the likeliest."""
        return self.step(inputs, action_mask, rng)[0]

    def step(
        self, inputs: Inputs, action_mask: np.ndarray | None, rng: np.random.Generator | None
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """`choose`, and the memory's next states."""
        policy, rows, count = (
            self.outputs.policy,
            count_rows(inputs),
            len(self.outputs.policy.acts_on),
        )
        noise = rng and next(policy.noise(Sampling(rng, rows, 1, policy.epsilon or 0.0)))
        blobs = self.read(self.acting_blobs, inputs, rows)
        return policy.choose(blobs[:count], action_mask, noise), blobs[count:]

    @property
    def acting_blobs(self) -> tuple[str, ...]:
        return self.outputs.policy.acts_on + (
            self.recurrent_state.next_blobs if self.recurrent_state else ()
        )

    def follow_schedules(self, settings: AgentSettings, remaining: float) -> None:
        """Set the weights that are scheduled, and not learnt."""
        for name, value in self.outputs.policy.scheduled(self.graph, settings, remaining).items():
            if (self.params[name] != np.float32(value)).any():
                self.set_params({name: np.full(self.params[name].shape, value)})

    def set_params(self, params: Mapping[str, Any]) -> None:
        """Replace the named weights: all of them, or after an error none."""
        if not isinstance(params, Mapping):
            raise CaffePGError(f"params must be a dict like policy.params(), not {params!r:.80}")
        arrays = {name: self._checked(name, values) for name, values in params.items()}
        for name, array in arrays.items():
            self.params[name][...] = array
        self.version += 1

    def _checked(self, name: str, values: Any) -> np.ndarray:
        if name not in self.params:
            raise CaffePGError(unknown("param", name, self.params))
        if hasattr(values, "detach"):  # PyTorch's
            values = values.detach().cpu()
        try:
            array, shape = np.asarray(values, np.float32), self.params[name].shape
        except (TypeError, ValueError):
            raise CaffePGError(f"the param {name} must be an array of numbers") from None
        if array.shape != shape:
            raise CaffePGError(f"the param {name} has shape {array.shape}, not {shape}")
        if not all_finite(array):
            raise CaffePGError(f"the param {name} holds NaN or infinity")
        return array

    def with_params(self, params: Mapping[str, Any]) -> Model:
        """The same net with other weights, until the next call. It has no normaliser."""
        if self._twin is None:
            self._twin = Model(self.graph, self.codecs, self.outputs, self.fast)
        self._twin.set_params(params)
        if len(params) < len(self.params):
            raise CaffePGError(f"the params lack {', '.join(self.params.keys() - params.keys())}")
        return self._twin

    def to_files(self) -> dict[str, bytes]:
        description = {
            "observation_space": structure.describe(self.observations.space),
            "inputs": list(self.observations.shapes),
            "per_key": self.observations.per_key,
            "float_images": self.observations.float_images,
            "indexed": list(self.observations.indices),
            "normalizer": self.normalizer and self.normalizer.state(),
            "clip_obs": self.normalizer and self.normalizer.clip,
            "action_space": structure.describe(self.actions.space),
            "squash": self.actions.squash,
            **self.outputs.describe(),
            "fast": self.fast,
        }
        graph = python_layers.as_written(self.graph)
        return {
            "net.prototxt": graph.text().encode(),
            "model.caffemodel": to_caffemodel(graph, self.params),
            "model.json": json.dumps(description, indent=1).encode(),
        }

    @classmethod
    def from_files(
        cls, files: Mapping[str, bytes], origin: str, source: Path | None = None
    ) -> Model:
        """`source` is the folder with the modules of its Python layers."""
        saved = json.loads(files["model.json"])
        graph = spec.parse_net(files["net.prototxt"].decode(), f"{origin}/net.prototxt")
        if source:
            python_layers.take_modules_from(source, graph)
        shapes = {name: graph.inputs[name][1:] for name in saved["inputs"]}
        space = structure.rebuild(saved["observation_space"])
        special = (saved.get("float_images", ()), saved.get("indexed", ()))
        observations = Observations(space, shapes, saved["per_key"], *special)
        action_space, chosen = (
            structure.rebuild(saved["action_space"]),
            saved.get("distributions", {}),
        )
        actions = distributions.actions_for(action_space, saved["squash"], chosen)
        predicted = wired(outputs.from_description(saved, actions), graph, observations)
        model = cls(graph, Codecs(observations, actions), predicted, saved["fast"])
        load_caffemodel(graph, model.params, files["model.caffemodel"], origin)
        if saved["normalizer"] is not None:
            model.normalizer = ObservationNormalizer(observations, saved.get("clip_obs", CLIP))
            model.normalizer.restore(saved["normalizer"])
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        """For `pickle` and `copy`, which Caffe's objects do not go through."""
        return Model.from_files, (self.to_files(), "a copied policy")

    def check_fits(self, observation_space: Any, action_space: Any, what: str) -> None:
        for fits, ours, theirs in [
            (self.observations.fits(observation_space), self.observations.space, observation_space),
            (
                structure.same_layout(self.actions.space, action_space),
                self.actions.space,
                action_space,
            ),
        ]:
            if not fits:
                raise CaffePGError(f"{what} has the space {theirs}, and the policy is for {ours}")

    def check_reads(self, codecs: Codecs, what: str) -> None:
        """Refuse data that was encoded for another kind of net."""
        self.check_fits(codecs.observations.space, codecs.actions.space, what)
        ours, theirs = self.observations.shapes, codecs.observations.shapes
        layouts = [(one.transposed, list(one.indices)) for one in (self.observations, codecs[0])]
        if ours != theirs or layouts[0] != layouts[1]:
            raise CaffePGError(f"{what} has the inputs {theirs}, and the policy's net has {ours}")
