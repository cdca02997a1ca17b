"""`caffepg check`: a net as training would see it, and everything that training would refuse."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path
from typing import Mapping

from caffepg.agent import blueprint
from caffepg.agent.model import has_action_input
from caffepg.algorithms import c51
from caffepg.backend import probe, validate, weights
from caffepg.backend.graph import Graph
from caffepg.backend.net import Net
from caffepg.envs.actions import Choices, for_space
from caffepg.envs.make import Recipe
from caffepg.errors import CaffePGError


def check(name: str, env: str | None, blobs: Mapping[str, str], caffemodel: str | None) -> None:
    graph = blueprint.renamed(name, blobs, list(blobs))
    outputs = [output for output in blueprint.OUTPUTS if output in graph.blobs]
    problems = []
    if not outputs:
        problems.append(
            f"{graph.origin} has none of the outputs {', '.join(blueprint.OUTPUTS)}; "
            "name its own, as in --blobs logits=fc3"
        )
    graph = graph.pruned(outputs) if outputs else graph
    if env and outputs:
        graph, outputs = _for_env(graph, outputs, env)
    problems += validate.problems(graph)
    try:
        for input_name, shape in graph.inputs.items():
            if not shape:
                raise CaffePGError(f"the input {input_name!r} has no shape; take it from an --env")
        graph = graph.bind(graph.batch, {})
        found = probe.shapes(graph)
        _print_table(graph, found)
        if outputs:
            params = Net.load(graph.bind(1), False).params if not problems else None
            probe.check_behaviour(graph, {o: math.prod(found.blobs[o][1:]) for o in outputs})
            if params is not None:
                if caffemodel:
                    blueprint.load_weights(graph, params, Path(caffemodel))
                problems += weights.dead_layers(graph, params, outputs)
    except CaffePGError as error:
        if not any(str(error).split(": ")[0] == problem.split(": ")[0] for problem in problems):
            problems.append(str(error))
    if problems:
        raise CaffePGError("training would refuse this net:\n  " + "\n  ".join(problems))
    print(f"outputs: {', '.join(outputs)}\nnothing to refuse")


def _for_env(graph: Graph, outputs: list[str], env: str) -> tuple[Graph, list[str]]:
    with contextlib.closing(Recipe(env).pool(env, 1)) as pool:
        space, actions = pool.observation_space, for_space(pool.action_space)
    policy = ["logits"] if isinstance(actions, Choices) else ["mean", "log_std"]
    if not set(policy) <= set(outputs) and {"logits", "mean", "log_std"} & set(outputs):
        raise CaffePGError(f"{graph.origin}: {actions.space} needs the outputs {policy}")
    outputs = [o for o in outputs if o in (*policy, "value", "q", "atom_logits")]
    graph, observations = blueprint.bind(graph.pruned(outputs), space, actions, graph.batch)
    takes_action = has_action_input(graph, observations)
    sizes = {name: blueprint.critic_size(name, actions, takes_action) for name in ("value", "q")}
    sizes.update(dict.fromkeys(policy, actions.width))
    sizes["atom_logits"] = c51.Settings.n_atoms * actions.width
    for output in outputs:
        graph.resize(output, sizes[output])
    return graph, outputs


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
