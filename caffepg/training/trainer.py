"""A run in memory: one update at a time, and all the state that a checkpoint has to hold."""

from __future__ import annotations

import collections
import math
import time
from typing import Any, Mapping

import numpy as np

from caffepg import algorithms
from caffepg.agent.collector import Collector
from caffepg.agent.evaluation import play
from caffepg.agent.learner import Learner
from caffepg.agent.model import Model
from caffepg.backend import solver_spec
from caffepg.comm import Comm
from caffepg.envs.pools import Pool
from caffepg.errors import log
from caffepg.estimators.diagnostics import mean
from caffepg.options import passed_multiple, scheduled
from caffepg.runs import checkpoints
from caffepg.runs.directory import BEST
from caffepg.settings import Settings


class Trainer:
    def __init__(
        self,
        algorithm: str,
        settings: Settings,
        model: Model,
        solver: tuple[str, str],
        pool: Pool,
        eval_pool: Pool | None,
        own_slots: range,
        comm: Comm,
    ) -> None:
        """`solver` is a solver file's text and its name. Call `begin` or `restore` next."""
        self.settings, self.model, self.comm, self._eval_pool = settings, model, comm, eval_pool
        acting, self._rng = (np.random.default_rng([settings.seed, n, comm.rank]) for n in (1, 2))
        rate = settings.learning_rate
        first_rate = None if rate is None else scheduled(rate, 1)
        param = solver_spec.parse(*solver, first_rate, settings.max_grad_norm)
        self.collector = Collector(model, pool, own_slots, settings, comm, acting)
        masked = any(comm.gather(self.collector.masked))
        self.learner = Learner(model, param, settings, masked, comm, self._rng)
        self.algorithm = algorithms.named(algorithm)(settings, model, self.learner, self._rng)
        gaussian = "log_std" in model.distribution.outputs
        self._log_std = self.learner.solver.net.view("log_std")[0] if gaussian else None

        self.steps = self.updates = self.episodes = 0
        self.seconds = 0.0
        self.best_score: float | None = None
        self.improved = False  # whether the latest update found a new best model
        self._best_files: dict[str, bytes] = {}
        self._recent: collections.deque[tuple[float, int]] = collections.deque(maxlen=100)
        self._recent_means: dict[str, float] = {}
        self._clock: float | None = None

    def begin(self) -> None:
        self.collector.centre_normalizer()
        self.algorithm.begin()

    @property
    def reached_target(self) -> bool:
        target = self.settings.target_score
        return target is not None and self.best_score is not None and self.best_score >= target

    @property
    def finished(self) -> bool:
        return self.steps >= self.settings.steps or self.reached_target

    def update(self) -> dict[str, float]:
        """Collect one rollout, learn from it, and return the metrics."""
        s, began = self.settings, self._clock or time.perf_counter()
        remaining = max(1 - self.steps / s.steps, 0.0)
        factor = self.learner.rate_factor = remaining if isinstance(s.learning_rate, str) else 1.0

        rollout, ended = self.collector.collect(self.algorithm.exploration(remaining))
        learnt = self.algorithm.update(rollout, remaining)
        self.learner.check_finite()
        if self._log_std is not None:
            learnt["train/std"] = mean(np.exp(self._log_std))

        before = self.steps
        counts, episodes, figures = zip(*self.comm.gather((len(rollout), ended, learnt)))
        if len(figures) > 1:
            learnt = {key: sum(f[key] for f in figures) / len(figures) for key in learnt}
        self.steps += sum(counts)
        self.updates += 1
        self._note([episode for part in episodes for episode in part])
        self.improved = False
        every = s.evaluates_every()
        if every and (passed_multiple(every, before, self.steps) or self.steps >= s.steps):
            learnt["eval/mean_reward"] = self._evaluate()

        self._clock = time.perf_counter()
        self.seconds += self._clock - began
        return {
            "time/total_timesteps": self.steps,
            "time/iterations": self.updates,
            "time/episodes": self.episodes,
            "time/time_elapsed": round(self.seconds, 4),
            "time/fps": int(self.steps / self.seconds),
            **self._recent_means,
            "train/learning_rate": self.learner.solver.rate(factor),
            **{key: value for key, value in learnt.items() if not math.isnan(value)},
        }

    def _note(self, episodes: list[tuple[float, int]]) -> None:
        if episodes:
            self.episodes += len(episodes)
            self._recent.extend(episodes)
            means = [sum(column) / len(column) for column in zip(*self._recent)]
            self._recent_means = dict(zip(("rollout/ep_rew_mean", "rollout/ep_len_mean"), means))

    def _evaluate(self) -> float:
        """Always from the same start states, so that scores can be compared."""
        score, s = 0.0, self.settings
        if self._eval_pool:
            score = mean(play(self.model, self._eval_pool, s.n_eval_episodes, s.seed + 10**6))
        score = self.comm.gather(score)[0]
        self.improved = self.best_score is None or score > self.best_score
        if self.improved:
            self.best_score, self._best_files = score, self.model.to_files()
        return score

    def to_files(self) -> dict[str, bytes]:
        """A checkpoint's files, on rank 0. Every rank must call this."""
        own = {"rng": self._rng.bit_generator.state, "collector": self.collector.state()}
        ranks = self.comm.gather(own)
        if self.comm.rank:
            return {}
        state = {
            "steps": self.steps,
            "updates": self.updates,
            "episodes": self.episodes,
            "seconds": self.seconds,
            "recent_episodes": list(self._recent),
            "best_score": self.best_score,
            "algorithm": self.algorithm.state(),
            "ranks": ranks,
        }
        return {
            **self.model.to_files(),
            **{BEST + name: data for name, data in self._best_files.items()},
            **checkpoints.pack(state),
            "solver.prototxt": solver_spec.text(self.learner.solver.param).encode(),
            "solver.solverstate": self.learner.solver.state(),
        }

    def restore(self, checkpoint: checkpoints.Checkpoint) -> None:
        state = checkpoints.unpack(checkpoint.files)
        self._note([(total, length) for total, length in state["recent_episodes"]])
        self.steps, self.updates = state["steps"], state["updates"]
        self.episodes, self.seconds = state["episodes"], state["seconds"]
        self.best_score, self._best_files = state["best_score"], checkpoint.under(BEST)
        self.algorithm.restore(state["algorithm"])
        self.learner.solver.restore(checkpoint.files["solver.solverstate"], str(checkpoint.path))

        ranks: list[Mapping[str, Any]] = state["ranks"]
        if len(ranks) == self.comm.size:
            self._rng.bit_generator.state = ranks[self.comm.rank]["rng"]
            self.collector.restore(ranks[self.comm.rank]["collector"])
        else:
            if self.comm.rank == 0:
                log.warning(
                    "the run was saved by %d process(es), and %d resume it, so its unfinished "
                    "episodes start again",
                    *(len(ranks), self.comm.size),
                )
            self.collector.restart([rank["collector"] for rank in ranks])
