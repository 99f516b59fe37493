"""What the sets with one file for each rank have in common."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from loadstone._engine.threads import run_all
from loadstone._errors import DamagedError, FormatError, MissingPartError
from loadstone._filesets.listing import Listing
from loadstone._formats import table
from loadstone._storage.base import Source
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._tensors.tiled import Tile, Tiled
from loadstone._text import quoted, some
from loadstone._trees.contents import Contents

ONE_SAVE = "Check that all the files come from the same save."
_MOST_NAMED = 4  # missing files; a damaged count of ranks must not be followed to its end


class RankFile(NamedTuple):
    label: str
    contents: Contents

    @property
    def state(self) -> dict[Any, Any]:
        if not isinstance(self.contents.tree, dict):
            raise self.damaged("it does not hold a rank's state")
        return self.contents.tree

    def damaged(self, what: str) -> DamagedError:
        return DamagedError(self.label, f"{what}. {ONE_SAVE}")


class RankReader:
    """Reads the files of one set. Each has the whole of each limit, as it would alone."""

    def __init__(self, listing: Listing, kind: str) -> None:
        """`kind` is the set as messages call it, such as 'a DeepSpeed ZeRO checkpoint'."""
        self.listing, self.label, self.kind = listing, listing.label, kind
        self.records: list[Callable[[], Sequence[Source]]] = []
        self._threads = 1

    def require(self, names: Iterable[str]) -> list[str]:
        """The names, once it is known that every file is there."""
        listed, found, missing = set(self.listing.names), [], []
        for name in names:
            if name in listed or self.listing.has(name):
                found.append(name)
            else:
                missing.append(name)
                if len(missing) == _MOST_NAMED:
                    break
        if missing:
            more = " and perhaps more" if len(missing) == _MOST_NAMED else ""
            raise self.missing(f"{some(missing)}{more}")
        return found

    def missing(self, what: str) -> MissingPartError:
        return MissingPartError(
            self.label,
            f"this is {self.kind} with a part missing: {what}. Copy every rank's files into the "
            "folder, from each machine that wrote some, or open an earlier step.",
        )

    def unknown(self, what: str, remedy: str) -> FormatError:
        return FormatError(
            self.label, f"this is {self.kind} with {what}, which loadstone cannot join. {remedy}"
        )

    def read(self, name: str) -> RankFile:
        file = self.listing.open(name, own_limits=True)
        contents = table.read(file)
        self._threads = file.source.root.threads or 1
        self.records += contents.records
        return RankFile(file.label, contents)

    def read_each(self, names: Iterable[str]) -> Iterator[RankFile]:
        """In order, and several at a time where reads are slow."""
        pending = iter(names)
        while batch := list(itertools.islice(pending, self._threads)):
            files: dict[str, RankFile] = {}
            run_all(partial(self._read_into, files), batch, len(batch))
            yield from (files[name] for name in batch)

    def _read_into(self, files: dict[str, RankFile], name: str) -> None:
        files[name] = self.read(name)

    def by_name(self, states: Sequence[dict[str, Any]]) -> Iterator[tuple[str, list[Any]]]:
        """Each name with every rank's value for it."""
        for state in states[1:]:
            if odd := sorted(state.keys() ^ states[0].keys(), key=str):
                names = some([str(name) for name in odd], 3)
                raise DamagedError(self.label, f"only some ranks hold {names}. {ONE_SAVE}")
        return ((name, [state[name] for state in states]) for name in states[0])

    def repeated(self, name: str, parts: Sequence[Any]) -> Tensor:
        """The first of a tensor's parts, which must all have one shape and dtype."""
        first: Tensor = parts[0]
        for part in parts:
            if type(part) is not Tensor or _kind(part) != _kind(first):
                raise DamagedError(
                    self.label, f"the ranks' parts of {quoted(name)} do not agree. {ONE_SAVE}"
                )
        return first

    def joined(self, name: str, parts: Sequence[Any], axis: int) -> Tensor:
        """Equal parts, side by side along an axis."""
        first = self.repeated(name, parts)
        if axis >= first.ndim:
            raise DamagedError(self.label, f"{quoted(name)} has too few axes. {ONE_SAVE}")
        return side_by_side(parts, axis)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, dtype_of(tensor)


def side_by_side(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Parts that are known to fit, joined along an axis."""
    first = parts[0]
    if len(parts) == 1:
        return first
    tiles: list[Tile] = []
    origin = [0] * first.ndim
    for part in parts:
        tiles.append((tuple(origin), node_of(part)))
        origin[axis] += part.shape[axis]
    shape = (*first.shape[:axis], origin[axis], *first.shape[axis + 1 :])
    return Tensor(Tiled(shape, dtype_of(first), tiles), first.encoding)


def holds(listing: Listing, name: str) -> bool:
    """Whether the file is there, with no request where the folder can be listed."""
    return (not listing.names or name in listing.names) and listing.has(name)


def whole_number(value: Any, least: int = 0) -> int | None:
    """A count from a file, or None if it is not one."""
    return value if type(value) is int and least <= value < 1 << 58 else None
