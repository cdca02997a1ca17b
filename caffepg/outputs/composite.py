"""Dict and Tuple actions: an output for each part, independent of each other given the state."""

from __future__ import annotations

import copy
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from caffepg.backend.net import Net
from caffepg.backend.params import Params
from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError
from caffepg.estimators.diagnostics import mean
from caffepg.outputs.base import BLOBS, Distribution, Nets, blob_of
from caffepg.outputs.bernoulli import Bernoulli
from caffepg.outputs.categorical import Categorical
from caffepg.outputs.sampling import Sampling
from caffepg.spaces.composite import CompositeActions, spans
from caffepg.spaces.observations import Inputs


class Composite(Distribution):
    """LOG_PROBS has the parts' columns side by side, and an action picks from each part's."""

    def __init__(self, actions: CompositeActions, outputs: Sequence[Distribution]) -> None:
        self.actions, self.outputs, self.parts = actions, outputs, list(actions.parts)
        self.sizes = {blob: size for output in outputs for blob, size in output.sizes.items()}
        self.acts_on = tuple(blob for output in outputs for blob in output.acts_on)
        self.deployed_blobs = tuple(blob for output in outputs for blob in output.deployed_blobs)
        self.width = sum(output.width for output in outputs)
        self.picks = sum(output.picks for output in outputs)
        self.part_of_pick = np.repeat(np.arange(len(outputs)), [output.picks for output in outputs])
        self._columns = spans([output.width for output in outputs])
        self._blobs = spans([len(output.acts_on) for output in outputs])

    def describe(self) -> dict[str, Any]:
        described = [output.describe()["distributions"] for output in self.outputs]
        return {"distributions": {part: own[part] for part, own in zip(self.parts, described)}}

    @property
    def aliases(self) -> dict[str, str]:
        """A part's name stands for its logits or its mean."""
        named = zip(self.parts, self.deployed_blobs)
        return {part: blob for part, blob in named if part not in (*BLOBS, "obs")}

    def fitted(self, graph: Graph, settings: AgentSettings) -> Distribution:
        outputs = [_as_written(output, graph, settings) for output in self.outputs]
        for plain in ("logits", "mean"):
            wanted = [part for part in self.parts if blob_of(part, plain) in self.sizes]
            lacking = [part for part in wanted if blob_of(part, plain) not in graph.blobs]
            if lacking and plain in graph.blobs:
                _share_out(graph, plain, lacking)
        return Composite(self.actions, [output.fitted(graph, settings) for output in outputs])

    def attach(self, graph: Graph, has_mask: bool) -> None:
        for output in self.outputs:
            output.attach(graph, has_mask)
        heads.join_parts(graph, self.parts)

    def initialize(self, graph: Graph, params: Params, settings: AgentSettings) -> None:
        for output in self.outputs:
            output.initialize(graph, params, settings)

    def scheduled(self, graph: Graph, settings: AgentSettings, remaining: float) -> Params:
        params: Params = {}
        for output in self.outputs:
            params.update(output.scheduled(graph, settings, remaining))
        return params

    def head_inputs(self, actions: np.ndarray, action_mask: np.ndarray | None) -> Inputs:
        inputs: Inputs = {}
        by_part = zip(
            self.outputs, self.actions.split(actions), self.actions.split_masks(action_mask)
        )
        for output, own_actions, own_mask in by_part:
            inputs.update(output.head_inputs(own_actions, own_mask))
        return inputs

    def columns(self, actions: np.ndarray) -> np.ndarray:
        by_part = zip(self.outputs, self.actions.split(actions), self._columns)
        return np.hstack([output.columns(own) + span.start for output, own, span in by_part])

    def noise(self, sampling: Sampling) -> Iterator[Any]:
        return zip(*(output.noise(sampling) for output in self.outputs))

    def choose(
        self, blobs: Sequence[np.ndarray], action_mask: np.ndarray | None, noise: Any
    ) -> np.ndarray:
        noises = noise or [None] * len(self.outputs)
        by_part = zip(self.outputs, self._blobs, self.actions.split_masks(action_mask), noises)
        return self.actions.joined(
            [output.choose(blobs[span], *own) for output, span, *own in by_part]
        )

    def deploy(self, net: Builder, blobs: Mapping[str, str]) -> str:
        return net.joined([output.deploy(net, blobs) for output in self.outputs], axis=1)

    def exported(self, blobs: Sequence[np.ndarray]) -> np.ndarray:
        by_part = zip(self.outputs, self._blobs)
        return np.hstack([output.exported(blobs[span]) for output, span in by_part])

    def probs(
        self, nets: Nets, inputs: Inputs, action_mask: np.ndarray | None, rows: int
    ) -> np.ndarray:
        if not self.actions.mask_width:
            return super().probs(nets, inputs, action_mask, rows)
        by_part = zip(self.outputs, self.actions.split_masks(action_mask))
        discrete = [(output, own) for output, own in by_part if isinstance(output, Categorical)]
        return np.hstack([output.probs(nets, inputs, own, rows) for output, own in discrete])

    def metrics(self, net: Net) -> dict[str, float]:
        """Means over the parts that have them."""
        by_part = [output.metrics(net) for output in self.outputs]
        names = dict.fromkeys(name for own in by_part for name in own)
        return {
            name: mean(np.array([own[name] for own in by_part if name in own])) for name in names
        }


def _as_written(output: Distribution, graph: Graph, settings: AgentSettings) -> Distribution:
    """Bits for which the user's own blob has one logit each are Bernoulli, unless an option says
    what they are."""
    if type(output) is not Categorical or output.logits not in graph.blobs:
        return output
    given = settings.distribution
    is_given = output.part in given if isinstance(given, dict) else given == output.distribution
    if is_given or not Bernoulli.is_meant(output, graph):
        return output
    return Bernoulli(output.actions, output.part)


def _share_out(graph: Graph, plain: str, parts: list[str]) -> None:
    """Make a net's `logits` or `mean` serve these parts: as it is, or with a copy of its layer for
    each of several."""
    if len(parts) == 1:
        names = [plain, "log_std"] if plain == "mean" else [plain]
        graph.rename({name: blob_of(parts[0], name) for name in names})
        return
    layer = graph.last_writer(plain)
    if layer.type != "InnerProduct" or any(spec.name for spec in layer.param):
        raise CaffePGError(
            f"{graph.where(layer.name)}: the parts {parts} each need a blob of their own; name "
            f"them, as in blobs {parts[0]}=NAME"
        )
    for part in parts:
        own = copy.deepcopy(layer)
        own.name = own.top[0] = blob_of(part, plain)
        graph.add(own, graph.places[layer.name])
