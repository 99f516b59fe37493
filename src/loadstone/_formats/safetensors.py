"""safetensors: a length, a JSON header, and the values back to back."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from json.encoder import encode_basestring as _quote
from math import prod
from typing import Any, NamedTuple

from loadstone._dtypes import DTYPES, UINT8, DType
from loadstone._engine.node import Node, Unreadable
from loadstone._engine.stored import Stored
from loadstone._engine.views import pack_nibbles, unpack_nibbles
from loadstone._errors import DamagedError, FormatError, MismatchError
from loadstone._formats import entry
from loadstone._formats.reading import Input
from loadstone._formats.writing import Document, Layout, Placement, Writer
from loadstone._storage.base import Source, Window
from loadstone._storage.checksums import CRC32, Checksum
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._text import quoted
from loadstone._trees.contents import Contents

# In the order in which the reference library writes them.
_NAMES = {
    **{"U64": "uint64", "I64": "int64", "F64": "float64", "C64": "complex64", "F32": "float32"},
    **{"U32": "uint32", "I32": "int32", "BF16": "bfloat16", "F16": "float16", "U16": "uint16"},
    **{"I16": "int16", "F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E4M3FNUZ": "float8_e4m3fnuz"},
    **{"F8_E8M0": "float8_e8m0fnu", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
    **{"I8": "int8", "U8": "uint8", "F6_E3M2": "float6_e3m2fn", "F6_E2M3": "float6_e2m3fn"},
    **{"F4": "float4_e2m1fn", "BOOL": "bool"},
}
_DTYPES = {code: DTYPES[name] for code, name in _NAMES.items()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_RANKS = {dtype: rank for rank, dtype in enumerate(_CODES)}
_PACKED_BITS = {"F6_E3M2": 6, "F6_E2M3": 6, "F4": 4}
METADATA = "__metadata__"
_MOST_HEADER = 100_000_000  # the reference library opens no larger
_IMPLAUSIBLE_HEADER = 1 << 40  # bytes; a smaller one that is too long is told as past a limit


class _Item(NamedTuple):
    code: str
    shape: tuple[int, ...]
    begin: int
    end: int


def code_of(dtype: DType) -> str:
    return _CODES.get(dtype, dtype.name.upper())


def header_size(file: Input) -> int | None:
    """The length of the JSON, or None if the file is of another format."""
    size = int.from_bytes(file.head[:8], "little")
    looks_right = 2 <= size < _IMPLAUSIBLE_HEADER and re.match(rb'\s*\{\s*("|\}|$)', file.head[8:])
    return size if looks_right else None


def read(file: Input) -> Contents | None:
    if header_size(file) is None:
        return None
    tensors, fields, metadata = read_stored(file)
    for alias in _aliases(metadata, tensors):
        fields.setdefault("ties", {})[alias] = metadata.pop(alias)
    return Contents("safetensors", entry.tree_of(fields, tensors, file), metadata)


def read_stored(file: Input) -> tuple[dict[str, Tensor], entry.Fields, dict[str, Any]]:
    """Of a safetensors file: its tensors, the fields of its entry, and its other metadata."""
    size = int.from_bytes(file.head[:8], "little")
    header = parse_header(file, size)
    metadata = header.pop(METADATA, None)
    if not isinstance(metadata, dict | None):
        raise file.damaged("its metadata is not a table of names and values")
    metadata = metadata or {}
    fields = entry.parse(metadata.pop(entry.KEY), file) if entry.KEY in metadata else {}
    tensors = None
    if "checksums" not in fields and "seal" not in fields:
        tensors = _usual_tensors(file, header, 8 + size)
    if tensors is None:
        tensors = _any_tensors(file, header, fields, 8 + size)
    return tensors, fields, metadata


def _usual_tensors(file: Input, header: dict[str, Any], start: int) -> dict[str, Tensor] | None:
    """Quickly, if all are of plain dtypes and listed in the order of their bytes; or else None.

    The header is emptied if they are: it takes more memory than the tensors do.
    """
    kinds: dict[tuple[Any, ...], tuple[DType, tuple[int, ...], int]] = {}
    found, reached = [], 0
    try:
        for name, fields in header.items():
            key = fields["dtype"], *fields["shape"]
            kind = kinds.get(key)
            if kind is None or type(fields["shape"]) is not list:
                item = parse_item(file, name, fields)
                if item.code in _PACKED_BITS:
                    return None
                kind = kinds[key] = _DTYPES[item.code], item.shape, item.end - item.begin
            begin, reached = reached, reached + kind[-1]
            if fields["data_offsets"] != [begin, reached]:
                return None
            found.append(kind)
    except (KeyError, TypeError, DamagedError):  # the careful way says what is wrong
        return None
    if start + reached > file.source.size:
        return None
    names, tensors = list(header), {}
    header.clear()
    for name, (dtype, shape, size) in zip(names, found, strict=True):
        tensors[name] = Tensor(Stored(file.source, start, dtype, shape))
        start += size
    return tensors


def _any_tensors(
    file: Input, header: dict[str, Any], fields: entry.Fields, start: int
) -> dict[str, Tensor]:
    items = {name: parse_item(file, name, fields) for name, fields in header.items()}
    _check_ranges(file, items, start)
    checksums = checksums_of(file, fields, items)
    tensors = {}
    for name, item in items.items():
        source: Source = file.source
        offset = start + item.begin
        if name in checksums:
            source, offset = Window(source, offset, item.end - item.begin, name, checksums[name]), 0
        packed = item.code not in _DTYPES or item.code in _PACKED_BITS
        tensors[name] = Tensor(_node(source, offset, item), item.code if packed else None)
    return tensors


def _aliases(metadata: dict[str, Any], tensors: dict[str, Tensor]) -> list[str]:
    """safetensors' `save_model` maps each name that it drops to the one that it keeps."""
    return [
        key
        for key, value in metadata.items()
        if isinstance(value, str) and value in tensors and key not in tensors
        if "." in key or key == value.rpartition(".")[2]
        if not key.startswith("modelspec.")
    ]


