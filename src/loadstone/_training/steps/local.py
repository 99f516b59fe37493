"""Steps in a local folder, as one safetensors file each."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

from loadstone._errors import (
    DamagedError,
    FormatError,
    LoadstoneError,
    MissingFileError,
    UsageError,
    io_error,
)
from loadstone._formats import entry, safetensors
from loadstone._formats.reading import Input
from loadstone._limits import DEFAULT_LIMITS, LimitUsage
from loadstone._loading.open import open
from loadstone._loading.verify import verify
from loadstone._models.checkpoint import Checkpoint
from loadstone._models.model import Model
from loadstone._saving.documents import make_document
from loadstone._saving.plan import plan_document
from loadstone._saving.targets import PathLike, parse_target
from loadstone._storage.folders import LocalFolder
from loadstone._tensors.snapshots import Snapshot
from loadstone._tensors.tensor import node_of
from loadstone._training.steps.store import Header, Kind, PreparedStep
from loadstone._trees.collect import collect
from loadstone._trees.plain import Notes

_NAME = re.compile(r"step-([0-9]+)\.safetensors")


def _name_of(step: int) -> str:
    return f"step-{step:08}.safetensors"


class LocalSteps:
    def __init__(self, folder: PathLike) -> None:
        target = parse_target(os.path.join(folder, _name_of(0)))
        if not target.is_local:
            raise UsageError(target.label, "a Checkpointer's folder must be a local path.")
        # Absolute, so that a later change of directory cannot move the run.
        self.label = os.path.abspath(target.folder)
        self._folder = LocalFolder(self.label)
        self._known: dict[str, tuple[tuple[int, ...], Header]] = {}
        """Headers that were found sealed, with what the file's status was."""

    def headers(self) -> dict[int, Header]:
        return {step: header for step, (_, header) in self._list().items()}

    def _list(self) -> dict[int, tuple[str, Header]]:
        """A step that the user copied to a name such as `step-5` counts, but is never removed."""
        found: dict[int, tuple[str, Header]] = {}
        for name in self._folder.names():
            if match := _NAME.fullmatch(name):
                step = int(match[1])
                is_own_name = name == _name_of(step)
                header = self._header(name, is_own_name)
                if header and (
                    is_own_name or (step not in found and header.kind is not Kind.FOREIGN)
                ):
                    found[step] = name, header
        return found

    def _header(self, name: str, is_own_name: bool) -> Header | None:
        """None if the file has gone."""
        path = self._folder.describe(name)
        try:
            status = os.stat(path)
            stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if (known := self._known.get(name)) and known[0] == stamp:
                return known[1]
            with contextlib.closing(self._folder.open(name)) as root:
                file = Input(root, name, self._folder, LimitUsage(DEFAULT_LIMITS), [])
                header = _read_header(file, is_own_name)
        except DamagedError as error:
            return Header(Kind.DAMAGED, error=error)
        except FileNotFoundError:
            if not os.path.lexists(path):
                return None
            error_of_link = MissingFileError(path, "it links to a missing file. Put that back.")
            return Header(Kind.UNREADABLE, error=error_of_link)
        except LoadstoneError as error:
            return Header(Kind.UNREADABLE, error=error)
        except OSError as error:
            return Header(Kind.UNREADABLE, error=io_error(path, "read it", error))
        if header.kind is Kind.SEALED:
            self._known[name] = stamp, header
        return header

    def open(self, step: int) -> Checkpoint:
        name, _ = self._list().get(step, (_name_of(step), None))
        path = self._folder.describe(name)
        self._known.pop(name, None)  # damage need not change a file's status
        if (header := self._header(name, name == _name_of(step))) and header.error:
            raise header.error
        with contextlib.ExitStack() as stack:
            checkpoint = stack.enter_context(open(path))
            for name, reason in verify(checkpoint).unreadable.items():
                raise FormatError(path, f"tensor {name!r}: {reason}")
            stack.pop_all()
        return checkpoint

    def prepare(
        self, step: int, state: Any, snapshot: Snapshot, metric: float | None
    ) -> PreparedStep:
        target, notes = parse_target(self._folder.describe(_name_of(step))), Notes()
        model = Model.in_memory(collect(state))
        document = make_document(model, target.writer, notes, change=snapshot.add, checksums=True)
        plan = plan_document(entry.scored(document, metric), target)
        tensors = [(name, node_of(tensor)) for name, tensor in document.stored.items()]
        return PreparedStep(list(tensors), plan.write)

    def remove(self, step: int) -> None:
        path = self._folder.describe(_name_of(step))
        self._known.pop(_name_of(step), None)
        try:
            os.unlink(path)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise io_error(path, "remove this old step", error) from error


def _read_header(file: Input, is_own_name: bool) -> Header:
    """Raises what opening the file would."""
    size = safetensors.header_size(file)
    if size is None:
        raise file.damaged("it is not a safetensors file")
    items = safetensors.parse_header(file, size)
    metadata = items.pop(safetensors.METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise file.damaged("its metadata is not a table of names and values")
    fields = entry.parse(metadata[entry.KEY], file) if entry.KEY in metadata else {}
    items = {name: safetensors.parse_item(file, name, item) for name, item in items.items()}
    safetensors.checksums_of(file, fields, items)
    file.source.require(8 + size, max((item.end for item in items.values()), default=0), "its data")
    if "seal" in fields:
        return Header(Kind.SEALED, entry.metric_of(fields), removable=is_own_name)
    # If the name of the entry is hit, the file opens as bare tensors with foreign metadata.
    if any('"seal":' in str(value) for value in metadata.values()):
        raise file.damaged("its checksums are gone")
    error = FormatError(
        file.label,
        "it is named as a step, but no Checkpointer wrote it. Rename it, or read it with "
        "loadstone.restore.",
    )
    return Header(Kind.FOREIGN, error=error)
