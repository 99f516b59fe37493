"""loadstone show"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import click

import loadstone
from loadstone._cli.options import PATH, json_option, limit_option, select_option
from loadstone._cli.output import jsonable, print_json, say, table, terminal_width, value_text
from loadstone._cli.values import SHOWN, values_json, values_text
from loadstone._errors import MissingNameError, UsageError
from loadstone._models.checkpoint import model_of
from loadstone._numpy import np
from loadstone._tensors.tensor import dtype_of
from loadstone._text import quoted, suggestion

_NUMBER = r"[+-]?\d{1,30}"
_PART = re.compile(rf"{_NUMBER}|({_NUMBER})?:({_NUMBER})?(?::({_NUMBER})?)?")
_REST = "Give a SLICE for a part, or --json for all."


# Unknown options are let through because a slice may start with a minus sign.
@click.command("show", context_settings={"ignore_unknown_options": True})
@click.argument("source", type=PATH)
@click.argument("name")
@click.argument("index", metavar="[SLICE]", required=False)
@select_option
@json_option
@limit_option
def command(
    source: str,
    name: str,
    index: str | None,
    select: str | None,
    as_json: bool,
    limits: loadstone.Limits,
) -> None:
    """Print a tensor, a plain value, an entry of the metadata, or what lies under a prefix.

    SLICE is written as in NumPy, such as '0, :8' or '..., -1'.
    """
    key = None if index is None else _parse_slice(index)
    with loadstone.open(source, limits=limits) as whole:
        value = _find(whole.subtree(select or ""), name)
        if key is not None:
            value = _sliced(value, key, name)
        if isinstance(value, loadstone.Tensor):
            _show_tensor(name, index, value, as_json)
        elif as_json:
            print_json({"name": name, "value": repr(value) if type(value) is bytes else value})
        else:
            _show_value(value)


def _parse_slice(text: str) -> tuple[Any, ...]:
    inner = "".join(text.split())
    inner = inner[1:-1] if inner.startswith("[") and inner.endswith("]") else inner
    parts: list[Any] = []
    for part in inner.removesuffix(",").split(",") if inner else ():
        if part in ("...", "None"):
            parts.append(... if part == "..." else None)
        elif not (match := _PART.fullmatch(part)):
            raise UsageError(f"{text!r} is not a slice. Write one such as '0, :8' or '..., -1'.")
        elif ":" in part:
            parts.append(slice(*(int(end) if end else None for end in match.groups())))
        else:
            parts.append(int(part))
    return tuple(parts)


def _find(checkpoint: loadstone.Checkpoint, name: str) -> Any:
    places = checkpoint, checkpoint.extras, checkpoint.metadata
    for place in places:
        if name in place:
            return place[name]
    start = f"{name.removesuffix('.')}."
    under = {
        key.removeprefix(start): value
        for place in places
        for key, value in place.items()
        if key.startswith(start)
    }
    if under:  # naming has taken any list apart
        return [*under.values()] if [*under] == [*map(str, range(len(under)))] else under
    hint = suggestion(name, (key for place in places for key in place))
    raise MissingNameError(
        model_of(checkpoint).label,
        f"nothing is called {quoted(name)}.{hint or ' `loadstone ls --all` lists the names.'}",
    )


def _sliced(value: Any, key: tuple[Any, ...], name: str) -> Any:
    try:
        if isinstance(value, loadstone.Tensor | np.ndarray):
            return value[key]
        for part in key:
            if not isinstance(value, list | str | bytes) or not isinstance(part, int | slice):
                raise IndexError("it is not a tensor, a list or text")
            value = value[part]
    except (IndexError, ValueError) as error:
        raise UsageError(f"cannot take that slice of {quoted(name)}: {error}.") from error
    return value


def _show_tensor(name: str, index: str | None, tensor: loadstone.Tensor, as_json: bool) -> None:
    dtype, shape = dtype_of(tensor).name, list(tensor.shape)
    if as_json:
        parts = values_json(tensor)
        head = json.dumps({"name": name, "dtype": dtype, "shape": shape})
        click.echo(f'{head[:-1]}, "values": ', nl=False)
        for part in parts:
            click.echo(part, nl=False)
        click.echo("}")
        return
    text, complete = values_text(tensor, terminal_width() or 100)
    title = name if index is None else f"{name}[{index.strip('[] ')}]"
    say(f"{title}  {dtype} {shape}  {tensor.encoding or ''}".rstrip(), bold=True)
    click.echo(text)
    if not complete:
        say(f"The edges only. {_REST}", dim=True)


def _show_value(value: Any) -> None:
    if isinstance(value, str):
        for line in value.split("\n"):
            say(line)
    elif isinstance(value, bytes):
        say(repr(value))
    elif isinstance(value, Mapping | list) and value:
        items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
        table(((str(key), value_text(item)) for key, item in items[:SHOWN]), "<<", [{"fg": "cyan"}])
        if len(items) > SHOWN:
            say(f"And {len(items) - SHOWN:,} more. {_REST}", dim=True)
    elif isinstance(value, np.ndarray):
        _show_value(jsonable(value))
    else:
        say(value_text(value))
