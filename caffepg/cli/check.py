"""Implements `caffepg check`, which shows a net's layers and all that training would refuse.

Building an agent stops at the first problem and knows which outputs it needs. This command goes on
to collect further problems, and checks whichever outputs the net has.
"""

from __future__ import annotations

import contextlib
import math
from pathlib import Path

from gymnasium import spaces

from caffepg import distributions
from caffepg.algorithms.c51 import C51
from caffepg.backend import probe
from caffepg.backend.net import Net
from caffepg.backend.prototxt import adapt, embeddings, heads, recurrent, validate
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.distributions.deterministic import Deterministic
from caffepg.envs.make import EnvFactory
from caffepg.errors import CaffePGError
from caffepg.nn import architecture, env_net, initialization, net_file
from caffepg.nn.outputs import ACTION, CRITICS, known_blobs
from caffepg.report.formatting import aligned


def check(settings: AgentSettings, name: str, env: str | None) -> None:
    """Print a table of a net's layers, and raise CaffePGError with the problems that it has.

    Only the options `blobs`, `distribution` and `weights` are read from `settings`.
    """
    problems = []
    if env:
        graph, present = _for_env(settings, name, env)
    else:
        graph = net_file.read(name, settings.blobs, list(settings.blobs), {})
        present = [output for output in known_blobs() if output in graph.blobs]
        graph = _needed_part(graph, present)
    if not present:
        problems.append(
            f"{graph.origin} has none of the outputs {', '.join(known_blobs())}; "
            "name its own, as in --blobs logits=fc3"
        )
    if present == ["q"] and recurrent.has_recurrence(graph):
        problems.append(f"{graph.origin} is recurrent, and a net that learns `q` cannot be")
    problems += validate.problems(graph)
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
        graph = recurrent.with_state(graph) if present else graph
        found = probe.shapes(graph)
        _print_table(graph, found)
        if present:
            env_net.check_behaviour(graph, present)
            if not problems:
                params = Net.load(graph.bind(1), False).params
                if settings.weights:
                    initialization.load_weights(graph, params, Path(settings.weights))
                problems += initialization.learning_problems(graph, params, present)
    except CaffePGError as error:
        if not any(str(error).split(": ")[0] == problem.split(": ")[0] for problem in problems):
            problems.append(str(error))
    _refuse(problems)
    print(f"outputs: {', '.join(present)}\nnothing to refuse")


def _refuse(problems: list[str]) -> None:
    if problems:
        raise CaffePGError("training would refuse this net:\n  " + "\n  ".join(problems))


def _needed_part(graph: Graph, blobs: list[str]) -> Graph:
    return adapt.needed_part(recurrent.as_rows(graph, blobs), blobs) if blobs else graph


def _for_env(settings: AgentSettings, name: str, env: str) -> tuple[Graph, list[str]]:
    """Return the net with the env's shapes, and the names of the outputs that the net has."""
    with contextlib.closing(EnvFactory(env).make_vec_env(env, 1)) as vec_env:
        space, action_space = vec_env.observation_space, vec_env.action_space
    policy = distributions.for_space(action_space, distributions.chosen(action_space, settings))
    actions, aliases = policy.actions, net_file.aliases(policy)
    graph = net_file.read(name, settings.blobs, [*settings.blobs, *policy.sizes], aliases)
    if policy.name == "gaussian" and not settings.distribution and _is_like_td3(graph):
        policy = Deterministic(policy)
    policy = policy.adapt(graph, settings)
    blobs = [blob for blob in (*policy.sizes, *CRITICS, "atom_logits") if blob in graph.blobs]
    has_a_policy = {*policy.sizes, "logits", "mean", "log_std"} & set(graph.blobs)
    if has_a_policy and not policy.sizes.keys() <= set(blobs):
        raise CaffePGError(f"{graph.origin}: {actions.space} needs the outputs {[*policy.sizes]}")
    if not blobs:
        return graph, blobs

    graph = _needed_part(graph, blobs)
    is_mlp = net_file.is_shipped(name) and name not in architecture.CNNS
    has_cnn = is_mlp and architecture.needs_trunks(space, name)
    if has_cnn:
        graph = architecture.with_trunks(graph, space, None)
    graph, observations = env_net.bind_inputs(graph, space, actions, graph.batch, has_cnn)
    env_net.check_indices(graph, observations)
    takes_action = ACTION in graph.pruned(["q"]).inputs.keys() - observations.shapes.keys()
    if blobs == ["q"] and not (takes_action or isinstance(action_space, spaces.Discrete)):
        raise CaffePGError(
            f"{graph.origin}: for {action_space}, `q` needs an input {ACTION!r}. Name the net's "
            "own, as in --blobs action=control"
        )
    sizes = {**policy.sizes, "value": 1, "q": 1 if takes_action else actions.width}
    sizes["atom_logits"] = C51.Settings.n_atoms * actions.width
    for blob in blobs:
        graph.resize(blob, sizes[blob])
    return graph, blobs


def _is_like_td3(graph: Graph) -> bool:
    """Return whether the net has a critic of the action, and a `mean` without a `log_std`."""
    outputs = {"mean", "log_std", "value"}.intersection(graph.blobs)
    return outputs == {"mean"} and ACTION in graph.pruned(["q"]).inputs


def _print_table(graph: Graph, found: probe.Shapes) -> None:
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
