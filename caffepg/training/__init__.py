"""`train` and `resume`: set a run up, and hand it to the training loop."""

from __future__ import annotations

import contextlib
import copy
import functools
from pathlib import Path
from typing import Any, Mapping

from caffepg import algorithms, comm, process
from caffepg.agent.components import settings_for
from caffepg.agent.policy import Policy
from caffepg.algorithms.base import Algorithm
from caffepg.config import sources, zoo
from caffepg.config.settings import Settings
from caffepg.envs.make import EnvFactory
from caffepg.errors import CaffePGError, log
from caffepg.report import progress
from caffepg.runs import checkpoints, directory, metrics
from caffepg.runs.writer import check_unused, open_writer, resume_command
from caffepg.training.loop import Callback, TrainingLoop
from caffepg.training.trainer import Trainer

PathLike = Any  # str or os.PathLike


class Run:
    """What `train` and `resume` return."""

    def __init__(self, policy: Policy, path: Path) -> None:
        self.policy, self.path = policy, path
        self._csv = (path / "metrics.csv").read_bytes() if (path / "metrics.csv").exists() else b""

    @functools.cached_property
    def metrics(self) -> list[dict[str, float]]:
        """One dict for each update, from the run's first."""
        return metrics.parse(self._csv, self.path / "metrics.csv")


def train(
    algorithm: str | type[Algorithm],
    env: Any,
    steps: int | None = None,
    seed: int | None = None,
    out: PathLike = None,
    net: PathLike = None,
    solver: PathLike = None,
    callback: Callback = None,
    *,
    config: PathLike = None,
    preset: bool = True,
    verbose: bool = False,
    **options: Any,
) -> Run:
    """Train a new run in the directory `out`, by default a new one under runs/.

    `algorithm` is a shipped one's name, a subclass of `Algorithm`, or "module:Class".
    `env` is a Gymnasium id, a function that returns an env, or a VectorEnv. `callback` gets each
    update's metrics, and stops the run by returning False. Settings come from the defaults, then
    the preset for this algorithm and env id, then the YAML file `config`, then the arguments.
    """
    world = comm.world()
    _check_callback(callback)
    with process.deferred_signals() as received, world.guard(), contextlib.ExitStack() as stack:
        named = {"steps": steps, "seed": seed, "net": net, "solver": solver}
        options.update({name: value for name, value in named.items() if value is not None})
        kind = algorithms.find(algorithm)
        name = algorithms.name_of(kind)
        settings, origins = settings_of(kind, env, options, config, preset)
        path = None if out is None else directory.as_path(out)
        if path and world.rank == 0:
            check_unused(path)

        env_factory, began_in = EnvFactory.of(env, vars(settings)), Path.cwd()
        trainer = Trainer(kind, copy.deepcopy(settings), env, env_factory, world, stack)
        trainer.begin()

        # Only now that nothing is left to refuse does the run appear on disk.
        writer = None
        if world.rank == 0:
            base = Path() if Path.cwd() == began_in else began_in  # an env may have changed it
            words = (name, env_factory.id, f"seed{settings.seed}")
            path = base / path if path else directory.fresh_path(*words, base=base)
            writer = stack.enter_context(open_writer(path))
            writer.start()
            settings = directory.keep_sources(writer, settings, trainer.components.model.graph)
        if verbose and writer:
            progress.say(progress.banner(name, trainer.components, origins))
        text = sources.dump(name, env_factory.id, settings)
        stopped_by = TrainingLoop(trainer, writer, text, verbose, stack).run(
            callback, received, new=True
        )
        place = world.allgather(writer and writer.path, "path")[0]
    return _finish(trainer, place, stopped_by)


