"""A binary file object as a sink."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from typing import IO

from loadstone._errors import SourceError, UsageError, io_error
from loadstone._storage.folders import Folder
from loadstone._storage.sinks.base import Chunks, Sink, Superseded


class StreamSink(Sink):
    """Takes one file, from where the stream stands. It never seeks, and cannot take bytes back."""

    def __init__(self, stream: IO[bytes]) -> None:
        name = getattr(stream, "name", None)
        self._stream, self.label = stream, name if isinstance(name, str) else "the file object"
        if isinstance(stream, io.TextIOBase):
            raise UsageError(self.label, "it is open for text. Open it with mode 'wb'.")
        if isinstance(stream, io.IOBase) and (stream.closed or not stream.writable()):
            raise UsageError(self.label, "it is not open for writing. Open it with mode 'wb'.")

    def folder(self) -> Folder:
        return Folder(self.label)

    def put(self, name: str, size: int, chunks: Chunks) -> None:
        try:
            for chunk in chunks:
                self._write(memoryview(chunk))
            if hasattr(self._stream, "flush"):
                self._stream.flush()
        except OSError as error:
            raise io_error(self.label, "write it", error) from error

    def _write(self, data: memoryview) -> None:
        if not isinstance(self._stream, io.RawIOBase):
            self._stream.write(data)
            return
        while data:  # an unbuffered stream may take only a part
            count = self._stream.write(data)
            if not count:
                raise SourceError(self.label, "it takes no more bytes. Pass a blocking stream.")
            data = data[count:]

    def commit(self, names: Sequence[str], superseded: Callable[[Folder], Superseded]) -> None:
        pass
