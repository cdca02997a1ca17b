"""The command line. Numpy and Caffe are not imported until a command needs them."""

from __future__ import annotations

import logging
import os
import sys
from pathlib import Path
from typing import Sequence

from caffepg import trust
from caffepg.cli import arguments
from caffepg.errors import CaffePGError, each_warning_once, log


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    handler, level = logging.StreamHandler(), log.level
    handler.setFormatter(logging.Formatter("caffepg: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    # The user's own envs, wrappers and layers may be in the working directory.
    if os.getcwd() not in sys.path and trust.allows_imports_from(Path.cwd()):
        sys.path.append(os.getcwd())
    try:
        args = arguments.parse(sys.argv[1:] if argv is None else argv)
        if getattr(args, "caffe_log", False):
            os.environ["GLOG_minloglevel"] = "0"  # noqa: SIM112
        from caffepg.cli import commands

        with each_warning_once(), trust.trusting(getattr(args, "trust_code", False)):
            return getattr(commands, f"run_{args.command}".replace("-", "_"))(args) or 0
    except CaffePGError as error:
        print(f"caffepg: error: {error}", file=sys.stderr)
        return 2
    except MemoryError as error:
        print(f"caffepg: error: the RAM has run out. {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader of the output has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
