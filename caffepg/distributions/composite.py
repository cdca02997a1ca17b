"""A Dict or Tuple action, whose parts are independent of each other given the state."""

from __future__ import annotations

import copy
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.distributions.base import Blobs, Distribution, Mask, Sampling, blob_of
from caffepg.distributions.bernoulli import Bernoulli
from caffepg.distributions.categorical import Categorical
from caffepg.errors import CaffePGError
from caffepg.estimators.diagnostics import mean
from caffepg.spaces.composite import CompositeActions, spans
from caffepg.spaces.observations import Inputs


class Composite(Distribution):
    """The parts' terms stand side by side, and an action selects from those of each part."""

    def __init__(self, actions: CompositeActions, leaves: Sequence[Distribution]) -> None:
        self.actions, self.leaves, self.parts = actions, leaves, list(actions.parts)
        self.sizes = {blob: size for leaf in leaves for blob, size in leaf.sizes.items()}
        self.sample_blobs = tuple(blob for leaf in leaves for blob in leaf.sample_blobs)
        self.export_blobs = tuple(blob for leaf in leaves for blob in leaf.export_blobs)
        self.width = sum(leaf.width for leaf in leaves)
        self.picks = sum(leaf.picks for leaf in leaves)
        self.part_of_pick = np.repeat(np.arange(len(leaves)), [leaf.picks for leaf in leaves])
        self._columns = spans([leaf.width for leaf in leaves])
        self._blobs = spans([len(leaf.sample_blobs) for leaf in leaves])

    def _by_part(self, actions: np.ndarray, action_mask: Mask) -> Iterator[tuple[Any, Any, Mask]]:
        return zip(self.leaves, self.actions.split(actions), self.actions.split_masks(action_mask))

    def adapt(self, graph: Graph, settings: AgentSettings) -> Distribution:
        leaves = [_as_written(leaf, graph, settings) for leaf in self.leaves]
        lacking: dict[tuple[str, ...], list[str]] = {}
        for leaf in sorted(leaves, key=lambda leaf: leaf.is_continuous):
            if leaf.export_blobs[0] not in graph.blobs and leaf.blob_names[0] in graph.blobs:
                lacking.setdefault(leaf.blob_names, []).append(leaf.part)
        for blob_names, parts in lacking.items():
            _give_blobs_to_parts(graph, blob_names, parts)
        return Composite(self.actions, [leaf.adapt(graph, settings) for leaf in leaves])

    def add_head(self, graph: Graph, has_mask: bool) -> None:
        for leaf in self.leaves:
            leaf.add_head(graph, has_mask)
        sum_type = "Eltwise" if self.parts[1:] else "Power"  # Eltwise needs two bottoms.
        for kind, blob in (("Concat", heads.LOG_PROBS), (sum_type, heads.ENTROPY)):
            graph.append(kind, [heads.of_part(blob, part) for part in self.parts], [blob])

    def head_inputs(self, actions: np.ndarray, action_mask: Mask) -> Inputs:
        by_part = [leaf.head_inputs(*own) for leaf, *own in self._by_part(actions, action_mask)]
        return {name: array for inputs in by_part for name, array in inputs.items()}

    def columns(self, actions: np.ndarray) -> np.ndarray:
        by_part = zip(self.leaves, self.actions.split(actions), self._columns)
        return np.hstack([leaf.columns(own) + span.start for leaf, own, span in by_part])

    def metrics(self, outputs: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Return the mean of each metric over the parts that have it."""
        by_part = [leaf.metrics(outputs) for leaf in self.leaves]
        names = dict.fromkeys(name for own in by_part for name in own)
        return {x: mean(np.array([own[x] for own in by_part if x in own])) for x in names}

    def kl(self, ours: Inputs, theirs: Inputs, action_mask: Mask) -> tuple[np.ndarray, Inputs]:
        by_part = zip(self.leaves, self.actions.split_masks(action_mask))
        terms, gradients = zip(*(leaf.kl(ours, theirs, mask) for leaf, mask in by_part))
        return np.sum(terms, axis=0), {name: x for own in gradients for name, x in own.items()}

    def reference(
        self, xp: Any, floats: Any, outputs: Mapping[str, Any], actions: np.ndarray, mask: Mask
    ) -> tuple[Any, Any]:
        by_part = self._by_part(actions, mask)
        log_probs, entropies = zip(*(x.reference(xp, floats, outputs, *own) for x, *own in by_part))
        return sum(log_probs), sum(entropies)

    def noise(self, sampling: Sampling) -> Iterator[Any]:
        return zip(*(leaf.noise(sampling) for leaf in self.leaves))

    def sample(self, blobs: Blobs, action_mask: Mask, noise: Any) -> np.ndarray:
        noises = noise or [None] * len(self.leaves)
        by_part = zip(self.leaves, self._blobs, self.actions.split_masks(action_mask), noises)
        return self.actions.joined([leaf.sample(blobs[span], *own) for leaf, span, *own in by_part])

    def deploy(self, net: Builder, blobs: Mapping[str, str]) -> str:
        return net.joined([leaf.deploy(net, blobs) for leaf in self.leaves], axis=1)

    def exported(self, blobs: Blobs) -> np.ndarray:
        return np.hstack([x.exported(blobs[span]) for x, span in zip(self.leaves, self._blobs)])


def _as_written(leaf: Distribution, graph: Graph, settings: AgentSettings) -> Distribution:
    """Make a part Bernoulli if its blob has one logit for each bit, and no option objects."""
    if type(leaf) is not Categorical or leaf.logits not in graph.blobs:
        return leaf
    given = settings.distribution
    is_given = leaf.part in given if isinstance(given, dict) else given == leaf.name
    if is_given or not Bernoulli.is_meant(leaf, graph):
        return leaf
    return Bernoulli(leaf.actions, leaf.part)


def _give_blobs_to_parts(graph: Graph, blob_names: Sequence[str], parts: list[str]) -> None:
    """Make a net's plain `logits` or `mean` serve these parts.

    For one part the blobs are renamed. For several, each part gets a copy of the last layer.
    """
    if len(parts) == 1:
        graph.rename({name: blob_of(parts[0], name) for name in blob_names})
        return
    layer = graph.last_writer(blob_names[0])
    if layer.type != "InnerProduct" or any(spec.name for spec in layer.param):
        raise CaffePGError(
            f"{graph.where(layer.name)}: the parts {parts} each need a blob of their own; name "
            f"them, as in blobs {parts[0]}=NAME"
        )
    for part in parts:
        own = copy.deepcopy(layer)
        own.name = own.top[0] = blob_of(part, blob_names[0])
        graph.add(own, graph.places[layer.name])
