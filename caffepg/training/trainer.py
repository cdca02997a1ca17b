"""Runs an algorithm one update at a time, and holds all the state that a checkpoint needs."""

from __future__ import annotations

import contextlib
import copy
import math
import operator
import time
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from caffepg import algorithms
from caffepg.agent.agent import Agent
from caffepg.agent.components import Components, settings_for
from caffepg.agent.env_advice import Advisor
from caffepg.algorithms.base import Algorithm
from caffepg.backend.prototxt import solver_spec
from caffepg.comm import Comm, world
from caffepg.config import options
from caffepg.config.settings import AgentSettings, Settings
from caffepg.config.sources import Config
from caffepg.envs import infos
from caffepg.envs.make import EnvFactory
from caffepg.errors import CaffePGError, log, optional_import
from caffepg.runs import checkpoints
from caffepg.runs.directory import BEST
from caffepg.runs.metrics import problem_with
from caffepg.training import evaluator, state
from caffepg.training.callback import Callback
from caffepg.training.callbacks import Callbacks, is_function
from caffepg.training.env_journal import EnvJournal

_FIXED = options.declared(AgentSettings).keys() - {"gamma"}  # An update may not change these.
_fixed_options = operator.itemgetter(*_FIXED)
EVAL_OBJECT = "needs_eval_env"  # A checkpoint has this empty file if `eval_env` was not an env id.
_SECONDS_TO_FINISH = 1  # A signal interrupts only an evaluation that takes longer than this.


class Objects(NamedTuple):
    """The arguments of a run that its config file cannot hold."""

    callbacks: Sequence[Callback] = ()
    eval_env: Any = None  # a function or an env


_NO_OBJECTS = Objects()


class _Interrupted(Exception):
    """Ends an evaluation because a signal has arrived."""


def passed_multiple(every: int, before: int, after: int) -> bool:
    """Return whether a multiple of `every` lies above `before` and not above `after`."""
    return before // every < after // every


