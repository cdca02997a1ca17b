"""Runs an algorithm one update at a time, and holds all the state that a checkpoint needs."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
import operator
import time
from typing import Any, Collection, Mapping, NamedTuple, Sequence

from caffepg.agent import state
from caffepg.agent.agent import Agent
from caffepg.agent.build import Setup
from caffepg.algorithms.base import Algorithm
from caffepg.config import options
from caffepg.config.effects import unmet_condition
from caffepg.config.settings import AgentSettings, Settings
from caffepg.envs import infos
from caffepg.errors import CaffePGError, log, optional_import
from caffepg.runs import checkpoints
from caffepg.runs.directory import BEST
from caffepg.runs.metrics import problem_with
from caffepg.training import evaluator
from caffepg.training.callback import Callback
from caffepg.training.callbacks import Callbacks, is_function

_FIXED = options.declared(AgentSettings).keys() - {"gamma"}  # An update may not change these.
_fixed_options = operator.itemgetter(*_FIXED)
EVAL_OBJECT = "needs_eval_env"  # A checkpoint has this empty file if `eval_env` was not an env id.
_NUMBERS = {float, int}
_SECONDS_TO_FINISH = 1  # A signal interrupts only an evaluation that takes longer than this.


class Objects(NamedTuple):
    """The arguments of a run that its config file cannot hold."""

    callbacks: Sequence[Callback] = ()
    eval_env: Any = None  # a function or an env


class _Interrupted(Exception):
    """Ends an evaluation because a signal has arrived."""


def passed_multiple(every: int, before: int, after: int) -> bool:
    """Return whether a multiple of `every` lies above `before` and not above `after`."""
    return before // every < after // every


class Trainer:
    """An algorithm with its agent, its evaluator and its callbacks. A trainer writes no files.

    Before the first update, call `begin` for a new run or `restore` for a resumed one, and then
    `start_callbacks`.

    Args:
        algorithm: The algorithm's class.
        setup: The settings and the envs.
        objects: The callbacks and the env for evaluation that the program has made itself.

    Attributes:
        first_settings: The settings with the agent's choices, before the algorithm adapts any.
        stack: Closes what the run has opened, when the run ends.
        updates: The number of updates so far.
        seconds: The training time so far.
        improved: Whether the latest update has found a new best model.
        may_start: Whether the callbacks' `on_start` has let the run go on.
    """

    def __init__(self, algorithm: type[Algorithm], setup: Setup, objects: Objects) -> None:
        settings = self.settings = setup.settings
        self.first_settings = copy.deepcopy(settings)
        self.comm = setup.comm
        self.stack = setup.stack
        self.algorithm = algorithm(settings)
        if getattr(self.algorithm, "settings", None) is not settings:
            name = algorithm.__name__
            raise CaffePGError(f"{name}.__init__ must call super().__init__(settings)")
        self._first_values = copy.deepcopy(options.values(settings))
        self._fixed_values = _fixed_options(self._first_values)
        self._objects = objects
        eval_env = settings.eval_env if objects.eval_env is None else objects.eval_env
        _check_settings(settings)
        evaluator.check_settings(settings, setup.env_source, eval_env)

        self.agent = Agent.for_run(setup, self.algorithm.outputs)
        self.first_settings = dataclasses.replace(self.first_settings, **self.agent.chosen)
        self.callbacks = Callbacks(self.agent, settings.callbacks, objects.callbacks)
        self.evaluator = evaluator.Evaluator(self.agent, settings, setup.env_source, eval_env)
        self.stack.callback(self.evaluator.close)
        is_wanted = settings.evaluates_every() or self.evaluator.is_another
        if is_wanted and settings.n_eval_episodes and self.comm.rank == 0:
            self.evaluator.open()  # An env that does not fit is refused before training.

        self.updates = 0
        self.seconds = 0.0
        self.improved = False
        self.may_start = True
        self._metric_names: set[str] = set()
        self._clock: float | None = None
        self._unrecorded: dict[str, float] = {}  # These are from the updates since the last row.

    def begin(self) -> None:
        if self.comm.rank == 0:
            self.agent.start_advice()
        self.algorithm.begin(self.agent)
        waits = hasattr(self.settings, "learning_starts")  # Kept transitions may have lowered it.
        if self.comm.rank == 0 and waits and unmet_condition(self.settings, "learning_starts"):
            log.warning(
                "this run ends before learning_starts, so it learns nothing unless it is extended"
            )

    def start_callbacks(self) -> None:
        self.may_start = all(self.comm.allgather(self.callbacks.on_start(), "start"))
        self.agent.renew_first_episodes()
        state.flatten([self.algorithm.state(), self.callbacks.state()])  # It may refuse them.

    def evaluate_start(self) -> None:
        """Let a model that was trained elsewhere compete for the best, if the run evaluates."""
        if self.settings.evaluates_every():
            score = self._evaluate(())["eval/mean_reward"]
            self.evaluator.best_score = None  # The start must not count as reaching a target.
            if self.comm.rank == 0:
                log.info("the policy starts with a mean return of %.6g", score)

    @property
    def steps(self) -> int:
        return self.agent.steps

    @property
    def reached_target(self) -> bool:
        target, best = self.settings.target_score, self.evaluator.best_score
        return target is not None and best is not None and best >= target

    @property
    def finished(self) -> bool:
        return self.steps >= self.settings.steps or self.reached_target

    def update(self, signals: Sequence[int] = ()) -> dict[str, float]:
        """Run one update of the algorithm and any evaluation that is due, and return the metrics.

        The result is empty if the settings give this update no row of metrics. A long evaluation is
        abandoned as soon as `signals` is not empty.
        """
        agent = self.agent
        before = agent.steps
        began = self._clock or time.perf_counter()
        agent.read_schedules()
        returned = self.algorithm.update(agent)
        own = _checked_metrics(returned, type(self.algorithm).__name__, self._metric_names)
        after = agent.steps
        if after == before:
            raise CaffePGError("an update must call agent.collect, or the run would never end")
        if _fixed_options(vars(self.settings)) != self._fixed_values:
            names = ", ".join(self._changed_options().keys() & _FIXED)
            raise CaffePGError(f"an update has changed {names}, which the agent reads only once")
        agent.model.parameters.check_finite()
        self.updates += 1
        self.improved = False
        self._unrecorded.update(own)
        every = self.settings.evaluates_every()
        is_last = after >= self.settings.steps
        evaluates = every and (passed_multiple(every, before, after) or is_last)
        if not (evaluates or is_last or self.settings.records_metrics(before, after)):
            agent.drop_loss_metrics()  # A resumed run would not have these.
            self._clock = time.perf_counter()
            self.seconds += self._clock - began
            return {}

        own = {**agent.take_loss_metrics(), **self._unrecorded}
        self._unrecorded = {}
        metrics = _mean_over_ranks(self.comm.allgather(own, "metrics"))
        if evaluates:
            metrics.update(self._evaluate(signals))
        self._clock = time.perf_counter()
        self.seconds += self._clock - began
        return {
            "time/total_timesteps": self.steps,
            "time/iterations": self.updates,
            "time/episodes": agent.episodes,
            "time/time_elapsed": round(self.seconds, 4),
            "time/fps": int(self.steps / self.seconds),
            **agent.rollout_metrics(),
            **metrics,
        }

    def objects_to_give_again(self) -> list[str]:
        """Return the arguments of `resume` that the run needs, and that its config cannot hold."""
        is_needed = {
            "callback": not all(map(is_function, self._objects.callbacks)),
            "eval_env": self._objects.eval_env is not None,
        }
        return [name for name in is_needed if is_needed[name]]

    def _changed_options(self) -> dict[str, Any]:
        """Return the options that the algorithm has adapted in place, which a checkpoint keeps."""
        now = options.values(self.settings)
        return {name: value for name, value in now.items() if value != self._first_values[name]}

    def _evaluate(self, signals: Sequence[int]) -> dict[str, float]:
        """Evaluate on rank 0, keep the model if it is the best, and return the metrics."""
        result, deadline = None, time.monotonic() + _SECONDS_TO_FINISH

        def check_signals() -> None:
            if signals and time.monotonic() > deadline:
                raise _Interrupted

        if self.comm.rank == 0:
            with contextlib.suppress(_Interrupted):
                result = self.evaluator.play(check_signals)
        result = self.comm.allgather(result, "score")[0]
        if result is None:
            return {}
        metrics, self.improved = self.evaluator.record(result)
        return metrics

    def to_files(self) -> dict[str, Any]:
        """Return a checkpoint's files on rank 0, and nothing elsewhere. Every rank must call it."""
        own = {
            **self.agent.rank_state(),
            "changed_options": state.flatten(self._changed_options()),
            "unrecorded": list(self._unrecorded.items()),
            "algorithm": state.flatten(self.algorithm.state()),
            "callbacks": state.flatten(self.callbacks.state()),
        }
        ranks = self.comm.gather(own, "state")
        if self.comm.rank:
            return {}
        shared = {
            **self.agent.shared_state(),
            "updates": self.updates,
            "seconds": self.seconds,
            **self.evaluator.state(),
        }
        return {
            **({} if self._objects.eval_env is None else {EVAL_OBJECT: b""}),
            **self.agent.checkpoint_files(),
            **{BEST + name: data for name, data in self.evaluator.best_files.items()},
            **checkpoints.pack({**shared, "ranks": ranks}),
        }

    def restore(
        self, checkpoint: checkpoints.Checkpoint, saved: Mapping[str, Any], without: Collection[str]
    ) -> None:
        """Restore the checkpoint that the agent was built with. `saved` is its state."""

        def begin_unless_restored() -> None:
            if type(self.algorithm).restore is Algorithm.restore:
                self.algorithm.begin(self.agent)

        self.updates = saved["updates"]
        self.seconds = saved["seconds"]
        self.evaluator.restore(saved, checkpoint.under(BEST))
        own = self.agent.restore(checkpoint, saved, begin_unless_restored)
        rebuild = self.agent.state_reader(saved["ranks"]).rebuild
        self._unrecorded = dict(own["unrecorded"])
        self.algorithm.restore(rebuild(own["algorithm"]))
        vars(self.settings).update(rebuild(own["changed_options"]))
        self.callbacks.restore(rebuild(own["callbacks"]), without)


