"""The one engine that moves bytes: plan pieces, then visit them on threads in fixed memory."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from loadstone._engine.boxes import Box, cut, index_of, shape_of, whole
from loadstone._engine.buffers import allocate
from loadstone._engine.node import PIECE, Node, walk
from loadstone._engine.passes import Pass
from loadstone._engine.reader import ChecksumTracker, Reader, blame
from loadstone._engine.schedule import awaited, keep_results, run_passes
from loadstone._engine.stored import Stored
from loadstone._engine.threads import local_threads, processors, run_all
from loadstone._errors import DamagedError
from loadstone._numpy import Array
from loadstone._progress import Advance
from loadstone._storage.base import Extent, Root, Source

BUDGET = 64 << 20
"""The bytes in flight. A thread works on one piece at a time, so this caps the threads."""
_SMALL = 64 << 10
_BATCH = PIECE // 2
_WAVE = 256 << 20
_KEPT_COST = 8  # so that the results of a wave's passes take an eighth of that at most

Named = tuple[str | None, Node]
Visit = Callable[[int, Box, Reader], None]
"""Does a job's work on one box of the tensor at that index, reading through the reader."""


class _Batch(NamedTuple):
    pieces: list[tuple[int, Box]]
    shared: Extent | None = None
    """One read that serves all the pieces."""


def require_readable(tensors: Sequence[Named]) -> None:
    for name, node in tensors:
        if error := node.problem():
            raise blame(error, name)


