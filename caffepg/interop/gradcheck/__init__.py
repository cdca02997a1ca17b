"""`caffepg gradcheck` compares Caffe's gradients for a user's net with independent references."""

from __future__ import annotations

import contextlib
import importlib.util
from typing import Any, Dict, Iterator, Mapping, NamedTuple, Sequence, Tuple

import numpy as np
from gymnasium import spaces

from caffepg.agent.agent import Agent
from caffepg.backend.params import Params
from caffepg.backend.prototxt import recurrent
from caffepg.config import sources
from caffepg.config.settings import AgentSettings
from caffepg.data.rollout import Rollout
from caffepg.distributions.greedy import Atoms
from caffepg.envs.make import EnvFactory
from caffepg.errors import log, quiet
from caffepg.interop.gradcheck import losses
from caffepg.interop.gradcheck.references import REFERENCES, FiniteDifferences
from caffepg.interop.portable.operators import UnsupportedLayer
from caffepg.nn import net_file
from caffepg.report.formatting import aligned

_SLOTS, _STEPS = 4, 8
# A sample on a kink, such as a ReLU's, spoils one attempt, whereas a fault spoils every attempt.
_ATTEMPTS = 3
_PATHS = {"tuned": True, "stock": False}  # the option `fast` for each path through Caffe


class Cell(NamedTuple):
    """The result for one layer, one reference and one path."""

    difference: float  # the largest over the losses; NaN counts as larger than any number
    loss: str  # the loss with that difference
    is_wrong: bool


Key = Tuple[str, str, str]  # the layer, the reference and the path
Table = Dict[Key, Cell]


def check(
    env: str, options: Mapping[str, Any], references: Sequence[str] = ()
) -> tuple[Table, list[str]]:
    """Return the table of differences, and the names of the losses that were checked.

    Without `references`, the installed frameworks are the references. Finite differences take their
    place if no framework is installed, or if the frameworks cannot run the net.
    """
    if not references:
        installed = [name for name in ("torch", "jax") if importlib.util.find_spec(name)]
        try:
            return check(env, options, installed or [FiniteDifferences.name])
        except UnsupportedLayer as error:
            log.warning("%s, so this net is checked with finite differences", error)
            return check(env, options, [FiniteDifferences.name])

    table: Table = {}
    names: dict[str, None] = {}
    for outputs in _outputs_of(env, options):
        for key, cell in _best_attempts(env, options, outputs, references):
            names[cell.loss] = None
            if (
                key not in table
                or np.isnan(cell.difference)
                or cell.difference > table[key].difference
            ):
                table[key] = cell
    return table, list(names)


