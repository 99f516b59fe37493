"""What a zarr array says of itself: `.zarray` in version 2, and `zarr.json` in version 3."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from loadstone._dtypes import DTYPES, DType
from loadstone._engine.boxes import Shape
from loadstone._errors import GET_AGAIN, DamagedError, FormatError
from loadstone._limits import LimitUsage
from loadstone._text import quoted

_NUMPY_CODES = {f"{d.kind}{d.itemsize}": d for d in DTYPES.values() if d.builtin}


@dataclass(frozen=True)
class ZarrArray:
    name: str
    shape: Shape
    dtype: DType
    chunk: Shape
    """The shape of what one key holds. Chunks at the edges have it too, and are padded."""
    key_parts: tuple[str, ...]
    separator: str
    fill_value: Any
    is_compressed: bool = False
    byteorder: str = "little"
    is_fortran: bool = False
    inner_chunk: Shape | None = None
    """With the sharding codec, each key holds a grid of these, and an index of them."""
    index_is_first: bool = False
    index_has_checksum: bool = False

    def key(self, cell: Shape) -> str:
        return f"{self.name}/{self.separator.join([*self.key_parts, *map(str, cell)]) or '0'}"


class Parser:
    def __init__(self, name: str, label: str, usage: LimitUsage) -> None:
        self._name, self._label, self._usage = name, label, usage

    def version_2(self, values: Any) -> ZarrArray:
        if not isinstance(values, dict) or values.get("order") not in ("C", "F"):
            raise self._garbled()
        if values.get("filters"):
            raise self._unknown("filters")
        compressor = values.get("compressor")
        codec = compressor.get("id") if isinstance(compressor, dict) else compressor
        if codec not in (None, "zstd"):
            raise self._unknown(f"the compressor {quoted(str(codec))}")
        spelling = str(values.get("dtype"))
        shape = self._shape(values.get("shape"))
        return ZarrArray(
            self._name,
            shape,
            _NUMPY_CODES.get(spelling.lstrip("<>|")) or self._dtype(spelling),
            self._chunk(values.get("chunks"), shape),
            key_parts=(),
            separator=self._separator(values.get("dimension_separator", ".")),
            fill_value=values.get("fill_value"),
            is_compressed=codec == "zstd",
            byteorder="big" if spelling.startswith(">") else "little",
            is_fortran=values["order"] == "F",
        )

    def version_3(self, values: Any) -> ZarrArray:
        if not isinstance(values, dict):
            raise self._garbled()
        if values.get("storage_transformers"):
            raise self._unknown("storage transformers")
        grid, grid_settings = self._named(values.get("chunk_grid"))
        keys, key_settings = self._named(values.get("chunk_key_encoding"))
        if grid != "regular" or keys not in ("default", "v2"):
            raise self._unknown(f"the chunk grid {quoted(grid)} and the keys {quoted(keys)}")
        shape = self._shape(values.get("shape"))
        array = ZarrArray(
            self._name,
            shape,
            self._dtype(str(values.get("data_type"))),
            self._chunk(grid_settings.get("chunk_shape"), shape),
            key_parts=("c",) if keys == "default" else (),
            separator=self._separator(key_settings.get("separator", "." if keys == "v2" else "/")),
            fill_value=values.get("fill_value"),
        )
        codecs = self._codecs(values.get("codecs"))
        if list(codecs) == ["sharding_indexed"]:
            return self._sharded(array, codecs["sharding_indexed"])
        return self._encoded(array, codecs)

    def _sharded(self, array: ZarrArray, settings: dict[str, Any]) -> ZarrArray:
        inner = self._chunk(settings.get("chunk_shape"), array.shape)
        if any(outer % size for outer, size in zip(array.chunk, inner, strict=True)):
            raise self._garbled()
        index = self._codecs(settings.get("index_codecs"))
        is_known = list(index) in (["bytes"], ["bytes", "crc32c"])
        if not is_known or index["bytes"].get("endian") == "big":
            raise self._unknown("an unusual index of inner chunks")
        return replace(
            self._encoded(array, self._codecs(settings.get("codecs"))),
            inner_chunk=inner,
            index_is_first=settings.get("index_location") == "start",
            index_has_checksum="crc32c" in index,
        )

    def _encoded(self, array: ZarrArray, codecs: dict[str, dict[str, Any]]) -> ZarrArray:
        if list(codecs) not in (["bytes"], ["bytes", "zstd"]):
            raise self._unknown(f"the codecs {quoted(', '.join(codecs))}")
        byteorder = "big" if codecs["bytes"].get("endian") == "big" else "little"
        return replace(array, is_compressed="zstd" in codecs, byteorder=byteorder)

    def _codecs(self, values: Any) -> dict[str, dict[str, Any]]:
        codecs = dict(map(self._named, values)) if isinstance(values, list) else {}
        if not codecs or len(codecs) != len(values):
            raise self._garbled()
        return codecs

    def _named(self, value: Any) -> tuple[str, dict[str, Any]]:
        match value:
            case {"name": str(name), "configuration": dict(settings)}:
                return name, settings
            case {"name": str(name)} | str(name):
                return name, {}
        raise self._garbled()

    def _dtype(self, name: str) -> DType:
        if name not in DTYPES:
            raise self._unknown(f"the dtype {quoted(name)}")
        return DTYPES[name]

    def _shape(self, sizes: Any) -> Shape:
        return self._usage.shape(sizes, self._label, f"the array {quoted(self._name)}")

    def _chunk(self, sizes: Any, shape: Shape) -> Shape:
        chunk = self._shape(sizes)
        if len(chunk) != len(shape) or 0 in chunk:
            raise self._garbled()
        return chunk

    def _separator(self, value: Any) -> str:
        if value not in (".", "/"):
            raise self._garbled()
        return str(value)

    def _garbled(self) -> DamagedError:
        return DamagedError(
            self._label, f"the zarr metadata of {quoted(self._name)} is garbled. {GET_AGAIN}"
        )

    def _unknown(self, what: str) -> FormatError:
        return FormatError(
            self._label,
            f"the zarr array {quoted(self._name)} has {what}, which loadstone does not read. "
            "Restore it with Orbax, and save it again with the default options.",
        )
