"""A diagonal Gaussian, for a Box action."""

from __future__ import annotations

import math
from typing import Any, Iterator, Mapping

import numpy as np

from caffepg.backend.params import Params
from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.distributions.base import Blobs, Distribution, Mask, Sampling
from caffepg.errors import CaffePGError
from caffepg.estimators.diagnostics import mean
from caffepg.spaces.actions import BoxActions, RescaledActions
from caffepg.spaces.observations import Inputs

_LOG_STD_LIMITS = (-20.0, 2.0)  # The head log_std_clip has the same.


class Gaussian(Distribution):
    """The head takes the action as an input, and its one column of terms is the log-density."""

    name = head = "gaussian"
    blob_names = ("mean", "log_std")
    is_continuous = True

    def __init__(self, actions: BoxActions, part: str = "") -> None:
        super().__init__(actions, part)
        self.mean, self.log_std = self.sample_blobs

    @staticmethod
    def actions_for(space: Any, squash: bool) -> BoxActions:
        return BoxActions(space, squash)

    def adapt(self, graph: Graph, settings: AgentSettings) -> Distribution:
        """Add a learned log_std to a net that has only a mean."""
        if self.mean in graph.blobs and self.log_std not in graph.blobs:
            heads.extend(graph, "log_std", f"{self.log_std}/", mean=self.mean, log_std=self.log_std)
        return self

    def add_head(self, graph: Graph, has_mask: bool) -> None:
        blobs = {"mean": self.mean, "log_std": self.log_std}
        if self.clips_log_std:
            blobs["log_std"] = "pg/clipped_log_std"
            heads.attach(graph, "log_std_clip", log_std=self.log_std, clipped=blobs["log_std"])
        heads.density(graph, self.head, self.actions.width, self.part, **blobs)

    def head_inputs(self, actions: np.ndarray, action_mask: Mask) -> Inputs:
        return {heads.of_part(heads.SAMPLE, self.part): actions}

    def initialize(self, graph: Graph, params: Params, settings: AgentSettings) -> None:
        if settings.log_std_init is not None:
            params[f"{self._bias(graph, 'log_std_init').name}.0"][...] = settings.log_std_init

    def _bias(self, graph: Graph, option: str) -> Any:
        """Return the layer whose parameter is log_std. `option` is the option that needs it."""
        layer = graph.last_writer(self.log_std)
        if layer.type != "Bias" or len(layer.bottom) > 1:
            raise CaffePGError(f"{graph.where(layer.name)}: {option} needs a Bias layer")
        return layer

    def metrics(self, outputs: Mapping[str, np.ndarray]) -> dict[str, float]:
        return {"train/std": mean(np.exp(self._clipped(outputs[self.log_std])))}

    def _clipped(self, log_std: Any) -> Any:
        return log_std.clip(*_LOG_STD_LIMITS) if self.clips_log_std else log_std

    def kl(self, ours: Inputs, theirs: Inputs, action_mask: Mask) -> tuple[np.ndarray, Inputs]:
        precision = np.exp(-2 * theirs[self.log_std])
        shift, log_ratio = (ours[name] - theirs[name] for name in (self.mean, self.log_std))
        excess = np.expm1(2 * log_ratio)  # This is the ratio of the variances, less 1.
        kl = (excess + precision * shift * shift) / 2 - log_ratio
        return kl.sum(axis=1), {self.mean: precision * shift, self.log_std: excess}

    def reference(
        self, xp: Any, floats: Any, outputs: Mapping[str, Any], actions: np.ndarray, mask: Mask
    ) -> tuple[Any, Any]:
        log_std = self._clipped(outputs[self.log_std])
        z = (floats(actions) - outputs[self.mean]) / xp.exp(log_std)
        log_z = log_std + math.log(2 * math.pi) / 2
        return (-(z**2) / 2 - log_z).sum(1), (log_z + 0.5).sum(1)

    def noise(self, sampling: Sampling) -> Iterator[Any]:
        draw = sampling.rng.standard_normal
        return sampling.in_blocks(self.actions.width, lambda shape: draw(shape, np.float32))

    def sample(self, blobs: Blobs, action_mask: Mask, noise: Any) -> np.ndarray:
        centre, log_std = blobs
        if noise is None:
            return centre.copy()
        if self.clips_log_std:
            log_std = np.minimum(np.maximum(log_std, _LOG_STD_LIMITS[0]), _LOG_STD_LIMITS[1])
        std = np.exp(log_std.astype(float))  # CPUs agree on an exp in float64.
        return centre + std.astype(np.float32) * noise

    def deploy(self, net: Builder, blobs: Mapping[str, str]) -> str:
        return deploy_bounded(net, blobs[self.mean], self.actions, keeps_shape=not self.part)

    def exported(self, blobs: Blobs) -> np.ndarray:
        return self.actions.decode(blobs[0]).reshape(blobs[0].shape)


def deploy_bounded(net: Builder, blob: str, actions: BoxActions, keeps_shape: bool) -> str:
    """Append the layers that bring a raw action within its bounds, as is done for the env."""
    low, high, shape = actions.low, actions.high, actions.space.shape
    if actions.squash:
        blob = net.affine(net.layer("TanH", blob), high / 2 - low / 2, high / 2 + low / 2)
    elif isinstance(actions, RescaledActions):
        blob = net.affine(blob, actions.radius, actions.centre)
    blob = net.clip(blob, low, high)
    return net.reshape(blob, shape) if len(shape) > 1 and keeps_shape else blob