def parse_header(file: Input, size: int) -> dict[str, Any]:
    try:
        text = file.header(8, size, "the header").decode()
    except UnicodeDecodeError as error:
        raise file.damaged("its safetensors header is not valid JSON (it is not UTF-8)") from error
    header: dict[str, Any] = file.json(text, "its safetensors header")
    return header


def parse_item(file: Input, name: str, fields: Any) -> _Item:
    match fields:
        case {"dtype": str(code), "shape": sizes, "data_offsets": [int(begin), int(end)]}:
            shape = file.usage.shape(sizes, file.label, f"tensor {quoted(name)}")
            if code in _DTYPES:
                bits = prod(shape) * _PACKED_BITS.get(code, 8 * _DTYPES[code].itemsize)
                if bits != 8 * (end - begin):
                    raise file.damaged(f"the size of tensor {quoted(name)} does not fit its shape")
            elif not re.fullmatch(r"[A-Za-z]\w*", code) or prod(shape) > 8 * (end - begin):
                raise file.damaged(f"tensor {quoted(name)} has no dtype that fits its bytes")
            if 0 <= begin <= end < 1 << 63:
                return _Item(code, shape, begin, end)
    raise file.damaged(f"the header does not give {quoted(name)} a dtype, a shape and a place")


def _check_ranges(file: Input, items: dict[str, _Item], start: int) -> None:
    """The data must have no overlap and no gap. Bytes after the last tensor do no harm."""
    reached = 0
    for begin, end, name in sorted((item.begin, item.end, name) for name, item in items.items()):
        if begin != reached and end > begin:
            fault = "overlaps another" if begin < reached else "does not follow the one before"
            raise file.damaged(f"tensor {quoted(name)} {fault}")
        if start + end > file.source.size:
            last = max(items, key=lambda other: items[other].end)
            file.source.require(start, items[last].end, f"tensor {quoted(last)}")
        reached = end if end > begin else reached


def _node(source: Source, start: int, item: _Item) -> Node:
    if item.code == "F4":
        return unpack_nibbles(Stored(source, start, UINT8, (item.end - item.begin,)), item.shape)
    if item.code in _DTYPES and item.code not in _PACKED_BITS:
        return Stored(source, start, _DTYPES[item.code], item.shape)
    error = FormatError(
        source.name,
        f"loadstone cannot decode the dtype {quoted(item.code)}. Leave the tensor out, or upgrade.",
    )
    return Unreadable(item.shape, _DTYPES.get(item.code, UINT8), error)


def sealed_text(fields: entry.Fields, items: dict[str, _Item]) -> bytes:
    """What the header says, whichever way its JSON is laid out."""
    described = sorted((name, item.code, item.shape) for name, item in items.items())
    rest = {key: value for key, value in fields.items() if key != "seal"}
    return json.dumps([rest, described], separators=(",", ":"), sort_keys=True).encode()


