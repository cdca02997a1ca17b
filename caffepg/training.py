"""`train` and `resume`: set a run up, and hand it to the training loop."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from caffepg import algorithms, blueprint, comm, files, signals
from caffepg.backend import spec
from caffepg.envs.make import Recipe, is_object
from caffepg.envs.pools import Pool
from caffepg.errors import CaffePGError, log, optional_import
from caffepg.loop import Callback, Loop
from caffepg.model import Model
from caffepg.policy import Policy
from caffepg.runs import checkpoints, directory
from caffepg.runs import config as configs
from caffepg.runs.directory import Run
from caffepg.runs.recorder import publish
from caffepg.settings import Settings
from caffepg.trainer import Trainer

PathLike = Any  # str or os.PathLike

_THREADED_FROM = 10**8  # weights × rows in a batch; below this, BLAS threads only cost time


def train(
    algorithm: str,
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

    `env` is a Gymnasium id, a function that returns an env, or a VectorEnv. `callback` gets each
    update's metrics, and stops the run by returning False. Settings come from the defaults, then
    the preset for this algorithm and env id, then the YAML file `config`, then the arguments.
    """
    world = comm.world()
    with signals.deferred() as received, world.guard(), contextlib.ExitStack() as stack:
        named = {"steps": steps, "seed": seed, "net": net, "solver": solver}
        options.update({name: value for name, value in named.items() if value is not None})
        settings = _settings(algorithm, env, config, preset, options, world)
        path = None if out is None else directory.as_path(out)
        if path and world.rank == 0:
            directory.check_unused(path)

        recipe = directory.recipe(env if isinstance(env, str) else None, vars(settings))
        trainer = _trainer(algorithm, settings, recipe, env, None, callback, world, stack)
        trainer.begin()

        # Only now that nothing is left to refuse does the run appear on disk.
        if world.rank == 0:
            path = path or directory.fresh_path(algorithm, recipe.id, f"seed{settings.seed}")
            stack.enter_context(directory.locked(path))
            directory.check_unused(path)
            settings = directory.keep_sources(path, settings, trainer.model.graph)
        path = world.gather(path)[0]
        text = configs.dump(algorithm, recipe.id, settings)
        stopped_by = Loop(trainer, path, text, verbose, stack).run(callback, received, new=True)
    return _finish(trainer, recipe, path, stopped_by)


def resume(
    path: PathLike,
    steps: int | None = None,
    env: Any = None,
    callback: Callback = None,
    *,
    verbose: bool = False,
) -> Run:
    """Continue a run from its last whole checkpoint. `steps` is a new total.

    `env` is needed only if the run was not given an env id.
    """
    world, path = comm.world(), directory.as_path(path)
    with signals.deferred() as received, world.guard(), contextlib.ExitStack() as stack:
        found = None
        if world.rank == 0:
            directory.check_is_run(path)
            stack.enter_context(directory.locked(path))
            found = checkpoints.latest(path / "checkpoints")
        checkpoint = world.gather(found)[0]
        saved = directory.settings_of(checkpoint)
        algorithm, changes = str(saved.algorithm), {} if steps is None else {"steps": steps}
        kind = algorithms.named(algorithm).settings_type
        settings = configs.resolve(kind, {}, None, {**saved.options, **changes})
        if env is None and saved.env is None:
            raise CaffePGError(
                f"{path} was not trained on an env id, so give its env again: "
                "caffepg.resume(path, env=...)"
            )

        recipe = directory.recipe(saved.env, vars(settings))
        source = saved.env if env is None else env
        trainer = _trainer(algorithm, settings, recipe, source, checkpoint, callback, world, stack)
        trainer.restore(checkpoint)
        if world.rank == 0:
            checkpoints.set_aside_after(checkpoint.path)
            publish(path, checkpoint.files)
        if trainer.steps >= settings.steps:
            log.info("%s has done its %d steps; a higher `steps` extends it", path, trainer.steps)
        elif steps is not None and trainer.reached_target:
            trainer.settings.target_score = None  # or the run could not be extended
        text = configs.dump(algorithm, recipe.id, settings)
        stopped_by = Loop(trainer, path, text, verbose, stack).run(callback, received, new=False)
    return _finish(trainer, recipe, path, stopped_by)


