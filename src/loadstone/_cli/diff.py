"""loadstone diff"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import click

import loadstone
from loadstone._cli.options import PATH, dequantize_option, json_option, limit_option, recipe_option
from loadstone._cli.output import (
    jsonable,
    named_table,
    number_text,
    print_json,
    say,
    say_wrapped,
    share_text,
    table,
    value_text,
)
from loadstone._cli.page import html_option, page_writer
from loadstone._collector import no_collections
from loadstone._errors import MissingNameError
from loadstone._inspecting.diff import diff
from loadstone._inspecting.diff.report import DiffReport, GroupDiff, TensorDiff
from loadstone._storage.locate import label_of
from loadstone._text import counted, printable, quoted

_SHOWN = 20


@click.command("diff")
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option("--rtol", type=float, default=0.0, help="Allow an error of this times |b|.")
@click.option("--atol", type=float, default=0.0, help="Allow this much error besides.")
@recipe_option
@click.option(
    "--select", metavar="PREFIX", help="Take only what is under PREFIX, on each side that has it."
)
@click.option("--include", multiple=True, metavar="GLOB", help="Compare only names that match.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out names that match.")
@click.option("--tensors-only", is_flag=True, help="Do not compare plain values, such as an epoch.")
@dequantize_option
@click.option("--all", "-a", "everything", is_flag=True, help="List every tensor, equal or not.")
@html_option
@json_option
@limit_option
@click.pass_context
def command(
    ctx: click.Context,
    /,
    a: str,
    b: str,
    recipe: tuple[str, ...],
    select: str | None,
    tensors_only: bool,
    dequantize: bool,
    everything: bool,
    html: str | None,
    as_json: bool,
    limits: loadstone.Limits,
    **options: Any,
) -> None:
    """Compare two checkpoints. A difference gives exit status 1.

    A recipe is applied to A. With no tolerance, the dtypes must match as well as the values.
    """
    write_page = page_writer(html, [a, b])
    with no_collections(), contextlib.ExitStack() as files:
        opened = (loadstone.open(side, limits=limits, dequantize=dequantize) for side in (a, b))
        sides = _selected([files.enter_context(side) for side in opened], select or "")
        report = diff(
            *sides, recipe=recipe or None, values=not tensors_only, progress=True, **options
        )
        write_page(report)
        if as_json:
            groups = {
                name: getattr(report, name) for name in ("total", "by_layer", "by_kind", "frozen")
            }
            print_json(jsonable(report) | groups)
        else:
            _show(report, label_of(a), label_of(b), None if everything else _SHOWN)
    unread = any(entry.unreadable for entry in report.tensors.values())
    ctx.exit(2 if unread else 0 if report.equal else 1)


def _selected(sides: Sequence[loadstone.Checkpoint], prefix: str) -> list[loadstone.Checkpoint]:
    """A training checkpoint is often compared with the weights that were taken out of it."""
    selected, errors = [], []
    for side in sides:
        try:
            selected.append(side.subtree(prefix))
        except MissingNameError as error:
            selected.append(side)
            errors.append(error)
    if len(errors) == len(sides):
        raise errors[0]
    return selected


def _show(report: DiffReport, a: str, b: str, most: int | None) -> None:
    tensors = report.tensors
    reshaped = [
        (n, f"{[*t.shape_a]} -> {[*t.shape_b]}")
        for n, t in tensors.items()
        if t.shape_a != t.shape_b
    ]
    new_names = set(report.renamed.values())
    only_a = [(name, "") for name in report.only_a if name not in report.renamed]
    only_b = [(name, "") for name in report.only_b if name not in new_names]
    _section(f"Only in {a}", only_a + _texts(report.values_only_a), most)
    _section(f"Only in {b}", only_b + _texts(report.values_only_b), most)
    _section(
        "Equal under another name", [(n, f"-> {new}") for n, new in report.renamed.items()], most
    )
    changes = report.values.items()
    _section(
        "Values differ", [(n, f"{value_text(x)} -> {value_text(y)}") for n, (x, y) in changes], most
    )
    _section("Shapes differ", reshaped, most)
    _show_casts(report, most)
    unread = [(name, entry.unreadable) for name, entry in tensors.items() if entry.unreadable]
    if unread:
        say("Not compared", bold=True)
        for name, reason in unread[:most]:
            say_wrapped(f"{quoted(name)}: {reason}")
        _end_section(len(unread), most)
    measured = [
        (name, entry)
        for name, entry in tensors.items()
        if entry.max_abs or (most is None and entry.max_abs is not None)
    ]
    if measured:
        heads = "tensor", "stored as", "rel L2", "max abs", "max rel", "cosine", "mismatch"
        rows = [_row(name, entry) for name, entry in measured[:most]]
        named_table(heads, rows, "<<>>>>>", {"mismatch": {"fg": "red"}})
        _end_section(len(measured), most)
    if sum(bool(entry.max_abs) for entry in tensors.values()) > 1 and len(report.by_layer) > 2:
        _show_groups("layer", report.by_layer, most)
        _show_groups("kind", report.by_kind, most)
        _section("Frozen", [(name, "") for name in report.frozen], most)
    _conclude(report, len(unread))


def _texts(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(name, f"= {value_text(value)}") for name, value in values.items()]


def _show_groups(what: str, groups: Mapping[str, GroupDiff], most: int | None) -> None:
    """If not all fit, those that changed most, in their own order."""
    most = most and 2 * most
    chosen = set(sorted(groups, key=lambda name: -groups[name].rel_l2)[:most])
    rows = [
        (name or "(outside the layers)", number_text(group.rel_l2), _changed(group))
        for name, group in groups.items()
        if name in chosen
    ]
    named_table((what, "rel L2", "changed"), rows, "<>>", {})
    _end_section(len(groups), most)


def _changed(group: GroupDiff) -> str:
    return f"{group.changed:,} of {group.tensors:,}" if group.max_abs else "frozen"


def _row(name: str, entry: TensorDiff) -> list[str]:
    cosine = "-" if entry.cosine is None else f"{entry.cosine:.6f}"
    share = share_text(entry.mismatched, prod(entry.shape_a)) if entry.mismatched else ""
    numbers = map(number_text, (entry.rel_l2, entry.max_abs, entry.max_rel))
    return [name, printable(entry.encoding_b or entry.encoding_a or ""), *numbers, cosine, share]


def _show_casts(report: DiffReport, most: int | None) -> None:
    """Usually a whole model has been cast, which is one fact and not hundreds."""
    casts: dict[str, list[str]] = {}
    for name, entry in report.tensors.items():
        if entry.dtype_a != entry.dtype_b:
            casts.setdefault(f"{entry.dtype_a} -> {entry.dtype_b}", []).append(name)
    rows = [
        (name, change)
        for change, names in casts.items()
        for name in (names if most is None or len(names) <= 5 else [counted(len(names), "tensor")])
    ]
    _section("Dtypes differ", rows, most)


def _section(title: str, rows: Sequence[tuple[str, str]], most: int | None) -> None:
    if rows:
        say(title, bold=True)
        table(((f"  {name}", text) for name, text in rows[:most]), "<<", [{}, {"fg": "cyan"}])
        _end_section(len(rows), most)


def _end_section(count: int, most: int | None) -> None:
    if most is not None and count > most:
        say(f"  and {count - most:,} more (--all shows them)", dim=True)
    say()


def _conclude(report: DiffReport, unread: int) -> None:
    tensors = report.tensors.values()
    if report.equal:
        how = " within the tolerance" if any(entry.max_abs for entry in tensors) else ""
        say(f"Equal{how}: {counted(len(tensors), 'tensor')}", fg="green", bold=True)
        return
    equal = sum(entry.equal for entry in tensors)
    counts = {
        "different": len(tensors) - equal - unread,
        "on one side only": len(report.only_a) + len(report.only_b),
        "not compared": unread,
        "equal": equal,
    }
    told = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    say(f"Tensors: {told or 'none'}", fg="red", bold=True)
    if values := len(report.values) + len(report.values_only_a) + len(report.values_only_b):
        say(
            f"Plain values: {values:,} different (--tensors-only leaves them out)",
            fg="red",
            bold=True,
        )
    if report.total.max_abs:
        say_wrapped(
            f"Relative L2 change of the whole: {number_text(report.total.rel_l2)}", indent=""
        )
