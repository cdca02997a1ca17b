"""Plain functions that build the parts of an agent: its settings, its envs and its model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from pathlib import Path
from typing import Any, Collection, NamedTuple, Sequence

import numpy as np

from caffepg import distributions, machine
from caffepg.agent import scaling
from caffepg.agent.collector import check_rollout_size
from caffepg.agent.model import Model
from caffepg.agent.pretrained import Pretrained
from caffepg.agent.warm_start import WarmStart
from caffepg.backend import blas, runtime
from caffepg.backend.prototxt import solver_spec
from caffepg.comm import Comm
from caffepg.config import effects, options
from caffepg.config.options import Fact, scheduled
from caffepg.config.resolve import OptionSources, S
from caffepg.config.settings import AgentSettings
from caffepg.envs import action_map, contract, global_random
from caffepg.envs.normalizers import ObservationNormalizer
from caffepg.envs.source import EnvSource
from caffepg.envs.vec_env import VecEnv
from caffepg.errors import CaffePGError, log
from caffepg.nn import env_net, initialization, net_file
from caffepg.nn.outputs import Outputs
from caffepg.recording import decorator
from caffepg.runs.checkpoints import Checkpoint
from caffepg.spaces import structure
from caffepg.spaces.compatibility import is_rescaled

_THREADED_FROM = 10**8  # With fewer parameters × rows in a batch, BLAS threads only cost time.


class Setup(NamedTuple):
    """The settings and the open envs of a run, from which an agent is built.

    Attributes:
        settings: The final settings.
        env_source: The env, with the settings' arguments and wrappers.
        vec_env: This rank's envs.
        comm: The ranks that train together.
        stack: Closes the envs, and restores the BLAS threads.
        warm_start: The run that is fine-tuned, if there is one.
        pretrained: The caffemodel that a new run starts from, if there is one.
        checkpoint: The checkpoint that is resumed, if there is one.
        given: The names of the options that the user has set for this very run.
    """

    settings: Any
    env_source: EnvSource
    vec_env: VecEnv
    comm: Comm
    stack: contextlib.ExitStack
    warm_start: WarmStart | None
    pretrained: Pretrained | None
    checkpoint: Checkpoint | None
    given: Collection[str]


def settings_of(sources: OptionSources[S]) -> S:
    """Return the settings of a new run, without making its envs."""
    warm_start = WarmStart.named_in(sources)
    return sources.resolve(warm_start.run if warm_start else None)


def set_up(
    sources: OptionSources[Any],
    comm: Comm,
    stack: contextlib.ExitStack,
    checkpoint: Checkpoint | None = None,
) -> Setup:
    """Resolve the settings, and make this rank's envs."""
    warm_start = None if checkpoint else WarmStart.named_in(sources)
    earlier = warm_start.run if warm_start else None
    if sources.env.num_envs:
        sources = dataclasses.replace(sources, n_envs=sources.env.num_envs * comm.size)
    settings = sources.resolve(earlier)
    env_source = sources.env.with_options(vars(settings))
    if not checkpoint:  # The object that a resume is given takes the place of the whole env.
        env_source.refuse_for_object(
            env_kwargs=settings.env_kwargs,
            wrappers=settings.wrappers,
            frame_stack=settings.frame_stack > 1,
            workers=settings.workers,
            native_vector=settings.native_vector,
            envpool=settings.envpool,
        )

    size = len(own_slots(settings, comm))
    check_rollout_size(settings.steps_per_rollout() or 1, size)
    runtime.caffe()  # The thread limit reaches only the BLAS libraries that are loaded.
    stack.enter_context(blas.threads(1))
    if not settings.jit:
        stack.enter_context(decorator.switched_off())
    step = int(checkpoint.path.name) if checkpoint else 0
    stack.enter_context(global_random.seeded(settings.seed, comm.rank, step))
    vec_env = env_source.make_vec_env(
        size, settings.workers, settings.native_vector, settings.envpool
    )
    stack.callback(vec_env.close)
    if vec_env.size != size:  # A function has returned a vector env.
        settings = dataclasses.replace(sources, n_envs=vec_env.size * comm.size).resolve(earlier)
    if vec_env.size != len(own_slots(settings, comm)):
        raise CaffePGError(
            f"n_envs asks for {size} envs, and the env object holds {vec_env.size}; leave n_envs "
            "out, or give a function that makes one env"
        )
    settings.check_spaces(vec_env.observation_space, vec_env.action_space)
    if checkpoint:
        return Setup(settings, env_source, vec_env, comm, stack, None, None, checkpoint, ())
    contract.refuse_statistics(vec_env)
    given = sources.given()
    pretrained = Pretrained(Path(settings.weights)) if settings.weights else None
    if pretrained:
        settings = pretrained.applied_to(settings, given)
    return Setup(settings, env_source, vec_env, comm, stack, warm_start, pretrained, None, given)


