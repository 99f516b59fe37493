"""What every sink can do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import Self

from loadstone._storage.folders import Folder

Chunks = Iterable[bytes | memoryview]


@dataclass(frozen=True)
class Superseded:
    """The files of a folder that new ones make obsolete, besides those of the same names."""

    removed: Sequence[str] = ()
    """The rest of the set that is being replaced, with its index first."""
    set_aside: Mapping[str, str] = field(default_factory=dict)
    """From each other file that a loader would prefer to the new ones, to the name that it gets."""


class Sink:
    """One transaction on one folder: `with`, then `put` each file, then `commit`.

    Until the commit, readers see what was there. Leaving the block without one discards the files.
    Names are relative, with '/' after a subfolder.
    """

    label: str
    """The target, as messages call it."""

    def folder(self) -> Folder:
        """What is there now, to read. It need not exist."""
        raise NotImplementedError

    def put(self, name: str, size: int, chunks: Chunks) -> None:
        """Stage a file of `size` bytes. The chunks come in order, and stay valid."""
        raise NotImplementedError

    def commit(self, names: Sequence[str], superseded: Callable[[Folder], Superseded]) -> None:
        """Make the staged files of those names the folder's, together and durably.

        Each name comes after those that it leads a reader to: assets, shards, then their index.
        `superseded` is asked at the last moment, when other writers are kept out if they can be.
        """
        raise NotImplementedError

    def remove(self, names: Sequence[str]) -> None:
        """Delete files now, in order. A name that ends with '/' is a folder, with all it holds."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        pass
