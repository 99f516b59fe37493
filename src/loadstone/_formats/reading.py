"""What a format's reader is given."""

from __future__ import annotations

import json
import re
from typing import Any

from loadstone._errors import GET_AGAIN, DamagedError, FormatError, MissingFileError
from loadstone._lazy import cached_property
from loadstone._limits import LimitUsage
from loadstone._storage.base import Root, Source
from loadstone._storage.folders import Folder
from loadstone._storage.zip import END, LOCAL, Archive
from loadstone._text import quoted

_HEAD = 1024
_SHARD_COUNT = re.compile(r"-of-([0-9]{1,9})\.")
_HEADERS_IN_INDEX = 4  # some four million names, and still under 1 GiB to read and refuse
_TENSOR_KEYS = ('"dtype":', '"shape":', '"data_offsets":')
_VALUES_IN_TENSOR = 5  # of the 7 or more that its entry in a safetensors header counts as


class Input:
    """One file to recognise and describe, and the way to the files that belong with it."""

    def __init__(
        self, source: Source, name: str, folder: Folder, usage: LimitUsage, roots: list[Root]
    ) -> None:
        self.source = source
        self.name = name
        """Its name in the folder. Content decides the format; the name finds companions."""
        self.folder, self.usage, self.limits = folder, usage, usage.limits
        self.roots = roots
        """Everything opened so far, which the checkpoint closes."""
        self.label = source.name

    @cached_property
    def head(self) -> bytes:
        """The first kilobyte, or all of a shorter file."""
        return self.source.read(0, min(_HEAD, self.source.size))

    @cached_property
    def archive(self) -> Archive | None:
        """The file as a zip, if it is one."""
        return Archive(self.source, self.usage) if self.head.startswith((LOCAL, END)) else None

    def damaged(self, what: str) -> DamagedError:
        return DamagedError(self.label, f"{what}. {GET_AGAIN}")

    def header(self, offset: int, size: int, what: str) -> bytes:
        """Bytes that describe the file, held to its size and to the limit on headers."""
        self.source.require(offset, size, what)
        self.limits._check("header_bytes", size, self.label, f"the size of {what}")
        return self.source.read(offset, size)

    def text(self, what: str) -> str:
        """All of a file that a person may have edited."""
        return decode_text(self.header(0, self.source.size, what))

    def index_text(self, what: str) -> str:
        """All of an index of shards. It repeats their names, so each adds to its limit."""
        shards = _SHARD_COUNT.search(decode_text(self.head))
        parts = max(1, min(int(shards[1]), _HEADERS_IN_INDEX)) if shards else 1
        if self.source.size > parts * self.limits.header_bytes:
            return self.text(what)  # which refuses it
        return decode_text(self.source.read(0, self.source.size))

    def json(self, text: str, what: str) -> Any:
        """Parse JSON. Each value takes many times the bytes that spell it, so they are counted."""
        if len(text) > self.limits.names:
            values = text.count("[") + text.count("{") + (text.count(",") + text.count(":")) // 2
            if values > self.limits.names:
                values -= _VALUES_IN_TENSOR * min(map(text.count, _TENSOR_KEYS))
            self.limits._check("names", values, self.label, f"the number of values in {what}")
        try:
            return json.loads(text)
        except RecursionError as error:
            raise self.limits._exceeded("depth", self.label, f"{what} nests too deeply") from error
        except ValueError as error:
            raise self.damaged(f"{what} is not valid JSON ({str(error)[:100]})") from error

    def inner(self, source: Source) -> Input:
        """A file inside this one."""
        return Input(source, self.name, self.folder, self.usage, self.roots)

    def companion(self, name: str) -> Input:
        """A file that this one names, relative to its own folder and never outside it."""
        parts = re.split(r"[/\\]", name)
        if not parts[0] or ".." in parts or "\0" in name or re.match(r"[A-Za-z]:", name):
            raise FormatError(
                self.label,
                f"it names the file {quoted(name)}, which is outside its folder. Move that file "
                "into the folder and correct the name.",
            )
        path = "/".join([*self.name.split("/")[:-1], *(part for part in parts if part != ".")])
        try:
            root = self.folder.open(path)
        except MissingFileError as error:
            raise MissingFileError(
                self.label,
                f"it needs the file {quoted(name)}, which is missing. Download or copy that file "
                "into the same folder.",
            ) from error
        root.verify = self.source.root.verify
        self.roots.append(root)
        return Input(root, path, self.folder, self.usage, self.roots)


def decode_name(data: bytes, usage: LimitUsage, file: str) -> str:
    """UTF-8, with any other byte as an escape. Python is slow at those, so they are counted."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        usage.charge(2 * len(data), file, "too much of its text is not UTF-8")
        return data.decode(errors="backslashreplace")


def decode_text(data: bytes) -> str:
    """Text in UTF-8, or in UTF-16 as Windows tools write it, with or without a mark."""
    wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
