"""Folders on any file system that fsspec knows."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from loadstone._errors import MissingFileError, SourceError
from loadstone._secrets import public
from loadstone._storage.base import Root
from loadstone._storage.remote.base import RemoteFolder
from loadstone._storage.remote.cache import CacheEntry, copy_for_reading
from loadstone._storage.remote.commits import settled_entries
from loadstone._storage.remote.drivers import DriverError, Store
from loadstone._storage.remote.retries import RetryPolicy
from loadstone._storage.remote.store_files import S3File, StoreFile, s3_object, version_of

# How S3, Google and Azure name one version of an object.
_VERSION = re.compile(r"(?:\?(?:versionId|versionid|generation)=|#(?=[0-9]{16}$))([^&]+)$")


class _Pin(NamedTuple):
    """The version of an object that the URL names."""

    path: str
    suffix: str
    id: str


class StoreFolder(RemoteFolder):
    """`path` is the driver's, and `url` the caller's; in a chain, both are of the first link.

    On S3 a listing fixes the version of each file in it, so that one which is opened later, such
    as the config, cannot be of another upload.
    """

    def __init__(self, store: Store, path: str, url: str, chain: str, pin: _Pin | None) -> None:
        identity = [url + chain + (pin.suffix if pin else ""), *filter(None, store.endpoints)]
        super().__init__(public(url + chain), " ".join(identity), store)
        self._store, self._path, self._url, self._chain, self._pin = store, path, url, chain, pin
        self._found: dict[str, dict[str, Any] | None] = {}
        self._entries: dict[str, dict[str, Any]] | None = None

    def _join(self, name: str) -> tuple[str, str]:
        path = f"{self._path.rstrip('/')}/{name}" if self._path else name
        return path, f"{self._url.removesuffix('/')}/{name}"

    def describe(self, name: str) -> str:
        return public(self._join(name)[1] + self._chain)

    def _info(self, name: str) -> dict[str, Any]:
        """Empty if there is no such entry."""
        label, path = self.describe(name), self._join(name)[0]
        pinned = self._pin if self._pin and self._pin.path == path else None
        if self._store.is_s3 and self._entries is not None and "/" not in name and not pinned:
            return self._entries.get(name) or self._entries.get(f"{name}/") or {}
        if name not in self._found:
            if pinned and self._store.is_s3:
                self._found[name] = self._s3_version(label, pinned)
            else:
                path += pinned.suffix if pinned else ""
                self._found[name] = RetryPolicy(label).run(lambda: self._store.info(label, path))
        return self._found[name] or {}

    def _s3_version(self, label: str, pin: _Pin) -> dict[str, Any]:
        key = s3_object(self._store, pin.path, pin.id)
        try:
            head = self._store.call(label, lambda s3: s3.call_s3("head_object", **key))
        except MissingFileError:
            raise MissingFileError(
                label, "there is no such version of it. Check the URL."
            ) from None
        return {**head, "type": "file", "size": head["ContentLength"]}

    @property
    def entries(self) -> dict[str, dict[str, Any]]:
        """What the driver says of each name. A folder's name ends with a slash."""
        if self._entries is None:
            self._entries = settled_entries(self._store, self.label, self._path)
            self._found = {}
        return self._entries

    def names(self) -> list[str]:
        return sorted({name.removesuffix("/") for name in self.entries})

    def version(self, name: str) -> str | None:
        info = self._info(name)
        return (version_of(info) or str(info["size"])) if self.has(name) else None

    def has(self, name: str) -> bool:
        return str(self._info(name).get("type", "directory")) != "directory"

    def child(self, name: str) -> StoreFolder | None:
        listed = f"{name}/" in (self._entries or ())  # on S3, a file may have the same name
        if not listed and self._info(name).get("type") != "directory":
            return None
        return StoreFolder(self._store, *self._join(name), self._chain, self._pin)

    def stream(self, name: str) -> StoreFile:
        if not self.has(name):
            raise MissingFileError(self.describe(name), "there is no such file. Check the URL.")
        label, path, info = self.describe(name), self._join(name)[0], self._info(name)
        pin = self._pin
        if pin and pin.path != path:
            self._require_same_upload(pin, label, info)
            pin = None
        if self._store.is_s3:
            file: StoreFile = S3File(self._store, path, label, info, pin.id if pin else None)
        else:
            file = StoreFile(self._store, path + pin.suffix if pin else path, label, info)
        self._store.fresh_listings = {}
        file.relist = functools.partial(_current_entry, self._store, label, path)
        file.claim()
        return file

    def _require_same_upload(self, pin: _Pin, label: str, info: dict[str, Any]) -> None:
        """A version names one object. Nothing says which versions of others went with it."""
        if self._store.is_s3:
            named = self._s3_version(label, pin)
            if info["LastModified"] < named["LastModified"]:
                return
            newest = RetryPolicy(label).run(lambda: self._store.info(label, pin.path))
            if newest and newest.get("VersionId") == pin.id:
                return
        raise SourceError(
            label,
            "the URL names an earlier version of one file, and the store cannot tell which version "
            "of this one belongs with it. Download the versions that you want into one folder.",
        )

    def open(self, name: str) -> Root:
        file = self.stream(name)
        if file.ranged:
            return file
        with contextlib.closing(file):
            return copy_for_reading(CacheEntry.of(self.identity, name), file)


@contextlib.contextmanager
def _unless_forbidden() -> Iterator[None]:
    """For a listing that only guards against a save under way. It may not be allowed."""
    try:
        yield
    except DriverError as error:
        if not error.forbidden:
            raise


def _current_entry(store: Store, label: str, path: str) -> dict[str, Any] | None:
    """Empty if the file is gone; None if its folder may not be listed."""
    parent, slash, name = path.rpartition("/")
    listings = store.fresh_listings
    with _unless_forbidden():
        if parent not in listings:
            listings[parent] = settled_entries(store, label.rpartition("/")[0], parent or slash)
        return listings[parent].get(name, {})
    return None


def locate_store(url: str) -> tuple[RemoteFolder, str]:
    end = url.find("::", url.index("://"))
    first, chain = (url, "") if end < 0 else (url[:end], url[end:])
    version = _VERSION.search(first)
    suffix = version[0] if version else ""
    first = first.removesuffix(suffix)
    # s3fs would take a version to mean that every listing is one of versions.
    store, label = Store(first + chain if first.startswith("s3") else url), public(url)
    try:
        path = store.call(label, lambda _: store.client.path).removesuffix(suffix)
        pin = _Pin(path, suffix, unquote(version[1])) if version else None
        first, mark, query = first.partition("?")
        chain = mark + query + chain
        parent, slash, name = path.rstrip("/").rpartition("/")
        if not name or (not slash and _is_folder(store, label, path)):  # the root, or a bucket
            return StoreFolder(store, path, first, chain, None), ""
        above = first.rstrip("/").rpartition("/")[0] + "/"
        folder = StoreFolder(store, parent or slash, above, chain, pin)
        child = folder.child(name)
        if child is None:
            if name.endswith(".json") or not folder.has(name):  # it may stand for a set
                with _unless_forbidden():
                    folder.names()
            return folder, name
        child.names()
        return child, ""
    except BaseException:
        store.release()
        raise


def _is_folder(store: Store, label: str, path: str) -> bool:
    info = RetryPolicy(label).run(lambda: store.info(label, path))
    return bool(info and info["type"] == "directory")
