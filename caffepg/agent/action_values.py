"""The Q-function of a policy whose critic is a network of its own, as in SAC."""

from __future__ import annotations

import functools
import re
from typing import Any, Mapping

import numpy as np

from caffepg import migrate
from caffepg.backend.params import Params
from caffepg.nn.network import Network
from caffepg.nn.network_spec import NetworkSpec
from caffepg.nn.outputs import ACTION
from caffepg.spaces.observations import Inputs

_PREFIX = re.compile(r"q\d+/")  # The layers of each Q-function have one of these.


class ActionValues:
    """Computes with a critic's current `params`, without Dropout and without disturbing its passes.

    Args:
        spec: The critic's `NetworkSpec.state()`.
        params: Its parameters.
    """

    def __init__(self, spec: Mapping[str, Any], params: Params) -> None:
        self._spec = spec
        self._params = params

    @classmethod
    def of(cls, network: Network) -> ActionValues | None:
        spec = network.spec.state()
        return cls(spec, network.parameters.arrays) if _is_critic(spec) else None

    @classmethod
    def in_state(cls, state: Any) -> ActionValues | None:
        """Find the first critic in the state of a checkpoint's rank."""
        critics = [x for x in migrate.tagged(state, "$network") if _is_critic(x["spec"])]
        numbered = [saved for saved in critics if saved["number"] is not None]
        first = min(numbered, key=lambda saved: saved["number"], default=None)
        return cls(first["spec"], first["params"]) if first else None

    def state(self) -> dict[str, Any]:
        return {"spec": self._spec, "params": {name: x.copy() for name, x in self._params.items()}}

    @functools.cached_property
    def _network(self) -> Network:
        spec = NetworkSpec.from_state(self._spec)
        for layer in spec.graph.layers:
            if layer.type == "Dropout":
                layer.dropout_param.dropout_ratio = 0
        return Network(spec)

    def __call__(self, inputs: Inputs, actions: np.ndarray) -> np.ndarray:
        """Return the lowest Q-function's value, which is the mean of its outputs."""
        self._network.set_params(self._params)
        outputs = self._network.forward({**inputs, ACTION: actions})["q"]
        count = len({found[0] for found in map(_PREFIX.match, self._params) if found})
        return outputs.reshape(len(outputs), count, outputs.shape[1] // count).mean(2).min(1)


def _is_critic(spec: Mapping[str, Any]) -> bool:
    """Return whether `Agent.critic` has made a network."""
    return list(spec["outputs"]) == ["q"] and 'name: "q0/' in spec["graph"]
