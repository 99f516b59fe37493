"""Reducing a document to the types that a framework's own loader takes from a pickle."""

from __future__ import annotations

import sys
from collections import Counter, OrderedDict, deque
from dataclasses import replace
from typing import Any

from loadstone._formats.writing import Document, note_lost_metadata
from loadstone._limits import Limits
from loadstone._pickles.emitter import MOST_INT_BITS
from loadstone._tensors.tensor import Tensor, stays_numpy
from loadstone._trees.module_state import other_keys
from loadstone._trees.naming import join, name_extras, name_tensors, unique
from loadstone._trees.plain import (
    AS_NUMBER,
    AS_PLAIN,
    AS_TENSOR,
    AS_TEXT,
    FLATTENED,
    Notes,
    is_number,
)

# Whatever the source's limits were, the tree has been held to them.
_ANY = Limits(names=sys.maxsize, depth=sys.maxsize)
_ALWAYS = (type(None), bool, int, float, complex, str, tuple, list, set, dict, OrderedDict)


def narrow(document: Document, notes: Notes, *also: type, attributes: bool = False) -> Document:
    """Keep the basic types, and those of Counter, bytes and bytearray that are in `also`.

    `attributes` says whether the loader takes an OrderedDict with tensors as attributes.
    """
    note_lost_metadata(document, notes)
    for name, tensor in document.tensors.items():
        if stays_numpy(tensor):
            notes.add(AS_TENSOR, name)
    narrower = _Narrower(notes, frozenset((*_ALWAYS, *also)), attributes)
    tree = narrower.visit(document.tree, None)
    if narrower.rekeyed and name_tensors(tree, _ANY) != document.tensors:
        notes.add(FLATTENED)
        tree = narrower.visit(document.tensors | name_extras(document.tree, document.tensors), None)
    return replace(document, tree=tree)


class _Narrower:
    def __init__(self, notes: Notes, kept: frozenset[type], attributes: bool) -> None:
        self._notes, self._kept, self._attributes = notes, kept, attributes
        self.rekeyed = False

    def visit(self, node: Any, path: str | None) -> Any:
        kind = type(node)
        if isinstance(node, Tensor):
            return node
        if kind not in (dict, OrderedDict, Counter, list, tuple, deque, set, frozenset):
            return self._value(node, path)
        if kind not in self._kept:
            self._notes.add(AS_PLAIN, path)
        if isinstance(node, dict):
            return self._mapping(node, kind() if kind in self._kept else {}, path)
        if kind in (set, frozenset):
            return {self._key(member, path) for member in node}
        values = []
        for index, value in enumerate(node):
            values.append(self.visit(value, join(path, index)))
        return tuple(values) if kind is tuple else values

    def _mapping(self, node: dict[Any, Any], result: Any, path: str | None) -> Any:
        repeats: dict[str, int] = {}
        for key, value in node.items():
            name = join(path, key)
            new = self._key(key, name)
            if new is not key and str(new) != str(key):  # the text of a key is part of each name
                self._notes.add(AS_TEXT, name)
                new = str(key)
            if new in result:
                self.rekeyed, new = True, unique(str(new), repeats, result)
            result[new] = self.visit(value, name)
        if (versions := getattr(node, "_metadata", None)) is not None:
            result._metadata = self.visit(versions, join(path, "_metadata"))
        for key in other_keys(node) if self._attributes else ():
            if key in result and not hasattr(result, key):
                setattr(result, key, result.pop(key))
        return result

    def _key(self, key: Any, path: str | None) -> Any:
        if type(key) is tuple:
            return tuple(self._key(part, path) for part in key)
        return self._value(key, path)

    def _value(self, value: Any, path: str | None) -> Any:
        huge = type(value) is int and value.bit_length() > MOST_INT_BITS
        if type(value) in self._kept and not huge:
            return value
        if is_number(value):
            self._notes.add(AS_NUMBER, path)
            return value.item()
        self._notes.add(AS_TEXT, path)
        return hex(value) if huge else str(value)
