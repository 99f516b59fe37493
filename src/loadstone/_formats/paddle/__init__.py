"""Paddle's .pdparams and .pdopt: a plain pickle of NumPy arrays, and a few conventions."""

from __future__ import annotations

import os
from collections import OrderedDict
from math import prod
from typing import Any

from loadstone._dtypes import DTYPES, DType
from loadstone._engine.stored import Stored
from loadstone._engine.views import reshape
from loadstone._formats.reading import Input
from loadstone._pickles.containers import CONTAINERS
from loadstone._pickles.objects import Builder, Vocabulary
from loadstone._tensors.tensor import Tensor, node_of, set_node
from loadstone._tensors.tiled import Tile, Tiled
from loadstone._text import quoted
from loadstone._trees.contents import Contents
from loadstone._trees.naming import SCALARS

NAME_TABLE, SPLIT_TABLE = "StructuredToParameterName@@", "UnpackBigParamInfor@@"
UINT16, BFLOAT16 = DTYPES["uint16"], DTYPES["bfloat16"]
_REBUILD = "paddle.base.dygraph.math_op_patch._rebuild_tensor"


class Marks:
    """The calls with which only Paddle pickles a tensor, as one pickle made them."""

    def __init__(self) -> None:
        self.seen = False
        self.tensors: set[Tensor] = set()
        self.vocabulary = Vocabulary(
            {"builtins.tuple": self._pair, "builtins.eval": self._dense, _REBUILD: self._rebuilt}
        )

    def _pair(self, builder: Builder, args: tuple[Any, ...]) -> Any:
        if len(args) != 1 or not self.is_pair(args[0]):
            return CONTAINERS.calls["builtins.tuple"](builder, args)
        return _adopt(self._own(args[0][1]))

    def _rebuilt(self, builder: Builder, args: tuple[Any, ...]) -> Any:
        """A tensor under a plain pickle.dump, which unlike paddle.save records its dtype."""
        match args:
            case (Tensor() as array, str(name), *_) if name in DTYPES:
                node = node_of(array)
                if type(node) is Stored and node.dtype.itemsize == DTYPES[name].itemsize:
                    return self._own(Tensor(_retyped(node, DTYPES[name])))
        return NotImplemented

    def _own(self, array: Tensor) -> Tensor:
        self.seen = True
        tensor = Tensor(node_of(array))
        self.tensors.add(tensor)
        return tensor

    def _dense(self, builder: Builder, args: tuple[Any, ...]) -> Any:
        match args:
            case (str() as code, {"data": Tensor() as tensor} as names):
                if code == "data" and len(names) == 1:
                    self.seen = True
                    return _adopt(tensor)
        return NotImplemented

    def is_pair(self, value: Any) -> bool:
        """Whether this is a name and an array, which Paddle loads as one tensor."""
        if type(value) is not tuple or len(value) != 2:
            return False
        return type(value[0]) is str and type(value[1]) is Tensor and value[1] not in self.tensors


def from_pickle(file: Input, tree: Any, marks: Marks) -> Contents | None:
    """What paddle.load makes of a pickle, if its marks or its suffix say that it is Paddle's."""
    state = tree if isinstance(tree, dict) else {}
    suffix = os.path.splitext(file.name)[1].lower()
    if not (marks.seen or NAME_TABLE in state or SPLIT_TABLE in state or suffix.startswith(".pd")):
        return None
    names, splits = state.pop(NAME_TABLE, None), state.pop(SPLIT_TABLE, {})
    if not isinstance(names, dict | None) or not isinstance(splits, dict):
        raise file.damaged("its tables of parameters make no sense")
    for name, split in splits.items():
        state[name] = _join(file, state, name, split, adopt=names is None or name in names)
    if names is None:
        return Contents("paddle", _Search(file, marks).run(tree))
    for name in names:
        if type(state.get(name)) is Tensor:
            _adopt(state[name])
    return Contents("paddle", tree)


def _adopt(tensor: Tensor) -> Tensor:
    """Make an array one of Paddle's tensors, among which uint16 stands for bfloat16."""
    node = node_of(tensor)
    if node.dtype is UINT16 and type(node) is Stored:
        set_node(tensor, _retyped(node, BFLOAT16))
    return tensor


def _retyped(node: Stored, dtype: DType) -> Stored:
    return Stored(
        node.source, node.offset, dtype, node.shape, node.strides, byteorder=node.byteorder
    )


def _join(file: Input, state: dict[Any, Any], name: Any, split: Any, *, adopt: bool) -> Tensor:
    """A parameter that was too big for pickle protocols 2 and 3, from its flat parts."""
    match name, split:
        case str(), {"OriginShape": sizes, "slices": list(keys)} if keys:
            what = f"tensor {quoted(name)}"
        case _:
            raise file.damaged("its table of split parameters makes no sense")
    shape = file.usage.shape(sizes, file.label, what)
    tiles: list[Tile] = []
    count = 0
    for key in keys:
        part = state.pop(key, None) if type(key) is str else None
        if type(part) is not Tensor or type(node_of(part)) is not Stored or part.ndim != 1:
            raise file.damaged(f"a part of {what} is missing")
        tiles.append(((count,), node_of(_adopt(part) if adopt else part)))
        count += len(part)
    whole = Tiled((prod(shape),), tiles[0][1].dtype, tiles, file.label, what)
    if error := file.usage.expand(file.source.size, whole.nbytes, file.label, what):
        raise error  # its parts are one array, many times over
    return Tensor(reshape(whole, shape))


class _Search:
    """With no table of names, the pairs are Paddle's tensors; with no pairs, all arrays are."""

    def __init__(self, file: Input, marks: Marks) -> None:
        self._file, self._marks = file, marks
        self._has_pairs = bool(marks.tensors)
        self._arrays: list[Tensor] = []
        self._done: dict[int, tuple[Any, Any]] = {}  # with the original, to keep its id taken

    def run(self, tree: Any) -> Any:
        try:
            tree = self._visit(tree, 0)
        except RecursionError as error:
            raise self._too_deep() from error
        for array in () if self._has_pairs else self._arrays:
            _adopt(array)
        return tree

    def _too_deep(self) -> Exception:
        file = self._file
        return file.limits._exceeded("depth", file.label, "its containers are nested too deeply")

    def _visit(self, node: Any, depth: int) -> Any:
        if type(node) is Tensor:
            self._arrays.append(node)
        if type(node) not in (dict, OrderedDict, list, tuple):
            return node
        if self._marks.is_pair(node):
            self._has_pairs = True
            return _adopt(node[1])
        if id(node) in self._done:
            return self._done[id(node)][1]
        if depth > self._file.limits.depth:
            raise self._too_deep()
        self._done[id(node)] = node, node
        changes = {}
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if type(value) not in SCALARS and (new := self._visit(value, depth + 1)) is not value:
                changes[key] = new
        if type(node) is not tuple:
            for key, new in changes.items():
                node[key] = new
        elif changes:
            self._done[id(node)] = node, tuple(changes.get(i, v) for i, v in enumerate(node))
        return self._done[id(node)][1]
