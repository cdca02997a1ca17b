"""`caffepg check`: a net as training would see it, and everything that training would refuse."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path
from typing import Mapping

from caffepg import outputs
from caffepg.agent import blueprint
from caffepg.agent.model import has_action_input
from caffepg.algorithms.c51 import C51
from caffepg.backend import adapt, probe, validate
from caffepg.backend.graph import Graph
from caffepg.backend.net import Net
from caffepg.backend.params import dead_layers
from caffepg.envs.actions import for_space
from caffepg.envs.make import Recipe
from caffepg.errors import CaffePGError
from caffepg.outputs.q import Q, QOfAction
from caffepg.outputs.value import Value


def check(name: str, env: str | None, blobs: Mapping[str, str], caffemodel: str | None) -> None:
    graph = blueprint.renamed(name, blobs, list(blobs))
    present = [output for output in outputs.BLOBS if output in graph.blobs]
    problems = []
    if not present:
        problems.append(
            f"{graph.origin} has none of the outputs {', '.join(outputs.BLOBS)}; "
            "name its own, as in --blobs logits=fc3"
        )
    graph = adapt.needed_part(graph, present) if present else graph
    if env and present:
        graph, present = _for_env(graph, present, env)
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
        found = probe.shapes(graph)
        _print_table(graph, found)
        if present:
            probe.check_behaviour(graph, {o: math.prod(found.blobs[o][1:]) for o in present})
            if not problems:
                params = Net.load(graph.bind(1), False).params
                if caffemodel:
                    blueprint.load_weights(graph, params, Path(caffemodel))
                problems += dead_layers(graph, params, present)
    except CaffePGError as error:
        if not any(str(error).split(": ")[0] == problem.split(": ")[0] for problem in problems):
            problems.append(str(error))
    _refuse(problems)
    print(f"outputs: {', '.join(present)}\nnothing to refuse")


def _refuse(problems: list[str]) -> None:
    if problems:
        raise CaffePGError("training would refuse this net:\n  " + "\n  ".join(problems))


def _for_env(graph: Graph, blobs: list[str], env: str) -> tuple[Graph, list[str]]:
    with contextlib.closing(Recipe(env).pool(env, 1)) as pool:
        space, actions = pool.observation_space, for_space(pool.action_space)
    policy = outputs.policy_for(actions).sizes
    if not policy.keys() <= set(blobs) and {"logits", "mean", "log_std"} & set(blobs):
        raise CaffePGError(f"{graph.origin}: {actions.space} needs the outputs {list(policy)}")
    blobs = [blob for blob in blobs if blob in (*policy, "value", "q", "atom_logits")]
    graph, observations = blueprint.bind(graph.pruned(blobs), space, actions, graph.batch)
    q = QOfAction(actions) if has_action_input(graph, observations) else Q(actions)
    sizes = {**policy, **Value(actions).sizes, **q.sizes}
    sizes["atom_logits"] = C51.Settings.n_atoms * actions.width
    for blob in blobs:
        graph.resize(blob, sizes[blob])
    return graph, blobs


def _print_table(graph: Graph, found: probe.Shapes) -> None:
    rows, total = [("layer", "type", "top", "shape", "weights")], 0
    for layer in graph.layers:
        count = sum(map(math.prod, found.params.get(layer.name, [])))
        frozen = bool(layer.param) and not any(spec.lr_mult for spec in layer.param)
        shapes = "; ".join(" x ".join(map(str, found.blobs[top])) for top in layer.top)
        shown = f"{count:,}{' (frozen)' * frozen}" if count else ""
        rows.append((layer.name, layer.type, ", ".join(layer.top), shapes, shown))
        total += count
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
    print(f"{total:,} weights in all")
