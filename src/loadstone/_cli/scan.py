"""loadstone scan"""

from __future__ import annotations

import click

import loadstone
from loadstone._cli.options import PATH, json_option, limit_option
from loadstone._cli.output import complain, print_json, say, say_wrapped
from loadstone._inspecting.scan import ScanReport, scan
from loadstone._storage.locate import label_of
from loadstone._text import counted


@click.command("scan")
@click.argument("source", type=PATH)
@json_option
@limit_option
@click.pass_context
def command(ctx: click.Context, source: str, as_json: bool, limits: loadstone.Limits) -> None:
    """List what a file would import under torch.load or pickle.load, and run none of it.

    The exit status is 1 if any import is not a known data constructor, and otherwise 2 if part of
    the file could not be followed. This is a report, not a guarantee.
    """
    report = scan(source, limits)
    for problem in report.problems:
        complain(problem)
    if as_json:
        print_json(report)
    else:
        _show(label_of(source), report)
    ctx.exit(1 if report.unknown else 2 if report.problems else 0)


def _show(source: str, report: ScanReport) -> None:
    files = f" in {counted(len(report.files), 'file')}" if len(report.files) > 1 else ""
    say(f"{source}  ({counted(report.pickles, 'pickle')}{files})", bold=True)
    for title, names, style in (
        ("Known data constructors", report.known, {}),
        ("Other imports", report.unknown, {"fg": "red"}),
    ):
        if names:
            say()
            say(title, bold=True)
        for name in names:
            say(f"  {name}", **style)
    say()
    if report.unknown:
        count = counted(len(report.unknown), "import")
        verdict = f"{count} outside the known data constructors: unpickling could run code."
    elif report.problems:
        verdict = "No verdict."
    else:
        verdict = "Only known data constructors." if report.known else "No imports."
    if report.problems:
        verdict += " Part of the file could not be followed, and may import more."
    say_wrapped(verdict, indent="")
