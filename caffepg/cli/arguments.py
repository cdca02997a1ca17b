"""Declares the commands and their flags, and parses the command line."""

from __future__ import annotations

import argparse
import re
from typing import Any, NoReturn, Sequence

import caffepg
from caffepg.cli import training_flags
from caffepg.config import sb3_names
from caffepg.errors import CaffePGError, unknown

_COMMANDS = {
    "train": "train a new run; `caffepg train ALGO --help` lists an algorithm's options",
    "resume": "continue a run from its last checkpoint",
    "tune": "search for good settings, with Optuna",
    "eval": "play episodes with a run's policy",
    "runs": "show a table of runs, with their scores and the settings that differ",
    "plot": "draw learning curves and diagnostics",
    "export": "write a run's policy as a plain Caffe model, as ONNX or as C",
    "check": "show a net's layers, shapes and weights, and what training would refuse",
    "check-env": "try an env, and warn of what would make it hard to learn on",
    "gradcheck": "compare a net's gradients in Caffe with those of autodiff",
    "setup": "fetch Caffe and compile against it, which the first use does otherwise",
}
_OF_ENV = ["env_kwargs", "wrappers", "frame_stack"]


class _Parser(argparse.ArgumentParser):
    """A parser that raises CaffePGError, accepts no abbreviations, and reads -1e3 as a number."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self._negative_number_matcher = re.compile(r"^-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise CaffePGError(f"{message} (see {self.prog} --help)")


class _Version(argparse.Action):
    """Prints the version and the Caffe in use. Caffe is looked for only if the flag is given."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from caffepg.backend import runtime

        print(f"caffepg {caffepg.__version__}\nthrough {runtime.description()}")
        parser.exit()


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Return the parsed arguments. Underscores in a flag count as dashes, as in --n_envs."""
    argv = [re.sub(r"^--[^=]*", lambda m: str(m[0]).replace("_", "-"), word) for word in argv]
    parser = _Parser(prog="caffepg", description="Policy-gradient reinforcement learning on Caffe.")
    text = "show the version, and which Caffe is used"
    parser.add_argument("--version", action=_Version, nargs=0, help=text)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {n: subparsers.add_parser(n, help=h, description=h) for n, h in _COMMANDS.items()}
    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        raise CaffePGError(unknown("command", argv[0], commands))
    _add_other_flags(commands)
    _add_training_flags(commands)
    if argv[:1] in (["train"], ["tune"]):
        training_flags.add_options(commands[argv[0]], training_flags.algorithm_in(argv[1:]))
    if argv[:1] == ["check"]:
        finder = _Parser(add_help=False)
        finder.add_argument("--algorithm")
        algorithm = finder.parse_known_args(argv)[0].algorithm
        training_flags.add_options(commands["check"], algorithm)

    args, extra = parser.parse_known_args(argv)
    for word in extra:
        if word.startswith("-"):
            known = commands[args.command]._option_string_actions
            raise CaffePGError(sb3_names.unknown_option(word.partition("=")[0], known))
    if extra:
        commands[args.command].error(f"too many arguments: {' '.join(extra)}")
    return args


def _add_training_flags(commands: dict[str, Any]) -> None:
    """Add the flags of `train` and `tune` that are not options of an algorithm."""
    for name in ("train", "tune"):
        training_flags.add_task(commands[name])
        commands[name].usage = f"caffepg {name} ALGO ENV [options]"
    add = commands["train"].add_argument
    add("--out", metavar="DIR", help="the run directory (default: a new one under runs/)")
    add("--seeds", metavar="S", nargs="+", help="one run for each seed, in parallel, inside --out")

    add = commands["tune"].add_argument
    text = "the study; the same command resumes it (default: under runs/)"
    add("--out", metavar="DIR", help=text)
    add("--trials", metavar="N", default=30, help="in all (default: 30)")
    add("--seeds", metavar="N", default=2, help="runs in each trial (default: 2)")
    add("--confirm", metavar="N", default=5, help="fresh seeds for the best trial (default: 5)")
    add("--space", metavar="FILE", help="what to search, in YAML (default: the algorithm's own)")
    add("--jobs", metavar="N", help="processes (default: one for each core)")


def _add_other_flags(commands: dict[str, Any]) -> None:
    """Add the flags of the other commands."""
    for name in ("resume", "eval", "export"):
        commands[name].add_argument("run", metavar="RUN", help="a run directory")
    for name in ("resume", "eval"):
        commands[name].add_argument("--env", help="an env id, in place of the run's own")
    for name in ("eval", "export"):
        text = "use the model that evaluated best, not the last"
        commands[name].add_argument("--best", action="store_true", help=text)
    for name in ("train", "resume", "eval", "export", "check", "gradcheck"):
        commands[name].add_argument("--caffe-log", action="store_true", help="show Caffe's log")
    commands["resume"].add_argument("--steps", metavar="N", help="a new total of env steps")
    text = "where the run's own algorithm is now, if it has moved"
    commands["resume"].add_argument("--algorithm", metavar="MODULE:CLASS", help=text)
    text = "callbacks that the run does not make again by itself"
    commands["resume"].add_argument("--callback", metavar="MODULE:CLASS", nargs="+", help=text)
    text = "start new episodes, which costs no env steps but makes the resume inexact"
    commands["resume"].add_argument("--no-replay", action="store_true", help=text)

    add = commands["eval"].add_argument
    add("--episodes", metavar="N", default=20, help="how many (default: 20)")
    add("--seed", metavar="S", default=0, help="the first episode's seed (default: 0)")
    add("--stochastic", action="store_true", help="sample the actions")
    add("--max-steps", metavar="N", help="cut each episode off after so many steps")
    pairs = {"metavar": "KEY=VALUE", "nargs": "+", "action": training_flags.Merge}
    add("--env-kwargs", **pairs, type=training_flags.pairs, help="on top of the run's own")
    add("--reset-options", **pairs, type=training_flags.pairs, help="for each reset")
    add("--info-keys", metavar="KEY", nargs="+", help="to show the means of (default: the run's)")
    add("--workers", metavar="N", default=0, help="spread the episodes over this many processes")
    add("--render", action="store_true", help="watch the episodes in a window")
    add("--video", metavar="FILE", help="film the first episode, as .mp4 or .gif")
    add("--json", action="store_true", help='print {"mean", "std", "returns", ...}')

    add = commands["runs"].add_argument
    add("runs", metavar="DIR", nargs="+", help="run directories, or folders of them")
    add("--json", action="store_true", help="print a list with an object for each run")

    add = commands["plot"].add_argument
    add("runs", metavar="RUN", nargs="+", help="run directories, or folders of them")
    add("--out", metavar="FILE", help="the picture (default: plot.png in the first RUN)")

    add = commands["export"].add_argument
    add("--out", metavar="DIR", required=True, help="for deploy.prototxt and deploy.caffemodel")
    add("--onnx", action="store_true", help="write policy.onnx too")
    add("--c", action="store_true", help="write policy.h and policy.c too, in plain C99")
    text = "what the names in the C start with, to link several policies (default: policy)"
    add("--c-prefix", metavar="NAME", default="policy", help=text)

    add = commands["check"].add_argument
    add("prototxt", metavar="PROTOTXT", help="a net")
    add("--env", help="an env id, with which all the checks of train are made")
    text = "as for train; by default, one that learns the outputs that the net has"
    add("--algorithm", metavar="ALGO", help=text)
    training_flags.add_sources(commands["check"])
    commands["check"].usage = "caffepg check PROTOTXT [--env ENV] [the options of train]"

    add = commands["check-env"].add_argument
    add("env", metavar="ENV", help="a Gymnasium id, or module:Id")
    text = "random steps to play (default: 1000, and fewer for a slow env)"
    training_flags.add_some(commands["check-env"], ["steps"], text)
    remedies = ["normalize_obs", "normalize_reward", "reward_scale", "clip_reward", "squash", "net"]
    training_flags.add_some(commands["check-env"], ["seed", *_OF_ENV, *remedies])

    add = commands["gradcheck"].add_argument
    add("prototxt", metavar="NET", help="a prototxt, or a shipped net's name")
    add("--env", required=True, help="the env id whose observations and actions to use")
    text = "by default, the frameworks that are installed; finite differences need none"
    choices = ["torch", "jax", "differences"]
    add("--with", dest="references", nargs="+", choices=choices, default=[], help=text)
    of_net = ["critic_net", "blobs", "net_arch", "activation", "weights", "distribution", "squash"]
    of_net += ["lstm_hidden_size", "n_lstm_layers", "features_extractor"]
    training_flags.add_some(commands["gradcheck"], of_net + _OF_ENV)
