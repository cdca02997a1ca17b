"""Makes the further networks of a run, for `Agent.network` and `Agent.critic`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Mapping

import numpy as np

from caffepg import files, limits
from caffepg.agent.model import Model
from caffepg.agent.warm_start import WarmStart
from caffepg.backend.params import Params, load_caffemodel, of_layer, stored_blobs
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.convert import is_own_file
from caffepg.config.settings import AgentSettings
from caffepg.errors import log
from caffepg.nn import initialization, net_file
from caffepg.nn.critic import critic_graph
from caffepg.nn.network import Network, RunContext
from caffepg.nn.outputs import ACTION

Initializer = Callable[[Network, np.random.Generator], bool]  # It tells if it loads weights.


class NetworkFactory:
    """Numbers a run's networks in the order in which they are made.

    A network's number decides its seed, and which network of an earlier run it starts from.

    Attributes:
        count: The number of networks so far.
        has_new_critic: Whether `critic` has made a network that starts from no trained one.
        critic_graphs: The layers of each network that `critic` has made.
    """

    def __init__(
        self, settings: AgentSettings, run: RunContext, warm_start: WarmStart | None
    ) -> None:
        self._settings = settings
        self._run = run
        self._warm_start = warm_start
        self.count = 0
        self.has_new_critic = False
        self._is_trained = False  # whether the latest network has been given trained parameters
        self.critic_graphs: list[Graph] = []

    def network(
        self, prototxt: Any, options: Mapping[str, Any], initialize: Initializer | None = None
    ) -> Network:
        """Make the next network. `initialize` may replace the work of its fillers."""
        settings = self._settings
        seed = int(np.random.SeedSequence([settings.seed, 4, self.count]).generate_state(1)[0])
        defaults: dict[str, Any] = {"seed": seed, "fast": settings.fast}
        if not is_own_file("solver", options.get("solver")):
            defaults["learning_rate"] = settings.learning_rate
        network = Network(prototxt, **{**defaults, **options}, _run=self._run)
        network.number = self.count
        self.count += 1
        self._is_trained = bool(initialize and initialize(network, np.random.default_rng(seed)))
        if self._warm_start:
            self._is_trained |= self._warm_start.copy_into_network(network, initialize is not None)
        return network

    def critic(self, actor: Model, count: int, size: int, batch_size: int) -> Network:
        """Make a network of `count` Q-functions of `size` outputs, for the spaces of `actor`."""
        settings = self._settings
        width = actor.actions.width
        graph, is_shipped = critic_graph(settings, actor.observations, width, count, size)

        def initialize(network: Network, rng: np.random.Generator) -> bool:
            params = network.parameters.arrays
            outputs = [f"q{number}/q" for number in range(count)] if count > 1 else ["q"]
            if settings.ortho_init:
                gains = dict.fromkeys(outputs, 1.0)
                initialization.make_orthogonal(network.graph, params, gains, rng)
            elif is_shipped:
                initialization.fill_as_pytorch(network.graph, params, rng)
            is_loaded = settings.weights and _load_into_each(Path(settings.weights), network, count)
            net_file.refuse(initialization.learning_problems(network.graph, params, outputs))
            return bool(is_loaded)

        options = {
            "outputs": ["q"],
            "shapes": {ACTION: width, "q": count * size},
            "batch_size": batch_size,
            "solver": settings.solver,
            "learning_rate": getattr(settings, "critic_learning_rate", None)
            or settings.learning_rate,
            "max_grad_norm": settings.max_grad_norm,
        }
        network = self.network(graph, options, initialize)
        self.has_new_critic |= not self._is_trained
        self.critic_graphs.append(network.graph.pruned(["q"]))
        return network


def _load_into_each(weights: Path, critic: Network, count: int) -> bool:
    """Give each Q-function the layers that a caffemodel has for it, and tell if there were any."""
    is_loaded = False
    data = files.read_bytes(weights, limits.MODEL_BYTES)
    stored = stored_blobs(data, str(weights))
    for prefix in (f"q{number}/" for number in range(count)):
        graph = critic.graph.emptied()
        params: Params = {}
        for layer in critic.graph.copy().layers:
            name = layer.name[len(prefix) :]
            if layer.name.startswith(prefix) and name in stored:
                blobs = of_layer(critic.parameters.arrays, layer.name)
                params.update({f"{name}.{index}": blob for index, blob in enumerate(blobs)})
                layer.name = name
                graph.add(layer)
        if params:
            matched, _ = load_caffemodel(graph, params, data, str(weights))
            log.info("%s: loaded the critic's %s", weights, ", ".join(matched))
            is_loaded = True
    return is_loaded
