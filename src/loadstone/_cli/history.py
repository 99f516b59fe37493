"""loadstone history"""

from __future__ import annotations

import click

import loadstone
from loadstone._cli.options import PATH, json_option, select_option
from loadstone._cli.output import number_text, print_json, say, say_wrapped, table
from loadstone._cli.page import html_option, page_writer
from loadstone._text import counted, some

_HEADS = ("step", "norm", "update", "relative", "not finite")
_SHOWN = 5


@click.command("history")
@click.argument("run", type=PATH)
@click.argument("globs", nargs=-1, metavar="[GLOB]...")
@click.option(
    "--first-nonfinite",
    is_flag=True,
    help="Stop at the first step with a NaN or an infinity, and exit with 1 if there is one.",
)
@select_option
@html_option
@json_option
@click.pass_context
def command(
    ctx: click.Context,
    run: str,
    globs: tuple[str, ...],
    first_nonfinite: bool,
    select: str | None,
    html: str | None,
    as_json: bool,
) -> None:
    """Show the norms of a run's steps, and the size of the updates between them.

    RUN is a folder of steps. With a GLOB, only the tensors whose names match are read.
    """
    write_page = page_writer(html, [run])
    report = loadstone.history(
        run, globs, select=select, first_nonfinite=first_nonfinite, progress=True
    )
    write_page(report)
    if as_json:
        print_json({**vars(report), "first_nonfinite": report.first_nonfinite})
    else:
        _show(report, names_shown=20 if first_nonfinite else _SHOWN)
    if first_nonfinite and report.first_nonfinite:
        ctx.exit(1)
    ctx.exit(2 if any(step.unreadable for step in report.steps) else 0)


def _show(report: loadstone.HistoryReport, names_shown: int) -> None:
    rows = [
        (
            str(step.step),
            *(number_text(n, 5) or "-" for n in (step.norm, step.update)),
            number_text(step.relative_update) or "-",
            counted(len(step.nonfinite), "tensor") if step.nonfinite else "",
        )
        for step in report.steps
    ]
    bad = report.first_nonfinite
    table([_HEADS if bad else (*_HEADS[:-1], ""), *rows], ">>>><")
    say()
    for step in report.steps:
        if step.unreadable:
            say_wrapped(f"Step {step.step} was not read. {step.unreadable}", indent="")
    if bad is None:
        read = sum(not step.unreadable for step in report.steps)
        say(f"{counted(read, 'step')}, all finite", fg="green", bold=True)
        return
    say(f"Step {bad.step} is the first that is not finite", fg="red", bold=True)
    say_wrapped(f"In {bad.source}: {some(bad.nonfinite, names_shown)}.")
    good = [step for step in report.steps[: report.steps.index(bad)] if not step.unreadable]
    if good:
        say_wrapped(f"The last good step is {good[-1].source}.")
