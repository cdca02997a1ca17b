"""Implements `caffepg check`, which shows a net's layers and what training would refuse.

With an env, the command sets a run up exactly as `train` does, and stops before the first step.
Without an env, it makes those of the same checks that need no spaces, and lists all that fail.
"""

from __future__ import annotations

import contextlib
import math
from pathlib import Path
from typing import Any, Mapping

from caffepg import algorithms, comm
from caffepg.backend import probe
from caffepg.backend.net import Net
from caffepg.backend.prototxt import adapt, embeddings, heads, recurrent, validate
from caffepg.backend.prototxt.graph import Graph
from caffepg.config import convert
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError, quiet
from caffepg.nn import env_net, initialization, net_file
from caffepg.nn.outputs import ACTION, CRITICS, known_blobs
from caffepg.report.formatting import aligned
from caffepg.training import opening


def with_env(
    name: str, env: str, algorithm: str | None, given: Mapping[str, Any], config: Any, preset: bool
) -> None:
    """Set a run up with the net `name`, and print the layers of all its nets."""
    suited, role = _suited_algorithm(name, given)
    kind = algorithms.find(algorithm or suited)
    if role in given:
        raise CaffePGError(f"check has {name} as the option {role}, so leave that flag out")
    request = opening.new_run(kind, env, {**given, role: name}, config, preset)
    with contextlib.ExitStack() as stack:
        try:
            agent = opening.open_run(request, comm.Comm(), stack).agent
        except CaffePGError as error:
            cause = f"training with {algorithms.name_of(kind)} would refuse this:\n  {error}"
            raise CaffePGError(cause) from None
        batch_size = _file_of(name, given).batch
        for graph in [agent.model.graph, *agent.critic_graphs()]:
            _print_table(graph.bind(batch_size))
    outputs = [*agent.model.outputs.blobs, *["q"] * len(agent.critic_graphs())]
    print(f"outputs: {', '.join(outputs)}\n{algorithms.name_of(kind)} can train this net")


def _file_of(name: str, given: Mapping[str, Any]) -> Graph:
    blobs = convert.converted(AgentSettings, {"blobs": given.get("blobs", {})})["blobs"]
    with quiet():  # The run reads the file again.
        return net_file.read(name, blobs, [], {})


def _suited_algorithm(name: str, given: Mapping[str, Any]) -> tuple[str, str]:
    """Return a shipped algorithm that learns the outputs of a net, and the net's option there."""
    graph = _file_of(name, given)
    found = set(graph.blobs).intersection(known_blobs())
    takes_action = "q" in found and ACTION in graph.pruned(["q"]).inputs
    if "atom_logits" in found:
        return "c51", "net"
    if found == {"q"}:
        return ("qac", "critic_net") if takes_action else ("dqn", "net")
    if found == {"value"} and len(graph.pruned(["value"]).layers) == len(graph.layers):
        return "ppo", "critic_net"
    if takes_action and "mean" in found and "value" not in found and "distribution" not in given:
        return "sac" if "log_std" in found else "td3", "net"
    if found.isdisjoint(CRITICS) and "critic_net" not in given:
        return "reinforce", "net"
    return "qac" if "q" in found and "value" not in found else "ppo", "net"


def check(settings: AgentSettings, name: str) -> None:
    """Print a net's layers as its file has them, and raise CaffePGError with its problems."""
    graph = net_file.read(name, settings.blobs, list(settings.blobs), {})
    present = [output for output in known_blobs() if output in graph.blobs]
    if not present:
        with contextlib.suppress(CaffePGError):  # The table helps to find the output's name.
            _print_table(graph.bind(graph.batch, {}))
        _refuse(
            [
                f"{graph.origin} has none of the outputs {', '.join(known_blobs())}; "
                "name its own, as in --blobs logits=fc3"
            ]
        )
    graph = adapt.needed_part(recurrent.as_rows(graph, present), present)
    problems = list(validate.problems(graph))
    if present == ["q"] and recurrent.has_recurrence(graph):
        problems.append(
            f"{graph.origin} is recurrent, and a net that learns `q` cannot be recurrent"
        )
    shapeless = [name for name, shape in graph.inputs.items() if not shape]
    if shapeless:
        _refuse(problems)
        raise CaffePGError(
            f"{graph.origin} does not give the shape of {shapeless[0]!r}, which training takes "
            "from the env. Pass --env to check the rest"
        )
    try:
        adapt.check_channels(graph)
        graph = graph.bind(graph.batch, {})
        embeddings.lookups(graph)  # This refuses an Embed layer whose indices have no known range.
        graph = recurrent.with_state(graph)
        _print_table(graph)
        env_net.check_behaviour(graph, present)
        if not (problems or settings.ortho_init or settings.pytorch_init or settings.start_from):
            params = Net.load(graph.bind(1), False).params
            if settings.weights:
                initialization.load_weights(graph, params, Path(settings.weights))
            problems += initialization.learning_problems(graph, params, present)
    except CaffePGError as error:
        if not any(str(error).split(": ")[0] == problem.split(": ")[0] for problem in problems):
            problems.append(str(error))
    _refuse(problems)
    print(
        f"outputs: {', '.join(present)}\nfound no problem; add --env for the other checks that "
        "training makes"
    )


def _refuse(problems: list[str]) -> None:
    if problems:
        raise CaffePGError("training would refuse this net:\n  " + "\n  ".join(problems))


def _print_table(graph: Graph) -> None:
    found = probe.shapes(graph)
    rows, total = [("layer", "type", "top", "shape", "weights")], 0
    for layer in graph.layers:
        if layer.name.startswith(heads.SCOPE):
            continue
        count = sum(map(math.prod, found.params.get(layer.name, [])))
        frozen = bool(layer.param) and not any(spec.lr_mult for spec in layer.param)
        shapes = "; ".join(" x ".join(map(str, found.blobs[top])) for top in layer.top)
        shown = f"{count:,}{' (frozen)' * frozen}" if count else ""
        rows.append((layer.name, layer.type, ", ".join(layer.top), shapes, shown))
        total += count
    print(aligned(rows))
    print(f"{total:,} weights in all")
