"""Assignment to a tensor on disk, with NumPy's meaning."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from loadstone._dtypes import DType
from loadstone._engine.boxes import Shape
from loadstone._engine.buffers import copy
from loadstone._engine.computed import Elementwise
from loadstone._engine.node import PIECE, Constant, Node
from loadstone._engine.reader import Reader, subject
from loadstone._engine.scatter import Update, overwrite
from loadstone._engine.stored import Stored
from loadstone._engine.sweep import read_all
from loadstone._engine.views import is_view, reshape
from loadstone._errors import MismatchError, UsageError, io_error
from loadstone._frameworks import framework_of, get_framework
from loadstone._numpy import Array, np
from loadstone._storage.editable import EditableFile
from loadstone._storage.file import File
from loadstone._tensors.arithmetic import MisfitError
from loadstone._tensors.casts import cast
from loadstone._tensors.expressions import Expression
from loadstone._tensors.resident import Resident


class _Broadcast(Elementwise):
    __slots__ = ()

    def order(self) -> Shape:
        return tuple(range(len(self.shape)))

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        copy(out, values[0])


def assign(name: str | None, node: Node, value: Any, operation: str | None = None) -> None:
    """Write the value over the tensor, or combine the two by the NumPy function of that name."""
    target = _target(name, node)
    try:
        values = _as_node(value, target.dtype, operation is not None)
        update = _update(operation, target.dtype, values.dtype) if operation else None
        if values.dtype.kind == "c" and target.dtype.kind != "c":
            raise MisfitError(f"{target.dtype} cannot hold complex values. Take a real part.")
        shape = _lined_up(values.shape, target.shape)
    except MismatchError as error:
        raise type(error)(target.source.name, f"{subject(name)}: {error}") from None
    # After `t[i] += x` has done its work, Python assigns the view to itself.
    if 0 in target.shape or (not update and values.identity() == target.identity()):
        return
    with _apart(name, values, target) as values:
        values = reshape(values if update else cast(values, target.dtype), shape)
        if shape != target.shape:
            values = _Broadcast(target.shape, values.dtype, values)
        overwrite(name, target, values, update)


def has_no_place(node: Node) -> bool:
    """Whether it was worked out, so that `+=` cannot have been meant to change a file."""
    if isinstance(node, Expression):
        return True
    computed = node.height and not is_view(node)
    return bool(computed) and not any(_is_writable(leaf) for leaf in node.leaves())


def _is_writable(leaf: Node) -> bool:
    root = leaf.source.root if isinstance(leaf, Stored) else None
    return isinstance(root, EditableFile) and root.writable


def _target(name: str | None, node: Node) -> Stored:
    leaves = [leaf for leaf in node.leaves() if isinstance(leaf, Stored)]
    root = leaves[0].source.root if leaves else None
    if root is None or not _is_writable(leaves[0]):
        raise UsageError(
            root.label if root else None,
            f"{subject(name)} is not open for writing. Open a safetensors, npy or raw file with "
            "mode='r+', or change the array that .read() gives. For a new lazy tensor, write "
            "t = t + x.",
        )
    if not isinstance(node, Stored):
        raise UsageError(
            root.label,
            f"{subject(name)} is computed from what the file holds, as a cast, a packed dtype or "
            "a reshape across strides is. Assign to a plain slice of the stored tensor.",
        )
    return node


def _as_node(value: Any, dtype: DType, operand: bool) -> Node:
    if isinstance(value, Node):
        return value
    if framework := framework_of(value):
        return Resident(value, framework)
    # Python's numbers have no width, and take the tensor's if they are of its kind.
    wanted = dtype.numpy if dtype.kind in "biu" and not operand else None
    try:
        if operand and type(value) in (int, float) and dtype.builtin:
            wanted = np.result_type(dtype.numpy, value)
        array = np.asarray(value)
        if array.dtype.kind not in "OSUc" and wanted is not None:
            array = np.asarray(value, wanted)
    except (ValueError, TypeError, OverflowError) as error:
        raise MisfitError(f"these values do not fit {dtype} ({error}).") from error
    return Resident(array, get_framework("numpy"))


def _lined_up(given: Shape, wanted: Shape) -> Shape:
    """The shape of the values with the rank of the tensor, if they broadcast to it."""
    shape = (1,) * (len(wanted) - len(given)) + given
    while len(shape) > len(wanted) and shape[0] == 1:
        shape = shape[1:]
    if len(shape) > len(wanted) or any(a not in (1, b) for a, b in zip(shape, wanted, strict=True)):
        raise MisfitError(f"values of shape {given} do not broadcast to the shape {wanted}.")
    return shape


def _update(operation: str, dtype: DType, other: DType) -> Update:
    function = getattr(np, operation)

    def update(old: Array, values: Array) -> None:
        function(old.view(dtype.numpy), values.view(other.numpy), out=old.view(dtype.numpy))

    try:
        update(np.empty(0, dtype.carrier), np.empty(0, other.carrier))
    except TypeError as error:
        raise MisfitError(
            f"{dtype} cannot hold what it gives to {operation} {other}. Cast the values first."
        ) from error
    return update


@contextlib.contextmanager
def _apart(name: str | None, values: Node, target: Stored) -> Iterator[Node]:
    """The values, copied first if writing the target could change them."""
    file = target.source.root
    assert isinstance(file, EditableFile)
    if not any(_disturbs(target, file, leaf) for leaf in values.leaves()):
        yield values
    elif values.nbytes <= PIECE:
        yield Constant(read_all([(name, values)])[0], values.dtype)
    else:
        with _spool(file, values.nbytes) as spool:
            stored = Stored(spool, 0, values.dtype, values.shape)
            overwrite(name, stored, values)
            yield stored


def _disturbs(target: Stored, file: File, leaf: Node) -> bool:
    if not isinstance(leaf, Stored):
        return False
    other = leaf.source.root
    if not isinstance(other, File) or other._stamp[:2] != file._stamp[:2]:
        return False
    if other is not file:  # opened on its own, it will refuse to read once the file has changed
        return True
    ours, theirs = _reach(target), _reach(leaf)
    return ours.start < theirs.stop and theirs.start < ours.stop


def _reach(node: Stored) -> range:
    """The bytes of the file that a tensor depends on: with a checksum, all that it protects."""
    source = node.source
    extent = source.extent(*((0, source.size) if source.checksum else node.span()))
    return range(extent.start, extent.end)


@contextlib.contextmanager
def _spool(beside: File, size: int) -> Iterator[EditableFile]:
    """A passing file on the same disk, since the usual place for one may be in memory."""
    folder = os.path.dirname(beside.path)
    with contextlib.ExitStack() as stack:
        try:
            number, path = tempfile.mkstemp(
                prefix=".loadstone-copy-", dir=folder if os.access(folder, os.W_OK) else None
            )
            stack.callback(os.unlink, path)
            os.close(number)
            os.truncate(path, size)
        except OSError as error:
            raise io_error(beside.label, "copy values that overlap the target", error) from error
        spool = EditableFile(path)
        stack.callback(File.close, spool)  # with no sync
        spool.follow(0)
        yield spool
