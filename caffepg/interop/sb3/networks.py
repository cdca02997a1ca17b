"""Converts a model's critic and temperature to the networks that `start_from` copies.

An agent numbers its networks in the order in which it makes them. SAC, TD3 and DDPG make the critic
first, and SAC then makes the temperature.
"""

from __future__ import annotations

import math
from typing import Any

from caffepg.agent.model import Model
from caffepg.backend.params import Params
from caffepg.config.settings import AgentSettings
from caffepg.nn.critic import critic_graph
from caffepg.nn.network import Network, RunContext
from caffepg.nn.outputs import ACTION


def critic(settings: AgentSettings, actor: Model, params: list[Params]) -> Network:
    """Return the network that `Agent.critic` makes of the net, with each Q-function's `params`."""
    size = getattr(settings, "n_quantiles", 1)
    graph: Any = critic_graph(settings, actor.observations, actor.actions.width, len(params), size)[
        0
    ]
    shapes, run = {ACTION: (actor.actions.width,)}, RunContext(observations=actor.observations)
    network = Network(graph, outputs=["q"], shapes=shapes, batch_size=1, _run=run)
    for number, own in enumerate(params):
        network.set_params({f"q{number}/{name}": array for name, array in own.items()})
    network.number = 0
    return network


def temperature(model: Any) -> Network | None:
    """Return the network that holds SAC's log α, or None if the model has no α above 0."""
    if getattr(model, "log_ent_coef", None) is not None:
        log_alpha = model.log_ent_coef.item()
    elif hasattr(model, "ent_coef_tensor") and model.ent_coef_tensor.item() > 0:
        log_alpha = math.log(model.ent_coef_tensor.item())
    else:
        return None
    network = Network("scalar")
    network.set_params({name: 0 * array + log_alpha for name, array in network.params().items()})
    network.number = 1
    return network
