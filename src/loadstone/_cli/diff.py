"""loadstone diff"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import click

import loadstone
from loadstone._cli.options import json_option, limit_option, recipe_option
from loadstone._cli.output import (
    named_table,
    number_text,
    print_json,
    say,
    say_wrapped,
    share_text,
    table,
)
from loadstone._errors import MissingNameError
from loadstone._inspecting.diff import diff
from loadstone._inspecting.diff.report import DiffReport, TensorDiff
from loadstone._storage.locate import label_of
from loadstone._text import counted, quoted

_SHOWN = 20


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option("--rtol", type=float, default=0.0, help="Allow an error of this times |b|.")
@click.option("--atol", type=float, default=0.0, help="Allow this much error besides.")
@recipe_option
@click.option(
    "--select", metavar="PREFIX", help="Take only what is under PREFIX, on each side that has it."
)
@click.option("--all", "-a", "everything", is_flag=True, help="List every tensor, equal or not.")
@json_option
@limit_option
@click.pass_context
def command(
    ctx: click.Context,
    a: str,
    b: str,
    rtol: float,
    atol: float,
    recipe: tuple[str, ...],
    select: str | None,
    everything: bool,
    as_json: bool,
    limits: loadstone.Limits,
) -> None:
    """Compare the tensors of two checkpoints. A difference gives exit status 1.

    A recipe is applied to A. With no tolerance, the dtypes must match as well as the values.
    """
    with loadstone.open(a, limits=limits) as first, loadstone.open(b, limits=limits) as second:
        sides = _selected((first, second), select or "")
        report = diff(*sides, rtol=rtol, atol=atol, recipe=recipe or None, progress=True)
    if as_json:
        print_json(report)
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
    _section(f"Only in {a}", [(name, "") for name in report.only_a], most)
    _section(f"Only in {b}", [(name, "") for name in report.only_b], most)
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
        heads = "tensor", "max abs", "max rel", "cosine", "mismatch"
        rows = [_row(name, entry) for name, entry in measured[:most]]
        named_table(heads, rows, "<>>>>", {"mismatch": {"fg": "red"}})
        _end_section(len(measured), most)
    _conclude(report, len(unread))


def _row(name: str, entry: TensorDiff) -> list[str]:
    cosine = "-" if entry.cosine is None else f"{entry.cosine:.6f}"
    share = share_text(entry.mismatched, prod(entry.shape_a)) if entry.mismatched else ""
    return [name, number_text(entry.max_abs), number_text(entry.max_rel), cosine, share]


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
    say(f"Tensors: {told}", fg="red", bold=True)
