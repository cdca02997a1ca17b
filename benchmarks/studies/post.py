"""Measure the post's claims. Each study writes raw results, a table and a figure into docs/.

scripts/run python -m benchmarks.studies [slots] [updates] [select] [variance]
"""

from __future__ import annotations

import multiprocessing
import time
from statistics import median
from typing import Any, Iterator
from unittest import mock

import gymnasium as gym
import numpy as np

import caffepg
from benchmarks import report
from caffepg.algorithms.reinforce import REINFORCE
from caffepg.algorithms.rloo import RLOO
from caffepg.interop.compare import intervals
from caffepg.interop.compare.peer_options import unscaled
from caffepg.interop.compare.recorder import peak_mb
from caffepg.report import plots
from caffepg.training.opening import in_memory

SEEDS = range(10)
UNSCALED = unscaled({})  # The post feeds the env's own numbers to the net.
ENV = "CartPole-v1"
LEARNING_RATES = {"sgd": 0.01, "adam": 7e-4}  # for one batch of the study of updates


def _publish(name: str, raw: Any, header: list[str], rows: list[Any], drawing: Any) -> None:
    report.store("studies", name, raw)
    report.table(name, header, rows)
    for axes in drawing.axes:
        axes.spines[["top", "right"]].set_visible(False)
    plots.save(drawing, report.RESULTS / f"{name}.png")