def own_slots(settings: AgentSettings, comm: Comm) -> range:
    """Return this rank's slots among those of all ranks. The slots of a group stay together."""
    size = settings.slots_per_group()
    groups = comm.own_part(settings.n_envs // size, "slots" if size == 1 else "groups")
    return range(groups.start * size, groups.stop * size)


def model_for(setup: Setup, outputs: Sequence[Any]) -> tuple[Model, dict[str, Any]]:
    """Return the checkpoint's model or a new one, and the values of the open options."""
    checkpoint = setup.checkpoint
    spaces = (setup.vec_env.observation_space, setup.vec_env.action_space)
    if checkpoint:
        model = Model.from_files(checkpoint.files, str(checkpoint.path), checkpoint.source)
        model.check_fits(*spaces, "the env")
        return model, {}

    settings = setup.settings
    left_open = [x for x in options.switched_off(type(settings)) if getattr(settings, x) is None]
    if settings.flatten_grids is None:
        flattens = scaling.flattens_grids(settings, setup.vec_env, setup.comm)
        settings = dataclasses.replace(settings, flatten_grids=flattens)
    model = build_model(settings, outputs, *spaces, setup.warm_start, setup.pretrained)
    chosen = {
        "flatten_grids": settings.flatten_grids,
        "normalize_obs": model.normalizer is not None,
        "normalize_reward": settings.normalize_reward,
        "rescale_actions": is_rescaled(model.actions),
    }
    if settings.normalize_reward is None:
        chosen["normalize_reward"] = scaling.reward_normalization(settings, model.outputs)
    effects.check(settings, setup.given, facts_of(model, spaces[0]))
    if setup.vec_env.has_attr(action_map.ATTRIBUTE):
        model.action_map = setup.vec_env.call(action_map.ATTRIBUTE)[0]
    if setup.comm.rank == 0:
        if setup.warm_start:
            setup.warm_start.warn_of_changes(settings, setup.env_source)
        _warn_of_settings(settings)
    return model, {name: chosen[name] for name in left_open}


def solver_for(setup: Setup) -> Any:
    """Return the SolverParameter of the checkpoint, or else that of the option `solver`."""
    base_lr = scheduled(setup.settings.learning_rate, remaining=1)
    max_grad_norm = setup.settings.max_grad_norm
    if setup.checkpoint:
        text = setup.checkpoint.files["solver.prototxt"].decode()
        return solver_spec.parse(text, str(setup.checkpoint.path), base_lr, max_grad_norm)
    return solver_spec.read(setup.settings.solver, base_lr, max_grad_norm)


def threads_for(setup: Setup, model: Model, batch_size: int) -> int:
    """Return the option `threads`, or else the number of BLAS threads that suits the net."""
    if setup.settings.threads:
        return setup.settings.threads
    work = sum(array.size for array in model.params.values()) * batch_size
    if work < _THREADED_FROM or setup.comm.size > 1:
        return 1
    return min(machine.cpu_count(), 8)


def build_model(
    settings: AgentSettings,
    output_names: Sequence[Any],
    observation_space: Any,
    action_space: Any,
    warm_start: WarmStart | None = None,
    pretrained: Pretrained | None = None,
) -> Model:
    """Return a new model with its initial parameters.

    The parameters come from the net's fillers, then from `pytorch_init` or `ortho_init`, then from
    `warm_start`, and then from `pretrained`. A later source wins.
    """
    names = distributions.chosen(action_space, settings)
    distribution = distributions.for_space(
        action_space, names, settings.squash, clips_log_std=settings.separate_critic
    )
    outputs = Outputs.named(output_names, distribution)
    graph, outputs, observations = env_net.build_graph(settings, outputs, observation_space)
    for space in (observations.space, action_space):
        structure.describe(space)  # This refuses a space that could not be saved.
    rescales, normalizes = settings.rescale_actions, settings.normalize_obs
    if scaling.rescales_actions(graph, outputs) if rescales is None else rescales:
        outputs = outputs.rescaled()
    if normalizes is None:
        normalizes = scaling.normalizes_obs(graph, observations)
    if normalizes:
        observations = observations.for_normalizer()
    rng = np.random.default_rng([settings.seed, 0])
    model = Model(graph, observations, outputs, settings.fast, int(rng.integers(2**31)))
    model.obeys_masks = settings.action_masks
    if observations.space != observation_space and structure.is_supported(observation_space):
        model.env_space = observation_space
    if normalizes:
        follows_sb3 = settings.features_extractor is not None
        model.normalizer = ObservationNormalizer(observations, has_fixed_epsilon=follows_sb3)

    if settings.pytorch_init and settings.ortho_init:
        raise CaffePGError("pytorch_init and ortho_init both set the starting weights; choose one")
    if settings.pytorch_init:
        initialization.fill_as_pytorch(graph, model.params, rng)
    elif net_file.is_shipped(settings.net) if settings.ortho_init is None else settings.ortho_init:
        gains = {blob: 1.0 if blob == outputs.critic else 0.01 for blob in outputs.sizes}
        initialization.make_orthogonal(graph, model.params, gains, rng)
    if warm_start:
        warm_start.copy_into(model)
    is_learnt = warm_start and not warm_start.sets_anew("log_std_init", settings)
    for leaf in () if is_learnt else model.distribution.leaves:
        leaf.initialize(graph, model.params, settings)
    if pretrained:
        pretrained.copy_into(model)
    model.follow_schedules(settings, remaining=1.0)
    net_file.refuse(initialization.learning_problems(graph, model.params, outputs.blobs))
    return model


def facts_of(model: Model, observation_space: Any) -> Fact:
    """Return what is true of a model and its env, among the things that options depend on."""
    leaves = model.distribution.leaves
    holds = {
        Fact.BOX: any(leaf.is_continuous for leaf in leaves),
        Fact.SDE: any(leaf.name == "sde" for leaf in leaves),
        Fact.RECURRENT: bool(model.recurrent_state),
        Fact.NUMBERS: bool(model.observations.numeric_inputs),
        Fact.GRID: scaling.has_grid(observation_space),
    }
    return functools.reduce(operator.or_, (fact for fact in holds if holds[fact]), Fact(0))


def _warn_of_settings(settings: AgentSettings) -> None:
    """Warn of settings that are allowed, but that are hardly what was meant."""
    if settings.clip_reward and settings.normalize_reward is True:
        log.warning(
            "clip_reward clips the env's own rewards, before normalize_reward scales them. Leave "
            "it out to clip as Stable-Baselines3 does: at 10, after the scaling"
        )
