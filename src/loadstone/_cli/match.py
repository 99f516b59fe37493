"""loadstone match"""

from __future__ import annotations

import os
from collections.abc import Mapping

import click

import loadstone
from loadstone._cli.options import PATH, json_option, limit_option, select_option
from loadstone._cli.output import print_json, say, say_wrapped
from loadstone._errors import UsageError
from loadstone._inspecting.match.names import NUMBER
from loadstone._storage.sinks.local import write_file
from loadstone._text import counted, quoted, some

_SHOWN = 12


@click.command("match")
@click.argument("source", type=PATH)
@click.option(
    "--like", type=PATH, required=True, metavar="REF", help="The model in the other framework."
)
@click.option(
    "--output",
    "-o",
    type=PATH,
    metavar="FILE",
    help="Write the recipe here, and not to the output.",
)
@select_option
@click.option("--force", "-f", is_flag=True, help="Replace an existing file.")
@json_option
@limit_option
@click.pass_context
def command(
    ctx: click.Context,
    source: str,
    like: str,
    output: str | None,
    select: str | None,
    force: bool,
    as_json: bool,
    limits: loadstone.Limits,
) -> None:
    """Write the recipe that ports SOURCE to the names and layouts of REF.

    REF holds the same weights, or is freshly initialised. The exit status is 1 if anything is
    unmatched or had to be guessed.
    """
    if output is not None and os.path.lexists(os.path.expanduser(output)) and not force:
        raise UsageError(output, "it already exists. Pass --force to replace it.")
    with (
        loadstone.open(source, limits=limits) as ours,
        loadstone.open(like, limits=limits) as theirs,
    ):
        report = loadstone.match(ours.subtree(select or ""), theirs, progress=True)
    if output is not None:
        write_file(os.path.expanduser(output), report.toml().encode())
    if as_json:
        print_json({**vars(report), "recipe": report.toml(), "unmatched": report.unmatched})
    elif output is None:
        click.echo(report.toml(), nl=False)
    else:
        _show(report, output)
    ctx.exit(1 if report.unmatched or report.ambiguous else 0)


def _show(report: loadstone.MatchReport, output: str) -> None:
    rules, tensors = (
        counted(len(report.recipe.rules), "rule"),
        counted(len(report.sources), "tensor"),
    )
    say(f"Wrote {rules} for {tensors}, to {output}", bold=True)
    for title, names in (
        ("Not made, as nothing in the source fits", report.missing),
        ("Not used", report.unused),
        ("Dropped, as they are no weights", report.dropped),
    ):
        if names:
            say_wrapped(f"{title}: {some(names, 5)}.")
    if report.ambiguous:
        say(
            f"Check the guesses for {counted(len(report.ambiguous), 'tensor')}",
            fg="yellow",
            bold=True,
        )
        _show_guesses(report.ambiguous)


def _show_guesses(reasons: Mapping[str, str]) -> None:
    """Once for all layers."""
    alike: dict[str, list[str]] = {}
    for name in reasons:
        alike.setdefault(NUMBER.sub("#", name), []).append(name)
    for name, *others in list(alike.values())[:_SHOWN]:
        more = f" and {len(others):,} like it" if others else ""
        say_wrapped(f"{quoted(name)}{more}: {reasons[name]}.")
    if len(alike) > _SHOWN:
        say_wrapped("The recipe's first lines list them all.")
