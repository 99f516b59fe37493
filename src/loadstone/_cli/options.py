"""Options that several commands share."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable

import click

from loadstone._errors import UsageError
from loadstone._limits import Limits
from loadstone._sizes import parse_size

_LIMITS = [field.name for field in dataclasses.fields(Limits)]


PATH = click.Path(readable=False)
"""Only so that the shell completes file names. It checks nothing, since a URL will do."""


def completing(*words: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Offers these to the shell. Unlike `click.Choice`, it leaves other spellings possible."""
    return lambda ctx, param, start: [w for w in words if w.lower().startswith(start.lower())]


def _limits(ctx: click.Context, param: click.Parameter, settings: tuple[str, ...]) -> Limits:
    values = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        name = name.strip().replace("-", "_")
        if name not in _LIMITS:
            raise UsageError(f"{name!r} is not a limit. Use one of: {', '.join(_LIMITS)}.")
        values[name] = parse_size(value)
    return Limits(**values)


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
limit_option = click.option(
    "--limit",
    "limits",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_limits,
    help=f"Change a cap on what a file may ask for: {', '.join(_LIMITS)}.",
)
select_option = click.option(
    "--select", metavar="PREFIX", help="Take only what is under PREFIX, and remove the prefix."
)
recipe_option = click.option(
    "--recipe",
    multiple=True,
    type=PATH,
    metavar="NAME|FILE",
    help="Rename and reshape by a built-in recipe or a TOML file. Repeat it to chain.",
)
dequantize_option = click.option(
    "--dequantize", is_flag=True, help="Read each quantised group as one ordinary weight."
)


def _adapters(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> list[tuple[str, float]] | None:
    adapters = []
    for value in values:
        scaled = re.fullmatch(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", value)
        if scaled and not os.path.exists(value):
            adapters.append((scaled[1], float(scaled[2])))
        else:
            adapters.append((value, 1.0))
    return adapters or None


lora_option = click.option(
    "--lora",
    multiple=True,
    type=PATH,
    metavar="SOURCE[:SCALE]",
    callback=_adapters,
    help="Merge a LoRA adapter. Repeat it for several.",
)
