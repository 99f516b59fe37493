"""What a format's reader is given."""

from __future__ import annotations

import json
import re
from typing import Any

from loadstone._errors import (
    CUT_SHORT,
    GET_AGAIN,
    DamagedError,
    LimitError,
    MissingFileError,
    MissingPartError,
)
from loadstone._lazy import cached_property
from loadstone._limits import LimitUsage
from loadstone._storage import compressed
from loadstone._storage.archives import ArchiveFolder, tar_folder, zip_folder
from loadstone._storage.base import Root, Source
from loadstone._storage.folders import Folder, require_inside
from loadstone._storage.zip import END, LOCAL, Archive
from loadstone._text import quoted

WEIGHTS_SUFFIX = re.compile(
    r"\.(safetensors|bin|pth?(\.tar)?|ptl|jit|ckpt|pkl|pickle|joblib|gguf|np[yz]|pd(params|opt)"
    r"|keras|(weights\.)?h5|hdf5|msgpack|onnx|nemo|index)(\.(gz|bz2|xz|zst))?$",
    re.IGNORECASE,
)
"""The ends of the names that promise a checkpoint."""

_HEAD = 1024
_TAR_BLOCK, _TAR_CHECKSUM = 512, slice(148, 156)
_MOST_LAYERS = 8  # of files in files; a .tar.gz is two
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|z|bz2|xz|lzma|zst|lz4)$", re.IGNORECASE)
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
        self.span = range(source.size)
        """The bytes that one save takes. A reader that stops short of the end says so here."""

    @cached_property
    def head(self) -> bytes:
        """The first kilobyte, or all of a shorter file."""
        return self.source.read(0, min(_HEAD, self.source.size))

    @cached_property
    def archive(self) -> Archive | None:
        """The file as a zip, if it is one."""
        return Archive(self.source, self.usage) if self.head.startswith((LOCAL, END)) else None

    @cached_property
    def is_tar(self) -> bool:
        """By the checksum of its first header, which even the oldest tars have."""
        header = self.head[:_TAR_BLOCK]
        digits = re.fullmatch(rb" *([0-7]{4,7})[\0 ]+", header[_TAR_CHECKSUM])
        if digits is None:
            return False
        return int(digits[1], 8) == sum(header) - sum(header[_TAR_CHECKSUM]) + sum(b" " * 8)

    @property
    def is_packed(self) -> bool:
        """Whether it starts as a compressed file does."""
        return re.match(compressed.SIGNATURE, self.head) is not None

    @cached_property
    def unpacked(self) -> Input | None:
        """What the file decompresses to, if it is compressed."""
        if self.is_tar or not self.is_packed:
            return None
        self.require_shallow()
        root = compressed.decompressed(self.source, self.head, self.usage)
        assert root
        self.roots.append(root)
        name = _COMPRESSED_SUFFIX.sub("", self.name)
        return Input(root, name, self.folder, self.usage, self.roots)

    @cached_property
    def members(self) -> ArchiveFolder | None:
        """The file as a folder, if it is a zip or a tar, compressed or not."""
        if self.unpacked:
            return self.unpacked.members
        if not self.is_tar and self.archive is None:
            return None
        self.require_shallow()
        if self.is_tar or self.archive is None:
            return tar_folder(self.source, self.usage)
        if self.archive.start:  # the directory that was found is that of a zip inside it
            raise DamagedError(self.label, f"the zip stops before its directory. {CUT_SHORT}")
        return zip_folder(self.archive, self.usage)

    def member(self, folder: Folder, path: str) -> Input:
        """A file of an archive."""
        return self._adopt(folder.open(path), path, folder)

    def require_shallow(self) -> None:
        """An archive can be made to hold itself."""
        root = self.source.root
        for _ in range(_MOST_LAYERS):
            stored = getattr(root, "stored", None)
            if stored is None:
                return
            root = stored.root
        raise LimitError(
            self.label,
            f"it lies inside {_MOST_LAYERS} other files, which is as deep as loadstone looks. "
            "Unpack the outer ones first.",
        )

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
        path = "/".join([*self.name.split("/")[:-1], require_inside(name, self.label)])
        try:
            root = self.folder.open(path)
        except MissingFileError as error:
            raise MissingPartError(
                self.label,
                f"it needs the file {quoted(name)}, which is missing. Download or copy that file "
                "into the same folder.",
            ) from error
        return self._adopt(root, path, self.folder)

    def _adopt(self, root: Root, name: str, folder: Folder) -> Input:
        root.verify = self.source.root.verify
        self.roots.append(root)
        return Input(root, name, folder, self.usage, self.roots)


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
