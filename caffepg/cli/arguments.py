"""Declares the commands and their flags, and parses the command line."""

from __future__ import annotations

import argparse
import re
from typing import Any, NoReturn, Sequence

import caffepg
from caffepg.cli import training_flags
from caffepg.config import options, sb3_names
from caffepg.config.options import Trait
from caffepg.config.settings import AgentSettings
from caffepg.errors import CaffePGError, unknown

_COMMANDS = {
    "train": "Train a new run. `caffepg train ALGO --help` lists an algorithm's options.",
    "resume": "Continue a run from its last checkpoint.",
    "tune": "Search for good settings with Optuna.",
    "eval": "Play episodes with a run's policy, and print their mean return.",
    "runs": "Show a table of runs, with their scores and the settings that differ.",
    "plot": "Draw the learning curves and diagnostics of runs.",
    "export": "Write a run's policy as a plain Caffe model, as ONNX or as C.",
    "check": "Show a net's layers and shapes, and anything that training would refuse.",
    "check-env": "Try an env, and warn of anything that would make learning hard.",
    "gradcheck": "Compare a net's gradients in Caffe with those from autodiff.",
    "setup": "Download Caffe and compile against it now, instead of on first use.",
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


def parsers() -> tuple[argparse.ArgumentParser, dict[str, Any]]:
    """Return the main parser and each command's, without the options of any algorithm."""
    parser = _Parser(prog="caffepg", description="Policy-gradient reinforcement learning on Caffe.")
    text = "Show the version of caffepg, and which Caffe it uses."
    parser.add_argument("--version", action=_Version, nargs=0, help=text)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {n: subparsers.add_parser(n, help=h, description=h) for n, h in _COMMANDS.items()}
    _add_training_flags(commands)
    _add_other_flags(commands)
    return parser, commands


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Return the parsed arguments."""
    parser, commands = parsers()
    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        raise CaffePGError(unknown("command", argv[0], commands))
    if argv[:1] in (["train"], ["tune"]):
        training_flags.add_options(commands[argv[0]], _algorithm_in(argv))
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


def _algorithm_in(argv: Sequence[str]) -> str | None:
    """Return the algorithm of `train` or `tune`, which decides the flags that the command has.

    If ALGO is not the first argument, the arguments are parsed with the flags of the shipped
    algorithms. So ALGO or --config has to come before the first flag of a user's own algorithm.
    """
    command, *words = argv
    if words and not words[0].startswith("-"):
        return words[0]
    parser = parsers()[1][command]
    training_flags.add_options(parser, None)
    words = [word for word in words if word not in ("-h", "--help")]
    unknown_words = parser.parse_known_args(words)[1]
    args = parser.parse_args(words[: words.index(unknown_words[0])] if unknown_words else words)
    if args.algorithm or args.config is None:
        return args.algorithm
    from caffepg.config import config_file  # It imports numpy, which --help should not wait for.

    return config_file.read(args.config).algorithm


def _add_training_flags(commands: dict[str, Any]) -> None:
    """Add the flags of `train` and `tune` that are not options of an algorithm."""
    for name in ("train", "tune"):
        training_flags.add_task(commands[name])
        commands[name].usage = f"caffepg {name} ALGO ENV [options]"
    add = commands["train"].add_argument
    add("--out", metavar="DIR", help="The run directory. The default is a new one under runs/.")
    add(
        "--seeds",
        metavar="S",
        nargs="+",
        help="Train one run for each seed, in parallel, in folders of --out.",
    )

    add = commands["tune"].add_argument
    text = (
        "The directory of the study to start or to continue. The default is a new one under runs/."
    )
    add("--out", metavar="DIR", help=text)
    add("--trials", metavar="N", default=30, help="The total number of trials (default: 30).")
    add("--seeds", metavar="N", default=2, help="The number of runs in each trial (default: 2).")
    add(
        "--confirm",
        metavar="N",
        default=5,
        help="The number of new seeds to test the best trial on (default: 5).",
    )
    add(
        "--space",
        metavar="FILE",
        help="A YAML file with the search space. Each algorithm has a default.",
    )
    add(
        "--jobs",
        metavar="N",
        help="The number of trials at a time. The default is one for each core.",
    )


def _add_other_flags(commands: dict[str, Any]) -> None:
    """Add the flags of the other commands."""
    for name in ("resume", "eval", "export"):
        commands[name].add_argument("run", metavar="RUN", help="A run directory.")
    for name in ("resume", "eval"):
        commands[name].add_argument("--env", help="An env id to use instead of the run's own.")
    for name in ("eval", "export"):
        text = "Use the model with the best evaluation instead of the last model."
        commands[name].add_argument("--best", action="store_true", help=text)
    for name in ("train", "resume", "eval", "export", "check", "gradcheck"):
        commands[name].add_argument(
            "--caffe-log", action="store_true", help="Show Caffe's own log."
        )
    for name in ("train", "tune", "resume", "eval", "export", "check", "gradcheck"):
        text = "Run the Python files that have come inside a run's folder."
        commands[name].add_argument("--trust-code", action="store_true", help=text)
    commands["resume"].add_argument(
        "--steps", metavar="N", help="A new total of env steps, which extends the run."
    )
    text = "The run's algorithm, if its class can no longer be imported by the recorded name."
    commands["resume"].add_argument("--algorithm", metavar="MODULE:CLASS", help=text)
    text = "Callbacks that the run was given as objects, and so cannot make again by itself."
    commands["resume"].add_argument("--callback", metavar="MODULE:CLASS", nargs="+", help=text)
    text = "Go on without these callbacks, or without the changes to these attributes of the envs."
    commands["resume"].add_argument("--without", metavar="NAME", nargs="+", default=[], help=text)
    text = "Start new episodes instead of replaying the unfinished ones. The resume is not exact."
    commands["resume"].add_argument("--no-replay", action="store_true", help=text)

    add = commands["eval"].add_argument
    add("--episodes", metavar="N", default=20, help="The number of episodes (default: 20).")
    add("--seed", metavar="S", default=0, help="The seed of the first episode (default: 0).")
    add("--stochastic", action="store_true", help="Sample actions instead of taking the likeliest.")
    add("--max-steps", metavar="N", help="Cut each episode off after this many steps.")
    pairs = {"metavar": "KEY=VALUE", "nargs": "+", "action": training_flags.Merge}
    add(
        "--env-kwargs",
        **pairs,
        type=training_flags.pairs,
        help="Keyword arguments for the env, which override those of the run.",
    )
    add(
        "--reset-options",
        **pairs,
        type=training_flags.pairs,
        help="The `options` for each reset of the env.",
    )
    add(
        "--info-keys",
        metavar="KEY",
        nargs="+",
        help="Keys of `info` whose means are shown. The default is those of the run.",
    )
    add("--workers", metavar="N", default=0, help="Spread the episodes over this many processes.")
    add("--render", action="store_true", help="Show the episodes in a window.")
    add("--video", metavar="FILE", help="Record the first episode in a .mp4 or .gif file.")
    add("--json", action="store_true", help="Print a JSON object with mean, std and returns.")

    add = commands["runs"].add_argument
    add("runs", metavar="DIR", nargs="+", help="Run directories, or folders that hold runs.")
    add("--json", action="store_true", help="Print a JSON list with an object for each run.")

    add = commands["plot"].add_argument
    add("runs", metavar="RUN", nargs="+", help="Run directories, or folders that hold runs.")
    add(
        "--out",
        metavar="FILE",
        help="The picture to write. The default is plot.png in the first RUN.",
    )

    add = commands["export"].add_argument
    add("--out", metavar="DIR", required=True, help="The folder to write the exported files to.")
    add("--onnx", action="store_true", help="Also write policy.onnx.")
    add("--c", action="store_true", help="Also write policy.h and policy.c, in plain C99.")
    text = (
        "The prefix of the C names (default: policy). Policies in one program need different ones."
    )
    add("--c-prefix", metavar="NAME", default="policy", help=text)

    add = commands["check"].add_argument
    add("prototxt", metavar="PROTOTXT", help="The net to check.")
    add("--env", help="An env id. With it, the command makes every check that train makes.")
    text = "The algorithm to check for. The default is one that suits the net's outputs."
    add("--algorithm", metavar="ALGO", help=text)
    training_flags.add_sources(commands["check"])
    commands["check"].usage = "caffepg check PROTOTXT [--env ENV] [the options of train]"

    add = commands["check-env"].add_argument
    add("env", metavar="ENV", help="A Gymnasium id, or module:Id to import a module first.")
    text = "The number of random steps to play (default: 1000). A slow env plays fewer."
    training_flags.add_some(commands["check-env"], ["steps"], text)
    remedies = ["normalize_obs", "normalize_reward", "reward_scale", "clip_reward", "squash", "net"]
    training_flags.add_some(commands["check-env"], ["seed", *_OF_ENV, *remedies])

    add = commands["gradcheck"].add_argument
    add("prototxt", metavar="NET", help="A prototxt file, or the name of a shipped net.")
    add("--env", required=True, help="The id of the env that supplies observations and actions.")
    text = "What to compare with. The default is the installed frameworks, or finite differences."
    choices = ["torch", "jax", "differences"]
    add("--with", dest="references", nargs="+", choices=choices, default=[], help=text)
    of_net = options.names_with(Trait.NET, AgentSettings)
    of_net = [name for name in of_net if name not in ("net", "sequence_length")]
    others = ["weights", "distribution", "squash", *_OF_ENV]
    training_flags.add_some(commands["gradcheck"], of_net + others)
