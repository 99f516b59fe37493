"""A file on a file system that fsspec knows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from loadstone._errors import MissingFileError, SourceError
from loadstone._storage.remote.base import RemoteFile
from loadstone._storage.remote.bodies import Receive, codings_of, decoded, receive_from, skip
from loadstone._storage.remote.drivers import DriverError, Store
from loadstone._storage.remote.read_ahead import EDGE
from loadstone._storage.remote.retries import RetryPolicy, TransientError

_MOST_REQUEST = 8 << 20  # a driver returns the whole of a range at once
# Each file system has its own word for a version. The first that it gives is the most exact.
_VERSIONS = (
    *("generation", "ETag", "etag", "sha", "oid", "md5", "blob_id", "CRC"),
    *("mtime", "LastModified", "last_modified", "modify", "modificationTime", "updated", "created"),
)


def version_of(info: dict[str, Any]) -> str | None:
    return next((f"{info['size']} {info[key]}" for key in _VERSIONS if info.get(key)), None)


class StoreFile(RemoteFile):
    """A driver's read does not show the file's version, so that is asked for after each."""

    def __init__(self, store: Store, path: str, label: str, info: dict[str, Any]) -> None:
        if info.get("size") is None:
            raise SourceError(label, "its size is not known. Download it and open the copy.")
        super().__init__(label, int(info["size"]), store, version_of(info))
        self._store, self._path = store, path
        self.relist: Callable[[], dict[str, Any] | None] | None = None
        """Gives the file's entry in a listing that is newer than every file that was opened."""

    def require_current(self) -> None:
        with self.session.held():
            entry = self.relist() if self.relist else None
            if entry is None:
                self.require_unchanged()
            elif not self._is_entry(entry):
                raise self.changed()

    def _is_entry(self, entry: dict[str, Any]) -> bool:
        self.require_unchanged()  # a driver's listing may word the version differently
        return True

    def unchanged(self) -> bool:
        info = self._store.info(self.label, self._path)
        return info is not None and (info["size"], version_of(info)) == (self.size, self.version)

    def _read(self, start: int, end: int) -> bytes:
        from fsspec import AbstractFileSystem

        def read(system: Any) -> bytes:
            # Without a ranged read of its own, a driver opens a file, and that would read ahead.
            plain = type(system).cat_file is AbstractFileSystem.cat_file
            options = {"cache_type": "none"} if plain and not system.async_impl else {}
            return bytes(system.cat_file(self._path, start=start, end=end, **options))

        self._unconfirmed = True
        try:
            return self._store.attempt(self.label, read)
        except SourceError:
            self.confirm()
            raise

    def _read_exactly(self, start: int, end: int) -> bytes:
        data = self._read(start, end)
        if len(data) != end - start:
            self.confirm()
            raise TransientError(f"{len(data):,} bytes came in place of {end - start:,}")
        return data

    @contextlib.contextmanager
    def request(self, start: int, end: int | None) -> Iterator[Receive]:
        stop = min(self.size if end is None else end, start + _MOST_REQUEST)
        yield receive_from(self._read_exactly(start, stop))


class S3File(StoreFile):
    """S3's own reply shows the object's ETag and encoding, which s3fs would leave out."""

    def __init__(
        self, store: Store, path: str, label: str, info: dict[str, Any], version_id: str | None
    ) -> None:
        super().__init__(store, path, label, info)
        self._etag = (info.get("ETag") or "").strip('"')
        self._stored_size = self.size
        self._object = s3_object(store, path, version_id)
        self._codings: list[str] = []
        head = RetryPolicy(label).run(lambda: self._read_exactly(0, min(EDGE, self.size)))
        if self._codings:
            self.encoded, self.ranged, self.sized = True, False, False
        else:
            self.remember_head(head)

    def unchanged(self) -> bool:
        if "VersionId" in self._object:
            return True
        info = self._store.info(self.label, self._path)
        return info is not None and self._is(info["size"], info.get("ETag"))

    def _is_entry(self, entry: dict[str, Any]) -> bool:
        return "VersionId" in self._object or self._is(entry.get("size", -1), entry.get("ETag"))

    def _is(self, size: int, etag: str | None) -> bool:
        return size == self._stored_size and (
            not self._etag or (etag or "").strip('"') == self._etag
        )

    def _read(self, start: int, end: int) -> bytes:
        from fsspec.asyn import sync

        def read(system: Any) -> bytes:
            reply = system.call_s3("get_object", Range=f"bytes={start}-{end - 1}", **self._object)
            try:
                data: bytes = sync(system.loop, reply["Body"].read)
            finally:
                system.loop.call_soon_threadsafe(reply["Body"].close)
            span, _, total = reply.get("ContentRange", "").partition("/")
            if not self._is(int(total) if total.isdigit() else len(data), reply.get("ETag")):
                raise self.changed()
            if span and not span.endswith(f" {start}-{end - 1}"):
                return b""
            self._codings = codings_of(reply.get("ContentEncoding"))
            return data if span else data[start:end]

        if start == end:
            return b""
        try:
            return self._store.attempt(self.label, read)
        except (MissingFileError, DriverError):
            self.require_unchanged()
            raise

    @contextlib.contextmanager
    def request(self, start: int, end: int | None) -> Iterator[Receive]:
        if not self.encoded:
            with super().request(start, end) as receive:
                yield receive
            return
        offset, piece = 0, receive_from(b"")

        def receive_stored(buffer: memoryview) -> int:
            nonlocal offset, piece
            if not (count := piece(buffer)):
                stop = min(self._stored_size, offset + _MOST_REQUEST)
                piece = receive_from(self._read_exactly(offset, stop))
                offset, count = stop, piece(buffer)
            return count

        receive = decoded(receive_stored, self._codings, self.label)
        skip(receive, start)
        yield receive


def s3_object(store: Store, path: str, version_id: str | None = None) -> dict[str, str]:
    """The arguments by which S3's calls name an object."""
    bucket, key, _ = store.client.system.split_path(path)
    return {"Bucket": bucket, "Key": key, **({"VersionId": version_id} if version_id else {})}