def _settings(
    algorithm: str, env: Any, config: Any, preset: bool, options: dict[str, Any], world: comm.Comm
) -> Settings:
    kind = algorithms.named(algorithm).settings_type
    file = None if config is None else configs.read(directory.as_path(config))
    if file and file.options.pop("preset", True) is False:
        preset = False
    tuned = configs.preset(algorithm, env) if preset and isinstance(env, str) else {}
    if is_object(env):  # it decides the number of slots
        options.setdefault("n_envs", getattr(env, "num_envs", 1) * world.size)
    settings = configs.resolve(kind, tuned, file, options)
    for name in ("env_kwargs", "wrappers", "frame_stack", "workers", "native_vector"):
        if is_object(env) and getattr(settings, name) != getattr(Settings(), name):
            raise CaffePGError(f"{name} needs an env id or a function, not an env that exists")
    configs.dump(algorithm, None, settings)  # refuses what could not be saved
    return settings


def _trainer(
    algorithm: str,
    settings: Settings,
    recipe: Recipe,
    env: Any,
    checkpoint: checkpoints.Checkpoint | None,
    callback: Callback,
    world: comm.Comm,
    stack: contextlib.ExitStack,
) -> Trainer:
    if not (callback is None or callable(callback)):
        raise CaffePGError(f"callback must be a function, not {callback!r:.80}")
    if world.size > 1 and not algorithms.named(algorithm).on_policy:
        raise CaffePGError(f"{algorithm} does not run under MPI: its replay buffer is not shared")
    if settings.tensorboard:
        optional_import("tensorboardX", "tensorboard")
    stack.enter_context(threadpool_limits(1, "blas"))
    own_slots, pool, eval_pool = _pools(settings, recipe, env, world, stack)

    if checkpoint:
        model = Model.from_files(checkpoint.files, str(checkpoint.path))
        model.check_fits(pool.observation_space, pool.action_space, "the env")
        solver = checkpoint.files["solver.prototxt"].decode(), str(checkpoint.path)
    else:
        model = blueprint.build(settings, pool.observation_space, pool.action_space)
        solver_path = spec.locate("solvers", settings.solver)
        solver = files.read_text(solver_path), str(solver_path)
    trainer = Trainer(algorithm, settings, model, solver, pool, eval_pool, own_slots, world)

    work = sum(array.size for array in model.params.values()) * trainer.learner.batch
    cores = min(len(os.sched_getaffinity(0)), 8) if world.size == 1 else 1
    threads = settings.threads or (cores if work >= _THREADED_FROM else 1)
    if threads > 1:
        stack.enter_context(threadpool_limits(threads, "blas"))
    return trainer


def _pools(
    settings: Settings, recipe: Recipe, env: Any, world: comm.Comm, stack: contextlib.ExitStack
) -> tuple[range, Pool, Pool | None]:
    size = settings.slots_per_group()  # a group stays in one process
    groups = world.share(settings.n_envs // size, "slots" if size == 1 else "groups")
    own_slots = range(groups.start * size, groups.stop * size)
    pool = recipe.pool(env, len(own_slots), settings.workers, settings.native_vector)
    stack.callback(pool.close)
    if pool.size != len(own_slots):
        raise CaffePGError(
            f"n_envs asks for {len(own_slots)} envs, and the env object holds {pool.size}; give a "
            "function that makes one env"
        )
    if not settings.evaluates_every() or world.rank:
        return own_slots, pool, None
    if is_object(env):
        raise CaffePGError("evaluation makes envs of its own, so it needs an env id or a function")
    return own_slots, pool, stack.enter_context(contextlib.closing(recipe.pool(env, 1)))


def _finish(trainer: Trainer, recipe: Recipe, path: Path, stopped_by: int) -> Run:
    if stopped_by:
        if trainer.comm.rank == 0:
            log.warning("saved at step %d; continue with: caffepg resume %s", trainer.steps, path)
        signals.leave(stopped_by)
    return Run(Policy(trainer.model, recipe, trainer.settings.seed), path)