def _with_errors(groups: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    centre, low, high = np.transpose([intervals.interval(values) for values in groups])
    return centre, np.array([centre - low, high - centre]).clip(0)


def _acting_speed(trajectories: int, seed: int, fast: bool) -> float:
    """Return the steps per second of a batch-20 net whose first slots hold trajectories."""
    with caffepg.Agent(ENV, outputs=("policy",), seed=seed, fast=fast, **UNSCALED) as agent:
        net, outputs = agent.policy.model.network.make_net(["logits"], 20)
        envs, rng = [gym.make(ENV) for _ in range(trajectories)], np.random.default_rng(seed)
        obs, logits = np.zeros((20, 4), np.float32), outputs["logits"]
        obs[:trajectories] = [env.reset(seed=seed + slot)[0] for slot, env in enumerate(envs)]
        began = time.perf_counter()
        for noise in rng.gumbel(size=(4000 // trajectories, trajectories, 2)):
            net.forward({"obs": obs})
            for slot, action in enumerate((logits[:trajectories] + noise).argmax(1).tolist()):
                seen, _, terminated, truncated, _ = envs[slot].step(action)
                obs[slot] = envs[slot].reset()[0] if terminated or truncated else seen
        return 4000 / (time.perf_counter() - began)


def slots() -> None:
    ways = [(fast, count) for fast in (False, True) for count in (1, 20)]
    speeds = np.transpose([[_acting_speed(n, seed, fast) for fast, n in ways] for seed in SEEDS])
    rows = [
        [name, intervals.shown(one), intervals.shown(full), intervals.shown(full / one)]
        for name, (one, full) in zip(("stock", "tuned"), speeds.reshape(2, 2, -1))
    ]
    drawing = plots.figure(7, 2)
    axes, (centre, errors) = drawing.add_subplot(), _with_errors(list(speeds))
    labels = [f"{'tuned' if fast else 'stock'}, {count} of 20 slots" for fast, count in ways]
    axes.barh(labels, centre, xerr=errors, color=["C1", "C0"] * 2)
    axes.set(xlabel="env steps per second while acting", ylim=(3.6, -0.6))
    header = ["layers", "1 trajectory", "20 trajectories", "ratio"]
    _publish("slots", dict(zip(labels, speeds.round().tolist())), header, rows, drawing)


def _update_run(solver: str, update: str, n_batches: int, seed: int) -> tuple[float, float]:
    """Return the mean drift of a log-probability before its batch, and the mean return."""
    # One accumulated step takes the place of `n_batches` sequential steps.
    rate = LEARNING_RATES[solver] * (n_batches if update == "accumulate" else 1)
    options = {"n_envs": 20, "n_steps": n_batches, "batch_size": 20, "update": update, "seed": seed}
    options.update(solver=solver, learning_rate=rate, steps=40_000, max_grad_norm=None)
    with in_memory("a2c", ENV, normalize_obs=True, normalize_reward=True, **options) as trainer:
        agent, batches, drifts, returns = trainer.agent, trainer.agent.batches, [], []

        def watched(rollout: Any) -> Iterator[Any]:
            before = agent.log_probs(rollout)
            for batch in batches(rollout):
                drifts.append(np.abs(batch.log_probs - before[batch.rows]).mean())
                yield batch

        vars(agent)["batches"] = watched
        while not trainer.finished:
            returns.append(trainer.update().get("rollout/ep_rew_mean"))
    return float(np.mean(drifts)), float(returns[-1] or 0)


def updates() -> None:
    counts, raw, rows, drawing = [2, 8, 32], {}, [], plots.figure(8, 2.8)
    panels = drawing.subplots(1, 2)
    for color, solver in enumerate(LEARNING_RATES):
        for update, line in (("sequential", "-"), ("accumulate", ":")):
            runs = np.array([[_update_run(solver, update, n, s) for s in SEEDS] for n in counts])
            label = f"{solver}, {update}"
            raw[label] = {"drift": runs[..., 0].tolist(), "return": runs[..., 1].tolist()}
            style = {"marker": "o", "capsize": 3, "color": f"C{color}", "linestyle": line}
            for axes, groups in zip(panels, raw[label].values()):
                axes.errorbar(counts, *_with_errors(groups), label=label, **style)
        sequential, accumulated = (raw[f"{solver}, {way}"] for way in ("sequential", "accumulate"))
        columns = zip(counts, sequential["drift"], sequential["return"], accumulated["return"])
        rows += [[solver, n, *map(intervals.shown, seeds)] for n, *seeds in columns]
    for axes, label in zip(panels, ("mean drift of log π", "mean return after 40k steps")):
        axes.set(xscale="log", xlabel="batches of 20 in a rollout", ylabel=label)
        axes.set_xticks(counts, counts)
        axes.minorticks_off()
    panels[0].legend(frameon=False)
    header = ["solver", "batches", "drift, sequential", "return, sequential", "return, accumulate"]
    _publish("updates", raw, header, rows, drawing)


class _ManyActions(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (4,))

    def __init__(self, actions: int) -> None:
        self.action_space = gym.spaces.Discrete(actions)

    def reset(self, **_: Any) -> Any:
        return np.zeros(4, np.float32), {}


def _select_cost(actions: int, select: str) -> tuple[float, float]:
    """Return the milliseconds for an update of 64 rows, and the process's peak memory."""
    rng, times = np.random.default_rng(0), []
    options = {"select": select, "batch_size": 64, "ortho_init": False, "threads": 1}
    with caffepg.Agent(_ManyActions(actions), outputs=("policy",), **unscaled(options)) as agent:
        samples = agent.samples(rng.normal(size=(64, 4)), rng.integers(actions, size=64))
        for _ in range(max(5, 20_000 // (actions + 100))):
            began = time.perf_counter()
            for batch in agent.batches(samples):
                batch.backward(np.ones(64))
                agent.step()
            times.append(time.perf_counter() - began)
    return 1000 * median(times), peak_mb()


def select() -> None:
    counts, kinds = [2, 10, 100, 1_000, 10_000, 100_000], ("mask", "gather")
    jobs = [(count, kind) for count in counts for _ in range(3) for kind in kinds]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        costs = np.reshape(pool.starmap(_select_cost, jobs, 1), (len(counts), 3, 2, 2))
    middle, drawing = np.median(costs, axis=1), plots.figure(8, 2.8)
    for index, label in enumerate(("ms for one update", "peak memory, MB")):
        axes = drawing.add_subplot(1, 2, index + 1, xlabel="actions", ylabel=label, xscale="log")
        axes.plot(counts, middle[..., index], marker="o", label=kinds)
    drawing.axes[0].set_yscale("log")
    drawing.axes[0].legend(frameon=False)
    rows = [
        [f"{count:,}", *(f"{ms:.3g}" for ms in row[:, 0]), *(f"{mb:.0f}" for mb in row[:, 1])]
        for count, row in zip(counts, middle)
    ]
    header = ["actions", "mask, ms", "gather, ms", "mask, MB", "gather, MB"]
    _publish("select", dict(zip(counts, costs.round(3).tolist())), header, rows, drawing)


class _GAE(caffepg.Algorithm):
    """No shipped algorithm has GAE on whole episodes, divided by their number."""

    def update(self, agent: caffepg.Agent) -> None:
        rollout = agent.collect()
        advantages, _ = agent.advantages(rollout, gamma=0.99, lam=0.95)
        for batch in agent.batches(rollout):
            batch.backward(advantages[batch.rows], divisor=len(rollout.starts))


def _gradient(algorithm: caffepg.Algorithm, agent: caffepg.Agent, rollout: Any) -> np.ndarray:
    """Return what this algorithm's own update hands to the solver, for the policy's weights."""
    with mock.patch.multiple(agent, collect=mock.Mock(return_value=rollout), step=mock.Mock()):
        algorithm.update(agent)
    gradients = agent.gradients()
    agent.clear_gradients()
    of_policy = [name for name in gradients if name.startswith(("pi_", "logits"))]
    return np.concatenate([gradients[name].ravel() for name in of_policy]).astype(float)


def variance() -> None:
    estimators = {
        "whole return": REINFORCE(REINFORCE.Settings(returns="episode", baseline="none")),
        "reward-to-go": REINFORCE(REINFORCE.Settings(baseline="none")),
        "leave-one-out": RLOO(RLOO.Settings(gamma=0.99)),
        "reward-to-go minus V": REINFORCE(REINFORCE.Settings(baseline="value")),
        "GAE(0.95)": _GAE(caffepg.Settings()),
    }
    with in_memory("ppo", ENV, steps=6000, **UNSCALED) as teacher:
        while not teacher.finished:
            teacher.update()
    variances: dict[str, list[float]] = {}
    means: dict[str, Any] = {}
    for seed in SEEDS:
        gradients: dict[str, list[np.ndarray]] = {name: [] for name in estimators}
        with caffepg.Agent(
            ENV, seed=seed, n_envs=16, group_size=4, update="accumulate", **UNSCALED
        ) as agent:
            agent.policy.set_params(teacher.agent.policy.params())
            for _ in range(40):
                rollout = agent.collect()
                for name, algorithm in estimators.items():
                    gradients[name].append(_gradient(algorithm, agent, rollout))
        for name, found in gradients.items():
            variances.setdefault(name, []).append(float(np.var(found, axis=0, ddof=1).sum()))
            means[name] = means.get(name, 0) + np.mean(found, axis=0) / len(SEEDS)

    # A longer gradient has more variance, which a smaller learning rate would take away again.
    unbiased, relative, rows = means["reward-to-go minus V"], {}, []
    for name, mean in means.items():
        length = float(np.linalg.norm(mean))
        cosine = mean @ unbiased / length / np.linalg.norm(unbiased)
        relative[name] = [value / length**2 for value in variances[name]]
        rows.append([name, intervals.shown(relative[name]), f"{length:.0f}", f"{cosine:.2f}"])
    drawing = plots.figure(7, 2.2)
    axes, (centre, errors) = drawing.add_subplot(), _with_errors(list(relative.values()))
    axes.errorbar(centre, list(relative), xerr=errors, fmt="o", capsize=3)
    axes.set(xscale="log", xlabel="variance over the squared length of the mean", ylim=(4.6, -0.6))
    header = ["sample weights", "relative variance", "length of the mean", "cosine"]
    _publish("variance", {"total": variances, "relative": relative}, header, rows, drawing)


def main() -> None:
    report.run_parts(__doc__, [slots, updates, select, variance])


if __name__ == "__main__":
    main()