def sweep(
    tensors: Sequence[Named],
    visit: Visit,
    *,
    verify: bool | None = None,
    thorough: bool = True,
    advance: Advance | None = None,
    writing: bool = False,
    tracker: ChecksumTracker | None = None,
    most_threads: int | None = None,
) -> None:
    """Visit every element of every tensor once, in boxes with steps of 1, in no fixed order.

    `writing` asks for boxes that also make long runs in C order. Checksums have been checked when
    this returns, unless the caller brings a `tracker` to finish itself. See there for `thorough`.
    `most_threads` holds where all tensors are in memory, so that no thread waits for a read.
    """
    require_readable(tensors)
    own = tracker or ChecksumTracker(verify, thorough=thorough)

    def work(batch: _Batch) -> None:
        reader, shared = Reader(own), batch.shared
        with shared.root.holding(shared.start, shared.end) if shared else contextlib.nullcontext():
            for index, box in batch.pieces:
                reader.name = tensors[index][0]
                try:
                    visit(index, box, reader)
                except DamagedError as error:
                    raise blame(error, reader.name) from None
        if advance:
            advance(sum(prod(shape_of(b)) * tensors[i][1].dtype.itemsize for i, b in batch.pieces))

    nodes = [node for _, node in tensors]
    extents = [node.extent() for node in nodes]
    roots = [e.root if e else _first_root(node) for node, e in zip(nodes, extents, strict=True)]
    threads = max((root.threads for root in set(roots) if root), default=0)
    if threads:
        _locate(nodes, threads)
    waits = any(node.waits for node in nodes)
    if writing or waits or not threads:
        threads = min(threads or local_threads(), BUDGET // PIECE)
        if not writing and threads > processors() and _is_warm(extents):
            threads = processors()  # with no disk to wait for, more would only take turns
    if most_threads and not any(roots):
        threads = min(threads, most_threads)
    indexes = _in_file_order(extents, roots)
    for wave in _waves(nodes, indexes) if waits else [indexes]:
        if waits:
            run_passes([tensors[index] for index in wave], own, threads)
        run_all(work, _plan(wave, nodes, extents, roots, writing), threads)
    if tracker is None:
        own.finish()
        if waits:
            keep_results(own)


def prepare_shared(groups: Sequence[Sequence[Named]]) -> None:
    """Do here, once, what several tasks would each do for their groups of tensors.

    That is to run the passes, and check the records, that more than one group needs. What is found
    travels with the tensors when they are pickled.
    """
    counts = Counter[Node | Source]()
    names: dict[Node | Source, str | None] = {}
    for tensors in groups:
        require_readable(tensors)
        needed = _passes_and_records(tensors)
        counts.update(needed.keys())
        names.update(needed)
    tracker = ChecksumTracker()
    passes: list[Named] = []
    for item, count in counts.items():
        if count > 1 and isinstance(item, Source):
            tracker.touch(item, names[item])
        elif count > 1 and isinstance(item, Pass) and item.lasting:
            passes.append((names[item], item))
    run_passes(passes, tracker, min(local_threads(), BUDGET // PIECE))
    tracker.finish()
    keep_results(tracker)


def _passes_and_records(tensors: Sequence[Named]) -> dict[Node | Source, str | None]:
    """Each with the name of a tensor that needs it."""
    seen: set[Node] = set()
    needed: dict[Node | Source, str | None] = {}
    for name, root in tensors:
        for node in walk([root], lambda node: [n for n in node.inputs() if n not in seen]):
            seen.add(node)
            if isinstance(node, Pass):
                needed[node] = name
            elif isinstance(node, Stored) and node.source.checksum:
                needed[node.source] = name
    return needed


def _in_file_order(extents: list[Extent | None], roots: list[Root | None]) -> list[int]:
    """The indexes that go through each file from front to back."""
    files = {root: place for place, root in enumerate(dict.fromkeys(roots))}
    starts = [extent.start if extent else 0 for extent in extents]
    indexes = sorted(range(len(roots)), key=starts.__getitem__)
    if len(files) > 1:
        indexes.sort(key=lambda index: files[roots[index]])
    return indexes


def _waves(nodes: list[Node], indexes: list[int]) -> Iterator[list[int]]:
    """Few enough tensors at a time that what their passes read is still in the page cache."""
    wave: list[int] = []
    size = 0
    for index in indexes:
        wave.append(index)
        size += nodes[index].nbytes + _KEPT_COST * sum(n.nbytes for n in awaited([nodes[index]]))
        if size >= _WAVE:
            yield wave
            wave, size = [], 0
    if wave:
        yield wave


def _is_warm(extents: list[Extent | None]) -> bool:
    """Whether the job is large and its reads will not wait, judged from a few of them."""
    large = [extent for extent in extents if extent and extent.end - extent.start > PIECE]
    sample = large[:: len(large) // 4 + 1]
    return bool(sample) and all(
        root.is_cached((start + 2 * end) // 3) for root, start, end in sample
    )


def _locate(nodes: list[Node], threads: int) -> None:
    """Where a read is slow, fetch each record's header once, not once for each of its pieces."""
    large = [leaf for node in nodes if node.nbytes > PIECE for leaf in node.leaves()]
    sources = {leaf.source: None for leaf in large if isinstance(leaf, Stored)}
    run_all(lambda source: source.position(0), sources, threads)


def _first_root(node: Node) -> Root | None:
    return next((leaf.source.root for leaf in node.leaves() if isinstance(leaf, Stored)), None)


def _plan(
    indexes: list[int],
    nodes: list[Node],
    extents: list[Extent | None],
    roots: list[Root | None],
    writing: bool,
) -> Iterator[_Batch]:
    """Merge small tensors and cut large ones."""
    pieces: list[tuple[int, Box]] = []
    shared: Extent | None = None
    load = 0
    for index in indexes:
        node, extent, root = nodes[index], extents[index], roots[index]
        if 0 in node.shape:
            continue
        weight = node.weight()
        cost, small = prod(node.shape) * weight, max(_SMALL, root.run if root else 0)
        if cost > small or (extent and extent.end - extent.start > small):
            room = max(1, PIECE // weight)
            run = (root.run // node.dtype.itemsize if root else 1) if writing else room
            for box in cut(node.shape, room, node.order(), run, aligned=node.nesting > 0):
                yield _Batch([(index, box)])
            continue
        joined = _join(shared, extent)
        if pieces and (load + cost > _BATCH or (joined is None and (shared or extent))):
            yield _Batch(pieces, shared)
            pieces, load, joined = [], 0, None
        shared = joined or extent
        pieces.append((index, whole(node.shape)))
        load += cost
    if pieces:
        yield _Batch(pieces, shared)


def _join(first: Extent | None, second: Extent | None) -> Extent | None:
    if not first or not second or first.root is not second.root:
        return None
    end = max(first.end, second.end)
    if second.start - first.end > first.root.gap or end - first.start > _BATCH:
        return None
    return Extent(first.root, first.start, end)


def read_all(
    tensors: Sequence[Named],
    *,
    verify: bool | None = None,
    thorough: bool = True,
    advance: Advance | None = None,
) -> list[Array]:
    """Each tensor as a new C-contiguous array of its carrier dtype."""
    require_readable(tensors)
    arrays = [allocate(node.shape, node.dtype) for _, node in tensors]
    read_into(tensors, arrays, verify=verify, thorough=thorough, advance=advance)
    return arrays


def read_into(
    tensors: Sequence[Named],
    arrays: Sequence[Array],
    *,
    verify: bool | None = None,
    thorough: bool = True,
    advance: Advance | None = None,
    tracker: ChecksumTracker | None = None,
) -> None:
    """Read straight into arrays of the right shapes and carrier dtypes, with any strides."""

    def visit(index: int, box: Box, reader: Reader) -> None:
        out = arrays[index]
        part = out if shape_of(box) == out.shape else out[index_of(box)]
        tensors[index][1].fill(box, part, reader)

    sweep(tensors, visit, verify=verify, thorough=thorough, advance=advance, tracker=tracker)
