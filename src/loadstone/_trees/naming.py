"""The one rule that gives every leaf of a tree its name."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any

from loadstone._limits import Limits
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._trees.opaque import (
    MODULE_PARTS,
    Opaque,
    attributes,
    brief,
    lone_value,
    module_parts,
    omegaconf_values,
)

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
LONE_TENSOR, LONE_VALUE = "tensor", "value"
_NAME_BYTES = 100  # the mean length of a name that the limit on names allows for
_LONG_LIST = 1 << 16
_LARGE_DICT = 64
_CYCLE_COST = 16  # in children, by the time that counting a container again takes

Children = Iterable[tuple[Any, Any]]


def children(node: Any) -> Children | None:
    """The keys and values under a node, or None for a leaf."""
    if isinstance(node, dict):
        return node.items()
    if isinstance(node, tuple) and (fields := getattr(node, "_fields", None)):
        return zip(fields, node, strict=True)
    if isinstance(node, list | tuple | deque):
        return enumerate(node)
    if type(node) is Opaque:
        if not node._called or lone_value(node) is not NotImplemented:
            return None
        return _opaque_children(node)
    if isinstance(node, Tensor):
        return node._attributes.items() if node._attributes else None
    if isinstance(node, set | frozenset) and any(_records_in(node)):
        return enumerate(sorted(node, key=_member_order))
    return None


def _records_in(members: Iterable[Any]) -> Iterator[Tensor | Opaque]:
    """The tensors and objects among a set's members, and in those that are containers."""
    for member in members:
        if type(member) in (tuple, frozenset):
            yield from _records_in(member)
        elif type(member) in (Tensor, Opaque):
            yield member


def _member_order(member: Any) -> tuple[str, list[int]]:
    """Tensors hash by their address, so a set's own order is another in every process."""
    extents = (node_of(t).extent() for t in _records_in([member]) if isinstance(t, Tensor))
    return brief(member), sorted(extent.start for extent in extents if extent)


def _opaque_children(record: Opaque) -> Children:
    settings = omegaconf_values(record)
    if settings is not None:
        return settings.items() if isinstance(settings, dict) else list(enumerate(settings))
    items = record._items or {}
    found = [*items.items(), *enumerate(record._elements or ())]
    state = attributes(record)
    if state is None:
        nested = type(record._state) is Opaque  # not followed here: it may be the record itself
        found += (None if nested else children(record._state)) or [("state", record._state)]
    elif parts := module_parts(state):
        for part in parts:
            found += part.items()
        found += [(k, v) for k, v in state.items() if not _is_bookkeeping(k, v)]
    else:  # a dict subclass may mirror each item as an attribute; that is one child, not two
        found += [(k, v) for k, v in state.items() if k not in items or items[k] is not v]
    return [*found, *enumerate(record._args), *(record._kwargs or {}).items()]


def _is_bookkeeping(key: Any, value: Any) -> bool:
    """A module's tables of parts, and its many empty tables of hooks."""
    empty = isinstance(value, dict | set) and not value
    return key in MODULE_PARTS or (empty and str(key).startswith("_"))


def join(path: str | None, key: Any) -> str:
    return str(key) if path is None else f"{path}.{key}"


def unique(name: str, repeats: dict[str, int], *taken: dict[str, Any]) -> str:
    """The name, or the name with the next free '#2', '#3'..."""
    candidate = name
    while any(candidate in names for names in taken):
        repeats[name] = repeats.get(name, 1) + 1
        candidate = f"{name}#{repeats[name]}"
    return candidate


def holds_tensors(tree: Any, charge: Callable[[int], None]) -> bool:
    """Whether any leaf is a tensor. `charge` is told of the work."""
    pending, seen = [tree], set()
    while pending:
        node = pending.pop()
        if isinstance(node, Tensor):
            return True
        if id(node) not in seen:
            seen.add(id(node))
            below = [child for _, child in children(node) or ()]
            charge(4 * len(below))
            pending += below
    return False


def _is_flat(tree: Any) -> bool:
    """Whether it maps text to tensors that hold no others, as a state dict does."""
    return (
        isinstance(tree, dict)
        and set(map(type, tree)) <= {str}
        and set(map(type, tree.values())) <= {Tensor}
        and not any(map(attrgetter("_attributes"), tree.values()))
    )


def name_tensors(tree: Any, limits: Limits, file: str | None = None) -> dict[str, Tensor]:
    """Every tensor by name, in order. Refuses a tree that is too deep or has too many paths."""
    if _is_flat(tree):
        limits._check("names", len(tree), file, "the number of names")
        tensors = dict(tree)
    else:
        tensors, repeats = {}, dict[str, int]()
        barren = _census(tree, limits, file)
        for name, leaf in _walk(tree, barren):
            if isinstance(leaf, Tensor):
                tensors[unique(name, repeats, tensors) if name in tensors else name] = leaf
    for name, tensor in tensors.items():
        if tensor._name is None:
            tensor._name = name
    return tensors


