"""The public Checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, ItemsView, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass, field, replace
from typing import Any, Self

from loadstone._engine.stored import Stored
from loadstone._errors import MissingNameError
from loadstone._limits import DEFAULT_LIMITS, Limits
from loadstone._storage.base import Root, Source
from loadstone._storage.folders import Folder
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._text import counted, quoted, some, suggestion
from loadstone._trees.naming import LONE_TENSOR, children, name_extras, name_tensors


@dataclass(frozen=True)
class Contents:
    """What a format's reader finds. Every part must be picklable."""

    format: str
    tree: Any
    """Containers, plain values and Opaque records, with Tensors as leaves. Naming does the rest."""
    metadata: dict[str, Any] = field(default_factory=dict)
    records: Sequence[Callable[[], Sequence[Source]]] = ()
    """For `verify`: each checks some structure and lists sources whose checksums must hold."""


@dataclass(frozen=True)
class Origin:
    """Where a checkpoint came from."""

    label: str | None = None
    limits: Limits = DEFAULT_LIMITS
    roots: Sequence[Root] = ()
    folder: Folder | None = None
    """The model folder, if the caller named a folder or a shard index."""
    imports: Sequence[tuple[str, str]] = ()


class Checkpoint(Mapping[str, Tensor]):
    """The tensors of a checkpoint by name, in file order. `loadstone.open` makes one."""

    def __init__(self, contents: Contents, origin: Origin) -> None:
        self._contents, self._origin = contents, origin
        self._tensors = name_tensors(contents.tree, origin.limits, origin.label)
        self._extras: dict[str, Any] | None = None
        _check_overlap(self._tensors, origin)

    @property
    def format(self) -> str:
        """The format's name, such as "torch-zip" or "safetensors"."""
        return self._contents.format

    @property
    def metadata(self) -> dict[str, Any]:
        """The file's own metadata."""
        return dict(self._contents.metadata)

    @property
    def tree(self) -> Any:
        """The structure that was saved, with lazy tensors as leaves."""
        return self._contents.tree

    @property
    def extras(self) -> dict[str, Any]:
        """Every leaf that is not a tensor, by name."""
        if self._extras is None:
            self._extras = name_extras(self.tree, self._tensors)
        return self._extras

    @property
    def tied(self) -> list[list[str]]:
        """Groups of names for the very same tensor."""
        return [names for names in same_tensors(self._tensors) if len(names) > 1]

    def subtree(self, prefix: str) -> Checkpoint:
        """What lies under a prefix, with the prefix removed. Closing either closes both."""
        if not prefix:
            return self
        path = prefix.removesuffix(".")
        starts = [prefix] if prefix.endswith((".", "/")) else [f"{prefix}.", f"{prefix}/"]
        start = next((s for s in starts if any(n.startswith(s) for n in self)), starts[0])
        tensors = _under(self._tensors, start)
        if not tensors and path in self:
            tensors = {LONE_TENSOR: self[path]}
        for node in _descend(self.tree, path):
            part = self._holding(node)
            if part._tensors == tensors:
                return part
        flat = {**tensors, **_under(self.extras, start)}
        if not flat:
            prefixes = dict.fromkeys(n[:i] for n in self for i, c in enumerate(n) if c in "./")
            raise MissingNameError(
                self._origin.label,
                f"nothing is under {quoted(prefix)}.{suggestion(prefix, prefixes)} "
                + self._overview(),
            )
        return self._holding(flat)

    def _holding(self, tree: Any) -> Checkpoint:
        return Checkpoint(replace(self._contents, tree=tree, records=()), self._origin)

    def _borrowed(self) -> Checkpoint:
        """The same checkpoint, but closing it leaves the files open."""
        other = copy.copy(self)
        other._origin = replace(self._origin, roots=())
        return other

    def _overview(self) -> str:
        """A sentence on what is there, for errors."""
        tops = dict.fromkeys(name.partition(".")[0] for name in self)
        if not tops:
            return "It holds no tensors."
        if len(tops) == len(self):
            return f"Its tensors are {some(self._tensors)}."
        return f"Its names start with {some(tops)}, as in {quoted(next(iter(self)))}."

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors.get(name)
        if tensor is not None:
            return tensor
        hint = suggestion(str(name), self._tensors) or f" {self._overview()}"
        if name in self.extras:
            hint = " That name is a plain value; look in .extras."
        raise MissingNameError(self._origin.label, f"there is no tensor {quoted(str(name))}.{hint}")

    def get(self, name: str, default: Any = None) -> Any:
        return self._tensors.get(name, default)

    def items(self) -> ItemsView[str, Tensor]:
        return self._tensors.items()

    def values(self) -> ValuesView[Tensor]:
        return self._tensors.values()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def close(self) -> None:
        """Release the files. Arrays that were read stay valid; lazy tensors do not."""
        for root in self._origin.roots:
            root.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {self._origin.label!r}: {self.format}, {counted(len(self), 'tensor')}>"


def same_tensors(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """All the names, grouped by the tensor that they stand for."""
    groups: dict[Hashable, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(node_of(tensor).identity(), []).append(name)
    return list(groups.values())


def _check_overlap(tensors: dict[str, Tensor], origin: Origin) -> None:
    """Refuse so many different views of the same bytes that they expand as a bomb does."""
    limits, stored = origin.limits, sum(root.size for root in origin.roots)
    most = stored * limits.expansion_ratio + limits.expansion_bytes
    nodes = [node_of(tensor) for tensor in tensors.values()]
    if stored and sum(node.nbytes for node in nodes) > most:
        distinct = {node.identity(): node for node in nodes if isinstance(node, Stored)}.values()
        stored = sum(root.size for root in {node.source.root for node in distinct})
        size = sum(node.nbytes for node in distinct)
        if size > stored * limits.expansion_ratio + limits.expansion_bytes:
            what = f"its tensors would expand from {stored:,} to {size:,} bytes"
            raise limits._exceeded("expansion_bytes", origin.label, what)


def _under(named: Mapping[str, Any], start: str) -> dict[str, Any]:
    return {name[len(start) :]: value for name, value in named.items() if name.startswith(start)}


def _descend(node: Any, path: str) -> Iterator[Any]:
    """The containers and tensors that have this path; keys with dots can make it several."""
    for key, child in children(node) or ():
        name = str(key)
        if name == path and (isinstance(child, Tensor) or children(child) is not None):
            yield child
        elif path.startswith(f"{name}."):
            yield from _descend(child, path[len(name) + 1 :])
