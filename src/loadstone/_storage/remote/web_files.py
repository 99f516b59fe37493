"""A file on a web server."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from loadstone._errors import SourceError
from loadstone._storage.cancellation import pause
from loadstone._storage.file import File
from loadstone._storage.remote.base import PINNED, RemoteFile
from loadstone._storage.remote.bodies import Receive, receive_all, skip
from loadstone._storage.remote.cache import CacheEntry, copy_for_reading
from loadstone._storage.remote.http import Client
from loadstone._storage.remote.read_ahead import EDGE
from loadstone._storage.remote.replies import Reply
from loadstone._storage.remote.retries import RetryPolicy, TransientError

_REVALIDATE = {"Cache-Control": "max-age=0"}  # a proxy must ask the server before it answers
_GONE = (404, 410, 412, 416)
_MOST_IGNORED_RANGES = 3


class _Validators(NamedTuple):
    """What a reply says of the file's version. Any part may be missing."""

    size: int | None
    etag: str | None
    modified: str | None


class _RangeIgnoredError(Exception):
    """The server served ranges at first, and now keeps sending the whole file."""


def _validators(reply: Reply) -> _Validators:
    part = reply.content_range()
    size = part.total if part else reply.length
    return _Validators(
        None if reply.codings else size, _etag(reply), reply.headers.get("Last-Modified")
    )


def _etag(reply: Reply) -> str | None:
    """Without what servers add to it when they compress a reply."""
    etag = reply.headers.get("ETag", "").removeprefix("W/")
    for coding in reply.codings:
        etag = etag.replace(f'-{coding}"', '"')
    return etag or None


