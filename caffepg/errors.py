"""The package's exception and logger, and helpers that word common error messages."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import logging
import threading
from typing import Any, Iterable, Iterator

log = logging.getLogger("caffepg")


class CaffePGError(ValueError):
    """The base class of every error that bad input causes.

    The message names the cause. The command line prints the message and exits with status 2.
    """


@contextlib.contextmanager
def quiet(wanted: bool = True) -> Iterator[None]:
    """Disable the logger, if `wanted`, around work that would repeat earlier messages."""
    before = log.disabled
    log.disabled = before or wanted
    try:
        yield
    finally:
        log.disabled = before


@contextlib.contextmanager
def each_warning_once() -> Iterator[None]:
    """Drop the repeats of any warning that this thread logs while the context is open."""
    thread = threading.get_ident()
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.thread != thread or record.levelno < logging.WARNING:
            return True
        before = len(seen)
        seen.add(record.getMessage())
        return len(seen) > before

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Yield a list that gets the warnings, which are then not logged."""
    texts: list[str] = []

    def is_no_warning(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            texts.append(record.getMessage())
        return record.levelno < logging.WARNING

    log.addFilter(is_no_warning)
    try:
        yield texts
    finally:
        log.removeFilter(is_no_warning)


def unknown(what: str, name: object, choices: Iterable[str]) -> str:
    """Return an error message for a name that is not in `choices`, with the closest match."""
    by_lower = {choice.lower(): choice for choice in choices}
    message = f"unknown {what} {str(name)[:80]!r}"
    listed = len(by_lower) <= 12
    cutoff = 0.5 if listed else 0.0
    for nearest in difflib.get_close_matches(str(name)[:80].lower(), by_lower, 1, cutoff):
        message += f"; did you mean {by_lower[nearest]!r}?"
    if listed:
        message += f" (choices: {', '.join(by_lower.values()) or 'none'})"
    return message


def install_hint(extra: str) -> str:
    """Return the instructions for installing one of the package's extras."""
    return f"in the caffepg checkout, and in this environment, run: pip install -e '.[{extra}]'"


def optional_import(module: str, extra: str) -> Any:
    """Import and return an optional dependency, or raise an error that names its extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise CaffePGError(f"cannot import {module} ({error}); {install_hint(extra)}") from None
