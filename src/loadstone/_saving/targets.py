"""What a target means: a file, a folder or a file object, and in which format."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from typing import IO

from loadstone._errors import FormatError, UsageError
from loadstone._formats import table
from loadstone._formats.writing import Writer
from loadstone._storage.locate import is_url, label_of, local_path
from loadstone._storage.sinks.base import Sink
from loadstone._storage.sinks.local import LocalSink
from loadstone._text import suggestion

PathLike = str | os.PathLike[str]
TargetLike = PathLike | IO[bytes]

GGUF = ".gguf"
# What `format=` takes, with the suffix that stands for it.
FORMATS = {
    "safetensors": ".safetensors",
    **dict.fromkeys(("torch", "torch-zip", "pytorch", "pt"), ".pt"),
    **dict.fromkeys(("npz", "numpy"), ".npz"),
    **dict.fromkeys(("paddle", "pdparams"), ".pdparams"),
    "gguf": GGUF,
}
_AMBIGUOUS = (".bin", ".ckpt")  # each is in use for several formats
# A suffix such as .onnx or .7z, and not the tail of a name such as SmolLM2-1.7B or model.v2.
_FILE_SUFFIX = re.compile(r"\.(?!v\d+$)([a-z][a-z0-9_]*|7z)$")


class UnknownTargetError(FormatError, ValueError):
    """The target's name does not say what to write."""


@dataclass(frozen=True)
class Target:
    label: str
    folder: str
    """A local path or a URL."""
    name: str
    """Of the single file, after which shards and their index are named. For a folder it is the
    usual name, which the model's config may overrule."""
    suffix: str
    """The one that stands for the format."""
    is_folder: bool = False
    stream: IO[bytes] | None = None

    @property
    def writer(self) -> Writer:
        return table.writer_for(self.suffix)

    @property
    def is_local(self) -> bool:
        return self.stream is None and not is_url(self.folder)

    def path(self, name: str) -> str:
        """A file of the target, as reports call it."""
        if self.stream is not None:
            return self.label
        if is_url(self.folder):
            return f"{label_of(self.folder).rstrip('/')}/{name}"
        return os.path.join(self.folder, name)

    def sink(self, replaces: tuple[str, ...] = ()) -> Sink:
        """`replaces` are the files that may hold the old checkpoint."""
        if self.stream is not None:
            from loadstone._storage.sinks.stream import StreamSink

            return StreamSink(self.stream)
        if is_url(self.folder):
            from loadstone._storage.sinks.store import StoreSink

            return StoreSink(self.folder, self.label)
        return LocalSink(self.folder or os.curdir, self.label, replaces)


def parse_target(target: TargetLike, format: str | None = None) -> Target:
    wanted = None if format is None else _format_suffix(format)
    if not isinstance(target, str | os.PathLike):
        return _stream_target(target, wanted)
    path = os.fsdecode(target)
    path = os.path.expanduser((is_url(path) and local_path(path)) or path)
    if not path or "\0" in path:
        raise UsageError(f"{path!r} is not a path. Name a file or a folder.")
    label, remote = label_of(path), is_url(path)
    if re.match(r"(https?|hf)://", path, re.IGNORECASE):
        raise UsageError(
            label, "a target is a local path or an object store. Write it there, and upload it."
        )
    folder, name = _split_url(path) if remote else os.path.split(path)
    own = _known_suffix(name)
    if not name or (not remote and os.path.isdir(path)):
        return _folder_target(label, path, wanted)
    if own or wanted:
        return Target(label, folder, name, _agreed(label, own, wanted))
    if unknown := _FILE_SUFFIX.search(name.lower()):
        raise UnknownTargetError(
            label,
            f"the suffix {unknown[0]!r} names no format that loadstone writes. End the name with "
            f"one of {', '.join([*table.WRITERS, GGUF])}, or with / for a folder, or "
            "pass --format.",
        )
    if not remote and os.path.lexists(path):
        raise UnknownTargetError(
            label, "a name with no suffix means a folder, but this is a file. Choose another."
        )
    return _folder_target(label, path, None)


def _format_suffix(format: str) -> str:
    name = format.strip().lower().removeprefix(".")
    suffix = FORMATS.get(name) or _known_suffix(f"x.{name}")
    if suffix is None:
        raise UsageError(
            f"{format!r} is not a format that loadstone writes.{suggestion(name, FORMATS)} Use "
            "safetensors, torch, gguf, npz or paddle."
        )
    return suffix


def _known_suffix(name: str) -> str | None:
    found = [suffix for suffix in (*table.WRITERS, GGUF) if name.lower().endswith(suffix)]
    return max(found, key=len, default=None)


def _agreed(label: str, own: str | None, wanted: str | None) -> str:
    if own and wanted and own not in _AMBIGUOUS:
        if table.WRITERS.get(own, own) != table.WRITERS.get(wanted, wanted):
            raise UsageError(
                label, f"the suffix {own} names another format. End the name with {wanted}."
            )
    return wanted or own or ""


def _split_url(url: str) -> tuple[str, str]:
    scheme, _, rest = url.partition("://")
    folder, slash, name = rest.rpartition("/")
    return (f"{scheme}://{folder}", name) if slash else (url, "")


def _folder_target(label: str, path: str, suffix: str | None) -> Target:
    target = Target(label, path, "model.safetensors", ".safetensors", is_folder=True)
    if suffix is None:
        return target
    is_torch = table.WRITERS.get(suffix) == table.WRITERS[".bin"]
    if is_torch:
        return replace(target, name="pytorch_model.bin", suffix=".bin")
    return replace(target, name=f"model{suffix}", suffix=suffix)


def _stream_target(stream: IO[bytes], wanted: str | None) -> Target:
    if not hasattr(stream, "write"):
        raise TypeError(f"a target is a path or a binary file object, not {type(stream).__name__}")
    name = getattr(stream, "name", None)
    label = name if isinstance(name, str) else "the file object"
    suffix = wanted or _known_suffix(label) or ".safetensors"
    return Target(label, "", f"model{suffix}", suffix, stream=stream)
