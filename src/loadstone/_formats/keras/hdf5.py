"""The datasets of an HDF5 file, by path. Nothing that points outside the file is followed."""

from __future__ import annotations

import posixpath
from collections.abc import Hashable, Iterator
from math import prod
from typing import Any

from loadstone._dtypes import DTYPES, UINT8, DType
from loadstone._engine.boxes import Box, Shape, as_slice
from loadstone._engine.buffers import copy
from loadstone._engine.node import Node, Unreadable
from loadstone._engine.reader import Reader
from loadstone._engine.stored import Stored
from loadstone._errors import FormatError
from loadstone._formats.keras.view import opened
from loadstone._formats.reading import Input
from loadstone._numpy import Array, np
from loadstone._storage.base import Source
from loadstone._tensors.tensor import Tensor, set_name
from loadstone._text import quoted
from loadstone._trees.naming import name_tensors

# Deflate, shuffle, Fletcher-32, szip, n-bit, scale-offset and LZF. HDF5 would load a plugin for
# any other.
_FILTERS = (1, 2, 3, 4, 5, 6, 32000)
_HOPS = 16  # soft links in a row, as in HDF5


class _Dataset(Node):
    """A dataset that is not one plain run of bytes, and that HDF5 has to decode."""

    __slots__ = ("_path", "_source")

    def __init__(self, source: Source, path: bytes, shape: Shape, dtype: DType) -> None:
        self._source, self._path, self.shape, self.dtype = source, path, shape, dtype

    def fill(self, box: Box, out: Array, reader: Reader) -> None:
        with opened(self._source) as file:  # for each piece: a handle cannot be pickled or forked
            values = np.asarray(file[self._path][tuple(map(as_slice, box))])
        copy(out, values.view("<u2") if values.dtype.kind == "V" else values.astype(out.dtype))


