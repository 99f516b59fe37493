"""Downloading a checkpoint into the cache."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import TypeVar, overload

from loadstone._errors import (
    DamagedError,
    FormatError,
    LimitError,
    SourceError,
    UsageError,
    io_error,
)
from loadstone._filesets import search
from loadstone._limits import DEFAULT_LIMITS
from loadstone._models.opening import open_located
from loadstone._storage.locate import is_url, local_path, locate
from loadstone._storage.remote.base import RemoteFolder
from loadstone._storage.remote.cache_paths import safe_path
from loadstone._storage.remote.downloads import require_sha256, sha256_of
from loadstone._storage.remote.mirror import Mirror
from loadstone._storage.remote.records import FetchRecord
from loadstone._storage.remote.schemes import canonical, locate_or_copy

P = TypeVar("P", bound=os.PathLike[str])

# Files that may be of no use without others.
_LEADS = re.compile(
    r"(\.(index|json|onnx|meta|metadata|distcp)|^checkpoint|^saved_model\.pb"
    r"|-\d{5}-of-\d{5}(\.gguf)?)$"
)


@overload
def fetch(
    url: P, *, sha256: str | None = None, refresh: bool = False, progress: bool = False
) -> P: ...
@overload
def fetch(
    url: str, *, sha256: str | None = None, refresh: bool = False, progress: bool = False
) -> Path | str: ...
def fetch(
    url: str | os.PathLike[str],
    *,
    sha256: str | None = None,
    refresh: bool = False,
    progress: bool = False,
) -> str | os.PathLike[str]:
    """Download a checkpoint into the cache, unless the copy there is still the server's.

    A folder, a shard index or a TensorFlow prefix brings all the files of its checkpoint. A
    download that was broken off carries on where it stopped. If the server is out of reach, an
    earlier copy is returned, with a warning.

    Args:
        url: What to download. A local path comes back as it is.
        sha256: The sum that the file must have. A copy that has it is returned with no request.
        refresh: Download again, even if the copy is up to date.
        progress: Show a progress bar on a terminal.

    Returns:
        The path of the copy.

    Raises:
        SourceError: The server or the cache fails.
        DamagedError: The file has another SHA-256.
        UsageError: `sha256` is malformed, or the URL names several files.

    Example:
        >>> state = loadstone.load(loadstone.fetch("hf://openai-community/gpt2"), mmap=True)
    """
    if not isinstance(url, str | os.PathLike):
        raise TypeError(f"fetch takes a URL or a path, not {type(url).__name__}")
    if sha256 is not None:
        sha256 = sha256.strip().lower().removeprefix("sha256:")
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            raise UsageError("sha256 is 64 hexadecimal digits, as sha256sum prints them.")
    if not isinstance(url, str) or not is_url(url):
        _check_local(url, sha256)
        return url
    if (path := local_path(url)) is not None:
        _check_local(path, sha256)
        return Path(path)
    url = canonical(url)
    record = FetchRecord(url)
    copy = None if refresh else record.find()
    if sha256 and copy:
        if copy.is_file() and sha256_of(copy) == sha256:
            return copy
        copy = None
    found = locate_or_copy(url, copy)
    if isinstance(found, Path):
        return found
    folder, given = found
    with folder.session.held():
        mirror = Mirror(folder, refresh=refresh, progress=progress)
        return _download(folder, given, mirror, record, sha256, refresh)


def _check_local(path: str | os.PathLike[str], sha256: str | None) -> None:
    folder, name, _ = locate(path)
    if name and not folder.has(name):
        search.find(folder, name)
    if sha256:
        label = folder.describe(name)
        if not folder.has(name):
            raise _not_one_file(label)
        try:
            found = sha256_of(label)
        except OSError as error:
            raise io_error(label, "read it", error) from error
        require_sha256(label, found, sha256)


def _not_one_file(label: str) -> UsageError:
    return UsageError(label, "sha256 is the sum of one file, and this is several. Name the file.")


def _download(
    folder: RemoteFolder,
    given: str,
    mirror: Mirror,
    record: FetchRecord,
    sha256: str | None,
    refresh: bool,
) -> Path:
    is_file = bool(given) and folder.has(given)
    alone = is_file and not _LEADS.search(given)
    if sha256 and not is_file:
        search.find(folder, given)
        raise _not_one_file(folder.describe(given))
    if alone and not refresh and (cached := folder.cached(given)):
        _check_local(cached, sha256)
        record.forget()  # an older copy of our own must not stand in for this one
        return Path(cached)
    if is_file:
        mirror.download(given, sha256)
    if not alone:
        try:
            _open_through(mirror, given)
        except (FormatError, DamagedError, LimitError) as error:
            # A file that was named is wanted even if it turns out to be no checkpoint.
            if not is_file or isinstance(error, SourceError):
                raise
    if list(mirror.copies) == [given]:
        path = mirror.copies[given].entry.path
        record.write(path, [path])
        return path
    gathered = mirror.gather(record.root, given)
    path = gathered / safe_path(given) if given else gathered
    record.write(path, [gathered / safe_path(name) for name in mirror.copies])
    return path


def _open_through(mirror: Mirror, given: str) -> None:
    """Opening the checkpoint downloads each file that its reader asks for."""
    with contextlib.closing(open_located(mirror, given, None, False, DEFAULT_LIMITS)) as model:
        for part in (model, *model.components.values()):
            part.assets.contents()