class WebFile(RemoteFile):
    """Opening it reads its head. A `pinned` URL can never come to mean other bytes.

    `entry` is where the file goes if it turns out that it must be downloaded whole.
    """

    def __init__(
        self, client: Client, url: str, label: str, entry: CacheEntry, *, pinned: bool = False
    ) -> None:
        self.label, self._client, self._url = label, client, url
        self._entry, self._pinned = entry, pinned
        self._copy: File | None = None
        self._ignored_ranges = 0
        head = RetryPolicy(label).run(self._open)
        if not pinned and not self._seen.etag and not self.is_folder:
            head = self._find_validator(head)
        super().__init__(label, self._seen.size or 0, client, self._version())
        self.sized = self._seen.size is not None
        self.remember_head(head)

    def _open(self) -> bytes:
        """Learn what the file is from a request for its first bytes, and return those."""
        headers = {"Range": f"bytes=0-{EDGE - 1}", **({} if self._pinned else _REVALIDATE)}
        with self._client.send(self.label, self._url, headers) as reply:
            self._location = reply.url
            led_to_folder = urlsplit(reply.url).path == urlsplit(self._url).path + "/"
            self.is_folder = reply.is_page and led_to_folder
            modified, now = reply.date("Last-Modified"), reply.date("Date")
            self._just_modified = modified is not None and modified == now
            if reply.status == 416:  # not even a first byte
                self._seen = _Validators(0, _etag(reply), reply.headers.get("Last-Modified"))
                return b""
            if reply.status not in (200, 206):
                raise self._client.refusal(self.label, reply)
            part, self._seen = reply.content_range(), _validators(reply)
            if part and part.start:
                raise TransientError("the server sent another range than was asked for")
            if not part and reply.length == EDGE:  # the whole, or a range that does not say so
                self._seen = self._seen._replace(size=None)
            size, self.encoded = self._seen.size, bool(reply.codings)
            # A range that covers the whole file may be answered as if there were none.
            self.ranged = size is not None and (part is not None or size < EDGE)
            return (receive_all(reply.receive, EDGE) if self.ranged else None) or b""

    def _find_validator(self, head: bytes) -> bytes:
        """Look further for a sign of change where there was no ETag. Gives the head to keep."""
        # Some servers leave the ETag out of partial replies.
        if self.ranged and (etag := RetryPolicy(self.label).run(self._etag_of_whole)):
            self._seen = self._seen._replace(etag=etag)
            return b""  # it may be older than the ETag
        # A date shows a change only once its second has passed (RFC 9110, 8.8.2.2).
        if self._just_modified:
            pause(1)
            head = RetryPolicy(self.label).run(self._open)
            if self._just_modified:  # it is only the time of the reply
                self._seen = self._seen._replace(modified=None)
        return head

    def _version(self) -> str | None:
        size, etag, modified = self._seen
        if self._pinned or etag:
            return f"{size} {PINNED if self._pinned else etag}"
        if modified and self._location != self._url:  # a link may be moved to a file of that date
            return f"{size} {modified} {urlsplit(self._location).path}"
        return modified and f"{size} {modified}"

    def _etag_of_whole(self) -> str | None:
        with self._client.send(self.label, self._url, method="HEAD") as reply:
            if reply.status in (404, 410) and self._seen.etag:
                raise self.changed()
            return _etag(reply) if reply.status == 200 else None

    def _is_same(self, other: _Validators) -> bool:
        size, etag, modified = self._seen
        if None not in (size, other.size) and size != other.size:
            return False
        if etag and other.etag:
            return etag == other.etag
        return self._pinned or None in (modified, other.modified) or modified == other.modified

    def unchanged(self) -> bool:
        if self._pinned or not self.size:
            return True
        if not self._unconfirmed:
            with self.request(0, 1) as receive:
                receive(memoryview(bytearray(1)))
        return not self._unconfirmed or self._etag_of_whole() in (None, self._seen.etag)

    def fetch(self, offset: int, buffer: memoryview) -> None:
        if self._copy is None:
            with contextlib.suppress(_RangeIgnoredError):
                return super().fetch(offset, buffer)
            self.ranged = False
            self._copy = copy_for_reading(self._entry, self)
        return self._copy.fetch(offset, buffer)

    def _fill(self, offset: int, buffer: memoryview) -> None:
        if self._ignored_ranges > _MOST_IGNORED_RANGES:
            raise _RangeIgnoredError
        super()._fill(offset, buffer)

    @contextlib.contextmanager
    def request(self, start: int, end: int | None) -> Iterator[Receive]:
        headers = {"Range": f"bytes={start}-{end - 1}"} if self.ranged and end else {}
        # Straight to where the last redirect led, until that link expires.
        for url in dict.fromkeys((self._location, self._url)):
            with self._client.send(self.label, url, headers) as reply:
                if reply.status in (200, 206):
                    self._location = reply.url
                    yield self._body(reply, start)
                    return
        if reply.status in _GONE:
            raise self.changed()
        raise self._client.refusal(self.label, reply)

    def _body(self, reply: Reply, start: int) -> Receive:
        """The reply's bytes from that offset of the file on."""
        part, seen = reply.content_range(), _validators(reply)
        if not self._is_same(seen):
            raise self.changed()
        if self._seen.etag and not seen.etag and not self._pinned:
            self._unconfirmed = True
        if part is None:  # the whole file, as HTTP allows whatever was asked
            self._ignored_ranges += start > self.run
            receive = reply.content()
            skip(receive, start)
            return receive
        is_whole = (part.start, part.end) == (0, part.total)
        if part.start > start or ((reply.codings or not self.sized) and not is_whole):
            raise TransientError("the server sent another range than was asked for")
        receive = reply.content() if reply.codings else self._within(reply, part.end - part.start)
        skip(receive, start - part.start)
        return receive

    def _within(self, reply: Reply, announced: int) -> Receive:
        """A body with no Content-Length must still be as long as its range."""

        def receive(buffer: memoryview) -> int:
            nonlocal announced
            count = reply.receive(buffer)
            announced -= count
            overrun = not announced and not reply.length and reply.receive(memoryview(bytearray(1)))
            if announced < 0 or overrun:
                raise SourceError(self.label, "the server sent more than it announced. Try again.")
            if announced and not count:
                raise TransientError("the reply from the server broke off")
            return count

        return receive

    def close(self) -> None:
        super().close()
        if self._copy:
            self._copy.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_location": self._url, "_copy": None}
