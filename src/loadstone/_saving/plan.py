"""Every file of a target, laid out, and the writing of them in one transaction."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from loadstone._errors import UsageError
from loadstone._filesets import hub_index
from loadstone._filesets.hub_names import INDEX, shard_name
from loadstone._formats.writing import Document, Layout, Part
from loadstone._lazy import cached_property
from loadstone._progress import Advance, progress_bar
from loadstone._saving.stream import write_file
from loadstone._saving.superseded import rest_of_set, spare_names
from loadstone._saving.targets import Target
from loadstone._storage.folders import Folder
from loadstone._storage.sinks.base import Sink, Superseded
from loadstone._storage.sinks.local import LocalSink
from loadstone._trees.plain import Notes

if TYPE_CHECKING:
    from concurrent.futures import Executor


class Plan:
    """Whatever can be refused has been, by the time that one is complete."""

    def __init__(self, target: Target, notes: Notes | None = None) -> None:
        self.target, self.notes = target, notes or Notes()
        self.parts: dict[str, Part] = {}
        self.layouts: dict[str, Layout] = {}
        self.indexes: dict[str, bytes] = {}
        self.assets: dict[str, bytes] = {}
        self.sets: list[str] = []
        """For each set of weights, the name that it would have as a single file."""
        self.outdated: list[str] = []
        """The target's other files that loaders would prefer to these, or mix with them."""

    @cached_property
    def nbytes(self) -> int:
        """Of the tensors. Ask only when every part has been added."""
        return sum(p.node.nbytes for layout in self.layouts.values() for p in layout.placements)

    def add_parts(self, name: str, parts: dict[str, Part]) -> None:
        if len(parts) > 1 and self.target.stream is not None:
            raise UsageError("a file object takes one file. Drop the shard size, or name a folder.")
        self.sets.append(name)
        self.parts |= parts
        self.layouts |= {file: part.writer.plan(part.document) for file, part in parts.items()}

    def add_document(self, name: str, document: Document, max_shard_size: int | None) -> Document:
        """As one file or as shards with an index. Returns it as the format can hold it."""
        writer, notes = self.target.writer, self.notes
        if max_shard_size is not None and not writer.shards:
            raise UsageError(
                self.target.label, f"the {writer.format} format has no shards. Drop the shard size."
            )
        if document.ties and not writer.keeps_ties:
            for alias in document.ties:
                notes.add("The format has no ties, so these are full copies", alias)
            document = replace(document, ties={})
        pieces = [] if max_shard_size is None else hub_index.split(document, max_shard_size)
        if len(pieces) < 2:
            self.add_parts(name, {name: Part(writer, writer.adapt(document, notes))})
            return document
        if not document.is_flat:
            notes.add("Nesting and plain values are in the index, where only loadstone reads them")
        shards = {
            shard_name(name, number, len(pieces)): writer.adapt(piece, notes)
            for number, piece in enumerate(pieces, 1)
        }
        self.add_parts(name, {file: Part(writer, shard) for file, shard in shards.items()})
        self.indexes[name + INDEX] = hub_index.render_index(document, shards)
        return document

    def superseded(self, folder: Folder) -> Superseded:
        ours = {*self.parts, *self.indexes}
        old = [file for name in self.sets for file in rest_of_set(folder, name, ours)]
        return Superseded(old, spare_names(folder, self.outdated))

    def require_new(self) -> None:
        """Refuse if the commit would change any file that is there."""
        with contextlib.closing(self.target.sink().folder()) as folder:
            old = self.superseded(folder)
            for name in [*self.parts, *self.indexes, *old.removed, *self.assets, *old.set_aside]:
                if folder.has(name):
                    raise UsageError(
                        self.target.path(name), "it already exists. Pass --force to replace it."
                    )

    def write(
        self,
        *,
        executor: Executor | None = None,
        progress: bool | Advance = False,
        release: Callable[[], None] | None = None,
        most_threads: int | None = None,
    ) -> None:
        """`progress` asks for a bar, or is told of the bytes.

        `release` is called when all is read: Windows cannot replace a file that is open.
        `most_threads` is for writing a local file while other processes need the processors too.
        """
        old_files = tuple(file for name in self.sets for file in (name, name + INDEX))
        with self.target.sink(old_files) as sink:
            if callable(progress):
                self._write_weights(sink, executor, progress, most_threads)
            else:
                with progress_bar(progress, self.target.name, self.nbytes) as advance:
                    self._write_weights(sink, executor, advance, most_threads)
            for name, data in (self.assets | self.indexes).items():
                sink.put(name, len(data), [data])
            if release:
                release()
            sink.commit([*self.assets, *self.parts, *self.indexes], self.superseded)

    def _write_weights(
        self,
        sink: Sink,
        executor: Executor | None,
        advance: Advance | None,
        most_threads: int | None,
    ) -> None:
        if not isinstance(sink, LocalSink):
            from loadstone._saving.in_order import in_order

            for name, layout in self.layouts.items():
                sink.put(name, layout.size, in_order(layout, advance))
        elif executor is None:
            for name, layout in self.layouts.items():
                write_file(sink.staged(name), layout, advance, most_threads=most_threads)
        else:
            from loadstone._saving.workers import write_files

            write_files(executor, sink, self.parts, self.layouts, advance)


def plan_document(document: Document, target: Target) -> Plan:
    """One file, with no shards and no assets."""
    plan = Plan(target)
    plan.add_document(target.name, document, None)
    return plan
