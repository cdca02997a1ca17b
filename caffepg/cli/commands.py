"""Implements the commands. `caffepg NAME` calls `run_NAME`, which may return an exit status.

A command imports the modules that only it needs, so that the other commands start faster.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import functools
import json
import os
import sys
from typing import Iterator

import numpy as np

import caffepg
from caffepg import comm, own_files
from caffepg.agent.evaluation import EvalResult, EvalSettings, run_evaluation
from caffepg.backend import runtime
from caffepg.backend.install import cache
from caffepg.backend.tuned import native
from caffepg.cli import training_flags
from caffepg.config import config_file, options
from caffepg.config.resolve import OptionSources
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError, log
from caffepg.report import formatting
from caffepg.runs import directory
from caffepg.training.api import Run


def _task(args: argparse.Namespace) -> tuple[str, str]:
    """Return the algorithm and the env, from the arguments, a config file or `start_from`."""
    file = config_file.Config({}) if args.config is None else config_file.read(args.config)
    algorithm, env = args.algorithm or file.algorithm, args.env or file.env
    start_from = OptionSources(AgentSettings, training_flags.given(args), config=file).start_from()
    if start_from:
        source = directory.open_run(start_from)[1]
        algorithm, env = algorithm or source.algorithm, env or source.env
    if algorithm is None or env is None:
        example = f"caffepg {args.command} ppo CartPole-v1"
        raise CaffePGError(f"{args.command} needs ALGO and ENV, as in: {example}")
    return algorithm, env


def run_train(args: argparse.Namespace) -> int | None:
    own = {"config": args.config, "preset": not args.no_preset, "out": args.out}
    (algorithm, env), given = _task(args), training_flags.given(args)
    train = functools.partial(caffepg.train, algorithm, env, final_evaluation=True, **own, **given)
    if args.seeds:
        from caffepg.cli import seeds

        return seeds.train_each(train, args.seeds, _report)
    _report(train(verbose=True))
    return None


def run_tune(args: argparse.Namespace) -> None:
    from caffepg.tuning import results

    (algorithm, env), given = _task(args), training_flags.given(args)
    names = ("out", "trials", "seeds", "confirm", "space", "jobs", "config")
    own = {name: getattr(args, name) for name in names}
    results.report(caffepg.tune(algorithm, env, preset=not args.no_preset, **own, **given))


def run_resume(args: argparse.Namespace) -> None:
    own = {"algorithm": args.algorithm, "replay": not args.no_replay, "final_evaluation": True}
    own["without"] = args.without
    _report(caffepg.resume(args.run, args.steps, args.env, args.callback, verbose=True, **own))


def _report(run: Run) -> None:
    """Print a finished run's score and its path. Only rank 0 does so."""
    if run.evaluation:
        print(_summary(EvalResult(np.array(run.evaluation["returns"]), run.evaluation["metrics"])))
    if comm.world().rank == 0:
        print(f"run saved in {run.path}", flush=True)


def _summary(result: EvalResult) -> str:
    returns = result.returns
    score = formatting.with_deviation(returns.mean(), returns.std())
    parts = [f"mean return {score} over {len(returns)} episodes"]
    for name, mean in result.metrics.items():
        label = "success rate" if name == "success_rate" else name
        parts.append(f"{label} {formatting.shown(mean)}")
    return ", ".join(parts)


def run_eval(args: argparse.Namespace) -> None:
    policy, saved = caffepg.load(args.run, args.best), directory.open_run(args.run)[1].options
    env, kwargs = args.env, args.env_kwargs or {}
    if env is None:
        env = saved.get("eval_env") or policy.env_source.id
        kwargs = {**saved.get("eval_env_kwargs", {}), **kwargs}
    if env is None:
        raise CaffePGError("this run was not trained on an env id, so name one with --env")
    settings = EvalSettings(
        episodes=args.episodes,
        seed=args.seed,
        deterministic=not args.stochastic,
        max_steps=args.max_steps,
        info_keys=args.info_keys or saved.get("info_keys", ()),
        workers=args.workers,
        render=args.render,
    )
    source = policy.env_source.for_evaluation(env, kwargs, args.reset_options)
    log.info("evaluating on %s", env)
    if args.render and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        log.warning("there is no display to open a window on; --video FILE needs none")
    with _prints_on_stderr():  # An env's own output would spoil the JSON.
        result = run_evaluation(policy, source, settings, args.video)
    if args.video:
        log.info("wrote %s", args.video)
    returns = result.returns
    metrics = {"mean": returns.mean(), "std": returns.std(), "returns": returns.tolist()}
    print(json.dumps({**result.metrics, **metrics}) if args.json else _summary(result))


@contextlib.contextmanager
def _prints_on_stderr() -> Iterator[None]:
    """Redirect stdout to stderr, both for Python and for an env's native code."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)


def run_plot(args: argparse.Namespace) -> None:
    from caffepg.report import plots

    drawing = plots.plot(args.runs, args.out)
    out = directory.as_path(args.out or args.runs[0])
    if not args.out:
        (out,) = own_files.write(out, {"plot.png": plots.encoded(drawing, "png")})
    print(f"wrote {out}")


def run_runs(args: argparse.Namespace) -> None:
    from caffepg.report import run_table

    runs = run_table.summaries([directory.as_path(path) for path in args.runs])
    print(json.dumps(runs, indent=1, default=str) if args.json else run_table.table(runs))


def run_export(args: argparse.Namespace) -> None:
    options = {"best": args.best, "onnx": args.onnx, "c": args.c, "c_prefix": args.c_prefix}
    for path in caffepg.export(args.run, args.out, **options):
        print(f"wrote {path}")


def run_check(args: argparse.Namespace) -> None:
    from caffepg.cli import check

    given = training_flags.given(args)
    file = config_file.read(args.config) if args.config else config_file.Config({})
    env, algorithm = args.env or file.env, args.algorithm or file.algorithm
    if env:
        check.with_env(args.prototxt, env, algorithm, given, args.config, not args.no_preset)
    else:
        of_net = {name: given[name] for name in given.keys() & options.declared(AgentSettings)}
        check.check(OptionSources(AgentSettings, of_net).resolve(), args.prototxt)


def run_check_env(args: argparse.Namespace) -> int:
    from caffepg.cli.check_env import check_env

    return check_env(args.env, training_flags.given(args))


def run_gradcheck(args: argparse.Namespace) -> int:
    from caffepg.interop import gradcheck

    given = {**training_flags.given(args), "net": args.prototxt}
    return gradcheck.report(*gradcheck.check(args.env, given, args.references))


def run_setup(args: argparse.Namespace) -> None:
    cache.complete_pycaffe_environment()
    runtime.caffe()
    layers = "tuned" if native.available() else "stock"
    print(f"ready: {runtime.description()}, with {layers} layers")
