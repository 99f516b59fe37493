"""What a format's writer is given, and what it returns."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loadstone._dtypes import DType
from loadstone._engine.node import Node
from loadstone._storage.checksums import Crc
from loadstone._tensors.tensor import Tensor
from loadstone._trees.plain import Notes


@dataclass(frozen=True)
class Document:
    """What goes into one file, or one set of shards."""

    tree: Any
    """Of the types that `Simplifier` gives. Naming it yields exactly `tensors`."""
    tensors: dict[str, Tensor]
    ties: dict[str, str] = field(default_factory=dict)
    """From each name that is not stored to the name under which its tensor is."""
    metadata: dict[str, str] | None = None
    checksums: bool = False
    """Store one for each tensor even if the format does not require it."""

    @property
    def stored(self) -> dict[str, Tensor]:
        if not self.ties:
            return self.tensors
        return {name: tensor for name, tensor in self.tensors.items() if name not in self.ties}

    @property
    def is_flat(self) -> bool:
        """Whether the names alone give the tree back."""
        return is_flat(self.tree, self.tensors)


def is_flat(tree: Any, tensors: dict[str, Tensor]) -> bool:
    """Whether a tree is nothing but these tensors, each under its name."""
    if not isinstance(tree, dict) or len(tree) != len(tensors):
        return False
    return all(map(operator.is_, tree.values(), tensors.values())) and list(tree) == list(tensors)


class Placement(NamedTuple):
    """A tensor's values go at this offset, in C order, little-endian."""

    offset: int
    name: str
    node: Node


class Layout(NamedTuple):
    """Every offset of a file, known before any tensor is read."""

    size: int
    placements: Sequence[Placement]
    frame: Callable[[Sequence[int]], Iterable[tuple[int, bytes]]]
    """From the placements' CRCs (none if `crc` is None) to the other bytes and their offsets."""
    crc: Crc | None = None


class Writer:
    format: str
    shards = False
    """Whether a set of such files can have an index."""
    keeps_ties = True
    """If not, every name is stored in full."""
    nests = True
    """If not, it holds tensors by name and nothing else."""
    as_text = False
    """Whether a value that has no stored form becomes text, instead of being refused."""

    def refuses(self, dtype: DType, shape: tuple[int, ...]) -> str | None:
        """What the format cannot hold of such a tensor, such as "complex128"."""
        return None

    def adapt(self, document: Document, notes: Notes) -> Document:
        """Reduce a document that goes into a single file to what it can hold, noting each loss."""
        return document

    def plan(self, document: Document) -> Layout:
        raise NotImplementedError


class Part(NamedTuple):
    """One file of a target. It pickles, so that a worker can write it."""

    writer: Any
    """Has a `format`, and a `plan(document)` that gives the Layout."""
    document: Any


def note_lost_metadata(document: Document, notes: Notes) -> None:
    """For a format that has none. `format: pt` only ever spoke to readers of safetensors."""
    for key, value in (document.metadata or {}).items():
        if (key, value) != ("format", "pt"):
            notes.add("The format has no metadata, so this was left out", key)
