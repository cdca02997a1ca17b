"""`caffepg check`: a net as training would see it, and everything that training would refuse."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path

from caffepg.agent import blueprint, inputs, net_file
from caffepg.agent.model import has_action_input
from caffepg.algorithms.c51 import C51
from caffepg.backend import probe
from caffepg.backend.net import Net
from caffepg.backend.params import dead_layers
from caffepg.backend.prototxt import adapt, embeddings, heads, recurrent, time_major, validate
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.envs.make import EnvFactory
from caffepg.errors import CaffePGError
from caffepg.outputs import distributions
from caffepg.outputs.base import BLOBS
from caffepg.outputs.q import Q, QOfAction
from caffepg.outputs.value import Value
from caffepg.report.formatting import aligned

_OTHERS = ("value", "q", "atom_logits")  # the outputs beside a policy's


def check(settings: AgentSettings, name: str, env: str | None) -> None:
    """Of `settings`, only blobs, distribution and weights count."""
    problems = []
    if env:
        graph, present = _for_env(settings, name, env)
    else:
        graph = net_file.read(name, settings.blobs, list(settings.blobs), {})
        present = [output for output in BLOBS if output in graph.blobs]
        graph = _needed_part(graph, present)
    if not present:
        problems.append(
            f"{graph.origin} has none of the outputs {', '.join(BLOBS)}; "
            "name its own, as in --blobs logits=fc3"
        )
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
        embeddings.lookups(graph)  # refuses indices that could be anything
        graph = recurrent.with_state(graph) if present else graph
        found = probe.shapes(graph)
        _print_table(graph, found)
        if present:
            probe.check_behaviour(graph, {o: math.prod(found.blobs[o][1:]) for o in present})
            if not problems:
                params = Net.load(graph.bind(1), False).params
                if settings.weights:
                    blueprint.load_weights(graph, params, Path(settings.weights))
                problems += dead_layers(graph, params, present)
    except CaffePGError as error:
        if not any(str(error).split(": ")[0] == problem.split(": ")[0] for problem in problems):
            problems.append(str(error))
    _refuse(problems)
    print(f"outputs: {', '.join(present)}\nnothing to refuse")


def _refuse(problems: list[str]) -> None:
    if problems:
        raise CaffePGError("training would refuse this net:\n  " + "\n  ".join(problems))


def _needed_part(graph: Graph, blobs: list[str]) -> Graph:
    return adapt.needed_part(time_major.as_rows(graph, blobs), blobs) if blobs else graph


def _for_env(settings: AgentSettings, name: str, env: str) -> tuple[Graph, list[str]]:
    """The net with this env's shapes, and the outputs that it has."""
    with contextlib.closing(EnvFactory(env).make_vec_env(env, 1)) as vec_env:
        space, action_space = vec_env.observation_space, vec_env.action_space
    chosen = distributions.chosen(action_space, settings)
    actions = distributions.actions_for(action_space, False, chosen)
    policy = distributions.policy_for(actions, chosen)
    graph = net_file.read(name, settings.blobs, [*settings.blobs, *policy.sizes], policy.aliases)
    policy = policy.fitted(graph, settings)
    blobs = [blob for blob in (*policy.sizes, *_OTHERS) if blob in graph.blobs]
    has_a_policy = {*policy.sizes, "logits", "mean", "log_std"} & set(graph.blobs)
    if has_a_policy and not policy.sizes.keys() <= set(blobs):
        needed = list(policy.sizes)
        raise CaffePGError(f"{graph.origin}: {actions.space} needs the outputs {needed}")
    if not blobs:
        return graph, blobs

    graph = _needed_part(graph, blobs)
    graph, observations = inputs.bind(graph, space, actions, graph.batch)
    inputs.check_indices(graph, observations)
    q = QOfAction(actions) if has_action_input(graph, observations) else Q(actions)
    sizes = {**policy.sizes, **Value(actions).sizes, **q.sizes}
    sizes["atom_logits"] = C51.Settings.n_atoms * actions.width
    for blob in blobs:
        graph.resize(blob, sizes[blob])
    return graph, blobs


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