class Trainer:
    """An algorithm with its agent, its evaluator and its callbacks. A trainer writes no files.

    Most arguments are those of `Components`. Before the first update, call `begin` for a new run,
    or `restore` for a trainer that was given a checkpoint.

    Attributes:
        stack: Closes what the run has opened, when the run ends.
        updates: The number of updates so far.
        seconds: The training time so far.
        improved: Whether the latest update has found a new best model.
    """

    def __init__(
        self,
        algorithm: type[Algorithm],
        settings: Settings,
        env: Any,
        env_factory: EnvFactory,
        comm: Comm,
        stack: contextlib.ExitStack,
        checkpoint: checkpoints.Checkpoint | None = None,
        objects: Objects = _NO_OBJECTS,
    ) -> None:
        self.settings, self.comm, self.algorithm = settings, comm, algorithm(settings)
        if getattr(self.algorithm, "settings", None) is not settings:
            name = algorithm.__name__
            raise CaffePGError(f"{name}.__init__ must call super().__init__(settings)")
        self.stack = stack
        self._first_values = copy.deepcopy(options.values(settings))
        eval_env = settings.eval_env if objects.eval_env is None else objects.eval_env
        _check_settings(settings)
        evaluator.check_settings(settings, env, eval_env)
        outputs = self.algorithm.outputs
        self.components = Components(settings, outputs, env, env_factory, comm, stack, checkpoint)
        self.agent = Agent(self.components)
        self.callbacks = Callbacks(self.agent, settings.callbacks, objects.callbacks)
        self._journal = EnvJournal(self.components)
        self.components.on_env_change = self._journal.add
        self._has_callback_objects = not all(map(is_function, objects.callbacks))
        self._has_eval_object = objects.eval_env is not None
        self.evaluator = evaluator.Evaluator(self.components, settings, env, eval_env)
        stack.callback(self.evaluator.close)
        is_wanted = settings.evaluates_every() or self.evaluator.is_another
        if is_wanted and settings.n_eval_episodes and comm.rank == 0:
            self.evaluator.open()  # An env that does not fit is refused before training.

        self.updates, self.seconds, self.improved = 0, 0.0, False
        self._clock: float | None = None
        self._unrecorded: dict[str, float] = {}  # These are from the updates since the last row.

    def begin(self) -> bool:
        """Begin a new run, and return whether its callbacks let it go on."""
        components = self.components
        if self.comm.rank == 0:
            vec_env = components.collector.slots.vec_env
            components.advisor = Advisor(components.model, vec_env, self.settings)
        self.algorithm.begin(self.agent)
        return self.start_callbacks()

    def start_callbacks(self) -> bool:
        may_go_on = all(self.comm.allgather(self.callbacks.on_start(), "start"))
        self.components.collector.renew_first_episodes()
        state.flatten([self.algorithm.state(), self.callbacks.state()])  # It may refuse them.
        return may_go_on

    @property
    def steps(self) -> int:
        return self.components.stats.steps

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
        components, before, began = self.components, self.steps, self._clock or time.perf_counter()
        components.stats.read_schedules()
        own = _checked_metrics(self.algorithm.update(self.agent), type(self.algorithm).__name__)
        if self.steps == before:
            raise CaffePGError("an update must call agent.collect, or the run would never end")
        if _fixed_options(vars(self.settings)) != _fixed_options(self._first_values):
            names = ", ".join(self._changed_options().keys() & _FIXED)
            raise CaffePGError(f"an update has changed {names}, which the agent reads only once")
        components.model.parameters.check_finite()
        self.updates += 1
        self.improved = False
        self._unrecorded.update(own)
        every, is_last = self.settings.evaluates_every(), self.steps >= self.settings.steps
        evaluates = every and (passed_multiple(every, before, self.steps) or is_last)
        if not (evaluates or is_last or self.settings.records_metrics(before, self.steps)):
            components.learner.records = []  # A resumed run would not have these.
            self._clock = time.perf_counter()
            self.seconds += self._clock - began
            return {}

        own, self._unrecorded = {**components.learner.take_metrics(), **self._unrecorded}, {}
        metrics = _mean_over_ranks(self.comm.allgather(own, "metrics"))
        if evaluates:
            metrics.update(self._evaluate(signals))
        self._clock = time.perf_counter()
        self.seconds += self._clock - began
        return {
            "time/total_timesteps": self.steps,
            "time/iterations": self.updates,
            "time/episodes": components.stats.episodes,
            "time/time_elapsed": round(self.seconds, 4),
            "time/fps": int(self.steps / self.seconds),
            **components.stats.episode_means,
            **components.stats.info_means,
            "train/learning_rate": components.learner.optimizer.learning_rate(),
            **metrics,
        }

    def objects_to_give_again(self) -> list[str]:
        """Return the arguments of `resume` that the run needs, and that its config cannot hold."""
        is_needed = {"callback": self._has_callback_objects, "eval_env": self._has_eval_object}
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
        components, solver = self.components, self.components.learner.optimizer.solver
        own = {
            "rng": components.rng.bit_generator.state,
            "policy_rng": components.policy.rng.bit_generator.state,
            "networks_made": components.networks_made,
            "changed_options": state.flatten(self._changed_options()),
            "unrecorded": list(self._unrecorded.items()),
            "collector": components.collector.state(),
            "gradients": components.learner.optimizer.unapplied(),
            "algorithm": state.flatten(self.algorithm.state()),
            "callbacks": state.flatten(self.callbacks.state()),
            "env_changes": self._journal.entries,
        }
        ranks = self.comm.gather(own, "state")
        if self.comm.rank:
            return {}
        progress = {"updates": self.updates, "seconds": self.seconds, **self.evaluator.state()}
        return {
            **({EVAL_OBJECT: b""} if self._has_eval_object else {}),
            **components.model.to_files(),
            **{BEST + name: data for name, data in self.evaluator.best_files.items()},
            **checkpoints.pack({**components.stats.state(), **progress, "ranks": ranks}),
            "solver.prototxt": solver_spec.text(solver.param).encode(),
            "solver.solverstate": solver.state(),
        }

    def restore(self, checkpoint: checkpoints.Checkpoint, config: Config) -> None:
        """Restore all but the model, which `Components` reads. The number of ranks may differ."""
        components, optimizer = self.components, self.components.learner.optimizer
        saved = state.upgraded(checkpoints.unpack(checkpoint.files), config)
        components.stats.restore(saved)
        self.updates, self.seconds = saved["updates"], saved["seconds"]
        self.evaluator.restore(saved, checkpoint.under(BEST))
        optimizer.solver.restore(checkpoint.files["solver.solverstate"], str(checkpoint.path))

        ranks = saved["ranks"]
        if len(ranks) == self.comm.size:
            own = ranks[self.comm.rank]
            components.rng.bit_generator.state = own["rng"]
            if "policy_rng" in own:
                components.policy.rng.bit_generator.state = own["policy_rng"]
            components.collector.restore(own["collector"])
        else:
            if self.comm.rank == 0:
                log.warning(
                    "the run was saved by %d process(es), and %d resume it, so its unfinished "
                    "episodes start again",
                    *(len(ranks), self.comm.size),
                )
            own = ranks[0]
            components.collector.restart([rank["collector"] for rank in ranks])
        components.collector.pending_changes = self._journal.restore(own.get("env_changes", []))
        for rank in ranks[self.comm.rank :: self.comm.size]:  # The next step sums over the ranks.
            optimizer.add_unapplied(rank["gradients"])
        optimizer.has_gradients = ranks[0]["gradients"] is not None
        if type(self.algorithm).restore is Algorithm.restore:
            self.algorithm.begin(self.agent)
        self._unrecorded = dict(own.get("unrecorded", ()))
        components.networks_made = own.get("networks_made", 0)
        self.algorithm.restore(state.rebuild(own["algorithm"], components))
        vars(self.settings).update(state.rebuild(own.get("changed_options", {}), components))
        self.callbacks.restore(state.rebuild(own.get("callbacks", []), components))


