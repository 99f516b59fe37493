"""The body of a reply as a function that fills buffers: skipping into it, and decoding it."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Callable
from typing import Any

from loadstone._errors import SourceError
from loadstone._storage.remote.retries import TransientError

Receive = Callable[[memoryview], int]
"""Puts the next bytes at the start of a buffer and counts them. 0 is the end of the body."""

_SCRATCH = 256 << 10
# The codings that HTTP defines. As in other clients, any other word in the header is passed over.
_CODINGS = ("gzip", "x-gzip", "deflate", "br", "zstd", "compress", "x-compress")
_MOST_RATIO, _FREE_BYTES = 1100, 64 << 20  # one round of gzip cannot pass 1,032 to 1


def codings_of(header: str | None) -> list[str]:
    """The compressions that a Content-Encoding header names, in the order they were applied."""
    words = (word.strip() for word in (header or "").lower().split(","))
    return [word for word in words if word in _CODINGS]


def receive_from(data: bytes) -> Receive:
    return io.BytesIO(data).readinto


def receive_all(receive: Receive, most: int) -> bytes | None:
    """The whole body, or None if it is longer than `most`."""
    data, scratch = bytearray(), memoryview(bytearray(min(most + 1, _SCRATCH)))
    while count := receive(scratch):
        data += scratch[:count]
        if len(data) > most:
            return None
    return bytes(data)


def skip(receive: Receive, count: int) -> None:
    scratch = memoryview(bytearray(min(count, _SCRATCH)))
    while count:
        taken = receive(scratch[:count])
        if not taken:
            raise TransientError("the reply from the server broke off")
        count -= taken


class _Reader(io.RawIOBase):
    def __init__(self, receive: Receive) -> None:
        self._receive, self.count = receive, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._receive(memoryview(buffer))
        self.count += count
        return count


def decoded(receive: Receive, codings: list[str], label: str) -> Receive:
    """The body with its Content-Encoding undone."""
    import urllib3

    source = _Reader(receive)
    stream: Any = source
    for coding in reversed(codings):
        if coding.endswith("gzip"):  # unlike urllib3, this notices a stream that is cut short
            stream = gzip.GzipFile(fileobj=stream, mode="rb")
        elif coding in urllib3.HTTPResponse.CONTENT_DECODERS:
            stream = urllib3.HTTPResponse(
                stream, {"Content-Encoding": coding}, preload_content=False, auto_close=False
            )
        else:
            raise SourceError(
                label,
                f"it is sent with Content-Encoding: {coding}, for which no decoder is installed. "
                "Download and unpack it.",
            )
    total = 0

    def receive_decoded(buffer: memoryview) -> int:
        nonlocal total
        try:
            count: int = stream.readinto(buffer)
        except EOFError:
            raise TransientError("the reply from the server broke off") from None
        except (gzip.BadGzipFile, zlib.error, urllib3.exceptions.DecodeError):
            raise SourceError(
                label,
                f"it is sent with Content-Encoding: {', '.join(codings)}, but does not decode. "
                "Correct the header or upload the file again.",
            ) from None
        total += count
        if total > source.count * _MOST_RATIO + _FREE_BYTES:
            raise SourceError(
                label, f"{source.count:,} bytes of it decode to {total:,}. Download and unpack it."
            )
        return count

    return receive_decoded
