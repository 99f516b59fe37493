"""loadstone verify"""

from __future__ import annotations

import click

import loadstone
from loadstone._cli.options import PATH, json_option, limit_option
from loadstone._cli.output import complain, print_json, say, say_wrapped
from loadstone._models.checkpoint import model_of
from loadstone._text import counted, quoted


@click.command("verify")
@click.argument("source", type=PATH)
@json_option
@limit_option
@click.pass_context
def command(ctx: click.Context, source: str, as_json: bool, limits: loadstone.Limits) -> None:
    """Check a checkpoint's structure and checksums. Damage gives exit status 1."""
    try:
        with loadstone.open(source, limits=limits) as checkpoint:
            report = loadstone.verify(checkpoint, progress=True)
    except loadstone.DamagedError as error:
        complain(str(error))
        if as_json:
            print_json({"damage": str(error)})
        ctx.exit(1)
    if as_json:
        print_json(report)
        return
    say(f"{model_of(checkpoint).label}: no damage found ({report.format})", bold=True)
    if report.checked:
        say_wrapped(f"Checksums hold for {counted(len(report.checked), 'tensor')}.")
    if report.unchecked:
        say_wrapped(
            f"No checksum is stored for {counted(len(report.unchecked), 'tensor')}, so a changed "
            "value would go unnoticed."
        )
    for name, reason in report.unreadable.items():
        say_wrapped(f"Not read: {quoted(name)}: {reason}")
