"""Files and folders on any file system that fsspec knows."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import fsspec
from fsspec.asyn import sync

from loadstone._errors import FormatError, MissingFileError, SourceError, UsageError
from loadstone._storage.base import Root
from loadstone._storage.folders import Folder
from loadstone._storage.remote.base import Chunks, RemoteFile, RemoteFolder
from loadstone._storage.remote.link import Link
from loadstone._storage.remote.retries import Patience, TransientError
from loadstone._storage.remote.secrets import public, scrub

T = TypeVar("T")

# Each file system has its own word for a version. The first that it gives is the most exact.
_VERSIONS = (
    *("generation", "ETag", "etag", "sha", "oid", "md5", "blob_id", "CRC"),
    *("mtime", "LastModified", "last_modified", "modify", "modificationTime", "updated", "created"),
)


class _Client(NamedTuple):
    system: Any
    path: str
    turn: contextlib.AbstractContextManager[Any]


class _Store(Link[_Client]):
    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = url

    def connect(self) -> _Client:
        # An instance of our own, so that it can be closed and has no stale listings.
        system, path = fsspec.core.url_to_fs(self._url, skip_instance_cache=True)
        # Only the asynchronous ones are known to be safe between threads.
        turn = contextlib.nullcontext() if system.async_impl else threading.Lock()
        return _Client(system, path, turn)

    def disconnect(self, client: _Client) -> None:
        # fsspec has no `close`: the others hang up when they are collected.
        if (s3 := getattr(client.system, "_s3", None)) is not None:
            with contextlib.suppress(OSError, RuntimeError, fsspec.FSTimeoutError):
                sync(client.system.loop, s3.close, timeout=5)

    def call(self, label: str, action: Callable[[Any], T]) -> T:
        """One try. The driver's error may quote secrets, so ours is not chained to it."""
        try:
            client = self.client
            with client.turn:
                return action(client.system)
        except MemoryError:
            raise
        except Exception as error:  # each driver raises its own SDK's types
            fault = self._translate(label, error)
        raise fault

    def _translate(self, label: str, error: Exception) -> Exception:
        said = scrub(str(error), self._url).strip().rstrip(".")[:300] or type(error).__name__
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return MissingFileError(label, "there is no such file or folder. Check the URL.")
        if isinstance(error, ImportError):
            return FormatError(label, f"its driver is not installed: {said}.")
        if isinstance(error, ValueError) and said.startswith("Protocol not known"):
            return UsageError(label, "fsspec knows no such kind of URL. Check its spelling.")
        if isinstance(error, ConnectionError | TimeoutError):
            return TransientError(f"the connection failed ({said})", cost=2)  # drivers retry too
        return SourceError(label, f"cannot read it: {said}. Check the URL and your credentials.")

    def info(self, label: str, path: str) -> dict[str, Any] | None:
        """One try at the present state of an entry; None if there is none."""

        def ask(system: Any) -> dict[str, Any]:
            system.invalidate_cache(path)
            return dict(system.info(path))

        with contextlib.suppress(MissingFileError):
            return self.call(label, ask)
        return None


def _version(info: dict[str, Any]) -> str | None:
    return next((f"{info['size']} {info[key]}" for key in _VERSIONS if info.get(key)), None)


class StoreFile(RemoteFile):
    def __init__(self, store: _Store, path: str, label: str, info: dict[str, Any]) -> None:
        if info.get("size") is None:
            raise SourceError(label, "its size is not known. Download it and open the copy.")
        super().__init__(label, int(info["size"]), store, _version(info))
        self._store, self._path = store, path

    def unchanged(self) -> bool:
        info = self._store.info(self.label, self._path)
        return info is not None and (info["size"], _version(info)) == (self.size, self.version)

    def request(self, start: int, end: int | None, step: int) -> Chunks:
        stop = min(self.size if end is None else end, start + 8 * self.run)

        def read(system: Any) -> bytes:
            # Without a ranged read of its own, a driver opens a file, and that would read ahead.
            plain = type(system).cat_file is fsspec.AbstractFileSystem.cat_file
            options = {"cache_type": "none"} if plain and not system.async_impl else {}
            return bytes(system.cat_file(self._path, start=start, end=stop, **options))

        self._unconfirmed = True
        try:
            data = self._store.call(self.label, read)
        except SourceError:
            self.confirm()
            raise
        if len(data) != stop - start:
            self.confirm()
            raise TransientError(f"{len(data):,} bytes came in place of {stop - start:,}")
        yield data


class StoreFolder(RemoteFolder):
    """`path` is the driver's, and `url` the caller's; in a chain, both are of the first link."""

    def __init__(self, store: _Store, path: str, url: str, chain: str) -> None:
        super().__init__(public(url + chain), url + chain, store)
        self._store, self._path, self._url, self._chain = store, path, url, chain
        self._found: dict[str, dict[str, Any] | None] = {}

    def _join(self, name: str) -> tuple[str, str]:
        path = f"{self._path.rstrip('/')}/{name}" if self._path else name
        return path, f"{self._url.removesuffix('/')}/{name}"

    def describe(self, name: str) -> str:
        return public(self._join(name)[1] + self._chain)

    def _info(self, name: str) -> dict[str, Any]:
        if name not in self._found:
            label, path = self.describe(name), self._join(name)[0]
            self._found[name] = Patience(label).run(lambda: self._store.info(label, path))
        return self._found[name] or {}

    def names(self) -> list[str]:
        def ask(system: Any) -> list[str]:
            return list(system.ls(self._path, detail=False))

        try:
            paths = Patience(self.label).run(lambda: self._store.call(self.label, ask))
        except SourceError:  # reading may be allowed where listing is not
            return []
        inner = (path.rstrip("/") for path in paths if path.strip("/") != self._path.strip("/"))
        return sorted({path.rpartition("/")[2] for path in inner} - {"", ".", ".."})

    def has(self, name: str) -> bool:
        return str(self._info(name).get("type", "directory")) != "directory"

    def child(self, name: str) -> Folder | None:
        if self._info(name).get("type") != "directory":
            return None
        return StoreFolder(self._store, *self._join(name), self._chain)

    def open(self, name: str) -> Root:
        if not self.has(name):
            raise MissingFileError(self.describe(name), "there is no such file. Check the URL.")
        info = self._info(name)
        self._found.pop(name, None)
        file = StoreFile(self._store, self._join(name)[0], self.describe(name), info)
        file.claim()
        return file


def locate_store(url: str) -> tuple[Folder, str]:
    store, label = _Store(url), public(url)
    try:
        path = Patience(label).run(lambda: store.call(label, lambda _: store.client.path))
        end = url.find("::", url.index("://"))
        first, chain = (url, "") if end < 0 else (url[:end], url[end:])
        first, mark, query = first.partition("?")
        chain = mark + query + chain
        parent, slash, name = path.rstrip("/").rpartition("/")
        if not name or (not slash and _is_folder(store, label, path)):  # the root, or a bucket
            return StoreFolder(store, path, first, chain), ""
        above = first.rstrip("/").rpartition("/")[0] + "/"
        folder = StoreFolder(store, parent or slash, above, chain)
        child = folder.child(name)
        return (child, "") if child else (folder, name)
    except BaseException:
        store.release()
        raise


def _is_folder(store: _Store, label: str, path: str) -> bool:
    info = Patience(label).run(lambda: store.info(label, path))
    return bool(info and info["type"] == "directory")
