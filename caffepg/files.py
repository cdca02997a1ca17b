"""Reads text files as editors save them, and writes files atomically."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import stat
from pathlib import Path
from typing import Any, Iterator

import webencodings

from caffepg import limits
from caffepg.errors import CaffePGError

# Prototxt and YAML write comments and quoted strings alike. An unclosed string matches up to the
# end of its line, because matching would otherwise take quadratic time.
COMMENT_OR_STRING = r"""#[^\n]*|"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?"""
_ODD_SPACE = re.compile(
    f"({COMMENT_OR_STRING})|([\xa0\u2000-\u200a\u202f\u205f\u3000])|[\u200b\u2060\ufeff\x1a]"
)
_STRAY = re.compile("[\udc80-\udcff]")  # Bytes that are not UTF-8 decode to these characters.
# In YAML, a quote or a # inside a word starts neither a string nor a comment.
_SURE_COMMENT_OR_STRING = re.compile(
    rf"""(?:(?<![^\s{{}}"'])|(?<!\w)(?!#))(?:{COMMENT_OR_STRING})"""
)
# A spreadsheet runs a cell that starts like this as a formula. Some also split cells at semicolons.
_FORMULA = r"(?='*\s*[-+=@])"


def read_bytes(path: Path, limit: int) -> bytes:
    """Return the contents of a regular file that has at most `limit` bytes."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise CaffePGError(f"{path} is not a file")
        limits.check(str(path), status.st_size, limit, "bytes")
        return path.read_bytes()
    except OSError as error:
        raise CaffePGError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    """Return a file's text, with Unix newlines and with only ASCII spaces outside strings.

    A byte-order mark decides the encoding, which is otherwise UTF-8. Bytes that are not UTF-8 are
    tolerated in comments.
    """
    data = read_bytes(path, limits.TEXT_BYTES)
    try:
        text = webencodings.decode(data, "utf-8", errors="surrogateescape")[0]
    except UnicodeDecodeError:
        raise CaffePGError(f"{path} starts as UTF-16, and is damaged or cut short") from None
    if "\0" in text:
        raise CaffePGError(f"{path} is not a text file: it holds NUL bytes. Save it as UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = _SURE_COMMENT_OR_STRING.sub(
        lambda m: _STRAY.sub("?", m[0]) if m[0].startswith("#") else m[0], text
    )
    stray = _STRAY.search(text)
    if stray:
        line, byte = text.count("\n", 0, stray.start()) + 1, ord(stray[0]) & 0xFF
        where = f"{path}, line {line}"
        raise CaffePGError(f"{where}: the byte {byte:#x} is not UTF-8. Save it as UTF-8")
    return _ODD_SPACE.sub(lambda m: m[1] or (" " if m[2] else ""), text)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError, such as a full disk, into a CaffePGError that names `path`."""
    try:
        yield
    except OSError as error:
        raise CaffePGError(f"cannot write {path}: {error.strerror or error}") from None


def write_synced(path: Path, *parts: Any) -> None:
    """Write bytes or arrays to a file, and wait until the data has reached the disk."""
    with open(path, "wb") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Wait until a folder's list of files has reached the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomic(path: Path, data: bytes | str) -> None:
    """Replace `path` in one step, so that neither a reader nor a crash meets a partial file."""
    with writing(path):
        if path.exists() and not path.is_file():  # It may be a device, such as /dev/null.
            raise CaffePGError(f"cannot write {path}: it exists, and is not a regular file")
        draft = path.with_name(f".{path.name}.draft")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            write_synced(draft, data.encode() if isinstance(data, str) else data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def set_aside(path: Path, word: str) -> Path:
    """Rename NAME.EXT to NAME.WORD.EXT, or to NAME.WORD-2.EXT and so on, and return that path."""
    words = itertools.chain([word], (f"{word}-{number}" for number in itertools.count(2)))
    names = (path.with_name(f"{path.stem}.{each}{path.suffix}") for each in words)
    aside = next(name for name in names if not os.path.lexists(name))
    with writing(aside):
        path.rename(aside)
    return aside


def to_cell(text: str) -> str:
    """Return `text` for a CSV cell, with an apostrophe before what would be taken for a formula."""
    return re.sub(f"(^|;){_FORMULA}", r"\1'", text)


def from_cell(cell: str) -> str:
    """Invert `to_cell`."""
    return re.sub(f"(^|;)'{_FORMULA}", r"\1", cell)
