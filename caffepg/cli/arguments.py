"""The commands and their flags. The training flags come from the algorithms' settings."""

from __future__ import annotations

import argparse
import re
from typing import Any, NoReturn, Sequence

import caffepg
from caffepg import algorithms, options
from caffepg.errors import CaffePGError, unknown

_COMMANDS = {
    "train": "train a new run; `caffepg train ALGO --help` lists an algorithm's options",
    "resume": "continue a run from its last checkpoint",
    "eval": "play episodes with a run's policy",
    "plot": "draw learning curves and diagnostics",
    "export": "write a run's policy as a plain Caffe model",
    "check": "show a net's layers, shapes and weights, and what training would refuse",
}
_METAVARS = {"int": "N", "float": "X", "Schedule": "X", "File": "FILE", "dict": "KEY=VALUE"}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self._negative_number_matcher = re.compile(r"^-\.?\d")  # so that -1e3 is no flag

    def error(self, message: str) -> NoReturn:
        raise CaffePGError(f"{message} (see {self.prog} --help)")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    # --n_envs is --n-envs too.
    argv = [re.sub(r"^--[^=]*", lambda m: str(m[0]).replace("_", "-"), word) for word in argv]
    parser = _Parser(prog="caffepg", description="Policy-gradient reinforcement learning on Caffe.")
    parser.add_argument("--version", action="version", version=f"caffepg {caffepg.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {n: subparsers.add_parser(n, help=h, description=h) for n, h in _COMMANDS.items()}
    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        raise CaffePGError(unknown("command", argv[0], commands))
    _add_run_flags(commands)
    if argv[:1] == ["train"]:
        _add_training_flags(commands["train"], argv)

    args, extra = parser.parse_known_args(argv)
    for word in extra:
        if word.startswith("-"):
            known = commands[args.command]._option_string_actions
            raise CaffePGError(unknown("option", word.partition("=")[0], known))
    if extra:
        commands[args.command].error(f"too many arguments: {' '.join(extra)}")
    return args


def _add_run_flags(commands: dict[str, Any]) -> None:
    for name in ("resume", "eval", "export"):
        commands[name].add_argument("run", metavar="RUN", help="a run directory")
    for name in ("resume", "eval"):
        commands[name].add_argument("--env", help="an env id, in place of the run's own")
    for name in ("eval", "export"):
        text = "use the model that evaluated best, not the last"
        commands[name].add_argument("--best", action="store_true", help=text)
    for name in ("train", "resume", "eval", "export", "check"):
        commands[name].add_argument("--caffe-log", action="store_true", help="show Caffe's log")
    commands["resume"].add_argument("--steps", metavar="N", help="a new total of env steps")

    add = commands["eval"].add_argument
    add("--episodes", metavar="N", default=20, help="how many (default: 20)")
    add("--seed", metavar="S", default=0, help="the first episode's seed (default: 0)")
    add("--video", metavar="FILE", help="film the first episode, as .mp4 or .gif")
    add("--json", action="store_true", help='print {"mean", "std", "returns"}')

    add = commands["plot"].add_argument
    add("runs", metavar="RUN", nargs="+", help="run directories, or folders of them")
    add("--out", metavar="FILE", help="the picture (default: plot.png in the first RUN)")

    add = commands["export"].add_argument
    add("--out", metavar="DIR", required=True, help="for deploy.prototxt and deploy.caffemodel")
    add("--onnx", action="store_true", help="write policy.onnx too")

    add = commands["check"].add_argument
    add("prototxt", metavar="PROTOTXT", help="a net")
    add("--env", help="take the inputs' and outputs' shapes from this env id")
    add("--blobs", metavar="KEY=VALUE", nargs="+", default=[], help="the net's names for our blobs")
    add("--weights", metavar="FILE", help="a caffemodel to start from")


def _add_training_flags(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    add = parser.add_argument
    add("algorithm", metavar="ALGO", nargs="?", help=", ".join(algorithms.NAMES))
    add("env", metavar="ENV", nargs="?", help="a Gymnasium id, or module:Id")
    add("--out", metavar="DIR", help="the run directory (default: a new one under runs/)")
    add("--config", metavar="FILE", help="settings in YAML, such as a run's config.yaml")
    add("--no-preset", action="store_true", help="skip the tuned settings for this env")
    add("--seeds", metavar="S", nargs="+", help="one run for each seed, in parallel, inside --out")

    # With no algorithm in sight (a config file may name it), every flag is taken.
    chosen = [word for word in argv if word in algorithms.NAMES][:1]
    tables = [
        options.declared(algorithms.named(n).settings_type) for n in chosen or algorithms.NAMES
    ]
    group = parser.add_argument_group("options (a preset for ENV may change these defaults)")
    for name, option in {name: option for t in tables for name, option in t.items()}.items():
        text = option.rules["help"].replace("%", "%%")
        if chosen and option.default not in (None, [], {}):
            text += f" (default: {option.default})"
        if not all(name in table for table in tables):
            text = argparse.SUPPRESS
        flag = name.replace("_", "-")
        common: dict[str, Any] = {"dest": f"option:{name}", "default": argparse.SUPPRESS}
        if option.kind == "bool":
            group.add_argument(
                f"--{flag}", nargs="?", const=True, metavar="BOOL", help=text, **common
            )
            hidden = argparse.SUPPRESS
            group.add_argument(f"--no-{flag}", action="store_false", help=hidden, **common)
            continue
        if option.kind in ("dict", "list"):
            common.update(
                nargs="+", action="extend", type={"dict": pairs, "list": _data}[option.kind]
            )
        metavar = "|".join(option.rules.get("choices", [])) or _METAVARS.get(option.kind, "NAME")
        group.add_argument(f"--{flag}", metavar=metavar, help=text, **common)


def training_options(args: argparse.Namespace) -> dict[str, Any]:
    given = {key[7:]: value for key, value in vars(args).items() if key.startswith("option:")}
    for name in given.keys() & {"blobs", "env_kwargs"}:
        given[name] = {key: value for part in given[name] for key, value in part.items()}
    if "wrappers" in given:
        lists = [part if isinstance(part, list) else [part] for part in given["wrappers"]]
        given["wrappers"] = [entry for part in lists for entry in part]
    return given


def pairs(word: str) -> dict[str, Any]:
    """KEY=VALUE, or a whole mapping in JSON or YAML."""
    key, equals, value = word.partition("=")
    data = {key: _data(value)} if equals and word[0] != "{" else _data(word)
    if not isinstance(data, dict):
        raise argparse.ArgumentTypeError(f"{word!r} is neither KEY=VALUE nor a mapping")
    return data


def _data(word: str) -> Any:
    from caffepg import yamltext

    try:
        return None if word == "None" else yamltext.parse(word, repr(word))
    except CaffePGError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
