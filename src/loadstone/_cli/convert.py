"""loadstone convert"""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable
from typing import Any

import click

import loadstone
from loadstone._cli.options import (
    PATH,
    completing,
    dequantize_option,
    json_option,
    limit_option,
    lora_option,
    recipe_option,
    select_option,
)
from loadstone._cli.output import print_json, say, say_wrapped, table
from loadstone._errors import UsageError
from loadstone._text import counted, human_bytes, some

_WORTH_A_RATE = 10_000_000  # bytes; with fewer, the time is that of starting


def _renames(
    ctx: click.Context, param: click.Parameter, rules: tuple[str, ...]
) -> list[tuple[str, str]]:
    pairs = []
    for rule in rules:
        parts = re.split(r"(?<!\(\?)(?<!\(\?<)(?<!\(\?P)(?<!\\)=", rule, maxsplit=1)  # not in (?=
        if len(parts) != 2:
            raise UsageError(f"--rename takes REGEX=REPLACEMENT, and {rule!r} has no '='.")
        pairs.append((parts[0], parts[1]))
    return pairs


_OPTIONS = (
    dequantize_option,
    lora_option,
    select_option,
    click.option(
        "--layout",
        metavar="transformers",
        shell_complete=completing("transformers"),
        help="Give a GGUF, Meta or Megatron model the names, axes and config of transformers.",
    ),
    click.option("--include", multiple=True, metavar="GLOB", help="Keep only names that match."),
    click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out names that match."),
    click.option(
        "--rename",
        multiple=True,
        metavar="REGEX=REPLACEMENT",
        callback=_renames,
        help="Substitute in every name.",
    ),
    recipe_option,
    click.option(
        "--like",
        type=PATH,
        metavar="OTHER",
        help="Require the names and shapes of this checkpoint.",
    ),
    click.option(
        "--dtype",
        metavar="DTYPE",
        shell_complete=completing("bf16", "fp16", "fp32"),
        help="Cast floating tensors, to bf16 or fp16 for example.",
    ),
    click.option(
        "--quantize",
        metavar="TYPE",
        shell_complete=completing("Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K"),
        help="For GGUF: Q8_0, Q4_0, Q4_K_M, Q5_K_M or Q6_K.",
    ),
    click.option(
        "--format",
        metavar="FORMAT",
        shell_complete=completing("safetensors", "torch", "gguf", "npz", "paddle"),
        help="safetensors, torch, gguf, npz or paddle, where TARGET's suffix does not say.",
    ),
    click.option(
        "--max-shard-size", metavar="SIZE", help="Write shards of at most this, such as 5GB."
    ),
    click.option(
        "--tied",
        type=click.Choice(["once", "copy"]),
        default="once",
        help="Store a tensor with several names once (the default), or under each name.",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Write the shards on this Dask cluster."),
    click.option(
        "--dry-run", "-n", is_flag=True, help="Say what would be written, and write nothing."
    ),
    click.option("--force", "-f", is_flag=True, help="Replace an existing target."),
    json_option,
    limit_option,
)


def convert_options(command: Callable[..., None]) -> Callable[..., None]:
    """The flags of every command that writes a model."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@click.command("convert")
@click.argument("source", type=PATH)
@click.argument("target", type=PATH)
@convert_options
def command(source: str, target: str, **flags: Any) -> None:
    """Convert a checkpoint. TARGET's suffix picks the format; a folder gets safetensors.

    --include, --exclude, --rename and --recipe may be repeated. They apply in that order, to the
    names that --select leaves.
    """
    run_conversion(lambda limits: loadstone.open(source, limits=limits), target, **flags)


def run_conversion(
    open_source: Callable[[loadstone.Limits], loadstone.Checkpoint],
    target: str,
    *,
    recipe: tuple[str, ...],
    like: str | None,
    scheduler: str | None,
    dry_run: bool,
    force: bool,
    as_json: bool,
    limits: loadstone.Limits,
    **options: Any,
) -> None:
    """Convert as the flags of `convert_options` say, and print the report."""
    started = time.perf_counter()
    if recipe:
        options["recipe"] = [loadstone.Recipe.load(name) for name in recipe]
    with contextlib.ExitStack() as stack:
        checkpoint = stack.enter_context(open_source(limits))
        if like is not None:
            options["like"] = stack.enter_context(loadstone.open(like, limits=limits))
        if not dry_run and scheduler is not None:
            from loadstone._cli.scheduler import dask_executor

            options["executor"] = stack.enter_context(dask_executor(scheduler))
        report = loadstone.convert(
            checkpoint, target, overwrite=force, dry_run=dry_run, progress=True, **options
        )
    if as_json:
        print_json(report)
    else:
        _summarise(report, time.perf_counter() - started)


def _origin(report: loadstone.WriteReport, name: str) -> str:
    """Where a tensor comes from and what is done to it; nothing if it stays as it is."""
    steps = report.operations.get(name, ())
    if not steps and name not in report.renamed:
        return ""
    return "; ".join([f"<- {report.renamed.get(name, name)}", *steps])


def _summarise(report: loadstone.WriteReport, seconds: float) -> None:
    what = f"{counted(len(report.written), 'tensor')}, {human_bytes(report.nbytes)}"
    count = sum(not file.endswith(".index.json") for file in report.files)
    shards = f" in {count} files" if count > 1 else ""
    where = report.target if shards else report.files[0]
    if report.dry_run:
        table(((name, _origin(report, name)) for name in [*report.written, *report.tied]), "<<")
        say(f"Would write {what}, to {where}{shards}", bold=True)
    else:
        rate = (
            f", {human_bytes(report.nbytes / seconds)}/s" if report.nbytes > _WORTH_A_RATE else ""
        )
        say(f"Wrote {what}, to {where}{shards} ({seconds:.1f} s{rate})", bold=True)
    if report.tied:
        say_wrapped(f"Tied, so stored once (--tied copy stores each): {some(report.tied, 5)}.")
    if report.expanded:
        say_wrapped(f"Expanded from quantized or sparse form: {some(report.expanded, 5)}.")
    if report.left_out:
        shown = len(report.left_out) if report.dry_run else 5
        say_wrapped(f"Left out: {some(report.left_out, shown)}.")
    if report.copied:
        say_wrapped(f"Copied along: {some(report.copied, 12)}.")
    if report.files_left_out:
        shown = len(report.files_left_out) if report.dry_run else 12
        say_wrapped(f"Left out, as no loader reads them: {some(report.files_left_out, shown)}.")
    for note in report.notes:
        say_wrapped(note)
