"""Tensors that live on disk: headerless files, and new safetensors files to fill in slices."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, Self

from loadstone._dtypes import DType, as_dtype
from loadstone._engine.boxes import Shape
from loadstone._engine.node import Node
from loadstone._engine.stored import Stored
from loadstone._errors import MismatchError, SourceError, UsageError, io_error, warn
from loadstone._formats.writing import Layout
from loadstone._limits import DEFAULT_LIMITS
from loadstone._loading.edit import locate_editable
from loadstone._models.checkpoint import Checkpoint
from loadstone._models.model import Model, Origin
from loadstone._saving.documents import make_document
from loadstone._saving.superseded import rest_of_set
from loadstone._saving.targets import PathLike, Target, parse_target
from loadstone._storage.descriptors import Descriptor
from loadstone._storage.editable import EditableFile
from loadstone._storage.sinks.base import Superseded
from loadstone._storage.sinks.local import LocalSink
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._text import quoted
from loadstone._trees.naming import name_tensors
from loadstone._trees.plain import Notes

_LARGEST_FILE = 1 << 62  # bytes; offsets are signed 64-bit numbers


class RawTensor(Tensor):
    """The Tensor that `raw` gives, which can also close its file."""

    __slots__ = ()

    def close(self) -> None:
        """Make the edits durable and release the file. Views of the tensor close with it."""
        node = node_of(self)
        assert isinstance(node, Stored)
        node.source.root.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def raw(path: PathLike, shape: int | Sequence[int], dtype: Any, mode: str = "r") -> RawTensor:
    """A file of nothing but little-endian values in C order, as a lazy tensor.

    Args:
        path: A local file.
        shape: The tensor's shape.
        dtype: Its dtype, or a name of one.
        mode: "r" reads and "r+" also assigns; neither changes the file's size. "w+" first makes a
            file of zeros, in place of any that is there.

    Returns:
        A tensor that also has `close()`, and can be used in a `with` block.

    Raises:
        MismatchError: The file is too short for the shape.
        SourceError: It cannot be opened or made.

    Example:
        >>> with loadstone.raw("ones.bin", (100,), "float32", "w+") as ones:
        ...     ones[:] = 1
    """
    if mode not in ("r", "r+", "w+"):
        raise UsageError(f"the mode is 'r', 'r+' or 'w+', not {mode!r}.")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a raw file is named by a path, not {type(path).__name__}")
    kind = as_dtype(dtype)
    if getattr(dtype, "byteorder", None) == ">":
        raise UsageError("a raw file is little-endian. Use numpy.memmap for a big-endian one.")
    sizes = _parse_shape(shape, kind)
    folder, name, _ = locate_editable(path)
    label, size = folder.describe(name), prod(sizes) * kind.itemsize
    if mode == "w+":
        _make_zeros(label, size)
    file = EditableFile(label)
    sizes_told = f"{kind} of shape {sizes} takes {size:,} bytes, and the file has {file.size:,}"
    if file.size < size:
        raise MismatchError(label, f"{sizes_told}. Check the shape and the dtype.")
    if file.size > size:
        warn(f"{label}: {sizes_told}, so only its start is used. Check the shape and the dtype.")
    file.follow(0)
    if mode != "r":
        file.allow_edits()
    return RawTensor(Stored(file, 0, kind, sizes))


def _make_zeros(path: str, size: int) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise SourceError(path, "this is not a regular file. Name a file to make or replace.")
    try:
        os.makedirs(os.path.dirname(path) or os.curdir, exist_ok=True)
        with contextlib.closing(Descriptor(path, "a")) as file:
            os.ftruncate(file.number, size)  # a size that is refused leaves the old content
            os.ftruncate(file.number, 0)
            os.ftruncate(file.number, size)
    except OSError as error:
        raise io_error(path, "write it", error) from error


def _parse_shape(shape: Any, dtype: DType) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape if hasattr(shape, "__iter__") else [shape]))
    except TypeError:
        sizes = (-1,)
    if min(sizes, default=0) < 0 or len(sizes) > DEFAULT_LIMITS.rank:
        raise UsageError(f"{shape!r} is not a shape. Give a size of zero or more for each axis.")
    if prod(filter(None, sizes)) * dtype.itemsize >= _LARGEST_FILE:
        raise UsageError(f"the shape {sizes} is larger than any file can be.")
    return sizes


class _Planned(Node):
    """A tensor to lay out, which is never read."""

    __slots__ = ()

    def __init__(self, name: Any, spec: Any) -> None:
        if not isinstance(name, str) or not isinstance(spec, tuple | list) or len(spec) != 2:
            raise UsageError(f"the specs map a name to (shape, dtype), and {name!r} does not.")
        try:
            self.dtype = as_dtype(spec[1])
            self.shape = _parse_shape(spec[0], self.dtype)
        except UsageError as error:
            raise error._about(f"tensor {quoted(name)}") from None
        if self.dtype.name == "float4_e2m1fn":
            raise MismatchError(
                f"tensor {quoted(name)}: 4-bit floats are stored in pairs, and cannot be assigned "
                "to. Use save, or store the pairs as uint8."
            )


def create(
    target: PathLike,
    specs: Mapping[str, tuple[int | Sequence[int], Any]],
    *,
    metadata: Mapping[str, str] | None = None,
) -> contextlib.AbstractContextManager[Checkpoint]:
    """A new safetensors file of zeros, to fill by assignment inside a `with` block.

    Args:
        target: A local path that ends in ".safetensors".
        specs: For each name, a shape and a dtype.
        metadata: Text to store with the tensors.

    Returns:
        A context manager that gives the checkpoint. The file takes the target's place only when
        the block ends without an exception.

    Raises:
        MismatchError: safetensors cannot hold one of the dtypes.
        SourceError: Writing fails.

    Example:
        >>> with loadstone.create("ids.safetensors", {"ids": ((4,), "int64")}) as out:
        ...     ids = out["ids"]
        ...     ids[:] = [1, 2, 3, 4]
    """
    place = parse_target(target)
    if not place.is_local:
        raise UsageError(place.label, "create makes a local file. Name one by its path.")
    if place.suffix != ".safetensors":
        raise UsageError(place.label, "create makes safetensors. End the name with .safetensors.")
    planned = {name: Tensor(_Planned(name, spec)) for name, spec in specs.items()}
    model = Model.in_memory(planned)
    layout = place.writer.plan(make_document(model, place.writer, Notes(), metadata=metadata))
    return _filling(place, layout, dict(metadata or {}))


@contextlib.contextmanager
def _filling(place: Target, layout: Layout, metadata: dict[str, str]) -> Iterator[Checkpoint]:
    theirs: OSError | None = None
    try:
        with LocalSink(place.folder or os.curdir, place.label) as sink:
            path = sink.staged(place.name)
            with contextlib.closing(Descriptor(path, "x")) as descriptor:
                os.ftruncate(descriptor.number, layout.size)
                ((_, header),) = layout.frame(())
                descriptor.write(0, memoryview(header))
                with contextlib.closing(EditableFile(path)) as file:
                    file.label = place.label
                    file.follow(len(header))
                    file.allow_edits()
                    tensors = {
                        name: Tensor(Stored(file, offset, node.dtype, node.shape))
                        for offset, name, node in layout.placements
                    }
                    origin = Origin(place.label, roots=[file])
                    try:
                        yield Checkpoint(
                            Model(
                                format="safetensors",
                                tree=tensors,
                                tensors=name_tensors(tensors, DEFAULT_LIMITS),
                                metadata=metadata,
                                origin=origin,
                            )
                        )
                    except OSError as error:
                        theirs = error
                        raise
                os.fsync(descriptor.number)  # other processes may have written too
            names = [place.name]
            sink.commit(names, lambda folder: Superseded(rest_of_set(folder, place.name, names)))
    except SourceError as error:
        if theirs and error.__cause__ is theirs:  # the block's own, not a failure to write
            raise theirs from theirs.__cause__
        raise
