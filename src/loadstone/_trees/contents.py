"""What reading a file, or a set of files, finds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loadstone._storage.base import Source

Records = Sequence[Callable[[], Sequence[Source]]]


class ByRank(NamedTuple):
    """Of a state that several ranks saved, and that is read as one of them had it."""

    names: tuple[str, ...]
    """The tensors and values that differed from rank to rank."""
    saved_ranks: int
    rank: int
    """The reader's. One past the saved ranks gets the values of rank 0."""
    ranks: int
    """The size of the reader's job, or 0 if it is in none."""


@dataclass(frozen=True)
class Contents:
    """Every part must be picklable."""

    format: str
    tree: Any
    """Containers, plain values and Opaque records, with Tensors as leaves. Naming does the rest."""
    metadata: dict[str, Any] = field(default_factory=dict)
    records: Records = ()
    """For `verify`: each checks some structure and lists sources whose checksums must hold."""
    config: dict[str, Any] | None = None
    """The model's settings, where the checkpoint itself holds them."""
    layout: str | None = None
    """Whose names and axes the tensors have, where it is known not to be transformers."""
    part_of: str | None = None
    """For one shard or rank: the set that it belongs to, as a message would name it."""
    by_rank: ByRank | None = None


class HasTree:
    """A checkpoint among the caller's objects, which stands for its tree."""

    @property
    def tree(self) -> Any:
        raise NotImplementedError
