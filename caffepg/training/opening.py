"""Opens a run in memory, new or from a checkpoint. Nothing here writes to a run's directory."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Collection, Iterator, Mapping, NamedTuple, Sequence

from caffepg import algorithms
from caffepg.agent import build
from caffepg.algorithms.base import Algorithm
from caffepg.comm import Comm, world
from caffepg.config import config_file, kinds, zoo
from caffepg.config.convert import converted
from caffepg.config.options import Option
from caffepg.config.resolve import OptionSources
from caffepg.config.settings import Settings
from caffepg.envs.make import is_same_id
from caffepg.envs.source import EnvSource
from caffepg.errors import CaffePGError, log
from caffepg.runs import directory
from caffepg.runs.checkpoints import Checkpoint
from caffepg.training import callbacks
from caffepg.training.trainer import EVAL_OBJECT, Objects, Trainer


class Resumption(NamedTuple):
    """The checkpoint that a run continues from."""

    checkpoint: Checkpoint
    state: Mapping[str, Any]
    replay: bool  # whether the unfinished episodes are played again
    without: Collection[str]  # the callbacks and the changes to the envs that may be left out


class Request(NamedTuple):
    """The arguments of `train` or `resume`, as `open_run` takes them."""

    algorithm: type[Algorithm]
    sources: OptionSources[Any]
    objects: Objects
    resumption: Resumption | None = None

    @property
    def name(self) -> str:
        return algorithms.name_of(self.algorithm)

    @property
    def origins(self) -> list[str]:
        """Where the settings come from, in words."""
        if self.resumption:
            return [f"from the checkpoint at step {self.resumption.state['steps']:,}"]
        return self.sources.names()


def open_run(request: Request, comm: Comm, stack: contextlib.ExitStack) -> Trainer:
    """Return a trainer that is ready for its next update. `stack` closes it."""
    resumption = request.resumption
    checkpoint = resumption.checkpoint if resumption else None
    setup = build.set_up(request.sources, comm, stack, checkpoint)
    trainer = Trainer(request.algorithm, setup, request.objects)
    if resumption:
        trainer.restore(resumption.checkpoint, resumption.state, resumption.without)
        steps = trainer.agent.plan_replay(resumption.replay)
        if steps and comm.rank == 0 and trainer.steps < trainer.settings.steps:
            log.info(
                f"replaying the {steps:,} env steps of the unfinished episodes, so that the resume "
                "is exact. --no-replay, or replay=False, starts new episodes instead"
            )
    else:
        trainer.begin()
    trainer.start_callbacks()
    if resumption:
        trainer.agent.refuse_lost_changes(resumption.without)
    elif setup.settings.start_from or setup.settings.weights:
        trainer.evaluate_start()
    return trainer


@contextlib.contextmanager
def in_memory(algorithm: Any, env: Any, **options: Any) -> Iterator[Trainer]:
    """Yield a new trainer without a preset or a run directory, for tuning and for benchmarks."""
    request = new_run(algorithm, env, options, preset=False)
    sources = dataclasses.replace(request.sources, are_saved=True)
    with contextlib.ExitStack() as stack:
        yield open_run(request._replace(sources=sources), world(), stack)


def new_run(
    algorithm: Any,
    env: Any,
    options: Mapping[str, Any],
    config: Any = None,
    preset: bool = True,
    callback: Any = None,
) -> Request:
    """Check the arguments of `train`, and read its config file and its preset."""
    objects, arguments = _split_objects(callback, options)
    kind = algorithms.find(algorithm)
    name = algorithms.name_of(kind)
    source = EnvSource(env)
    file = None
    if config is not None:
        file = config_file.read(directory.as_path(config))
        file = zoo.translated(file, kind.Settings, name, source.id)
    tuned = algorithms.preset(name, source.id) if preset else {}
    sources = OptionSources(kind.Settings, arguments, source, tuned, file, algorithm=name)
    return Request(kind, sources, objects)


def resumed_run(
    checkpoint: Checkpoint,
    steps: Any,
    env: Any,
    callback: Any,
    algorithm: Any,
    eval_env: Any,
    replay: bool,
    without: Any,
) -> Request:
    """Check the arguments of `resume` against the run that `checkpoint` belongs to."""
    path = checkpoint.source.parent
    saved = directory.settings_of(checkpoint)
    was_trained_here = "solver.solverstate" in checkpoint.files
    kind = algorithms.find_again(saved.algorithm if was_trained_here else None, algorithm, path)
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

    state = directory.state_of(checkpoint, saved)
    without = Option("without", kinds.kind_of(Sequence[str])).convert(without)
    options = dict(saved.options)
    named = options.get("callbacks", [])
    options["callbacks"] = [x for x in named if {x, x.rpartition(":")[2]}.isdisjoint(without)]
    if eval_env is not None:
        options["eval_env"] = eval_env
    if steps is not None:
        options.update(_extended(options, converted(Settings, {"steps": steps})["steps"], state))
    if env is None:
        source = EnvSource(saved.env)
    elif isinstance(env, str):
        source = EnvSource(env)
        if not is_same_id(env, saved.env):
            log.warning(
                "%s continues on the env %s, which replaces the env that it had recorded", path, env
            )
            options["env_kwargs"] = {}  # They were arguments of the previous env.
            replay = False  # The recorded actions were meant for that env too.
    else:
        source = EnvSource(env, stands_for=saved.env)
    objects, arguments = _split_objects(callback, options)
    sources = OptionSources(kind.Settings, arguments, source)
    return Request(kind, sources, objects, Resumption(checkpoint, state, replay, without))


def _extended(options: Mapping[str, Any], steps: int, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that change if a run is extended to `steps`."""
    target = options["target_score"]
    best = state["best_score"]
    if target is None or best is None or best < target or steps <= state["steps"]:
        return {"steps": steps}
    # A target that has been reached would stop the run at once. Its evaluations go on.
    eval_freq = Settings(eval_freq=options["eval_freq"], target_score=target).evaluates_every()
    return {"steps": steps, "target_score": None, "eval_freq": eval_freq}


def _split_objects(callback: Any, options: Mapping[str, Any]) -> tuple[Objects, dict[str, Any]]:
    """Divide the arguments into those that a config file cannot hold, and the options."""
    options = dict(options)
    names, made = callbacks.split(callback)
    if names:
        earlier = converted(Settings, {"callbacks": options.get("callbacks", [])})["callbacks"]
        options["callbacks"] = list(dict.fromkeys([*earlier, *names]))
    eval_env = options.get("eval_env")
    if eval_env is None or isinstance(eval_env, str):
        return Objects(made), options
    return Objects(made, eval_env), {**options, "eval_env": None}
