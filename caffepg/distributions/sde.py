"""State-dependent noise for a Box action, as in Stable-Baselines3 (Raffin et al., 2021).

Each step's action is Gaussian. But the noise is a linear function of the net's last features, and
each slot keeps that function for many steps, so that it explores smoothly.
"""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np

from caffepg import tracing
from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.distributions.base import Blobs, Distribution, Mask, Sampling, blob_of
from caffepg.distributions.gaussian import Gaussian
from caffepg.errors import CaffePGError
from caffepg.spaces.actions import BoxActions


class _HeldNoise:
    """Standard normal numbers that are drawn at their first use.

    Their shape depends on the number of features, which only a forward pass shows.
    """

    _recording_key = "noise"  # One recording serves all instances.

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._values: np.ndarray | None = None

    def of_shape(self, shape: tuple[int, ...]) -> np.ndarray:
        if self._values is None:
            self._values = self._rng.standard_normal(shape, np.float32)
        return self._values


class StateDependent(Gaussian):
    name = "sde"

    def __init__(self, actions: BoxActions, part: str = "") -> None:
        super().__init__(actions, part)
        self._scope = blob_of(part, "sde/")
        self.sample_blobs = (self.mean, f"{self._scope}scales")

    def adapt(self, graph: Graph, settings: AgentSettings) -> Distribution:
        """Replace the net's log_std with one that depends on the features."""
        is_adapted = self.sample_blobs[1] in graph.blobs  # A run saves its net in this form.
        if self.mean not in graph.blobs or is_adapted:
            return self
        graph.rename({self.log_std: f"{self._scope}replaced"})
        last = graph.producer(self.mean)
        if last.type != "InnerProduct":
            raise CaffePGError(
                f"{graph.where(last.name)}: sde takes its features from the InnerProduct layer "
                f"that makes {self.mean!r}, and this is a {last.type}"
            )
        blobs = {"features": last.bottom[0], "log_std": self.log_std}
        layers = heads.extend(graph, "sde", self._scope, **blobs)
        layers["rows"].tile_param.tiles = self.actions.width
        return self

    def _bias(self, graph: Graph, option: str) -> Any:
        return graph.last_writer(f"{self._scope}log_stds")

    def noise(self, sampling: Sampling) -> Iterator[Any]:
        """Yield the noise for each step, which is the same object for as long as it is held."""
        for step in sampling.each_step():
            clock = sampling.clock + step
            if step == 0 or (sampling.hold > 0 and clock % sampling.hold == 0):
                rng = sampling.rng
                if sampling.stream:
                    rng = np.random.default_rng([*sampling.stream, clock // sampling.hold])
                held = _HeldNoise(rng)
            yield held

    def sample(self, blobs: Blobs, action_mask: Mask, noise: Any) -> np.ndarray:
        centre, scales = blobs
        if noise is None:
            return centre.copy()
        terms = scales * tracing.call(_HeldNoise.of_shape, noise, scales.shape)
        return centre + terms.reshape(*centre.shape, scales.shape[1] // centre.shape[1]).sum(2)