def name_extras(tree: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Every other leaf by name. Where one collides with a tensor, the tensor keeps the name."""
    extras: dict[str, Any] = {}
    if _is_flat(tree):
        return extras
    repeats: dict[str, int] = {}
    for name, leaf in _walk(tree, None):
        if not isinstance(leaf, Tensor) and not (leaf is tree and isinstance(leaf, dict)):
            taken = name in extras or name in tensors
            extras[unique(name, repeats, extras, tensors) if taken else name] = leaf
    return extras


def _walk(tree: Any, barren: set[int] | None) -> Iterator[tuple[str, Any]]:
    """Leaves with their paths, empty containers among them. Given `barren`, tensors alone."""
    below = children(tree)
    if isinstance(tree, Tensor):
        yield LONE_TENSOR, tree
    elif _is_leaf(tree, below):
        yield LONE_VALUE, tree
    stack = [(LONE_TENSOR if isinstance(tree, Tensor) else None, id(tree), iter(below or ()))]
    above = {id(tree)}
    while stack:
        path, _, pending = stack[-1]
        for key, value in pending:
            if type(value) in SCALARS:
                if barren is None:
                    yield join(path, key), value
            elif id(value) not in above and (barren is None or id(value) not in barren):
                name, below = join(path, key), children(value)
                if isinstance(value, Tensor) or _is_leaf(value, below):
                    yield name, value
                if below:
                    stack.append((name, id(value), iter(below)))
                    above.add(id(value))
                    break
        else:
            above.remove(stack.pop()[1])


def _is_leaf(node: Any, below: Children | None) -> bool:
    return not below or (type(below) is enumerate and not len(node))


class _Count:
    """What lies under one container."""

    __slots__ = ("cyclic", "height", "letters", "names", "tensors")

    def __init__(self) -> None:
        self.names = self.letters = self.height = 0
        self.tensors = self.cyclic = False


def _bulk(leaf: Any) -> int:
    """About how long a leaf is when written out, which a shared one is for each of its names."""
    kind = type(leaf)
    if kind is int:
        return int(leaf.bit_length()) >> 2
    if kind in (str, bytes, bytearray):
        return len(leaf)
    if kind in (set, frozenset):
        return sum(_NAME_BYTES + _bulk(member) for member in leaf)
    return int(leaf.nbytes) if kind.__name__ == "ndarray" else 0


def _start(node: Any) -> tuple[_Count, Iterator[tuple[Any, Any]]]:
    """An empty count and the children to count; or for a large plain container, all counted."""
    count = _Count()
    if type(node) in (list, tuple) and len(node) >= _LONG_LIST:
        kinds = set(map(type, node))
        if kinds == {float} or (kinds == {int} and max(-min(node), max(node)) < 1 << 64):
            count.names = len(node)
            return count, iter(())
    elif isinstance(node, dict) and len(node) >= _LARGE_DICT and _is_flat(node):
        count.names, count.letters, count.tensors = len(node), sum(map(len, node)), True
        return count, iter(())
    return count, iter(children(node) or ())


def _census(tree: Any, limits: Limits, file: str | None) -> set[int]:
    """Hold the tree to the limits without spelling out names; return the nodes with no tensor.

    A shared container is counted once and multiplied, so billions of paths cost nothing to
    refuse. Under a cycle the count depends on the way in, and has to be made for each.
    A long list of numbers, such as a sampler's order, is free once: the file has spelled it out.
    """
    known: dict[int, _Count] = {}
    stack = [(tree, "", *_start(tree))]
    above = {id(tree)}
    work, spelled = 0, 0 if isinstance(tree, dict) else stack[0][2].names

    def add(total: _Count, key: Any, count: _Count) -> None:
        total.names += count.names
        total.letters += count.letters + count.names * (len(str(key)) + 1)
        total.height = max(total.height, count.height)
        total.tensors |= count.tensors
        total.cyclic |= count.cyclic
        if len(stack) + count.height > limits.depth:
            raise limits._exceeded("depth", file, "its containers are nested too deeply")

    while stack:
        node, own_key, total, pending = stack[-1]
        for key, value in pending:
            work += 1
            if id(value) in above:
                total.cyclic = True
            elif id(value) in known:
                add(total, key, known[id(value)])
            elif type(value) in SCALARS or (type(value) is Tensor and not value._attributes):
                total.names += 1
                total.letters += len(str(key)) + _bulk(value)
                total.tensors |= type(value) is Tensor
            else:
                stack.append((value, key, *_start(value)))
                spelled += 0 if isinstance(value, dict) else stack[-1][2].names
                above.add(id(value))
                limits._check("depth", len(stack), file, "the nesting of its containers")
                break
        else:
            stack.pop()
            above.remove(id(node))
            total.height += 1
            total.letters += 0 if total.names else _bulk(node)
            total.names += isinstance(node, Tensor) or not total.names
            total.tensors |= isinstance(node, Tensor)
            if total.cyclic:
                work += _CYCLE_COST
            else:
                known[id(node)] = total
            if stack:
                add(stack[-1][2], own_key, total)
        if max(total.names, total.letters // _NAME_BYTES, work // 2) > limits.names + spelled:
            raise limits._exceeded("names", file, "it spells out to too many names and values")
    return {key for key, count in known.items() if not count.tensors}
