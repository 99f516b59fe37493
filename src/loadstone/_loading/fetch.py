"""Downloading a checkpoint into the cache."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import TypeVar, overload

from loadstone._errors import DamagedError, FormatError, LimitError, UsageError, io_error
from loadstone._filesets import search
from loadstone._limits import DEFAULT_LIMITS
from loadstone._models.opening import open_located
from loadstone._storage.locate import is_url, local_path, locate
from loadstone._storage.remote.base import RemoteFolder
from loadstone._storage.remote.cache import Slot, require_sha256, sha256_of
from loadstone._storage.remote.mirror import Mirror

P = TypeVar("P", bound=os.PathLike[str])

# Files that may be of no use without others.
_LEADS = re.compile(
    r"(\.(index|index\.json|weights\.json|onnx|meta|metadata|distcp)|^checkpoint|^saved_model\.pb"
    r"|-\d{5}-of-\d{5}(\.gguf)?)$"
)
# The same URL means another file when one of these changes.
_ENDPOINTS = {"hf": ("HF_ENDPOINT",), "s3": ("AWS_ENDPOINT_URL", "FSSPEC_S3_ENDPOINT_URL")}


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
    """Download into the cache, and return the Path of the copy. A local path comes back as it is.

    A folder, a shard index or a TensorFlow prefix brings all the files of its checkpoint. What is
    in the cache is returned without a request, unless `refresh` asks to download it again. A
    download that was broken off carries on where it stopped.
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
    endpoints = [os.environ.get(name, "") for name in _ENDPOINTS.get(url.partition(":")[0], ())]
    record = Slot(" ".join(["url", url, *endpoints]))
    if not refresh and (known := _known(record, sha256)):  # so that a read-only cache serves
        return known
    with record.locked():
        if not refresh and (known := _known(record, sha256)):  # another process was first
            return known
        return _download(url, record, sha256, refresh, progress)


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


def _known(record: Slot, sha256: str | None) -> Path | None:
    """What an earlier fetch of the URL returned, if it is all still there."""
    note = record.read()
    with contextlib.suppress(OSError, KeyError):
        path = record.root / note["path"]
        if all((record.root / name).stat().st_size == size for name, size in note["sizes"].items()):
            return path if not sha256 or sha256_of(path) == sha256 else None
    return None


def _download(url: str, record: Slot, sha256: str | None, refresh: bool, progress: bool) -> Path:
    folder, given, _ = locate(url)
    assert isinstance(folder, RemoteFolder)
    with folder.link.held():
        mirror = Mirror(folder, refresh=refresh, progress=progress)
        is_file = bool(given) and folder.has(given)
        alone = is_file and not _LEADS.search(given)
        if sha256 and not is_file:
            search.find(folder, given)
            raise _not_one_file(folder.describe(given))
        if alone and not refresh and (cached := folder.cached(given)):
            _check_local(cached, sha256)
            return Path(cached)
        if refresh:
            _forget_set(record, mirror.cache.folder)
        if is_file:
            mirror.open(given, sha256).close()
        if not alone:
            # A file that was named is wanted even if it turns out to be no checkpoint.
            with contextlib.suppress(*[FormatError, DamagedError, LimitError] * is_file):
                _follow(mirror, given)
    path = mirror.cache.path(given) if given else mirror.cache.folder
    sizes = {os.path.relpath(f, record.root): f.stat().st_size for f in mirror.paths.values()}
    record.write(path=os.path.relpath(path, record.root), sizes=sizes)
    return path


def _forget_set(record: Slot, folder: Path) -> None:
    """Were a refresh broken off, old shards beside new ones would still open."""
    files = [record.root / name for name in record.read().get("sizes", ())]
    for file in files if len(files) > 1 else ():
        if file.resolve().is_relative_to(folder.resolve()):
            file.unlink(missing_ok=True)


def _follow(mirror: Mirror, given: str) -> None:
    """Opening the checkpoint downloads each file that its reader asks for."""
    with contextlib.closing(open_located(mirror, given, None, False, DEFAULT_LIMITS)) as model:
        for name in model.assets.names():
            model.assets.read(name)
