"""Calls Caffe in a forked child process, so that an abort becomes an error for the caller."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import json
import os
import re
import resource
import signal
import sys
import time
import warnings
from pathlib import Path
from typing import Any, Callable, NoReturn

from caffepg import limits, process
from caffepg.errors import CaffePGError

# The child calls a mark with what it is about to try. If the child dies, the error names that.
Mark = Callable[[str], None]

_RECORD = "\x1e"  # This character starts our own lines among those that Caffe prints.
_FATAL = re.compile(r"^F\d{4} [^\]]*\] *(.*)|^ *what\(\): *(.*)", re.MULTILINE)


def isolated(work: Callable[[Mark], Any], where: str) -> Any:
    """Run `work` in a child and return its result as JSON data. `where` starts any error."""
    source, sink = os.pipe()
    status: int | None
    deadline = time.monotonic() + limits.PROBE_SECONDS
    # Python and JAX warn of a fork beside other threads, whose locks the child would never get.
    # This child runs only Caffe, which no other thread is inside, and it has a time limit.
    with process.global_lock(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        child = os.fork()
    if child == 0:
        os.close(source)
        _serve(work, sink)
    os.close(sink)
    try:
        with open(source, errors="replace", encoding="utf-8") as stream:
            output = stream.read()
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
        raise
    finally:
        try:
            status = os.waitpid(child, 0)[1]
        except ChildProcessError:  # The program ignores SIGCHLD, or reaps every child itself.
            status = signal.SIGALRM if time.monotonic() >= deadline else None

    records = dict(json.loads(line) for line in re.findall(f"{_RECORD}(.*)\n", output))
    if "result" in records:
        return records["result"]
    if "refusal" in records:
        raise CaffePGError(records["refusal"])
    cause = records.get("exception") or _cause_of_death(output, status)
    raise CaffePGError(f"{records.get('where', where)}: {cause}")


def _cause_of_death(output: str, status: int | None) -> str:
    if re.search("allocation of size|bad_alloc", output):
        return "this process has too little memory left for it"
    for check, exception in _FATAL.findall(output):
        return f"Caffe refuses it: {(check or exception).strip()[:500]}"
    if status is None:
        return "it crashes Caffe, or ends the process"
    if not os.WIFSIGNALED(status):
        return f"it ends the process, with status {os.WEXITSTATUS(status)}"
    if os.WTERMSIG(status) == signal.SIGALRM:
        return f"Caffe does not finish with it within the limit of {limits.PROBE_SECONDS} s"
    return f"it crashes Caffe ({signal.strsignal(os.WTERMSIG(status))})"


def _serve(work: Callable[[Mark], Any], sink: int) -> NoReturn:
    def send(kind: str, value: Any) -> None:
        with open(sink, "w", closefd=False) as stream:
            stream.write(f"{_RECORD}{json.dumps([kind, value])}\n")

    try:
        gc.disable()  # Freeing a framework's object could wait for a thread that is not here.
        os.dup2(sink, 2)
        faulthandler.disable()
        for number in (signal.SIGINT, signal.SIGTERM):  # The parent decides what these mean.
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(limits.PROBE_SECONDS)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError, ValueError):  # A tighter limit may be in force.
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + 10 * limits.NET_VALUES,) * 2)
        send("result", work(lambda where: send("where", where)))
    except CaffePGError as error:
        send("refusal", str(error))
    except BaseException as error:
        # When a Python layer cannot be made, Caffe prints the reason and raises a blank error.
        cause = getattr(sys, "last_value", error) if isinstance(error, SystemError) else error
        send("exception", f"{type(cause).__name__}: {cause}")
    finally:
        os._exit(0)
