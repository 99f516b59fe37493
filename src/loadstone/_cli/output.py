"""Printing. Text from a file is escaped here, and never passes through a markup parser."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import click

from loadstone._text import printable
from loadstone._trees.opaque import brief

_PART = re.compile(r"(?<=[./])(?=.)")
_DEEPEST = 24
_WIDEST_NAME = 100  # to which others are padded, where there is no terminal
_AT_ONCE = 4096  # rows
_BETWEEN = "\t"


def complain(message: str, kind: str = "error") -> None:
    label = click.style(f"{kind}:", fg="red" if kind == "error" else "yellow", bold=True)
    text = f"{kind}: {printable(message)}"
    if sys.stderr.isatty():
        text = "\n".join(_wrapped(text, shutil.get_terminal_size().columns, "  "))
    click.echo(label + text[len(kind) + 1 :], err=True)


def _wrapped(text: str, columns: int, indent: str) -> list[str]:
    """Paths and names stay whole, so that they can be copied."""
    return textwrap.wrap(
        text, columns, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )


def say(text: str = "", **style: Any) -> None:
    text = printable(text)
    click.echo(click.style(text, **style) if style else text)


def say_wrapped(text: str, indent: str = "  ") -> None:
    """A sentence, folded at spaces if it goes to a terminal."""
    columns = terminal_width()
    text = indent + printable(text)
    for line in _wrapped(text, columns, f"{indent}  ") if columns else [text]:
        say(line)


def terminal_width() -> int | None:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def width(text: str) -> int:
    if text.isascii():
        return len(text)
    import unicodedata

    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)


def table(
    rows: Iterable[Sequence[str]], align: str, styles: Sequence[Mapping[str, Any]] = ()
) -> None:
    """Columns aligned '<' or '>'. A first cell too long for the terminal gets its own line."""
    cells = [[printable(cell) for cell in row] for row in rows]
    if not cells:
        return
    widths = [max(width(row[column]) for row in cells) for column in range(len(align))]
    columns = terminal_width()
    rest = sum(size + 2 for size in widths[1:] if size)
    widths[0] = min(widths[0], max(16, columns - rest) if columns else _WIDEST_NAME)
    lines = []
    for row in cells:
        if width(row[0]) > widths[0] and any(row[1:]):
            lines.append(row[0])
            row[0] = ""
        lines.append(_line(row, widths, align, styles))
    click.echo("\n".join(lines))


def _line(
    row: Sequence[str], widths: Sequence[int], align: str, styles: Sequence[Mapping[str, Any]]
) -> str:
    parts = []
    for column, cell in enumerate(row):
        padding = " " * (widths[column] - width(cell))
        if cell and column < len(styles) and styles[column]:
            cell = click.style(cell, **styles[column])
        if widths[column]:
            parts.append(padding + cell if align[column] == ">" else cell + padding)
    return "  ".join(parts).rstrip()


def named_table(
    heads: Sequence[str],
    rows: Iterable[Sequence[str]],
    align: str,
    styles: Mapping[str, Mapping[str, Any]],
) -> None:
    """A table whose first column is names. Other columns with nothing in them are left out.

    Where the names do not fit the terminal, their common starts become lines of their own.
    `styles` is by head. Only the names may come from a file.
    """
    names, packed, sizes = [heads[0]], [_BETWEEN.join(heads[1:])], [0] * (len(heads) - 1)
    rows = iter(rows)
    while batch := list(itertools.islice(rows, _AT_ONCE)):  # packed, as there may be very many
        first, *others = zip(*batch, strict=True)
        names += map(printable, first)
        packed += map(_BETWEEN.join, zip(*others, strict=True))
        sizes = [max(size, *map(len, cells)) for size, cells in zip(sizes, others, strict=True)]
    sizes = [size and max(size, len(head)) for size, head in zip(sizes, heads[1:], strict=True)]
    columns = terminal_width()
    room = max(12, columns - sum(size + 2 for size in sizes if size)) if columns else _WIDEST_NAME
    labels = list(_shortened(names, room)) if columns else [("", name) for name in names]
    room = min(room, max(width(label) for _, label in labels))
    cells = [f"{{{n}:{align[n + 1]}{size}}}" for n, size in enumerate(sizes)]
    looks = [styles.get(head) if columns else None for head in heads[1:]]
    coloured = [click.style(c, **look) if look else c for c, look in zip(cells, looks, strict=True)]
    plain, styled = (
        "".join(f"  {c}" for c in itertools.compress(own, sizes)) for own in (cells, coloured)
    )
    for at in range(0, len(names), _AT_ONCE):
        lines = []
        for (start, label), row in zip(
            labels[at : at + _AT_ONCE], packed[at : at + _AT_ONCE], strict=True
        ):
            if start:
                lines.append(start)
            if columns and width(label) > room:
                lines.append(label)
                label = ""
            is_head = row is packed[0]
            rest = (plain if is_head else styled).format(*row.split(_BETWEEN))
            line = (label + " " * (room - width(label)) + rest).rstrip()
            lines.append(click.style(line, dim=True) if is_head else line)
        click.echo("\n".join(lines))


def _shortened(names: Sequence[str], room: int) -> Iterator[tuple[str, str]]:
    """For each name, a line to put above it if one is needed, and what is left of it.

    Names with the same first part are cut at the same depth, so that layers line up.
    """
    paths = [_PART.split(name, _DEEPEST) for name in names]
    depths: dict[str, int] = {}
    for name, parts in zip(names, paths, strict=True):
        if width(name) > room:
            fitting = (n for n in range(1, len(parts)) if width("".join(parts[n:])) + 2 <= room)
            depths[parts[0]] = max(depths.get(parts[0], 0), next(fitting, len(parts) - 1))
    above = ""
    for name, parts in zip(names, paths, strict=True):
        depth = depths.get(parts[0], 0)
        if depth >= len(parts):
            depth = 0 if width(name) <= room else len(parts) - 1
        start = "".join(parts[:depth])
        yield "" if start == above else start, f"  {name[len(start) :]}" if start else name
        above = start


def can_draw() -> bool:
    """Whether standard output takes line and block characters."""
    return (sys.stdout.encoding or "").lower().startswith("utf")


def number_text(value: float | None, digits: int = 3) -> str:
    """With three significant digits, at most nine characters for any float32."""
    if value is None:
        return ""
    if isinstance(value, int) and abs(value) < 10**8:
        return str(value)
    return f"{value:.0f}" if 10**digits - 0.5 <= abs(value) < 1e6 else f"{value:.{digits}g}"


def share_text(part: int, whole: int) -> str:
    """A percentage that reads 0% only for none, and 100% only for all."""
    share = 100 * part / max(1, whole)
    if 0 < part < whole and not 0.1 <= share <= 99:
        return "<0.1%" if share < 1 else ">99%"
    return f"{share:.1f}%" if 0 < share < 9.95 else f"{share:.0f}%"


def value_text(value: Any) -> str:
    """A plain value from a file, on one short line."""
    return str(value) if hasattr(type(value), "itemsize") and not value.shape else brief(value)


def print_json(report: Any) -> None:
    click.echo(json.dumps(jsonable(report), indent=2))


def jsonable(value: Any) -> Any:
    """Strict JSON: what it has no spelling for, NaN included, becomes text."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, int):
        return value if value.bit_length() < 4096 else brief(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if dataclasses.is_dataclass(value):
        return {f.name: jsonable(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    return jsonable(value.tolist()) if hasattr(type(value), "tolist") else brief(value)
