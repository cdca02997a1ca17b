"""Box actions with state-dependent noise, as Stable-Baselines3 has it (Raffin et al., 2021).

Each step is Gaussian. But the noise is a linear function of the net's last features, and each slot
keeps that function for many steps, so that it explores in one direction and does not dither.
"""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import numpy as np

from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError
from caffepg.outputs.base import Distribution, blob_of
from caffepg.outputs.gaussian import Gaussian
from caffepg.outputs.sampling import Sampling
from caffepg.spaces.actions import BoxActions


class StateDependent(Gaussian):
    distribution = "sde"

    def __init__(self, actions: BoxActions, part: str = "") -> None:
        super().__init__(actions, part)
        self._scope = blob_of(part, "sde/")
        self.acts_on = (self.mean, f"{self._scope}scales")

    def fitted(self, graph: Graph, settings: AgentSettings) -> Distribution:
        """With a log_std that follows the features, in place of any that the net has."""
        if self.mean not in graph.blobs or self.acts_on[1] in graph.blobs:  # a run's net has it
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
        for step in sampling.each_step():
            if step == 0 or (sampling.hold > 0 and step % sampling.hold == 0):
                held = _Held(sampling.rng)
            yield held

    def choose(
        self, blobs: Sequence[np.ndarray], action_mask: np.ndarray | None, noise: Any
    ) -> np.ndarray:
        centre, scales = blobs
        if noise is None:
            return centre.copy()
        terms = scales * noise.like(scales)
        return centre + terms.reshape(*centre.shape, scales.shape[1] // centre.shape[1]).sum(2)


class _Held:
    """Standard normal numbers, drawn when the net first shows how many features it has."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._numbers: np.ndarray | None = None

    def like(self, scales: np.ndarray) -> np.ndarray:
        if self._numbers is None:
            self._numbers = self._rng.standard_normal(scales.shape, np.float32)
        return self._numbers
