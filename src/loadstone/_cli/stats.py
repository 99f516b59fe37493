"""loadstone stats"""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

import click

import loadstone
from loadstone._cli.options import PATH, dequantize_option, json_option, limit_option, select_option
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
from loadstone._cli.page import html_option, page_writer
from loadstone._collector import no_collections
from loadstone._inspecting.stats import stats
from loadstone._inspecting.stats.report import TensorStats
from loadstone._text import counted, quoted, some

_HEADS = ("tensor", "dtype", "shape", "min", "max", "mean", "std", "zeros", "NaN", "Inf")
_ALARM: dict[str, Any] = {"fg": "red", "bold": True}
_STYLES = {"dtype": {"fg": "cyan"}, "NaN": _ALARM, "Inf": _ALARM, "histogram": {"fg": "green"}}
_ROOM_FOR_SHAPES = 110


@click.command("stats")
@click.argument("source", type=PATH)
@click.argument("globs", nargs=-1, metavar="[GLOB]...")
@click.option("--fail-on-nan", is_flag=True, help="Exit with 1 if any value is NaN or infinite.")
@select_option
@dequantize_option
@html_option
@json_option
@limit_option
@click.pass_context
def command(
    ctx: click.Context,
    source: str,
    globs: tuple[str, ...],
    fail_on_nan: bool,
    select: str | None,
    dequantize: bool,
    html: str | None,
    as_json: bool,
    limits: loadstone.Limits,
) -> None:
    """Summarise the values of each tensor, or of those whose names match a GLOB."""
    write_page = page_writer(html, [source])
    with no_collections():
        with loadstone.open(source, limits=limits, dequantize=dequantize) as whole:
            report = stats(whole.subtree(select or ""), globs, progress=True)
        write_page(report)
        if as_json:
            print_json({"tensors": report.tensors})
        else:
            _show(report.tensors)
    if fail_on_nan:
        is_unread = any(entry.unreadable for entry in report.tensors.values())
        ctx.exit(1 if report.nonfinite else 2 if is_unread else 0)


def _show(found: Mapping[str, TensorStats]) -> None:
    read = {name: entry for name, entry in found.items() if not entry.unreadable}
    if read:
        wide = (terminal_width() or _ROOM_FOR_SHAPES) >= _ROOM_FOR_SHAPES
        levels = " ▁▂▃▄▅▆▇" if can_draw() else " .:-=+*#"
        rows = (_row(name, entry, wide, levels) for name, entry in read.items())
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


def _row(name: str, entry: TensorStats, wide: bool, levels: str) -> list[str]:
    return [
        name,
        *((entry.dtype, str(list(entry.shape))) if wide else ("", "")),
        *[number_text(value) or "-" for value in (entry.min, entry.max, entry.mean, entry.std)],
        share_text(entry.zeros or 0, prod(entry.shape)),
        *[f"{count:,}" if count else "" for count in (entry.nan, entry.inf)],
        _bars(entry.histogram, levels),
    ]


def _bars(counts: tuple[int, ...], levels: str) -> str:
    """Only an empty bin is blank, so that one outlier shows."""
    top, most = len(levels) - 1, max(counts, default=1)
    return "".join([levels[-(-count * top // most)] for count in counts])
