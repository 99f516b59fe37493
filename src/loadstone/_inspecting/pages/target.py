"""The file that a page goes to. It appears whole, and replaces nothing but another page."""

from __future__ import annotations

import os
from collections.abc import Iterable

from loadstone._errors import UsageError, io_error
from loadstone._storage.locate import is_url, label_of, local_path

_SUFFIXES = (".html", ".htm")
_START = b"<!doctype html"
_REMEDY = "Name a file such as report.html."


def page_path(target: str | os.PathLike[str], inputs: Iterable[str] = ()) -> str:
    """The path to write, if a page may go there."""
    path = os.fsdecode(target)
    path = os.path.expanduser(local_path(path) or path)
    if is_url(path):
        raise UsageError(label_of(path), f"a page is written to a local file. {_REMEDY}")
    if os.path.basename(path) in ("", "-") or "\0" in path:
        raise UsageError(f"{path!r} is not the name of a file. {_REMEDY}")
    if not os.path.exists(path):
        return path
    if not os.path.isfile(path):
        raise UsageError(path, f"this is a folder or a device. {_REMEDY}")
    sources = (os.path.expanduser(local_path(source) or source) for source in inputs)
    if any(os.path.exists(source) and os.path.samefile(source, path) for source in sources):
        raise UsageError(path, f"this is an input, which the page would replace. {_REMEDY}")
    if not _is_page(path):  # it may be a shard or a config of an input
        raise UsageError(path, f"this file is not a page, so it is not replaced. {_REMEDY}")
    return path


def _is_page(path: str) -> bool:
    if os.path.realpath(path).lower().endswith(_SUFFIXES):
        return True
    try:
        with open(path, "rb") as file:
            return file.read(len(_START)).lower() in (b"", _START)
    except OSError as error:
        raise io_error(path, "read it", error) from error