def seal_of(fields: entry.Fields, items: dict[str, _Item]) -> str:
    return f"{CRC32.update(sealed_text(fields, items), 0):08x}"


def checksums_of(file: Input, fields: entry.Fields, items: dict[str, _Item]) -> dict[str, Checksum]:
    if "checksums" not in fields and "seal" not in fields:
        return {}
    if file.source.root.verify and fields.get("seal") != seal_of(fields, items):
        raise file.damaged("its header does not match its checksum")
    return {
        name: Checksum(CRC32, int(digits, 16))
        for name, digits in fields.get("checksums", {}).items()
        if re.fullmatch("[0-9a-f]{8}", digits)
    }


class _Writer(Writer):
    format = "safetensors"
    shards = True

    def refuses(self, dtype: DType, shape: tuple[int, ...]) -> str | None:
        if dtype not in _CODES or _PACKED_BITS.get(_CODES[dtype]) == 6:
            return dtype.name
        if _CODES[dtype] == "F4" and prod(shape) % 2:
            return f"an odd number of {dtype.name} values"
        return None

    def plan(self, document: Document) -> Layout:
        nodes = {name: node_of(tensor) for name, tensor in document.stored.items()}
        if METADATA in nodes:
            raise MismatchError(f"safetensors reserves the name '{METADATA}'. Rename that tensor.")
        names = sorted(nodes)  # code points sort as their UTF-8 bytes do
        if len({node.dtype for node in nodes.values()}) > 1:
            names.sort(key=lambda name: _RANKS[nodes[name].dtype])
        listing, data, begins = _list_tensors(names, nodes)
        described = entry.describe(document)

        def frame(crcs: Sequence[int]) -> list[tuple[int, bytes]]:
            fields = described
            if document.checksums:  # of fixed width, so the header's length is known beforehand
                sums = {name: f"{crc:08x}" for name, crc in zip(names, crcs, strict=True)}
                fields = {**fields, "checksums": sums}
                items = {
                    n: _Item(_CODES[node.dtype], node.shape, 0, 0) for n, node in nodes.items()
                }
                fields["seal"] = seal_of(fields, items)
            return [(0, _header(listing, document.metadata, fields))]

        blank = frame([0] * len(names))
        start = len(blank[0][1])
        offsets = [start + begin for begin in begins]
        placements = list(map(Placement._make, zip(offsets, names, data, strict=False)))
        if document.checksums:
            return Layout(offsets[-1], placements, frame, CRC32)
        return Layout(offsets[-1], placements, lambda _: blank)


def _list_tensors(names: list[str], nodes: dict[str, Node]) -> tuple[str, list[Node], list[int]]:
    """Their entries in the header, what is written for each, and where each begins or all end."""
    kinds: dict[tuple[DType, tuple[int, ...]], tuple[str, int]] = {}
    entries, data, begins, end = [], [], [0], 0
    for name in names:
        node = nodes[name]
        key = node.dtype, node.shape
        if _CODES[node.dtype] == "F4":
            node = pack_nibbles(node)
        if key not in kinds:
            sizes = ",".join(map(str, key[1]))
            kinds[key] = f'"dtype":"{_CODES[key[0]]}","shape":[{sizes}]', node.nbytes
        kind, size = kinds[key]
        entries.append(f'{_quote(name)}:{{{kind},"data_offsets":[{end},{end + size}]}}')
        end += size
        data.append(node)
        begins.append(end)
    return ",".join(entries), data, begins


def _header(listing: str, metadata: dict[str, str] | None, fields: entry.Fields) -> bytes:
    if fields:
        metadata = {**(metadata or {}), entry.KEY: entry.render(fields)}
    parts = [listing] if listing else []
    if metadata is not None:
        values = json.dumps(metadata, separators=(",", ":"), ensure_ascii=False, sort_keys=True)
        parts.insert(0, f'"{METADATA}":{values}')
    try:
        text = f"{{{','.join(parts)}}}".encode()
    except UnicodeEncodeError as error:
        near = error.object[max(0, error.start - 30) : error.end + 30]
        raise MismatchError(f"a name is not valid Unicode, near {near!r}. Rename it.") from error
    text += b" " * (-len(text) % 8)
    if len(text) > _MOST_HEADER:
        raise MismatchError(
            f"the names and plain values take {len(text):,} bytes, and a safetensors header holds "
            f"{_MOST_HEADER:,}. Leave the large values out, or store them as arrays."
        )
    return len(text).to_bytes(8, "little") + text


WRITER = _Writer()
