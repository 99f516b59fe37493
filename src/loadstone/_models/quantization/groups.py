"""A group: the stored tensors that together stand for one weight."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from loadstone._dtypes import DType
from loadstone._engine import views
from loadstone._engine.boxes import Shape
from loadstone._engine.node import Node
from loadstone._errors import DamagedError, FormatError
from loadstone._models.quantization.settings import Settings
from loadstone._numpy import Array
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._text import quoted

Tensors = Mapping[str, Tensor]


class Group(NamedTuple):
    """Found from names and dtypes alone, so members may be missing."""

    name: str
    """The weight's ordinary name."""
    members: dict[str, str]
    """The stored name for each role. The packed values have the role "codes"."""


def gather(name: str, start: str, endings: Mapping[str, str], tensors: Tensors) -> Group:
    """The group of those members that are there, each named `start` and its role's ending."""
    names = ((role, start + ending) for role, ending in endings.items())
    return Group(name, {role: member for role, member in names if member in tensors})


class Decoded(NamedTuple):
    node: Node
    encoding: str
    """The scheme and its variant, such as "bitsandbytes-nf4"."""


@dataclass(frozen=True)
class Layer:
    """A group, with all that its scheme needs to decode it."""

    group: Group
    tensors: Tensors
    settings: Settings
    dtype: DType
    """The model's, for the schemes whose tensors do not say."""
    file: str | None
    header: Array | None
    """The values of the member in the role "header", which describes the others."""
    is_first: bool
    """A check that has to read values is made on the first layer alone."""

    @property
    def module(self) -> str:
        return self.group.name.removesuffix(".weight")

    def has(self, role: str) -> bool:
        return role in self.group.members

    def node(self, role: str, *shapes: Shape, dtypes: Iterable[str] = ()) -> Node:
        """A member, which must have one of the shapes and one of the dtypes, if any are given."""
        if not self.has(role):
            present = quoted(next(iter(self.group.members.values())))
            raise DamagedError(
                self.file,
                f"{present} is part of the quantised weight {quoted(self.group.name)}, but the "
                f"tensor with its {role.replace('_', ' ')} is not here. Open the whole folder, "
                "not one shard, or get the model again.",
            )
        node = node_of(self.tensors[self.group.members[role]])
        if shapes and node.shape not in shapes:
            raise self.misfit(role, f"the shape {list(node.shape)}, not {list(shapes[0])}")
        if dtypes and not node.dtype.name.startswith(tuple(dtypes)):
            raise self.misfit(role, f"the dtype {node.dtype.name}")
        return node

    def matrix(self, role: str, dtypes: Iterable[str] = (), *, stacked: bool = False) -> Node:
        """A member with two axes or, if it may be a stack of experts, more."""
        node = self.node(role, dtypes=dtypes)
        if len(node.shape) < 2 or (len(node.shape) > 2 and not stacked) or 0 in node.shape:
            raise self.misfit(role, f"the shape {list(node.shape)}, which is not a matrix")
        return node

    def grid(self, role: str, shape: Shape, block: Shape, dtypes: Iterable[str] = ()) -> Node:
        """A member with one value for each block. It may lack the last axes if their size is 1."""
        sizes = blocks_in(shape, block)
        node = self.node(role, dtypes=dtypes)
        if node.shape == sizes:
            return node
        shorter = [sizes[:rank] for rank in range(len(sizes)) if prod(sizes[rank:]) == 1]
        return views.reshape(self.node(role, sizes, *shorter), sizes)

    def misfit(self, role: str, what: str) -> DamagedError:
        return DamagedError(
            self.file,
            f"{quoted(self.group.members[role])} has {what}, so {quoted(self.group.name)} cannot "
            "be dequantised. Check that the config belongs to these weights, and that nothing "
            "has cast or cut them.",
        )

    def require_settings(self, what: str) -> None:
        if self.settings.method is None:
            raise FormatError(
                self.file,
                f"{quoted(self.group.name)} is quantised, and only a config can say {what}. Open "
                "the model's folder, with its config.json.",
            )


FLOATS = ("float", "bfloat")
"""For `dtypes`, which are matched by how their names start."""


def blocks_in(shape: Shape, block: Shape) -> Shape:
    return tuple(-(-size // max(1, step)) for size, step in zip(shape, block, strict=True))


def along_rows(shape: Shape, width: int) -> Shape:
    """The block that is `width` columns of one row."""
    return (*[1] * (len(shape) - 1), width)


class Scheme(NamedTuple):
    """One line of the table of schemes."""

    name: str
    """As `quant_method` has it."""
    endings: tuple[str, ...]
    """Every group has a member whose name ends in one of these."""
    find: Callable[[str, Tensors, str | None], Group | None]
    """The group of a name with such an ending, given all the tensors and the config's method."""
    decode: Callable[[Layer], Decoded]
    aliases: tuple[str, ...] = ()
    """Other values of `quant_method`."""
    is_linear: bool = False
    """Whether it stores every layer as [out, in], even one that the model has transposed."""
    is_uniform: bool = True
    """False if the config may give settings to layers by name."""