def _outputs_of(env: str, options: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Return each value of an agent's `outputs` that the net supports on this env."""
    settings = sources.resolve(AgentSettings, {}, None, options)
    with contextlib.closing(EnvFactory.of(env, vars(settings)).make(env)) as instance:
        is_discrete = isinstance(instance.action_space, spaces.Discrete)
    files = filter(None, (settings.net, settings.critic_net))
    with quiet():
        graphs = [net_file.read(name, settings.blobs, [], {}) for name in files]
    blobs = {blob for graph in graphs for blob in graph.blobs}
    is_recurrent = recurrent.has_recurrence(graphs[0])

    found: list[tuple[Any, ...]] = [("policy", "value")] * ("value" in blobs)
    if "q" in blobs and (is_discrete or "action" in blobs) and not is_recurrent:
        found.append(("policy", "q"))
    has_atoms = "atom_logits" in blobs and is_discrete
    if not found and ("logits" in blobs or not has_atoms):
        found.append(("policy",))
    return found + [(Atoms(np.linspace(-1, 1, 51)),)] * has_atoms


def _best_attempts(
    env: str, options: Mapping[str, Any], outputs: tuple[Any, ...], references: Sequence[str]
) -> Iterator[tuple[Key, Cell]]:
    """Try new seeds until the gradients agree, and return the best result for each key and loss."""
    best: dict[tuple[Key, str], Cell] = {}
    for seed in range(_ATTEMPTS):
        for key, cell in _attempt(env, {**options, "seed": seed}, outputs, references):
            if (key, cell.loss) not in best or cell.difference < best[key, cell.loss].difference:
                best[key, cell.loss] = cell
        if not any(cell.is_wrong for cell in best.values()):
            break
    return ((key, cell) for (key, _), cell in best.items())


def _attempt(
    env: str, options: Mapping[str, Any], outputs: tuple[Any, ...], references: Sequence[str]
) -> Iterator[tuple[Key, Cell]]:
    """Compare the gradients of every loss on one random rollout, and yield each result."""
    rng = np.random.default_rng(options["seed"])
    options = {**options, "n_envs": _SLOTS, "batch_size": _SLOTS * _STEPS, "update": "accumulate"}
    with contextlib.ExitStack() as stack:
        agents = {}
        for path, fast in _PATHS.items():
            with quiet(options["seed"] > 0 or not fast):  # Only the first agent logs notices.
                agent = Agent(env, outputs=outputs, fast=fast, **options)
                agents[path] = stack.enter_context(agent)
        first = agents["tuned"]
        _perturb_params(first, rng)
        agents["stock"].policy.set_params(first.policy.params())

        rollout = first.collect(_STEPS)
        log_probs = first.log_probs(rollout)
        ratios = rng.choice([0.6, 0.95, 1.1, 1.5], log_probs.shape)  # on each side of PPO's clip
        advantages, targets = rng.normal(size=log_probs.shape), rng.normal(size=len(rollout))
        data = losses.Data(advantages, log_probs - np.log(ratios), targets)
        instances = [REFERENCES[name](first.policy, rollout, data) for name in references]

        for name, loss in _losses_for(outputs).items():
            ours = {path: _gradients(agent, rollout, loss, data) for path, agent in agents.items()}
            for reference in instances:
                for path, layer, difference in reference.differences(loss, ours):
                    is_wrong = not difference <= reference.tolerance
                    yield (layer, reference.name, path), Cell(difference, name, is_wrong)


def _perturb_params(agent: Agent, rng: np.random.Generator) -> None:
    """Add noise to the parameters. Initial biases and outputs are near zero, which hides faults."""
    graph, params = agent.policy.model.graph, agent.policy.params()
    statistics = [layer.name for layer in graph.layers if layer.type == "BatchNorm"]
    for name, array in params.items():
        if name.rpartition(".")[0] not in statistics:
            array += 0.3 * rng.normal(size=array.shape) / np.sqrt(np.prod(array.shape[1:]))
    agent.policy.set_params(params)


def _losses_for(outputs: tuple[Any, ...]) -> dict[str, losses.Loss]:
    if outputs[0] != "policy":
        return {"c51": losses.ATOMS_LOSS}
    return {**losses.POLICY_LOSSES, **dict.fromkeys(outputs[1:], losses.CRITIC_LOSS)}


def _gradients(agent: Agent, rollout: Rollout, loss: losses.Loss, data: losses.Data) -> Params:
    agent.clear_gradients()
    for batch in agent.batches(rollout):
        loss.backward(batch, losses.Data(*(column[batch.rows] for column in data)))
    return agent.gradients()


def report(table: Table, losses: list[str]) -> int:
    """Print the table and the conclusion, and return the exit status."""
    layers = list(dict.fromkeys(layer for layer, _, _ in table))
    columns = list(dict.fromkeys((reference, path) for _, reference, path in table))
    rows, wrong = [["layer", *(f"{reference}, {path}" for reference, path in columns), ""]], []
    for layer in layers:
        cells = [table.get((layer, *column)) for column in columns]
        failing = dict.fromkeys(cell.loss for cell in cells if cell and cell.is_wrong)
        numbers = [f"{cell.difference:.0e}" if cell else "-" for cell in cells]
        rows.append([layer, *numbers, f"DIFFERS in {', '.join(failing)}" if failing else ""])
        if failing:
            wrong.append(layer)
    limits = {name: f"{REFERENCES[name].tolerance:.0e} for {name}" for name, _ in columns}
    print(aligned(rows))
    print(f"Each number is the largest relative difference over the losses {', '.join(losses)}.")
    print(f"The limit is {', '.join(limits.values())}.")
    if wrong:
        print(f"The gradients differ. Look at the backward pass of {wrong[-1]!r}, and of the")
        print("layers without parameters that follow it.")
    else:
        print("The gradients agree.")
    return 1 if wrong else 0
