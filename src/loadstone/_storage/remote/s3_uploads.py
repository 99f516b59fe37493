"""S3's multipart uploads, which go to their own key and show only when they are completed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from loadstone._errors import MissingFileError, SourceError
from loadstone._storage.remote.drivers import DriverError
from loadstone._storage.remote.parallel import for_each_lazily
from loadstone._storage.remote.retries import RetryPolicy, TransientError
from loadstone._storage.remote.store_files import s3_object
from loadstone._storage.remote.uploads import Ticket, Uploads

PART = 8 << 20  # as boto3's; S3 takes none under 5 MiB but the last
_MOST_PARTS = 10_000
_IN_FLIGHT, _LEAST_THREADS = 64 << 20, 2
_MARK = "loadstone-upload"  # in an object's metadata, it tells which upload made it
_EXISTS, _NOT_IMPLEMENTED = 412, 501


class S3Uploads(Uploads):
    def _attempt(self, name: str, method: str, **arguments: Any) -> Any:
        def send(s3: Any) -> Any:
            return s3.call_s3(method, **s3_object(self.store, self.path(name)), **arguments)

        return self.store.attempt(self.describe(name), send)

    def _request(self, name: str, method: str, **arguments: Any) -> Any:
        return RetryPolicy(self.describe(name)).run(
            lambda: self._attempt(name, method, **arguments)
        )

    def write(self, name: str, data: bytes) -> None:
        self._request(name, "put_object", Body=data)

    def create(self, name: str, data: bytes) -> bool:
        try:
            self._request(name, "put_object", Body=data, IfNoneMatch="*")
        except DriverError as error:
            if error.status not in (_EXISTS, _NOT_IMPLEMENTED):
                raise
            if error.status == _NOT_IMPLEMENTED and self.read(name) is None:
                self.write(name, data)
        return self.read(name) == data  # a refusal may be of our own second try

    def delete(self, name: str) -> None:
        with contextlib.suppress(MissingFileError):
            self._request(name, "delete_object")

    def begin(self, name: str) -> Ticket:
        mark, tries = os.urandom(8).hex(), 0

        def create() -> Any:
            nonlocal tries
            tries += 1
            extra = self.store.attempt(self.label, lambda s3: s3.s3_additional_kwargs)
            metadata = {**extra.get("Metadata", {}), _MARK: mark}
            return self._attempt(name, "create_multipart_upload", Metadata=metadata)

        upload = RetryPolicy(self.describe(name)).run(create)["UploadId"]
        if tries > 1:
            with contextlib.suppress(SourceError):
                self._abort_strays(name, upload)
        return {"name": name, "upload": upload, "mark": mark}

    def _abort_strays(self, name: str, kept: str) -> None:
        """A try whose reply was lost has left an empty upload, of which nobody knows the id."""
        key = s3_object(self.store, self.path(name))["Key"]
        for other in self._request(name, "list_multipart_uploads", Prefix=key).get("Uploads", ()):
            upload = other["UploadId"]
            if other["Key"] == key and upload != kept:
                if not self._request(name, "list_parts", UploadId=upload).get("Parts"):
                    self.discard({"name": name, "upload": upload})

    def send(self, ticket: Ticket, size: int, chunks: Iterable[bytes | memoryview]) -> None:
        part_size = max(PART, -(-size // _MOST_PARTS))
        etags: dict[int, str] = {}

        def send_part(part: tuple[int, bytes]) -> None:
            number, data = part
            etags[number] = self._request(
                ticket["name"],
                "upload_part",
                UploadId=ticket["upload"],
                PartNumber=number,
                Body=data,
            )["ETag"]

        threads = max(_LEAST_THREADS, _IN_FLIGHT // part_size)
        for_each_lazily(send_part, enumerate(_cut(chunks, part_size), 1), threads)
        ticket["parts"] = [etags[number] for number in sorted(etags)]

    def publish(self, ticket: Ticket) -> None:
        name = ticket["name"]
        parts = [{"PartNumber": n, "ETag": etag} for n, etag in enumerate(ticket["parts"], 1)]

        def complete() -> None:
            try:
                self._attempt(
                    name,
                    "complete_multipart_upload",
                    UploadId=ticket["upload"],
                    MultipartUpload={"Parts": parts},
                )
            except (SourceError, TransientError):  # an earlier try, or another process, was first
                if not self._bears_mark(ticket):
                    raise

        RetryPolicy(self.describe(name)).run(complete)

    def _bears_mark(self, ticket: Ticket) -> bool:
        with contextlib.suppress(MissingFileError):
            metadata = self._attempt(ticket["name"], "head_object").get("Metadata", {})
            return ticket["mark"] in metadata.values()
        return False

    def is_published(self, ticket: Ticket) -> bool:
        return RetryPolicy(self.describe(ticket["name"])).run(lambda: self._bears_mark(ticket))

    def discard(self, ticket: Ticket) -> None:
        with contextlib.suppress(MissingFileError):
            self._request(ticket["name"], "abort_multipart_upload", UploadId=ticket["upload"])


def _cut(chunks: Iterable[bytes | memoryview], size: int) -> Iterator[bytes]:
    """The same bytes in parts of one size. There is always a part, if only an empty one."""
    pieces: list[memoryview] = []
    room, is_first = size, True
    for chunk in chunks:
        rest = memoryview(chunk).cast("B") if len(chunk) else memoryview(b"")
        while rest:
            pieces.append(rest[:room])
            rest, room = rest[room:], room - len(pieces[-1])
            if not room:
                yield b"".join(pieces)
                pieces, room, is_first = [], size, False
    if pieces or is_first:
        yield b"".join(pieces)
