"""Defines `train` and `resume`, which set a run up and pass it to the training loop."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
from pathlib import Path
from typing import Any, Iterator, Mapping

from caffepg import algorithms, comm, process
from caffepg.agent.components import settings_for
from caffepg.agent.evaluation import run_evaluation
from caffepg.agent.policy import Policy
from caffepg.algorithms.base import Algorithm
from caffepg.config import sources, zoo
from caffepg.config.settings import Settings
from caffepg.envs.make import EnvFactory, is_same_id
from caffepg.errors import CaffePGError, each_warning_once, log
from caffepg.report import progress
from caffepg.runs import advice, checkpoints, directory, groups, metrics, record
from caffepg.training import budget, callbacks
from caffepg.training.loop import TrainingLoop
from caffepg.training.trainer import EVAL_OBJECT, Objects, Trainer

PathLike = Any  # a str or an os.PathLike


class Run:
    """The result of `train` or `resume`. It can stand wherever the path of a run is asked for.

    Attributes:
        policy: The policy after the last update.
        path: The run directory.
        evaluation: With `final_evaluation`, a dict of its `steps`, `mean`, `std`, `returns`, and
            the `metrics` from the episodes' infos. Otherwise it is None.
    """

    def __init__(self, policy: Policy, path: Path) -> None:
        self.policy, self.path = policy, path
        self.evaluation: dict[str, Any] | None = None
        self._csv_path = path / "metrics.csv"
        self._csv = self._csv_path.read_bytes() if self._csv_path.exists() else b""

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @functools.cached_property
    def metrics(self) -> list[dict[str, float]]:
        """The rows of metrics.csv as dicts, including those from before a resume."""
        return metrics.parse(self._csv, self._csv_path)


def train(
    algorithm: str | type[Algorithm],
    env: Any,
    steps: int | None = None,
    seed: int | None = None,
    out: PathLike = None,
    net: PathLike = None,
    solver: PathLike = None,
    callback: Any = None,
    *,
    config: PathLike = None,
    preset: bool = True,
    verbose: bool = False,
    final_evaluation: bool = False,
    **options: Any,
) -> Run:
    """Train a new run.

    Settings come from the defaults, then the preset for this algorithm and env id, then `config`,
    and then the arguments. A later source wins. On SIGINT or SIGTERM the run saves a checkpoint
    after the current update, and then raises KeyboardInterrupt or SystemExit.

    Args:
        algorithm: The name of a shipped algorithm, a subclass of `Algorithm`, or "module:Class".
        env: A Gymnasium id, a function that returns an env, an env, or a VectorEnv.
        steps: The env steps to train for, summed over all slots.
        seed: Seeds the parameters, the envs and all sampling.
        out: The run directory, which must be new or empty. By default it is made under runs/.
        net: The path of a net's prototxt, or the name of a shipped net.
        solver: The path of a solver prototxt, or "adam", "rmsprop" or "sgd".
        callback: A `Callback`, its name as "module:Class", a function, or a list of those. A
            function is called with the dict of each update's metrics. It stops the run by returning
            False, and any numbers that it adds to the dict are recorded too.
        config: A YAML file of options, such as a run's config.yaml or a file of RL Baselines3 Zoo.
        preset: Whether to use the tuned settings for this algorithm and env id, if there are any.
        verbose: Whether to show the settings and the progress on stderr.
        final_evaluation: Whether to end with an evaluation of `n_eval_episodes`, and to store it
            with the run, as the command line does.
        **options: Any other option of the algorithm's `Settings`. Here `eval_env` may be anything
            that `env` may be.

    Returns:
        The trained policy, the run directory and the metrics.

    Raises:
        CaffePGError: An option, the env, the algorithm or a file is wrong, the run cannot be
            written, or an update has made the parameters NaN.
    """
    world = comm.world()
    with _running(world) as (received, stack):
        objects = _take_objects(callback, options)
        named = {"steps": steps, "seed": seed, "net": net, "solver": solver}
        options.update({name: value for name, value in named.items() if value is not None})
        kind = algorithms.find(algorithm)
        name = algorithms.name_of(kind)
        settings, source_names = settings_of(kind, env, options, config, preset)
        path = None if out is None else directory.as_path(out)
        if path and world.rank == 0:
            directory.check_unused(path)

        env_factory, began_in = EnvFactory.of(env, vars(settings)), Path.cwd()
        trainer = Trainer(
            kind, copy.deepcopy(settings), env, env_factory, world, stack, None, objects
        )
        may_start = trainer.begin()

        # The run appears on disk only after every check has passed.
        writer = None
        if world.rank == 0:
            base = Path() if Path.cwd() == began_in else began_in  # An env may have called chdir.
            words = (name, env_factory.id, f"seed{settings.seed}")
            path = base / path if path else directory.fresh_path(*words, base=base)
            writer = stack.enter_context(directory.open_writer(path))
            writer.start()
            groups.record_env(writer, env)
            settings = directory.keep_sources(writer, settings, trainer.components.model.graph)
            if verbose:
                progress.say(progress.banner(name, trainer.components, source_names))
            budget.warn_of_extra_steps(trainer, final_evaluation)
        config_text = sources.dump(name, env_factory.id, settings)
        loop = TrainingLoop(trainer, writer, config_text, verbose)
        path, stopped_by = loop.run(received, True, may_start)
    return _finish(trainer, path, stopped_by, final_evaluation)


def settings_of(
    algorithm: type[Algorithm], env: Any, options: Mapping[str, Any], config: PathLike, preset: bool
) -> tuple[Settings, list[str]]:
    """Return the settings of a new run, and the names of their sources for the banner."""
    name, env_id = algorithms.name_of(algorithm), env if isinstance(env, str) else None
    file = None if config is None else sources.read(directory.as_path(config))
    if file:
        file = zoo.translated(file, algorithm.Settings, name, env_id)
        preset = preset and file.options.pop("preset", True) is not False
    tuned = algorithms.preset(name, env_id) if preset else {}
    settings = settings_for(algorithm.Settings, env, options, comm.world(), tuned, file)
    source_names = [f"the preset for {env_id}" if tuned else "no preset"]
    if settings.start_from:
        source_names.append(f"the net of {settings.start_from}")
    if file:
        source_names.append(f"{file.entry} in {file.path}" if file.entry else str(file.path))
    return settings, source_names


def resume(
    path: PathLike,
    steps: int | None = None,
    env: Any = None,
    callback: Any = None,
    *,
    verbose: bool = False,
    algorithm: str | type[Algorithm] | None = None,
    eval_env: Any = None,
    replay: bool = True,
    final_evaluation: bool = False,
) -> Run:
    """Continue a run from its newest intact checkpoint, with that checkpoint's settings.

    Args:
        path: The run directory.
        steps: A new total of env steps, which extends the run.
        env: The env, in any form that `train` takes. It is needed only if the run was not trained
            on an env id. Another id replaces the run's own id and drops its `env_kwargs`.
        callback: As for `train`. Each callback gets back the state that its class had in the run.
            Those that the run was given by name are made again without being asked for.
        verbose: Whether to show the settings and the progress on stderr.
        algorithm: The run's algorithm, as a class or "module:Class". It is needed only if the class
            cannot be imported under the name that the run has recorded.
        eval_env: The env to evaluate on. It is needed only if the run's was not an env id.
        replay: Whether to play the unfinished episodes again from their seeds and actions, which
            makes the resume exact. Otherwise new episodes start, which costs no env steps.
        final_evaluation: As for `train`.

    Returns:
        The trained policy, the run directory and the metrics of the whole run.

    Raises:
        CaffePGError: `path` is not a run that can be resumed, another process is writing the run,
            or the env or the algorithm is missing or does not match the run.
    """
    world, path = comm.world(), directory.as_path(path)
    with _running(world) as (received, stack):
        writer = found = None
        if world.rank == 0:
            directory.check_is_run(path)
            writer = stack.enter_context(directory.open_writer(path))
            found = checkpoints.latest(path / "checkpoints", to_resume=True)
        checkpoint = world.allgather(found, "checkpoint")[0]
        saved = directory.settings_of(checkpoint)
        was_trained_here = "solver.solverstate" in checkpoint.files
        kind = algorithms.find_again(saved.algorithm if was_trained_here else None, algorithm, path)
        name, changes = algorithms.name_of(kind), {} if steps is None else {"steps": steps}
        extras = {"callbacks": saved.options.get("callbacks", [])}
        extras.update({} if eval_env is None else {"eval_env": eval_env})
        objects = _take_objects(callback, extras)
        settings = sources.resolve(kind.Settings, {}, None, {**saved.options, **changes, **extras})
        if env is None and saved.env is None:
            raise CaffePGError(
                f"{path} was not trained on an env id, so give its env again: "
                "caffepg.resume(path, env=...)"
            )
        if eval_env is None and EVAL_OBJECT in checkpoint.files:
            raise CaffePGError(
                f"the eval_env of {path} was not an env id, so give it again: "
                "caffepg.resume(path, eval_env=...)"
            )

        source = saved.env if env is None else env
        if isinstance(env, str) and not is_same_id(env, saved.env):
            log.warning(
                "%s continues on the env %s, which replaces the env that it had recorded", path, env
            )
            settings.env_kwargs = {}  # They were arguments of the previous env.
        env_id = source if isinstance(source, str) else saved.env
        factory = EnvFactory.of(env_id, vars(settings))
        trainer = Trainer(
            kind, copy.deepcopy(settings), source, factory, world, stack, checkpoint, objects
        )
        trainer.restore(checkpoint, saved)
        _announce_or_skip_replay(trainer, replay)
        may_start = trainer.start_callbacks()
        if writer:
            checkpoints.set_aside_after(writer.path / "checkpoints" / checkpoint.path.name)
            writer.publish(checkpoint.files)
        if trainer.steps >= settings.steps:
            log.info("%s has done its %d steps; a higher `steps` extends it", path, trainer.steps)
        elif steps is not None and trainer.reached_target:
            # A target that has been reached would stop the extended run at once.
            settings.target_score = trainer.settings.target_score = None
        if verbose and writer:
            source_names = [f"from the checkpoint at step {trainer.steps:,}"]
            progress.say(progress.banner(name, trainer.components, source_names))
        if writer:
            budget.warn_of_extra_steps(trainer, final_evaluation)
        config_text = sources.dump(name, factory.id, settings)
        loop = TrainingLoop(trainer, writer, config_text, verbose)
        path, stopped_by = loop.run(received, False, may_start)
    return _finish(trainer, path, stopped_by, final_evaluation)


@contextlib.contextmanager
def _running(world: comm.Comm) -> Iterator[tuple[list[int], contextlib.ExitStack]]:
    """Yield the list of the signals that arrive, and the stack that closes what a run opens."""
    signals = process.deferred_signals()
    with signals as received, world.guard(), each_warning_once(), contextlib.ExitStack() as stack:
        yield received, stack


def _take_objects(callback: Any, options: dict[str, Any]) -> Objects:
    """Return the arguments that a config file cannot hold, and leave the others in `options`."""
    names, made = callbacks.split(callback)
    if names:
        earlier = sources.converted(Settings, {"callbacks": options.get("callbacks", [])})
        options["callbacks"] = list(dict.fromkeys([*earlier["callbacks"], *names]))
    eval_env = options.get("eval_env")
    if eval_env is None or isinstance(eval_env, str):
        return Objects(made)
    options["eval_env"] = None
    return Objects(made, eval_env)


def _announce_or_skip_replay(trainer: Trainer, replay: bool) -> None:
    collector = trainer.components.collector
    if not replay:
        collector.skip_replay()
    steps = sum(trainer.comm.allgather(collector.steps_to_replay(), "replay"))
    if steps and trainer.comm.rank == 0 and trainer.steps < trainer.settings.steps:
        log.info(
            "replaying the %s env steps of the unfinished episodes, so that the resume is exact. "
            "--no-replay, or replay=False, starts new episodes instead",
            f"{steps:,}",
        )


def _finish(trainer: Trainer, path: Path, stopped_by: int, final_evaluation: bool) -> Run:
    """Return the finished run, or exit if the signal `stopped_by` has stopped the run."""
    if stopped_by:
        if trainer.comm.rank == 0:
            how = advice.to_resume(path, trainer.objects_to_give_again()) or "with `resume`"
            log.warning("saved at step %d; continue %s", trainer.steps, how)
        process.exit_for_signal(stopped_by)
    run = Run(trainer.components.policy, path)
    if final_evaluation and trainer.settings.n_eval_episodes and trainer.comm.rank == 0:
        try:
            run.evaluation = _evaluate_last(trainer)
        except BaseException:
            log.warning("the run is saved in %s, but its final evaluation has not finished", path)
            raise
        with directory.open_writer(path) as writer:
            record.add_evaluation(writer.path, run.evaluation)
    return run


def _evaluate_last(trainer: Trainer) -> dict[str, Any]:
    """Evaluate as `caffepg eval` does by default, now that the training envs are closed."""
    policy, evaluator = trainer.components.policy, trainer.evaluator
    settings = dataclasses.replace(evaluator.eval_settings(), seed=0)
    returns, of_infos = run_evaluation(policy, evaluator.env, settings, evaluator.overrides)
    scores = {"mean": returns.mean().item(), "std": returns.std().item()}
    return {"steps": trainer.steps, **scores, "returns": returns.tolist(), "metrics": of_infos}