def _check_settings(settings: Settings) -> None:
    """Refuse settings for logging that would fail once training has begun."""
    if settings.tensorboard:
        optional_import("tensorboardX", "tensorboard")
    for key in settings.info_keys:
        if key in ("ep_rew_mean", "ep_len_mean", "mean_reward"):
            raise CaffePGError(f"info_keys: caffepg has its own metric {key}")
        if cause := problem_with(f"rollout/{key}", 0.0):
            raise CaffePGError(f"info_keys: {cause}")


def _checked_metrics(metrics: Any, algorithm: str) -> dict[str, float]:
    """Check the metrics that an algorithm's `update` has returned, and convert them to floats."""
    where = f"{algorithm}.update"
    if not (metrics is None or isinstance(metrics, (dict, Mapping))):
        raise CaffePGError(f"{where} must return a dict of metrics, not {metrics!r:.80}")
    for name, value in (metrics or {}).items():
        if cause := problem_with(name, value):
            raise CaffePGError(f"{where}: {cause}")
    return {name: float(value) for name, value in (metrics or {}).items()}


def _mean_over_ranks(by_rank: list[dict[str, float]]) -> dict[str, float]:
    """Average each metric over the ranks. NaN, as from a rank with an empty batch, is left out."""
    if len(by_rank) == 1:  # Adding 0.0 turns an int into a float and -0.0 into 0.0, as below.
        return {name: value + 0.0 for name, value in by_rank[0].items() if not math.isnan(value)}
    return infos.means({n: x for n, x in own.items() if not math.isnan(x)} for own in by_rank)


@contextlib.contextmanager
def in_memory(algorithm: Any, env: Any, **arguments: Any) -> Iterator[Trainer]:
    """Yield a new trainer without a preset or a run directory, for tuning and for benchmarks."""
    kind, comm = algorithms.find(algorithm), world()
    settings = settings_for(kind.Settings, env, arguments, comm)
    with contextlib.ExitStack() as stack:
        trainer = Trainer(kind, settings, env, EnvFactory.of(env, vars(settings)), comm, stack)
        trainer.begin()
        yield trainer
