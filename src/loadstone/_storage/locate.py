"""From what the caller passed to a folder and a name in it, or to bytes."""

from __future__ import annotations

import os
import re
from typing import Any

from loadstone._errors import UsageError
from loadstone._secrets import hide_secrets, public
from loadstone._storage.base import Root
from loadstone._storage.folders import Folder, LocalFolder
from loadstone._storage.memory import Memory, Stream

# Two letters at least, or it is a Windows drive. fsspec chains file systems with '::'.
_URL = r"([A-Za-z]\w+::)*[A-Za-z][\w+.-]+://"


def is_url(source: Any) -> bool:
    return isinstance(source, str) and re.match(_URL, source) is not None


def local_path(url: str) -> str | None:
    """The path in a file:// URL."""
    if not url.lower().startswith("file://") or "::" in url:
        return None
    from urllib.request import url2pathname

    return url2pathname(re.sub(r"^localhost(?=/)", "", url[7:]))


def label_of(source: str | os.PathLike[str]) -> str:
    """A path or URL as messages may show it: without a password or a query."""
    if not is_url(source):
        return hide_secrets(os.fsdecode(source))
    return public(str(source))


def url_hint(path: str) -> str:
    """For a path that does not exist: a sentence, after a space, on the URL that it may mean."""
    from loadstone._storage.remote.hub_urls import repository_of_name

    if re.match(r"[A-Za-z][\w+.-]+:/(?!/)", path):  # pathlib leaves one slash of the two
        url = public(path.replace(":/", "://", 1))
        return f" If you mean the URL {url}, pass it as a string, with both slashes."
    repository = repository_of_name(path)
    return f" If you mean the Hugging Face Hub, write {repository}" if repository else ""


def locate(source: Any) -> tuple[Folder, str, Root | None]:
    """The folder, the name in it ('' for the folder itself), and the bytes if already at hand."""
    if is_url(source):
        if (local := local_path(source)) is not None:
            return locate(local)
        from loadstone._storage.remote.records import FetchRecord
        from loadstone._storage.remote.schemes import canonical, locate_or_copy

        url = canonical(source)
        found = locate_or_copy(url, FetchRecord(url).find())
        return (*found, None) if isinstance(found, tuple) else locate(found)
    if isinstance(source, str | os.PathLike):
        path = os.path.expanduser(os.fsdecode(source))
        if not path or "\0" in path:
            raise UsageError(f"{path!r} is not a path. Name a checkpoint file or folder.")
        if os.path.isdir(path):
            return LocalFolder(path), "", None
        folder, name = os.path.split(path.rstrip("/" + os.sep))
        return LocalFolder(folder), name, None
    root: Root
    if isinstance(source, bytes | bytearray | memoryview):
        root = Memory(source)
    elif hasattr(source, "read") and hasattr(source, "seek"):
        root = Stream(source)
    else:
        raise TypeError(
            "a source is a path, a URL, bytes or a seekable binary file, "
            f"not {type(source).__name__}"
        )
    return Folder(root.label), os.path.basename(root.label), root
