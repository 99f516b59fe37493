"""Several saves in one file, as repeated calls of pickle.dump, np.save or torch.save write them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from loadstone._errors import FormatError, warn
from loadstone._formats.containers import has_tensors
from loadstone._formats.reading import Input
from loadstone._pickles.embedded import PICKLE, SURE
from loadstone._storage.base import Source, Window
from loadstone._trees.contents import Contents

_PADDING = b"\0\r\n "
_LONGEST_PADDING = 1 << 17
_SAVE_COST = 200  # in opcodes, by the time that one takes


def read_others(
    file: Input, first: Contents, read_one: Callable[[Input], Contents | None]
) -> Contents:
    """All the saves as a list, given the one that `file.span` covers."""
    saves = {file.span.start: first}
    pending = _around(range(file.source.size), file.span)
    unread = 0
    while pending:
        span = pending.pop()
        file.usage.charge(_SAVE_COST, file.label, "it holds too many saves")
        part = file.inner(Window(file.source, span.start, len(span)))
        contents = read_one(part) if SURE.match(part.head) or PICKLE.match(part.head) else None
        if contents is not None:
            saves[span.start + part.span.start] = contents
            pending += _around(span, part.span)
        elif not _is_padding(part.source):
            unread += len(span)
    ordered = [saves[start] for start in sorted(saves)]
    trees = [save.tree for save in ordered]
    if unread:
        _report_unread(file, unread, trees)
    if len(ordered) == 1:
        return first
    metadata = {key: value for save in ordered for key, value in save.metadata.items()}
    records = [record for save in ordered for record in save.records]
    return Contents(ordered[0].format, trees, metadata, records)


def _around(whole: range, inside: range) -> list[range]:
    """What is left of `whole`. The offsets of `inside` count from its start."""
    return [part for part in (whole[: inside.start], whole[inside.stop :]) if part]


def _is_padding(source: Source) -> bool:
    return not source.read(0, min(source.size, _LONGEST_PADDING)).strip(_PADDING)


def _report_unread(file: Input, size: int, trees: list[Any]) -> None:
    fault = f"{size:,} bytes follow what was saved in the file, in no format that loadstone reads"
    if not has_tensors(file, trees):
        raise FormatError(
            file.label,
            f"{fault}, and no tensor comes before them. Load it with the program that wrote it.",
        )
    warn(f"{file.label}: {fault}. They were not read.")
