"""`train` and `resume`, which open a run and pass it to the training loop."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from pathlib import Path
from typing import Any, Iterator, Sequence

from caffepg import comm, process, trust
from caffepg.agent import scaling
from caffepg.agent.policy import Policy
from caffepg.algorithms.base import Algorithm
from caffepg.config import config_file
from caffepg.config.settings import Settings
from caffepg.errors import CaffePGError, each_warning_once, log
from caffepg.report import progress
from caffepg.runs import advice, checkpoints, directory, groups, metrics, record
from caffepg.training import budget, opening
from caffepg.training.loop import TrainingLoop
from caffepg.training.trainer import Trainer

PathLike = Any  # a str or an os.PathLike


class Run:
    """The result of `train` or `resume`. It can stand wherever the path of a run is asked for.

    Attributes:
        policy: The policy after the last update.
        path: The run directory.
        evaluation: With `final_evaluation`, a dict of its `steps`, `env`, `mean`, `std`, `returns`,
            and the `metrics` from the episodes' infos. Otherwise it is None.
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
    trust_code: bool = False,
    **options: Any,
) -> Run:
    """Train a new run.

    Settings come from the defaults, then the preset for this algorithm and env id, then the run
    `start_from`, then `config`, and then the arguments. A later source wins. From a run of another
    algorithm, only the options for the net, the actions, the scaling and the wrappers are taken. On
    SIGINT or SIGTERM the run saves a checkpoint after the current update, and then raises
    KeyboardInterrupt or SystemExit.

    Args:
        algorithm: The name of a shipped algorithm, a subclass of `Algorithm`, or "module:Class".
        env: A Gymnasium id, an env, a VectorEnv, or a function that returns one of the two.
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
        trust_code: As for `load`, for a run that an option such as `start_from` names.
        **options: Any other option of the algorithm's `Settings`. Here `eval_env` may be anything
            that `env` may be.

    Returns:
        The trained policy, the run directory and the metrics.

    Raises:
        CaffePGError: An option, the env, the algorithm or a file is wrong, the run cannot be
            written, or an update has made the parameters NaN.
    """
    named = {"steps": steps, "seed": seed, "net": net, "solver": solver}
    options.update({name: value for name, value in named.items() if value is not None})
    world = comm.world()
    with _running(world, trust_code) as (signals, stack):
        request = opening.new_run(algorithm, env, options, config, preset, callback)
        path = None if out is None else directory.as_path(out)
        if path and world.rank == 0:
            directory.check_unused(path)
        began_in = Path.cwd()
        trainer = opening.open_run(request, world, stack)

        # The run appears on disk only after every check has passed.
        settings = trainer.first_settings
        writer = None
        if world.rank == 0:
            base = Path() if Path.cwd() == began_in else began_in  # An env may have called chdir.
            words = (request.name, request.sources.env.id, f"seed{settings.seed}")
            path = base / path if path else directory.fresh_path(*words, base=base)
            writer = stack.enter_context(directory.open_writer(path))
            writer.start()
            groups.record_env(writer, request.sources.env)
            settings = directory.keep_sources(writer, settings, trainer.agent.model.graph)
            if (pretrained := trainer.agent.pretrained) and pretrained.scaling:
                writer.write(directory.WEIGHTS_SCALING, json.dumps(pretrained.scaling))
        path, stopped_by = _train(
            request, trainer, writer, settings, signals, verbose, final_evaluation
        )
    return _finish(trainer, path, stopped_by, final_evaluation)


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
    without: Sequence[str] = (),
    final_evaluation: bool = False,
    trust_code: bool = False,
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
        without: What the run may go on without: the class of a callback that is not given again, or
            an attribute of the envs whose change the checkpoint could not keep.
        final_evaluation: As for `train`.
        trust_code: As for `load`.

    Returns:
        The trained policy, the run directory and the metrics of the whole run.

    Raises:
        CaffePGError: `path` is not a run that can be resumed, another process is writing the run,
            or the env, the algorithm or a callback is missing or does not match the run. The run is
            then unchanged.
    """
    path = directory.as_path(path)
    world = comm.world()
    with _running(world, trust_code) as (signals, stack):
        writer = found = None
        if world.rank == 0:
            directory.check_is_run(path)
            writer = stack.enter_context(directory.open_writer(path))
            found = checkpoints.latest(path / "checkpoints", to_resume=True)
        checkpoint = world.allgather(found, "checkpoint")[0]
        if not all(world.allgather(checkpoint.path.is_dir(), "shared folder")):
            checkpoint = world.allgather(found and found.in_memory(), "checkpoint")[0]
        given = (steps, env, callback, algorithm, eval_env, replay, without)
        request = opening.resumed_run(checkpoint, *given)
        trainer = opening.open_run(request, world, stack)

        # The run changes on disk only after all of it has loaded.
        if writer:
            checkpoints.set_aside_after(writer.path / "checkpoints" / checkpoint.path.name)
            writer.publish(checkpoint.files)
            if trainer.evaluator.has_new_env:
                record.change_env(writer.path, trainer.steps)
        if trainer.steps >= trainer.settings.steps:
            log.info("%s has done its %d steps; a higher `steps` extends it", path, trainer.steps)
        path, stopped_by = _train(
            request, trainer, writer, trainer.first_settings, signals, verbose, final_evaluation
        )
    return _finish(trainer, path, stopped_by, final_evaluation)


@contextlib.contextmanager
def _running(
    world: comm.Comm, trust_code: bool
) -> Iterator[tuple[list[int], contextlib.ExitStack]]:
    """Yield the list of the signals that arrive, and the stack that closes what a run opens."""
    signals = process.deferred_signals()
    with signals as received, world.guard(), each_warning_once(), contextlib.ExitStack() as stack:
        try:
            with trust.trusting(trust_code):
                yield received, stack
        except MemoryError as error:
            raise CaffePGError(f"this process has too little memory left. {error}") from error


def _train(
    request: opening.Request,
    trainer: Trainer,
    writer: directory.RunWriter | None,
    stored_settings: Settings,
    signals: list[int],
    verbose: bool,
    final_evaluation: bool,
) -> tuple[Path, int]:
    """Announce an open run, and return what `TrainingLoop.run` does."""
    if writer:
        choices = scaling.described(trainer.agent.chosen)
        if verbose:
            about = (trainer.agent.policy, trainer.settings, request.origins, choices)
            progress.say(progress.banner(request.name, *about))
        elif choices:
            log.info("the run %s", choices)
        warn = functools.partial(budget.warn_of_extra_steps, trainer, final_evaluation)
        trainer.agent.before_next_rollout(warn)
    config_text = config_file.dump(request.name, request.sources.env.id, stored_settings)
    loop = TrainingLoop(trainer, writer, config_text, verbose)
    return loop.run(signals, new=request.resumption is None)


def _finish(trainer: Trainer, path: Path, stopped_by: int, final_evaluation: bool) -> Run:
    """Return the finished run, or exit if the signal `stopped_by` has stopped the run."""
    if stopped_by:
        if trainer.comm.rank == 0:
            how = advice.to_resume(path, trainer.objects_to_give_again()) or "with `resume`"
            log.warning("saved at step %d; continue %s", trainer.steps, how)
        process.exit_for_signal(stopped_by)
    run = Run(trainer.agent.policy, path)
    if final_evaluation and trainer.settings.n_eval_episodes and trainer.comm.rank == 0:
        try:
            run.evaluation = trainer.evaluator.final_evaluation()
        except BaseException:
            log.warning("the run is saved in %s, but its final evaluation has not finished", path)
            raise
        with directory.open_writer(path) as writer:
            record.add_evaluation(writer.path, run.evaluation)
    return run
