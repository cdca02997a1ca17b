"""Putting a trainer together: its settings, its envs and its model."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator

from threadpoolctl import threadpool_limits

from caffepg import algorithms, comm, files
from caffepg.agent import blueprint
from caffepg.agent.model import Model
from caffepg.backend import runtime, spec
from caffepg.envs.make import Recipe, is_object
from caffepg.envs.pools import Pool
from caffepg.errors import CaffePGError, optional_import
from caffepg.runs import checkpoints, directory
from caffepg.runs import config as configs
from caffepg.settings import Settings
from caffepg.training.trainer import Trainer

_THREADED_FROM = 10**8  # weights × rows in a batch; below this, BLAS threads only cost time


@contextlib.contextmanager
def in_memory(algorithm: str, env: Any, **options: Any) -> Iterator[Trainer]:
    """A new trainer with no preset and no run directory, for studies that look inside one."""
    world = comm.world()
    settings = settings_for(algorithm, env, None, False, options, world)
    recipe = directory.recipe(env if isinstance(env, str) else None, vars(settings))
    with contextlib.ExitStack() as stack:
        trainer = trainer_for(algorithm, settings, recipe, env, None, world, stack)
        trainer.begin()
        yield trainer


def settings_for(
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


def trainer_for(
    algorithm: str,
    settings: Settings,
    recipe: Recipe,
    env: Any,
    checkpoint: checkpoints.Checkpoint | None,
    world: comm.Comm,
    stack: contextlib.ExitStack,
) -> Trainer:
    if world.size > 1 and not algorithms.named(algorithm).on_policy:
        raise CaffePGError(f"{algorithm} does not run under MPI: its replay buffer is not shared")
    if settings.tensorboard:
        optional_import("tensorboardX", "tensorboard")
    runtime.caffe()  # first, since the limit reaches only the BLAS libraries that are loaded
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
