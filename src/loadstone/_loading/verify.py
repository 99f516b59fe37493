"""Checking a checkpoint's structure and checksums."""

from __future__ import annotations

from dataclasses import dataclass

from loadstone._dtypes import UINT8
from loadstone._engine.boxes import Box
from loadstone._engine.reader import Reader
from loadstone._engine.stored import Stored
from loadstone._engine.sweep import Named, sweep
from loadstone._loading.open import open
from loadstone._models.checkpoint import model_of
from loadstone._models.opening import SourceLike
from loadstone._progress import progress_bar
from loadstone._reports import Report
from loadstone._storage.base import Source
from loadstone._tensors.tensor import node_of


@dataclass(frozen=True, kw_only=True, repr=False)
class VerifyReport(Report):
    """What `verify` could vouch for. Damage raises instead."""

    format: str
    """The format's name."""
    checked: tuple[str, ...]
    """The tensors whose checksums hold."""
    unchecked: tuple[str, ...]
    """Those that read in full, but have no checksum."""
    unreadable: dict[str, str]
    """Those with no values to read, such as meta tensors, each with the reason."""


def verify(source: SourceLike, *, progress: bool = False) -> VerifyReport:
    """Check all structure and every checksum, in fixed memory.

    Args:
        source: Anything that `open` takes.
        progress: Show a progress bar on a terminal.

    Returns:
        Which tensors a checksum vouches for, and which have none.

    Raises:
        DamagedError: The checkpoint is cut short, fails a checksum or contradicts itself.

    Example:
        >>> loadstone.verify("last.ckpt").unchecked
        ()
    """
    with open(source) as checkpoint:
        checked, unchecked, unreadable = list[str](), list[str](), dict[str, str]()
        owners: dict[Source, str | None] = {}
        reads: dict[object, Named] = {}
        for name, tensor in checkpoint.items():
            node = node_of(tensor)
            if problem := node.problem():
                unreadable[name] = str(problem._cause)
                continue
            sources = [leaf.source if isinstance(leaf, Stored) else None for leaf in node.leaves()]
            guards = [source.guard() if source else None for source in sources]
            for guard in filter(None, guards):
                owners.setdefault(guard, name)
            (checked if all(guards) else unchecked).append(name)
            if not (isinstance(node, Stored) and guards[0] is node.source):
                reads.setdefault(node.identity(), (name, node))
        for records in model_of(checkpoint).records:
            for record in records():
                if record.checksum:
                    owners.setdefault(record, None)
        # A checksum covers its whole record, which may be more than any tensor in it.
        work = [(name, Stored(s, 0, UINT8, (s.size,))) for s, name in owners.items()]
        everything: list[Named] = [*work, *reads.values()]

        def visit(index: int, box: Box, reader: Reader) -> None:
            everything[index][1].take(box, reader)

        with progress_bar(progress, "Verifying", sum(n.nbytes for _, n in everything)) as advance:
            sweep(everything, visit, verify=True, advance=advance)
        return VerifyReport(
            format=checkpoint.format,
            checked=tuple(checked),
            unchecked=tuple(unchecked),
            unreadable=unreadable,
        )