def describe(file: Input) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors and strings by path, and the attributes of the root."""
    with opened(file.source, reads_text=True) as root:
        walker = _Walker(file, root)
        tree = walker.group(root.id, b"", 1)
        metadata = walker.attributes(root)
    walker.resolve(tree)
    # Groups with several names can make billions of paths, and naming holds them to the limits.
    for tensor in name_tensors(tree, file.limits, file.label).values():
        set_name(tensor, None)
    return dict(_flatten(tree, "", {id(tree)})), metadata


def _flatten(group: dict[str, Any], prefix: str, above: set[int]) -> Iterator[tuple[str, Any]]:
    for name, value in group.items():
        if type(value) is not dict:
            yield prefix + name, value
        elif id(value) not in above:
            yield from _flatten(value, f"{prefix}{name}/", above | {id(value)})


def _text(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return [_text(item) for item in value] if isinstance(value, list) else value


class _Walker:
    def __init__(self, file: Input, root: Any) -> None:
        import h5py

        self._h5py, self._file, self._root = h5py, file, root
        self._seen: dict[Hashable, Any] = {}
        self._text_bytes = 0
        self.soft: list[tuple[dict[str, Any], str, str]] = []
        """Each soft link's group, its name there, and the path that it names."""

    def group(self, group: Any, path: bytes, depth: int) -> dict[str, Any]:
        h5py, file = self._h5py, self._file
        file.limits._check("depth", depth, file.label, "the nesting of its groups")
        members = self._seen[h5py.h5g.get_objinfo(group).objno] = dict[str, Any]()
        links = group.links
        for raw in group:
            name, link = _text(raw), links.get_info(raw)
            if b"/" in raw or name in members:  # a path would be looked up through other links
                raise file.damaged(f"a group has the impossible member {quoted(name)}")
            if link.type == h5py.h5l.TYPE_HARD:
                value = self._object(h5py.h5o.open(group, raw), path + b"/" + raw, depth)
                if value is not None:
                    members[name] = value
            elif link.type == h5py.h5l.TYPE_SOFT:
                target = posixpath.join(_text(path) or "/", _text(links.get_val(raw)))
                members[name] = self._unreadable((), "it is a link to nothing in the file")
                self.soft.append((members, name, posixpath.normpath(target)))
            else:
                members[name] = self._unreadable((), "it is a link to another file")
        file.limits._check("names", len(self._seen), file.label, "the number of its objects")
        return members

    def _object(self, handle: Any, path: bytes, depth: int) -> Any:
        h5py = self._h5py
        key = h5py.h5g.get_objinfo(handle).objno
        if key in self._seen:
            return self._seen[key]
        if isinstance(handle, h5py.h5g.GroupID):
            self.group(handle, path, depth + 1)
        elif isinstance(handle, h5py.h5d.DatasetID):
            self._seen[key] = self._dataset(handle, path)
        return self._seen.get(key)

    def resolve(self, tree: dict[str, Any]) -> None:
        """Follow soft links here, because HDF5 would follow one through an external link too."""
        for _ in range(min(_HOPS, len(self.soft))):
            for members, name, target in self.soft:
                node: Any = tree
                for part in filter(None, target.split("/")):
                    node = node.get(part) if type(node) is dict else None
                if node is not None:
                    members[name] = node

    def _unreadable(self, shape: Shape, why: str, dtype: DType = UINT8) -> Tensor:
        cause = f"{why}, which loadstone does not read. Leave it out."
        return Tensor(Unreadable(shape, dtype, FormatError(self._file.label, cause)))

    def _dtype(self, handle: Any) -> DType | None:
        dtype = handle.dtype
        if dtype.kind in "biufc":
            return DTYPES.get(dtype.name)
        if dtype.kind == "V" and dtype.itemsize == 2 and not dtype.names and not dtype.shape:
            # HDF5 has no bfloat16. Keras marks these bytes as such, except in its older format.
            mark = self.attributes(self._h5py.Dataset(handle)).get("dtype")
            if mark == "bfloat16" or (mark is None and "keras_version" in self._root.attrs):
                return DTYPES["bfloat16"]
        return None

    def _dataset(self, handle: Any, path: bytes) -> Any:
        h5py, file = self._h5py, self._file
        plan, dtype = handle.get_create_plist(), self._dtype(handle)
        layout = plan.get_layout()
        if layout == h5py.h5d.VIRTUAL:  # even asking for its shape may open other files
            return self._unreadable((), "it is a view of other datasets", dtype or UINT8)
        if handle.shape is None:  # a null dataspace, which holds nothing
            return None
        shape = file.usage.shape(handle.shape, file.label)
        if plan.get_external_count():
            return self._unreadable(shape, "its values are in another file", dtype or UINT8)
        filters = [plan.get_filter(at)[0] for at in range(plan.get_nfilters())]
        if unknown := [code for code in filters if code not in _FILTERS]:
            why = f"it is compressed with the HDF5 plugin {unknown[0]}"
            return self._unreadable(shape, why, dtype or UINT8)
        chunk = plan.get_chunk() if layout == h5py.h5d.CHUNKED else ()
        size = max(prod(shape), prod(chunk)) * handle.dtype.itemsize
        if dtype is None:
            if h5py.check_string_dtype(handle.dtype) is None:
                return self._unreadable(shape, f"it has the dtype {quoted(str(handle.dtype))}")
            self._count_text(size + 64 * prod(n or 1 for n in shape))
            return _text(np.asarray(h5py.Dataset(handle)[()]).tolist())
        stored = min(handle.get_storage_size(), file.source.size)
        plain = not dtype.builtin or handle.get_type() == h5py.h5t.py_create(handle.dtype, True)
        if layout == h5py.h5d.CONTIGUOUS and stored and plain:
            order = "big" if handle.dtype.str[0] == ">" else "little"
            return Tensor(Stored(file.source, handle.get_offset(), dtype, shape, byteorder=order))
        if error := file.usage.expand(stored, size, file.label, "a dataset"):
            return Tensor(Unreadable(shape, dtype, error))
        return Tensor(_Dataset(file.source, path, shape, dtype))

    def _count_text(self, size: int) -> None:
        file = self._file
        self._text_bytes += size
        file.limits._check("header_bytes", self._text_bytes, file.label, "the size of its text")

    def attributes(self, owner: Any) -> dict[str, Any]:
        """Those that are text or numbers."""
        found = {}
        for name in owner.attrs:
            handle = owner.attrs.get_id(name)
            known = handle.dtype.kind in "biuf" or self._h5py.check_string_dtype(handle.dtype)
            if known and handle.shape is not None:
                self._count_text((handle.dtype.itemsize + 64) * prod(n or 1 for n in handle.shape))
                value = owner.attrs[name]
                found[_text(name)] = _text(
                    value if type(value) is str else np.asarray(value).tolist()
                )
        return found
