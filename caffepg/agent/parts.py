"""Putting an agent's parts together: its envs, its model, its collector and its learner."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from typing import Any, Mapping, Sequence, TypeVar

import numpy as np

from caffepg import files
from caffepg.agent import blueprint, notices
from caffepg.agent.collector import Collector, check_rollout_size
from caffepg.agent.learner import Learner
from caffepg.agent.memory import NEEDS_ROLLOUTS
from caffepg.agent.model import Model
from caffepg.agent.origin import WarmStart
from caffepg.agent.policy import Policy
from caffepg.agent.tally import EpisodeStats
from caffepg.backend import blas, runtime
from caffepg.backend.prototxt import solver_spec, spec
from caffepg.comm import Comm
from caffepg.config import sources
from caffepg.config.options import scheduled
from caffepg.config.settings import AgentSettings
from caffepg.data.replay import ReplayBuffer
from caffepg.envs.make import EnvFactory, is_object
from caffepg.envs.vec_env import VecEnv
from caffepg.errors import CaffePGError
from caffepg.runs.checkpoints import Checkpoint

S = TypeVar("S", bound=AgentSettings)
_THREADED_FROM = 10**8  # weights × rows in a batch; below this, BLAS threads only cost time


@dataclass
class Parts:
    """What stands behind an `Agent`. The training loop reads and saves it too."""

    settings: AgentSettings
    comm: Comm
    model: Model
    policy: Policy
    collector: Collector
    learner: Learner
    stats: EpisodeStats
    rng: np.random.Generator  # shuffles, and draws whatever else an algorithm needs

    @property
    def rate_factor(self) -> float:
        """What a linear schedule leaves of the solver's learning rate."""
        return self.stats.remaining if isinstance(self.settings.learning_rate, str) else 1.0

    def replay_buffer(self, capacity: int) -> ReplayBuffer:
        if self.comm.size > 1:
            raise CaffePGError("a replay buffer is not shared, so it does not run under MPI")
        model = self.model
        if model.recurrent_state:
            raise CaffePGError(f"{NEEDS_ROLLOUTS}, so it cannot use a replay buffer")
        return ReplayBuffer(capacity, model.codecs, model.normalized, model.adopted, self.rng)


def settings_for(
    kind: type[S],
    env: Any,
    arguments: Mapping[str, Any],
    comm: Comm,
    preset: Mapping[str, Any] | None = None,
    config: sources.Config | None = None,
) -> S:
    if is_object(env):  # it decides the number of slots
        arguments = {"n_envs": getattr(env, "num_envs", 1) * comm.size, **arguments}
    start_from = sources.start_of(config, arguments)
    inherited = WarmStart(start_from).options(env) if start_from else {}
    settings = sources.resolve(kind, {**(preset or {}), **inherited}, config, arguments)
    for name in ("env_kwargs", "wrappers", "frame_stack", "workers", "native_vector", "envpool"):
        if is_object(env) and getattr(settings, name) != getattr(AgentSettings(), name):
            raise CaffePGError(f"{name} needs an env id or a function, not an env that exists")
    sources.dump(None, None, settings)  # refuses what could not be saved
    return settings


def assemble(
    settings: AgentSettings,
    outputs: Sequence[Any],
    env: Any,
    env_factory: EnvFactory,
    comm: Comm,
    stack: contextlib.ExitStack,
    checkpoint: Checkpoint | None = None,
) -> Parts:
    """With a checkpoint's model and solver file, if there is one. `stack` closes the envs."""
    check_rollout_size(settings.steps_per_rollout() or 1, settings.n_envs // comm.size)
    runtime.caffe()  # first, since the limit reaches only the BLAS libraries that are loaded
    stack.enter_context(blas.threads(1))
    own_slots, vec_env = _own_envs(settings, env, env_factory, comm, stack)

    origin = None
    if checkpoint:
        model = Model.from_files(checkpoint.files, str(checkpoint.path), checkpoint.source)
        model.check_fits(vec_env.observation_space, vec_env.action_space, "the env")
        solver_text, solver_path = checkpoint.files["solver.prototxt"].decode(), checkpoint.path
    else:
        origin = WarmStart(settings.start_from) if settings.start_from else None
        model = blueprint.build(
            settings, outputs, vec_env.observation_space, vec_env.action_space, origin
        )
        solver_path = spec.locate("solvers", settings.solver)
        solver_text = files.read_text(solver_path)
    if not checkpoint and comm.rank == 0:
        notices.about(settings, model)
    rate = None if settings.learning_rate is None else scheduled(settings.learning_rate, 1)
    solver = solver_spec.parse(solver_text, str(solver_path), rate, settings.max_grad_norm)

    collector = Collector(model, vec_env, own_slots, settings, comm)
    if origin:
        collector.restore_reward_statistics(origin.reward_statistics())
    elif model.normalizer and not checkpoint:
        model.normalizer.centre(collector.slots.obs, comm.allreduce)
    has_mask = any(comm.allgather(collector.slots.action_mask is not None, "masks"))
    learner = Learner(model, solver, settings, has_mask, comm)

    work = sum(array.size for array in model.params.values()) * learner.size
    cores = min(len(os.sched_getaffinity(0)), 8) if comm.size == 1 else 1
    threads = settings.threads or (cores if work >= _THREADED_FROM else 1)
    if threads > 1:
        stack.enter_context(blas.threads(threads))
    policy, stats = (
        Policy(model, env_factory, settings.seed + comm.rank),
        EpisodeStats(settings.steps),
    )
    rng = np.random.default_rng([settings.seed, 2, comm.rank])
    return Parts(settings, comm, model, policy, collector, learner, stats, rng)


def _own_envs(
    settings: AgentSettings,
    env: Any,
    env_factory: EnvFactory,
    comm: Comm,
    stack: contextlib.ExitStack,
) -> tuple[range, VecEnv]:
    size = settings.slots_per_group()  # a group stays in one process
    groups = comm.own_part(settings.n_envs // size, "slots" if size == 1 else "groups")
    own_slots = range(groups.start * size, groups.stop * size)
    if not settings.envpool:
        vec_env = env_factory.make_vec_env(
            env, len(own_slots), settings.workers, settings.native_vector
        )
    elif settings.workers or settings.native_vector:
        other = "workers" if settings.workers else "native_vector"
        raise CaffePGError(f"envpool steps the envs in its own threads, so it takes no {other}")
    else:
        vec_env = env_factory.make_envpool(env, len(own_slots))
    stack.callback(vec_env.close)
    if vec_env.size != len(own_slots):
        raise CaffePGError(
            f"n_envs asks for {len(own_slots)} envs, and the env object holds {vec_env.size}; "
            "give a function that makes one env"
        )
    return own_slots, vec_env
