"""`caffepg gradcheck` compares Caffe's gradients for a user's net with independent references."""

from __future__ import annotations

import contextlib
import importlib.util
from typing import Any, Dict, Iterator, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

from caffepg.agent.agent import Agent
from caffepg.agent.policy import Policy
from caffepg.backend.params import Params
from caffepg.backend.prototxt import adapt, heads
from caffepg.backend.prototxt.graph import Graph
from caffepg.data.rollout import Rollout
from caffepg.errors import CaffePGError, log, quiet
from caffepg.interop.gradcheck import cases
from caffepg.interop.gradcheck.losses import Data
from caffepg.interop.gradcheck.references import OFFSETS, REFERENCES, FiniteDifferences
from caffepg.interop.portable.operators import UnsupportedLayer
from caffepg.nn.network import Network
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
    with _left_out_layers() as left_out:
        results = [
            x for case in cases.find(env, options) for x in _best_attempts(env, case, references)
        ]
    for key, cell in results:
        names[cell.loss] = None
        if key not in table or np.isnan(cell.difference) or cell.difference > table[key].difference:
            table[key] = cell
    checked = {layer.rpartition("/")[2] for layer, _, _ in table} | {x for x, _, _ in table}
    if unchecked := [name for name in left_out if name not in checked]:
        log.info("no gradient of these layers is shown: %s", ", ".join(unchecked))
    if not table:
        raise CaffePGError(
            "nothing was checked: finite differences skip the layers in front of a "
            "`propagate_down: false`, and this net has no others that learn. Use --with torch"
        )
    return table, list(names)


@contextlib.contextmanager
def _left_out_layers() -> Iterator[dict[str, None]]:
    """Collect the layers that an agent leaves out, in place of its notice. Another may use them."""
    names: dict[str, None] = {}

    def is_other_notice(record: Any) -> bool:
        if record.msg == adapt.LEFT_OUT:
            names.update(dict.fromkeys(record.args[-1].split(", ")))
        return record.msg != adapt.LEFT_OUT

    log.addFilter(is_other_notice)
    try:
        yield names
    finally:
        log.removeFilter(is_other_notice)


def _best_attempts(
    env: str, case: cases.Case, references: Sequence[str]
) -> Iterator[tuple[Key, Cell]]:
    """Try new seeds until the gradients agree, and return the best result for each key and loss.

    A kink cannot explain NaN, so a NaN from any seed is final.
    """
    best: dict[tuple[Key, str], Cell] = {}
    for seed in range(_ATTEMPTS):
        for key, cell in _attempt(env, case, seed, references):
            earlier = best.setdefault((key, cell.loss), cell)
            if np.isnan(cell.difference) or cell.difference < earlier.difference:
                best[key, cell.loss] = cell
        if not any(cell.is_wrong for cell in best.values()):
            break
    return ((key, cell) for (key, _), cell in best.items())


def _attempt(
    env: str, case: cases.Case, seed: int, references: Sequence[str]
) -> Iterator[tuple[Key, Cell]]:
    """Compare the gradients of every loss on one random rollout, and yield each result."""
    rng = np.random.default_rng(seed)
    sizes = {"n_envs": _SLOTS, "batch_size": _SLOTS * _STEPS, "update": "accumulate"}
    with contextlib.ExitStack() as stack:
        nets = {}
        for path, fast in _PATHS.items():
            with quiet(seed > 0 or not fast):  # Only the first agent logs notices.
                nets[path] = stack.enter_context(case.build(env, seed=seed, fast=fast, **sizes))
        (agent, critic), (stock_agent, stock_critic) = nets["tuned"], nets["stock"]
        _perturb_params([agent.policy, stock_agent.policy], agent.policy.model.graph, rng)
        if critic and stock_critic:
            _perturb_params([critic, stock_critic], critic.graph, rng)

        rollout = agent.collect(_STEPS)
        data = _random_data(agent, rollout, rng)
        instances = [REFERENCES[name](agent.policy, critic, rollout, data) for name in references]
        for name, loss in case.losses.items():
            ours = {path: _gradients(*pair, rollout, loss, data) for path, pair in nets.items()}
            for reference in instances:
                for path, layer, difference in reference.differences(loss, ours):
                    is_wrong = not difference <= reference.tolerance
                    yield (layer, reference.name, path), Cell(difference, name, is_wrong)


def _perturb_params(
    copies: Sequence[Policy | Network], graph: Graph, rng: np.random.Generator
) -> None:
    """Give all copies of a net the first copy's parameters, with noise.

    Initial biases and outputs are near zero, which would hide faults.
    """
    params = copies[0].params()
    statistics = [layer.name for layer in graph.layers if layer.type == "BatchNorm"]
    for name, array in params.items():
        if name.rpartition(".")[0] not in statistics:
            array += 0.3 * rng.normal(size=array.shape) / np.sqrt(np.prod(array.shape[1:]))
    for net in copies:
        net.set_params(params)


def _random_data(agent: Agent, rollout: Rollout, rng: np.random.Generator) -> Data:
    has_log_probs = agent.policy.model.distribution.terms == heads.LOG_PROBS
    log_probs = agent.log_probs(rollout) if has_log_probs else np.zeros(len(rollout))
    ratios = rng.choice([0.6, 0.95, 1.1, 1.5], log_probs.shape)  # on each side of PPO's clip
    advantages, targets = rng.normal(size=log_probs.shape), rng.normal(size=len(rollout))
    noise = rng.normal(size=rollout.raw_actions.shape)
    return Data(advantages, log_probs - np.log(ratios), targets, noise)


def _gradients(
    agent: Agent, critic: Network | None, rollout: Rollout, loss: Any, data: Data
) -> Params:
    """Return Caffe's gradients for the net that learns from `loss`."""
    agent.clear_gradients()
    if critic is None:
        for batch in agent.batches(rollout):
            loss.backward(batch, Data(*(column[batch.rows] for column in data)))
        return agent.gradients()
    critic.clear_gradients()
    (batch,) = agent.batches(rollout)  # A batch of all rows has them in their order.
    of_action = loss.backward(batch, critic, data)
    return critic.gradients() if of_action is None else {**agent.gradients(), OFFSETS: of_action}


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