def settings_of(
    algorithm: type[Algorithm], env: Any, options: Mapping[str, Any], config: PathLike, preset: bool
) -> tuple[Settings, list[str]]:
    """Also says which of the preset, another run and a file they come from."""
    name, env_id = algorithms.name_of(algorithm), env if isinstance(env, str) else None
    file = None if config is None else sources.read(directory.as_path(config))
    if file:
        file = zoo.translated(file, algorithm.Settings, name, env_id)
        preset = preset and file.options.pop("preset", True) is not False
    tuned = algorithms.preset(name, env_id) if preset else {}
    settings = settings_for(algorithm.Settings, env, options, comm.world(), tuned, file)
    origins = [f"the preset for {env_id}" if tuned else "no preset"]
    if settings.start_from:
        origins.append(f"the net of {settings.start_from}")
    if file:
        origins.append(f"{file.entry} in {file.path}" if file.entry else str(file.path))
    return settings, origins


def resume(
    path: PathLike,
    steps: int | None = None,
    env: Any = None,
    callback: Callback = None,
    *,
    verbose: bool = False,
    algorithm: str | type[Algorithm] | None = None,
) -> Run:
    """Continue a run from its last whole checkpoint. `steps` is a new total.

    `env` is needed only if the run was not given an env id, and `algorithm` only if its class
    cannot be imported from where it was.
    """
    world, path = comm.world(), directory.as_path(path)
    _check_callback(callback)
    with process.deferred_signals() as received, world.guard(), contextlib.ExitStack() as stack:
        writer = found = None
        if world.rank == 0:
            directory.check_is_run(path)
            writer = stack.enter_context(open_writer(path))
            found = checkpoints.latest(path / "checkpoints")
        checkpoint = world.allgather(found, "checkpoint")[0]
        saved = directory.settings_of(checkpoint)
        kind = algorithms.find_again(saved.algorithm, algorithm, path)
        name, changes = algorithms.name_of(kind), {} if steps is None else {"steps": steps}
        settings = sources.resolve(kind.Settings, {}, None, {**saved.options, **changes})
        if env is None and saved.env is None:
            raise CaffePGError(
                f"{path} was not trained on an env id, so give its env again: "
                "caffepg.resume(path, env=...)"
            )

        source = saved.env if env is None else env
        if isinstance(env, str) and env != saved.env:
            log.warning("%s goes on with the env %s, which it now records", path, env)
            settings.env_kwargs = {}  # they were for the env before
        env_factory = EnvFactory.of(
            source if isinstance(source, str) else saved.env, vars(settings)
        )
        trainer = Trainer(
            kind, copy.deepcopy(settings), source, env_factory, world, stack, checkpoint
        )
        trainer.restore(checkpoint, saved)
        if writer:
            checkpoints.set_aside_after(writer.path / "checkpoints" / checkpoint.path.name)
            directory.keep_edits(writer, checkpoint)
            writer.publish(checkpoint.files)
        if trainer.steps >= settings.steps:
            log.info("%s has done its %d steps; a higher `steps` extends it", path, trainer.steps)
        elif steps is not None and trainer.reached_target:
            # Or the run could not be extended.
            settings.target_score = trainer.settings.target_score = None
        if verbose and writer:
            progress.say(
                progress.banner(name, trainer.components, [f"those of step {trainer.steps:,}"])
            )
        text = sources.dump(name, env_factory.id, settings)
        stopped_by = TrainingLoop(trainer, writer, text, verbose, stack).run(
            callback, received, new=False
        )
        place = world.allgather(writer and writer.path, "path")[0]
    return _finish(trainer, place, stopped_by)


def _check_callback(callback: Callback) -> None:
    if not (callback is None or callable(callback)):
        raise CaffePGError(f"callback must be a function, not {callback!r:.80}")


def _finish(trainer: Trainer, path: Path, stopped_by: int) -> Run:
    if stopped_by:
        if trainer.comm.rank == 0:
            log.warning("saved at step %d; continue with: %s", trainer.steps, resume_command(path))
        process.exit_for_signal(stopped_by)
    return Run(trainer.components.policy, path)
