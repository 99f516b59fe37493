"""Finding what a checkpoint holds at a path, whether it was written nested or flat."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping
from typing import Any

from loadstone._models.checkpoint import Checkpoint, model_of
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._trees.naming import SCALARS, children, join

ABSENT: Any = object()
_DEEPEST = 100  # a flat name can have more dots than there can be nested calls


class Saved:
    """The leaves and containers of a checkpoint by name, and which of them have been used.

    `tensors` replaces the checkpoint's own, as after a recipe.
    """

    def __init__(self, checkpoint: Checkpoint, tensors: Mapping[str, Tensor] | None = None) -> None:
        self.tensors = dict(checkpoint.items() if tensors is None else tensors.items())
        self.format, self.label = checkpoint.format, model_of(checkpoint).label
        self._extras = checkpoint.extras
        self.by_rank = model_of(checkpoint).by_rank
        self.names_by_rank = model_of(checkpoint).names_by_rank()
        self._containers = dict(_containers(checkpoint.tree))
        if tensors is not None:
            for name in {*checkpoint, *tensors}:
                old, new = checkpoint.get(name), tensors.get(name)
                if old is None or new is None or node_of(old) is not node_of(new):
                    for path in _above(name):
                        self._containers.pop(path, None)
        self._leaves = {**self._extras, **self.tensors}
        self._sorted = sorted(self._leaves)
        self._used: set[str] = set()

    def under(self, path: str | None) -> list[str]:
        """The names of the leaves below a path."""
        if path is None:
            return self._sorted
        # "/" is the character after ".".
        start, end = (bisect.bisect_left(self._sorted, path + mark) for mark in "./")
        return self._sorted[start:end]

    def at(self, path: str | None) -> Any:
        """The value there, with lazy tensors in it, or ABSENT."""
        if path in self._containers:
            return self._containers[path]
        if path is not None and path in self._leaves:
            return self._leaves[path]
        start = 0 if path is None else len(path) + 1
        keys = dict.fromkeys(name[start:].partition(".")[0] for name in self.under(path))
        if not keys or (path or "").count(".") > _DEEPEST:
            return ABSENT
        found = {key: self.at(join(path, key)) for key in keys}
        if not all(key.isascii() and key.isdigit() and len(key) < 19 for key in keys):
            return found
        numbered = dict(sorted((int(key), value) for key, value in found.items()))
        return list(numbered.values()) if max(numbered) == len(numbered) - 1 else numbered

    def entries(self, path: str | None) -> dict[Any, Any]:
        """The keys and values of the container there."""
        return dict(children(self.at(path)) or ())

    def holds(self, path: str | None) -> bool:
        return (
            path is None
            or path in self._leaves
            or path in self._containers
            or bool(self.under(path))
        )

    def leaves_at(self, path: str | None) -> dict[str, Any]:
        """The leaves at and below a path, by the rest of their names."""
        names = [path] if path is not None and path in self._leaves else []
        return {name[len(path or "") :]: self._leaves[name] for name in names + self.under(path)}

    def is_another_ranks(self, path: str | None) -> bool:
        """Whether the value there is rank 0's own, and is given to a rank that saved none."""
        if self.by_rank is None or self.by_rank.rank < self.by_rank.saved_ranks:
            return False
        return path is None or any(f"{n}.".startswith(f"{path}.") for n in self.names_by_rank)

    def is_used(self, name: str) -> bool:
        return name in self._used

    def has_tensors(self, path: str | None) -> bool:
        return path in self.tensors or any(name in self.tensors for name in self.under(path))

    def use(self, name: str) -> None:
        self._used.add(name)

    def use_all(self, path: str | None) -> None:
        self._used.update(self.under(path), () if path is None else [path])

    def unused_tensors(self) -> tuple[str, ...]:
        return tuple(name for name in self.tensors if name not in self._used)

    def unused_values(self) -> tuple[str, ...]:
        return tuple(name for name in self._extras if name not in self._used)


def _above(name: str) -> Iterator[str | None]:
    yield None
    yield from (name[:place] for place, letter in enumerate(name) if letter == ".")


def _containers(tree: Any) -> Iterator[tuple[str | None, Any]]:
    """Every container by path. Opening has held the number of paths to the limits."""
    pending: list[tuple[str | None, Any, tuple[int, ...]]] = [(None, tree, ())]
    while pending:
        path, node, above = pending.pop()
        if isinstance(node, Tensor) or id(node) in above or (below := children(node)) is None:
            continue
        yield path, node
        above = (*above, id(node))
        pending += [(join(path, k), v, above) for k, v in below if type(v) not in SCALARS]
