"""The one rule for Python files that have come inside a run's folder.

Such a file runs only with `trust_code`, or if it equals the user's own module of that name.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Iterator

from caffepg.errors import CaffePGError

_is_trusting = contextvars.ContextVar("is_trusting", default=False)


@contextlib.contextmanager
def trusting(trust_code: bool) -> Iterator[None]:
    """With `trust_code`, let any run's code run while the context is open."""
    if not isinstance(trust_code, bool):
        raise CaffePGError(f"trust_code must be True or False, not {trust_code!r:.80}")
    token = _is_trusting.set(trust_code or _is_trusting.get())
    try:
        yield
    finally:
        _is_trusting.reset(token)


def allows_imports_from(folder: Path) -> bool:
    """Return whether `folder` may be put on Python's path."""
    return _is_trusting.get() or _run_around(folder) is None


def check_file(path: Path, text: bytes) -> None:
    """Refuse to run the module at `path`, whose contents are `text`, unless the rule allows it."""
    if allows_imports_from(path.parent):
        return
    places = [entry for entry in sys.path if _run_around(Path(entry)) is None]
    own = PathFinder.find_spec(path.stem, places)
    if not (own and own.origin and Path(own.origin).read_bytes() == text):
        raise _refusal(path)


def check_import(module: str) -> None:
    """Refuse a module that a run has named, if importing it would run a file inside a run."""
    if _is_trusting.get():
        return
    places: Any = sys.path
    parts = module.split(".")
    for count, part in enumerate(parts, 1):
        if loaded := sys.modules.get(".".join(parts[:count])):
            places = getattr(loaded, "__path__", [])
            continue
        spec = PathFinder.find_spec(part, list(places))
        if spec is None:
            return
        run = _run_around(Path(spec.origin)) if spec.origin else None
        if run and str(run / "source") not in sys.path:  # Trusting a run puts that folder there.
            raise _refusal(Path(str(spec.origin)))
        places = [Path(place, part) for place in places if Path(place, part).is_dir()]
        places = list(map(str, places))


def _run_around(path: Path) -> Path | None:
    """Return the run directory that `path` is or lies in, if there is one."""
    for form in (path.absolute(), path.resolve()):  # A run may hold links.
        for folder in (form, *form.parents):
            with contextlib.suppress(OSError):
                if any((folder / "checkpoints").glob("[0-9]" * 12 + "/checksums.json")):
                    return folder.resolve()
    return None


def _refusal(path: Path) -> CaffePGError:
    return CaffePGError(
        f"{path} is Python code that has come with a run, and it is not a copy of a module of your "
        "own. If you trust that run, pass trust_code=True, or --trust-code"
    )
