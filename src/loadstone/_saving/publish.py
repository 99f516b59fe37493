"""From a document to files on disk, and the report of it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from loadstone._engine.reader import blame
from loadstone._engine.stored import Stored
from loadstone._errors import DamagedError, UsageError
from loadstone._filesets import hub_index
from loadstone._formats.writing import Document, Layout
from loadstone._progress import progress_bar
from loadstone._saving.stream import write_file
from loadstone._saving.targets import Target, commit
from loadstone._sizes import parse_size
from loadstone._storage.base import Source
from loadstone._storage.staging import Staging
from loadstone._tensors.tensor import dtype_of
from loadstone._trees.plain import Notes

if TYPE_CHECKING:
    from concurrent.futures import Executor


@dataclass(frozen=True, kw_only=True)
class WriteReport:
    """What `save` or `convert` wrote, or would write in a dry run."""

    target: str
    format: str
    files: tuple[str, ...]
    """The paths of the weights, then of their index if they have one."""
    nbytes: int
    """The size of the stored tensors."""
    written: tuple[str, ...]
    """The names under which tensors are stored."""
    tied: dict[str, str]
    """From each further name of a tensor to the one under which it is stored."""
    expanded: dict[str, str]
    """From each quantized or sparse tensor, now dense, to the encoding that it had."""
    notes: tuple[str, ...]
    """Everything else that changed on the way, in sentences."""
    left_out: tuple[str, ...] = ()
    renamed: dict[str, str] = field(default_factory=dict)
    """From each new name to the one that it was made from, or to several joined by ' + '."""
    operations: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """From a name to what recipes did to its tensor, such as 'transpose (2, 3) to (3, 2)'."""
    copied: tuple[str, ...] = ()
    """The config and tokenizer files that went along."""
    dry_run: bool = False


class Plan:
    """Every file of a target, laid out. Whatever can be refused has been when one exists."""

    def __init__(
        self, document: Document, target: Target, max_shard_size: int | str | None, notes: Notes
    ) -> None:
        self.target, writer = target, target.writer
        if max_shard_size is not None and not writer.shards:
            raise UsageError(
                target.label, f"the {writer.format} format has no shards. Drop the shard size."
            )
        if document.ties and not writer.keeps_ties:
            for alias in document.ties:
                notes.add("The format has no ties, so these are full copies", alias)
            document = replace(document, ties={})
        parts = (
            [] if max_shard_size is None else hub_index.split(document, parse_size(max_shard_size))
        )
        self.sharded = len(parts) > 1
        if self.sharded and not document.is_flat:
            notes.add("Nesting and plain values are in the index, where only loadstone reads them")
        if self.sharded:
            self.parts = {
                target.shard(number, len(parts)): writer.adapt(part, notes)
                for number, part in enumerate(parts, 1)
            }
        else:
            self.parts = {target.name: writer.adapt(document, notes)}
        self.document = document
        self.layouts = {name: writer.plan(part) for name, part in self.parts.items()}
        stored = document.stored
        self.report = WriteReport(
            target=target.label,
            format=writer.format,
            files=tuple(map(target.path, [*self.parts, *[target.index] * self.sharded])),
            nbytes=sum(
                p.node.nbytes for layout in self.layouts.values() for p in layout.placements
            ),
            written=tuple(stored),
            tied=dict(document.ties),
            expanded={
                name: tensor.encoding
                for name, tensor in stored.items()
                if tensor.encoding and dtype_of(tensor).name != "float4_e2m1fn"
            },
            notes=notes.sentences(),
        )

    def _index(self, names: Sequence[str]) -> bytes:
        return hub_index.render_index(
            self.document, dict(zip(names, self.parts.values(), strict=True))
        )

    def write(
        self,
        *,
        executor: Executor | None = None,
        progress: bool = False,
        companions: Mapping[str, Callable[[], bytes]] | None = None,
        release: Callable[[], None] | None = None,
    ) -> None:
        """`release` is called when all is read: Windows cannot replace a file that is open."""
        target = self.target
        if self.sharded:
            _check_straddling(self.layouts.values())
        with Staging(target.folder or os.curdir, target.label) as staging:
            with progress_bar(progress, target.name, self.report.nbytes) as advance:
                if executor is None:
                    for name, layout in self.layouts.items():
                        write_file(staging.path(name), layout, advance)
                else:
                    from loadstone._saving.workers import write_files

                    write_files(executor, staging, target.writer, self.parts, self.layouts, advance)
            for name, content in (companions or {}).items():
                staging.write(name, content())
            if release:
                release()
            commit(target, staging, list(self.parts), self._index if self.sharded else None)
            for name in companions or ():
                staging.publish(name)
            if companions:
                staging.sync()


def _check_straddling(layouts: Iterable[Layout]) -> None:
    """Check each checksum that only several shards together cover, as none of them can."""
    wanted, shares, names = Counter[Source](), Counter[Source](), dict[Source, str]()
    for layout in layouts:
        own = Counter[Source]()
        for _, name, node in layout.placements:
            for leaf in node.leaves():
                if isinstance(leaf, Stored) and leaf.source.checksum and leaf.source.root.verify:
                    own[leaf.source] += leaf.nbytes
                    names.setdefault(leaf.source, name)
        wanted.update(own)
        shares.update(own.keys())
    for source, count in shares.items():
        checksum = source.checksum
        if checksum and count > 1 and wanted[source] >= source.size - checksum.lead:
            try:
                source.compare(source.sum(checksum.crc, 0, source.size))
            except DamagedError as error:
                raise blame(error, names[source]) from None
