"""Builds the parts of an `Agent`: its envs, its model, its collector and its learner."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence, TypeVar

import numpy as np

from caffepg import distributions
from caffepg.agent import env_advice
from caffepg.agent.collector import Collector, check_rollout_size
from caffepg.agent.env_access import EnvAccess
from caffepg.agent.learner import Learner
from caffepg.agent.model import Model
from caffepg.agent.policy import Policy
from caffepg.agent.warm_start import WarmStart
from caffepg.backend import blas, runtime
from caffepg.backend.prototxt import solver_spec
from caffepg.backend.prototxt.graph import Graph
from caffepg.comm import Comm
from caffepg.config import sources
from caffepg.config.options import scheduled
from caffepg.config.settings import AgentSettings
from caffepg.data.episodes import EpisodeStats
from caffepg.data.replay import ReplayBuffer, ReplayContext
from caffepg.envs.changes import Change
from caffepg.envs.make import EnvFactory, is_object
from caffepg.envs.normalizers import ObservationNormalizer
from caffepg.envs.vec_env import VecEnv
from caffepg.errors import CaffePGError, log
from caffepg.nn import env_net, initialization, net_file
from caffepg.nn.critic import critic_graph
from caffepg.nn.network import Network, RunContext
from caffepg.nn.outputs import ACTION, Outputs
from caffepg.nn.recurrent_state import NEEDS_ROLLOUTS
from caffepg.runs.checkpoints import Checkpoint
from caffepg.spaces import structure

S = TypeVar("S", bound=AgentSettings)
_THREADED_FROM = 10**8  # With fewer parameters × rows in a batch, BLAS threads only cost time.


class Components:
    """The parts of an agent. The training loop reads and saves them too.

    Args:
        settings: The run's settings.
        outputs: The agent's `outputs`.
        env: An env id, a function that makes an env, or an env object.
        env_factory: Makes the envs from an id or a function.
        comm: The ranks that train together.
        stack: Closes the envs, and restores the BLAS threads.
        checkpoint: If there is one, its model and its solver file are used.

    Attributes:
        rng: Shuffles the samples, and draws whatever else an algorithm needs.
        networks_made: The number of calls of `Agent.network`, each of which gets its own seed.
        critic_graphs: The layers of each network that `Agent.critic` has made.
        on_env_change: Is called with each change that is made through `envs`.
        advisor: If there is one, it sees each rollout.
    """

    def __init__(
        self,
        settings: AgentSettings,
        outputs: Sequence[Any],
        env: Any,
        env_factory: EnvFactory,
        comm: Comm,
        stack: contextlib.ExitStack,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.settings, self.comm, self.networks_made = settings, comm, 0
        check_rollout_size(settings.steps_per_rollout() or 1, settings.n_envs // comm.size)
        runtime.caffe()  # The thread limit reaches only the BLAS libraries that are loaded.
        stack.enter_context(blas.threads(1))
        own_slots, vec_env = _own_envs(settings, env, env_factory, comm, stack)
        spaces = (vec_env.observation_space, vec_env.action_space)
        settings.check_spaces(*spaces)

        overrides, warm_start = (scheduled(settings.learning_rate, 1), settings.max_grad_norm), None
        if checkpoint:
            model = Model.from_files(checkpoint.files, str(checkpoint.path), checkpoint.source)
            model.check_fits(*spaces, "the env")
            text = checkpoint.files["solver.prototxt"].decode()
            solver = solver_spec.parse(text, str(checkpoint.path), *overrides)
        else:
            warm_start = WarmStart(settings.start_from) if settings.start_from else None
            model = build_model(settings, outputs, *spaces, warm_start)
            if comm.rank == 0:
                if warm_start:
                    warm_start.warn_of_changes(settings, env)
                _warn_of_settings(settings, model)
            solver = solver_spec.read(settings.solver, *overrides)

        self._warm_start = warm_start
        self.model, self.collector = model, Collector(model, vec_env, own_slots, settings, comm)
        if warm_start:
            self.collector.restore_reward_statistics(warm_start.reward_statistics())
        elif model.normalizer and not checkpoint:
            model.normalizer.centre(self.collector.slots.obs, comm.allreduce)
        has_mask = any(comm.allgather(self.collector.slots.action_mask is not None, "masks"))
        stats = self.stats = EpisodeStats(settings.steps)
        self.run_context = RunContext(comm, lambda: stats.remaining, model.observations)
        self.learner = Learner(model, solver, settings, has_mask, self.run_context)

        work = sum(array.size for array in model.params.values()) * self.learner.sampler.capacity
        cores = min(len(os.sched_getaffinity(0)), 8) if comm.size == 1 else 1
        threads = settings.threads or (cores if work >= _THREADED_FROM else 1)
        if threads > 1:
            stack.enter_context(blas.threads(threads))
        self.policy = Policy(model, env_factory, settings.seed + comm.rank)
        self.rng = np.random.default_rng([settings.seed, 2, comm.rank])
        self.on_env_change: Callable[[Change], None] = lambda change: None
        self.envs = EnvAccess(self.collector, self.learner.lock, lambda x: self.on_env_change(x))
        self.critic_graphs: list[Graph] = []
        self.advisor: env_advice.Advisor | None = None

    def replay_buffer(self, capacity: int, renormalize: bool) -> ReplayBuffer:
        model = self.model
        if model.recurrent_state:
            raise CaffePGError(f"{NEEDS_ROLLOUTS}, so it cannot use a replay buffer")
        of_model = (model.codecs, model.normalized, model.adopted, self.collector.reward_normalizer)
        context = ReplayContext(self.settings, *of_model, self.rng, self.comm.size)
        return ReplayBuffer(capacity, renormalize, context)

    def network(self, prototxt: Any, options: Mapping[str, Any], initialize: Any = None) -> Network:
        """Make the run's next network. `initialize(network, rng)` may replace its fillers' work."""
        settings, number = self.settings, self.networks_made
        seed = int(np.random.SeedSequence([settings.seed, 4, number]).generate_state(1)[0])
        defaults: dict[str, Any] = {"seed": seed, "fast": settings.fast}
        if not sources.is_own_file("solver", options.get("solver")):
            defaults["learning_rate"] = settings.learning_rate
        network = Network(prototxt, **{**defaults, **options}, _run=self.run_context)
        network.number, self.networks_made = number, number + 1
        if initialize:
            initialize(network, np.random.default_rng(seed))
        if self._warm_start:
            self._warm_start.copy_into_network(network)
        return network

    def critic(self, count: int) -> Network:
        """Make the network of `Agent.critic`."""
        settings, model = self.settings, self.model
        graph, is_shipped = critic_graph(settings, model.observations, count)

        def initialize(network: Network, rng: np.random.Generator) -> None:
            graph, params = network.graph, network.parameters.arrays
            outputs = [f"q{number}/q" for number in range(count)] if count > 1 else ["q"]
            if settings.ortho_init:
                initialization.make_orthogonal(graph, params, dict.fromkeys(outputs, 1.0), rng)
            elif is_shipped:
                initialization.fill_as_pytorch(graph, params, rng)
            net_file.refuse(initialization.learning_problems(graph, params, outputs))

        options = {x: getattr(settings, x) for x in ("solver", "learning_rate", "max_grad_norm")}
        options.update(outputs=["q"], shapes={ACTION: model.actions.width, "q": count})
        options["batch_size"] = self.learner.sampler.capacity
        network = self.network(graph, options, initialize)
        self.critic_graphs.append(network.graph.pruned(["q"]))
        return network


def settings_for(
    kind: type[S],
    env: Any,
    arguments: Mapping[str, Any],
    comm: Comm,
    preset: Mapping[str, Any] | None = None,
    config: sources.Config | None = None,
) -> S:
    """Return the settings, including the options that an env object or `start_from` implies."""
    if is_object(env):
        arguments = {"n_envs": getattr(env, "num_envs", 1) * comm.size, **arguments}
    start_from = sources.start_of(config, arguments)
    inherited = WarmStart(start_from).options(env, kind) if start_from else {}
    settings = sources.resolve(kind, {**(preset or {}), **inherited}, config, arguments)
    if settings.env_kwargs:  # One new argument adds to those of the earlier run.
        settings.env_kwargs = {**inherited.get("env_kwargs", {}), **settings.env_kwargs}
    earlier = {**(preset or {}), **inherited, **(config.options if config else {})}
    dropped = [x for x in earlier.get("env_kwargs") or () if x not in settings.env_kwargs]
    if dropped and settings.env_kwargs:
        log.warning("env_kwargs replaces those of the config or preset, so %s is unset", dropped)
    for name in ("env_kwargs", "wrappers", "frame_stack", "workers", "native_vector", "envpool"):
        if is_object(env) and getattr(settings, name) != getattr(AgentSettings(), name):
            other = "" if name in ("native_vector", "envpool") else " or a function"
            raise CaffePGError(f"{name} needs an env id{other}, not an env object")
    sources.dump(None, None, settings)  # This refuses what could not be saved.
    return settings


def build_model(
    settings: AgentSettings,
    output_names: Sequence[Any],
    observation_space: Any,
    action_space: Any,
    warm_start: WarmStart | None = None,
) -> Model:
    """Return a new model with its initial parameters.

    The parameters come from the net's fillers, then from `pytorch_init` or `ortho_init`, then from
    `warm_start`, and then from the option `weights`. A later source wins.
    """
    names = distributions.chosen(action_space, settings)
    distribution = distributions.for_space(action_space, names, settings.squash)
    outputs = Outputs.named(output_names, distribution)
    graph, outputs, observations = env_net.build_graph(settings, outputs, observation_space)
    for space in (observations.space, action_space):
        structure.describe(space)  # This refuses a space that could not be saved.
    rng = np.random.default_rng([settings.seed, 0])
    model = Model(graph, observations, outputs, settings.fast, int(rng.integers(2**31)))
    if settings.normalize_obs:
        model.normalizer = ObservationNormalizer(observations)

    if settings.pytorch_init and settings.ortho_init:
        raise CaffePGError("pytorch_init and ortho_init both set the starting weights; choose one")
    if settings.pytorch_init:
        initialization.fill_as_pytorch(graph, model.params, rng)
    elif net_file.is_shipped(settings.net) if settings.ortho_init is None else settings.ortho_init:
        gains = {blob: 1.0 if blob == outputs.critic else 0.01 for blob in outputs.sizes}
        initialization.make_orthogonal(graph, model.params, gains, rng)
    if warm_start:
        warm_start.copy_into(model)
    for leaf in model.distribution.leaves:
        leaf.initialize(graph, model.params, settings)
    if settings.weights:
        initialization.load_weights(graph, model.params, Path(settings.weights))
    model.follow_schedules(settings, remaining=1.0)
    net_file.refuse(initialization.learning_problems(graph, model.params, outputs.blobs))
    return model


def _own_envs(
    settings: AgentSettings, env: Any, factory: EnvFactory, comm: Comm, stack: contextlib.ExitStack
) -> tuple[range, VecEnv]:
    """Return this rank's slots and their envs. The slots of a group stay on one rank."""
    size = settings.slots_per_group()
    groups = comm.own_part(settings.n_envs // size, "slots" if size == 1 else "groups")
    own_slots = range(groups.start * size, groups.stop * size)
    count, workers, native = len(own_slots), settings.workers, settings.native_vector
    if not settings.envpool:
        vec_env = factory.make_vec_env(env, count, workers, native)
    elif workers or native:
        other = "workers" if workers else "native_vector"
        raise CaffePGError(f"envpool steps the envs in its own threads, so it takes no {other}")
    else:
        vec_env = factory.make_envpool(env, count)
    stack.callback(vec_env.close)
    if vec_env.size != count:
        raise CaffePGError(
            f"n_envs asks for {count} envs, and the env object holds {vec_env.size}; "
            "give a function that makes one env"
        )
    return own_slots, vec_env


def _warn_of_settings(settings: AgentSettings, model: Model) -> None:
    """Warn of settings that are allowed, but that have no effect or would hardly learn here."""
    leaves = model.distribution.leaves
    for text in env_advice.of_actions(model):
        log.warning("%s", text)
    if model.normalizer and not model.normalizer.affine:
        log.warning(
            "normalize_obs has no effect here, because it leaves images and an Embed layer's "
            "indices as they are. A shipped net scales an image's values from 0 to 1 itself"
        )
    if settings.sequence_length and not model.recurrent_state:
        log.warning("sequence_length is ignored, since the net has no recurrent layer")
    if settings.sde_sample_freq > 0 and not any(leaf.name == "sde" for leaf in leaves):
        log.warning("sde_sample_freq is ignored, since use_sde is not set")
    if settings.clip_reward and settings.normalize_reward:
        log.warning(
            "clip_reward clips the env's own rewards, before normalize_reward scales them. Leave "
            "it out to clip as Stable-Baselines3 does: at 10, after the scaling"
        )
