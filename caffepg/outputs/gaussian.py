"""Box actions: a diagonal Gaussian. LOG_PROBS has one column, for the sample that it is given."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from caffepg.backend import heads
from caffepg.backend.builder import Builder
from caffepg.backend.graph import Graph
from caffepg.backend.net import Net
from caffepg.backend.params import Params
from caffepg.config.settings import AgentSettings
from caffepg.envs.actions import Continuous
from caffepg.envs.observations import Inputs
from caffepg.errors import CaffePGError
from caffepg.estimators.diagnostics import mean
from caffepg.outputs.base import PolicyOutput


class Gaussian(PolicyOutput):
    acts_on = ("mean", "log_std")
    deployed_blob = "mean"
    width = picks = 1

    def __init__(self, actions: Continuous) -> None:
        self.actions, self.sizes = actions, dict.fromkeys(self.acts_on, actions.width)

    def attach(self, graph: Graph, has_legal: bool) -> None:
        heads.gaussian(graph, self.actions.width)

    def initialize(self, graph: Graph, params: Params, settings: AgentSettings) -> None:
        if settings.log_std_init is not None:
            layer = [layer for layer in graph.layers if "log_std" in layer.top][-1]
            if layer.type != "Bias" or f"{layer.name}.0" not in params:
                raise CaffePGError(f"{graph.where(layer.name)}: log_std_init needs a Bias layer")
            params[f"{layer.name}.0"][...] = settings.log_std_init

    def head_inputs(self, actions: np.ndarray, legal: np.ndarray | None) -> Inputs:
        return {heads.SAMPLE: actions}

    def columns(self, actions: np.ndarray) -> np.ndarray:
        return np.zeros((len(actions), 1), np.intp)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...], epsilon: float) -> np.ndarray:
        return rng.standard_normal((*shape, self.actions.width), np.float32)

    def choose(
        self, blobs: Sequence[np.ndarray], legal: np.ndarray | None, noise: np.ndarray | None
    ) -> np.ndarray:
        centre, log_std = blobs
        return centre.copy() if noise is None else centre + np.exp(log_std) * noise

    def deploy(self, net: Builder, blob: str) -> None:
        """The mean, brought within the bounds as it is for the env."""
        low, high, shape = self.actions.low, self.actions.high, self.actions.space.shape
        if self.actions.squash:
            blob = net.affine(net.layer("TanH", blob), high / 2 - low / 2, high / 2 + low / 2)
        blob = net.clip(blob, low, high)
        if len(shape) > 1:
            net.reshape(blob, shape)

    def metrics(self, net: Net) -> dict[str, float]:
        return {"train/std": mean(np.exp(net.view("log_std")[0]))}
