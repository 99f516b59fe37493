"""Keeping the checksums in a safetensors header true while its tensors are edited in place."""

from __future__ import annotations

import json
from collections.abc import Iterable

from loadstone._errors import FormatError
from loadstone._formats import entry
from loadstone._formats.reading import Input
from loadstone._formats.safetensors import (
    METADATA,
    checksums_of,
    parse_header,
    parse_item,
    seal_of,
    sealed_text,
)
from loadstone._numpy import np
from loadstone._storage.checksums import CRC32

_DIGITS = 8


class Resealer:
    """Knows where each checksum's digits are, so that an edit need not render the header."""

    def __init__(self, file: Input, size: int) -> None:
        header = parse_header(file, size)
        metadata = header.get(METADATA) or {}
        fields = entry.parse(metadata[entry.KEY], file) if entry.KEY in metadata else {}
        self._places: dict[int, tuple[int, int]] = {}
        """From a tensor's offset to those of its digits, in the header and in the sealed text."""
        if not fields.get("checksums"):
            return
        items = {name: parse_item(file, name, v) for name, v in header.items() if name != METADATA}
        if fields.get("seal") != seal_of(fields, items):  # a new seal would hide that
            raise file.damaged("its header does not match its checksum")
        names = list(checksums_of(file, fields, items))
        own = json.loads(metadata[entry.KEY])

        def render(changes: entry.Fields) -> bytes:
            text = json.dumps({**own, **changes}, separators=(",", ":"))
            whole = {**header, METADATA: {**metadata, entry.KEY: text}}
            compact = json.dumps(whole, separators=(",", ":"), ensure_ascii=False)
            return compact.encode(errors="backslashreplace").ljust(size)

        zeros, ones = (
            {"checksums": fields["checksums"] | dict.fromkeys(names, digit * _DIGITS)}
            for digit in "01"
        )
        in_header = _differences(names, render(zeros), render(ones))
        in_text = _differences(
            sorted(names), sealed_text(fields | zeros, items), sealed_text(fields | ones, items)
        )
        seals = [render({"seal": digit * _DIGITS}) for digit in "01"]
        self._seal_at = 8 + _differences(["seal"], *seals)["seal"]
        self._text = bytearray(sealed_text(fields, items))
        for name in names:
            if name in items and items[name].end > items[name].begin:
                self._places[8 + size + items[name].begin] = 8 + in_header[name], in_text[name]
        # Another tool may have laid the JSON out differently. The first edit then writes ours.
        ours = render({})
        if len(ours) > size:
            raise FormatError(
                file.label, "its header has no room for new checksums. Convert it, and edit that."
            )
        self._pending = [] if ours == file.source.read(8, size) else [(8, ours)]

    def record(self, start: int, value: int) -> list[tuple[int, bytes]]:
        in_header, in_text = self._places[start]
        self._text[in_text : in_text + _DIGITS] = digits = b"%08x" % value
        seal = b"%08x" % CRC32.update(self._text, 0)
        writes, self._pending = self._pending, []
        return [*writes, (in_header, digits), (self._seal_at, seal)]


def _differences(names: Iterable[str], first: bytes, second: bytes) -> dict[str, int]:
    """Where the digits of each name start, from two texts that differ in all of them alone."""
    places = np.flatnonzero(np.frombuffer(first, np.uint8) != np.frombuffer(second, np.uint8))
    return dict(zip(names, places[::_DIGITS].tolist(), strict=True))