def _check_settings(settings: Settings) -> None:
    """Refuse settings for logging that would fail once training has begun."""
    if settings.tensorboard:
        optional_import("tensorboardX", "tensorboard")
    for key in settings.info_keys:
        if key in ("ep_rew_mean", "ep_len_mean", "mean_reward"):
            raise CaffePGError(f"info_keys: caffepg has its own metric {key}")
        if cause := problem_with(f"rollout/{key}", 0.0):
            raise CaffePGError(f"info_keys: {cause}")


def _checked_metrics(metrics: Any, algorithm: str, known: set[str]) -> Any:
    """Check the metrics that `update` has returned. `known` gathers the names that have passed."""
    if metrics is None:
        return {}
    if not isinstance(metrics, (dict, Mapping)):
        raise CaffePGError(f"{algorithm}.update must return a dict of metrics, not {metrics!r:.80}")
    if metrics.keys() <= known and _NUMBERS.issuperset(map(type, metrics.values())):
        return metrics
    for name, value in metrics.items():
        if cause := problem_with(name, value):
            raise CaffePGError(f"{algorithm}.update: {cause}")
    known.update(metrics)
    return {name: float(value) for name, value in metrics.items()}


def _mean_over_ranks(by_rank: list[dict[str, float]]) -> dict[str, float]:
    """Average each metric over the ranks. NaN, as from a rank with an empty batch, is left out."""
    if len(by_rank) == 1:  # Adding 0.0 turns an int into a float and -0.0 into 0.0, as below.
        return {name: value + 0.0 for name, value in by_rank[0].items() if not math.isnan(value)}
    return infos.means({n: x for n, x in own.items() if not math.isnan(x)} for own in by_rank)
