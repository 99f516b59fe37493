"""loadstone stats"""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

import click

import loadstone
from loadstone._cli.options import json_option, limit_option, select_option
from loadstone._cli.output import (
    can_draw,
    named_table,
    number_text,
    print_json,
    say,
    say_wrapped,
    share_text,
    terminal_width,
)
from loadstone._inspecting.stats import stats
from loadstone._inspecting.stats.report import TensorStats
from loadstone._text import counted, quoted, some

_HEADS = ("tensor", "dtype", "shape", "min", "max", "mean", "std", "zeros", "NaN", "Inf")
_ALARM: dict[str, Any] = {"fg": "red", "bold": True}
_STYLES = {"dtype": {"fg": "cyan"}, "NaN": _ALARM, "Inf": _ALARM, "histogram": {"fg": "green"}}
_ROOM_FOR_SHAPES = 110


@click.command("stats")
@click.argument("source")
@click.argument("globs", nargs=-1, metavar="[GLOB]...")
@select_option
@json_option
@limit_option
def command(
    source: str, globs: tuple[str, ...], select: str | None, as_json: bool, limits: loadstone.Limits
) -> None:
    """Summarise the values of each tensor, or of those whose names match a GLOB."""
    with loadstone.open(source, limits=limits) as whole:
        found = stats(whole.subtree(select or ""), globs, progress=True).tensors
    if as_json:
        print_json({"tensors": found})
    else:
        _show(found)


def _show(found: Mapping[str, TensorStats]) -> None:
    read = {name: entry for name, entry in found.items() if not entry.unreadable}
    if read:
        wide = (terminal_width() or _ROOM_FOR_SHAPES) >= _ROOM_FOR_SHAPES
        rows = [_row(name, entry, wide) for name, entry in read.items()]
        named_table((*_HEADS, "histogram"), rows, "<<<>>>>>>><", _STYLES)
        say()
    nan = sum(entry.nan or 0 for entry in read.values())
    inf = sum(entry.inf or 0 for entry in read.values())
    say(
        f"{counted(len(read), 'tensor')}, {nan:,} NaN, {inf:,} Inf",
        **(_ALARM if nan or inf else {}),
    )
    if odd := [name for name, entry in read.items() if entry.nan or entry.inf]:
        say_wrapped(f"Not finite: {some(odd, 5)}.")
    for name, entry in found.items():
        if entry.unreadable:
            say_wrapped(f"Not read: {quoted(name)}: {entry.unreadable}")


def _row(name: str, entry: TensorStats, wide: bool) -> list[str]:
    return [
        name,
        *((entry.dtype, str(list(entry.shape))) if wide else ("", "")),
        *(number_text(value) or "-" for value in (entry.min, entry.max, entry.mean, entry.std)),
        share_text(entry.zeros or 0, prod(entry.shape)),
        *(f"{count:,}" if count else "" for count in (entry.nan, entry.inf)),
        _bars(entry.histogram),
    ]


def _bars(counts: tuple[int, ...]) -> str:
    """Only an empty bin is blank, so that one outlier shows."""
    levels = " ▁▂▃▄▅▆▇" if can_draw() else " .:-=+*#"
    return "".join(levels[-(-count * (len(levels) - 1) // max(counts))] for count in counts)
