"""Independent von Mises distributions, for a Box of angles.

Each angle has log π = κ cos(a − μ) − log(2π I₀(κ)). The net has a Gaussian's blobs: μ is `mean`,
and the concentration κ is exp(−2 `log_std`).
"""

from __future__ import annotations

import math
from typing import Any, Iterator, Mapping

import numpy as np

from caffepg.backend.params import Params
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.distributions.base import Blobs, Distribution, Mask, Sampling
from caffepg.distributions.gaussian import Gaussian
from caffepg.errors import CaffePGError
from caffepg.estimators.diagnostics import mean
from caffepg.spaces.actions import TURN, TURNS_PER_RADIAN, AngleActions
from caffepg.spaces.observations import Inputs

_NODES = (np.arange(32) + 0.5) / 32


class VonMises(Gaussian):
    name = head = "von_mises"

    @staticmethod
    def actions_for(space: Any, squash: bool) -> AngleActions:
        return AngleActions(space)

    def adapt(self, graph: Graph, settings: AgentSettings) -> Distribution:
        """Also freeze log_std, if the option `concentration` sets it."""
        super().adapt(graph, settings)
        if settings.concentration is not None and self.mean in graph.blobs:
            if len(settings.concentration) not in (1, 2):
                raise CaffePGError("concentration takes one value, or a first and a last")
            bias = self._bias(graph, "concentration")
            del bias.param[:]
            bias.param.add(lr_mult=0, decay_mult=0)
        return self

    def scheduled(self, graph: Graph, settings: AgentSettings, remaining: float) -> Params:
        if settings.concentration is None:
            return {}
        first, last = settings.concentration[0], settings.concentration[-1]
        log_std = -math.log(last + remaining * (first - last)) / 2
        return {f"{self._bias(graph, 'concentration').name}.0": np.array(log_std)}

    def metrics(self, outputs: Mapping[str, np.ndarray]) -> dict[str, float]:
        return {"train/concentration": mean(np.exp(-2 * outputs[self.log_std][:1]))}

    def kl(self, ours: Inputs, theirs: Inputs, action_mask: Mask) -> tuple[np.ndarray, Inputs]:
        """With u = 1 − cos(a − μ), log π is −κ u − log Z, so the KL follows from means of u."""
        k, their_k = (np.exp(-2 * x[self.log_std]) for x in (ours, theirs))
        (log_z, mean_u, variance), their_log_z = _moments(k), _moments(their_k)[0]
        shift = ours[self.mean] - theirs[self.mean]
        their_mean_u = 2 * np.sin(shift / 2) ** 2 + mean_u * np.cos(shift)
        kl = their_k * their_mean_u + their_log_z - k * mean_u - log_z
        d_mean = their_k * (1 - mean_u) * np.sin(shift)
        d_log_std = -2 * k * variance * (k - their_k * np.cos(shift))
        return kl.sum(axis=1), {self.mean: d_mean, self.log_std: d_log_std}

    def reference(
        self, xp: Any, floats: Any, outputs: Mapping[str, Any], actions: np.ndarray, mask: Mask
    ) -> tuple[Any, Any]:
        """Compute the integrals as sums over points on the circle."""
        concentration, step = xp.exp(-2 * outputs[self.log_std]), 2 * math.pi / 512
        on_circle = concentration[..., None] * floats(np.cos(step * np.arange(512)) - 1)
        log_z = xp.log(xp.exp(on_circle).sum(2) * step)
        log_density = on_circle - log_z[..., None]
        entropies = -(xp.exp(log_density) * log_density).sum(2) * step
        cosines = xp.cos(floats(actions) - outputs[self.mean])
        return (concentration * (cosines - 1) - log_z).sum(1), entropies.sum(1)

    def noise(self, sampling: Sampling) -> Iterator[Any]:
        """Yield the generator itself. Samples come by rejection, so none can be drawn ahead."""
        return (sampling.rng for _ in sampling.each_step())

    def sample(self, blobs: Blobs, action_mask: Mask, noise: Any) -> np.ndarray:
        centre, log_std = blobs
        if noise is None:
            return centre.copy()
        return centre + noise.vonmises(0, np.exp(-2 * log_std)).astype(np.float32)

    def deploy(self, net: Builder, blobs: Mapping[str, str]) -> str:
        angle = blobs[self.mean]
        turns = net.affine(angle, TURNS_PER_RADIAN, -self.actions.centre * TURNS_PER_RADIAN)
        difference = {"coeff": [1, -float(TURN)]}
        wrapped = net.layer("Eltwise", angle, net.rounded(turns), eltwise_param=difference)
        return super().deploy(net, {self.mean: wrapped})


def _moments(k: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return log ∫ exp(−k u) dθ, and the mean and the variance of u = 1 − cos θ.

    This is the midpoint rule of the layer `VonMises` in backend/layers.py.
    """
    reach = np.minimum(12 / np.sqrt(k), np.pi)
    u = 2 * np.sin(reach[..., None] * _NODES / 2) ** 2
    density = np.exp(-k[..., None] * u)
    mass, first, second = ((density * u**power).mean(-1) for power in range(3))
    return np.log(2 * reach * mass), first / mass, second / mass - (first / mass) ** 2
