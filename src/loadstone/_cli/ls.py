"""loadstone ls"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import Any

import click

import loadstone
from loadstone._cli.options import PATH, dequantize_option, json_option, limit_option, select_option
from loadstone._cli.outline import outline
from loadstone._cli.output import (
    can_draw,
    print_json,
    say,
    say_wrapped,
    table,
    terminal_width,
    value_text,
)
from loadstone._collector import no_collections
from loadstone._models.checkpoint import model_of
from loadstone._models.quantization.summary import Summary, summarize
from loadstone._tensors.tensor import dtype_of, node_of
from loadstone._text import counted, human_bytes

_SHOWN = 12


@click.command("ls")
@click.argument("source", type=PATH)
@click.option("--all", "-a", "everything", is_flag=True, help="Fold nothing and leave nothing out.")
@select_option
@dequantize_option
@json_option
@limit_option
def command(
    source: str,
    everything: bool,
    select: str | None,
    dequantize: bool,
    as_json: bool,
    limits: loadstone.Limits,
) -> None:
    """List the tensors and other values in a checkpoint."""
    with loadstone.open(source, limits=limits) as stored, no_collections():
        summary = summarize(model_of(stored))
        whole = loadstone.open(stored, dequantize=True) if dequantize else stored
        checkpoint = whole.subtree(select or "")
        if select:
            summary = summary.under(model_of(checkpoint).history.prefix)
        if as_json:
            print_json(_listing(checkpoint) | _quantization(checkpoint, summary))
        else:
            _show(checkpoint, summary, everything)


def _parameters(checkpoint: loadstone.Checkpoint, summary: Summary) -> int | None:
    """The values that the model would have with each quantised group as one weight."""
    if summary.problem:
        return None
    left_out = {name for _, *aliases in checkpoint.tied for name in aliases}
    weights = [weight for weight in summary.weights.values() if weight.codes not in left_out]
    left_out |= summary.runtime_scales | summary.weights.keys()
    left_out.update(name for weight in summary.weights.values() for name in weight.members)
    plain = sum(prod(tensor.shape) for name, tensor in checkpoint.items() if name not in left_out)
    return plain + sum(prod(weight.shape or ()) for weight in weights)


def _quantization(checkpoint: loadstone.Checkpoint, summary: Summary) -> dict[str, Any]:
    if not summary.weights and not summary.problem:
        return {}
    weights = {
        name: {"scheme": weight.scheme, "shape": weight.shape, "members": weight.members}
        for name, weight in summary.weights.items()
    }
    return {
        "quantization": {
            "schemes": Counter(weight.scheme for weight in summary.weights.values()),
            "parameters": _parameters(checkpoint, summary),
            "problem": summary.problem,
            "weights": weights,
        }
    }


def _listing(checkpoint: loadstone.Checkpoint) -> dict[str, Any]:
    return {
        "format": checkpoint.format,
        "tensors": {
            name: {"dtype": dtype_of(tensor).name, "shape": tensor.shape}
            for name, tensor in checkpoint.items()
        },
        "encodings": {name: t.encoding for name, t in checkpoint.items() if t.encoding},
        "tied": checkpoint.tied,
        "metadata": checkpoint.metadata,
        "extras": checkpoint.extras,
    }


def _show(checkpoint: loadstone.Checkpoint, summary: Summary, everything: bool) -> None:
    tied = checkpoint.tied
    aliases = {alias: first for first, *others in tied for alias in others}
    lines = "├└│" if can_draw() else "|`|"
    say(f"{model_of(checkpoint).label}  ({checkpoint.format})", bold=True)
    remarks = {
        weight.codes: f"{weight.scheme} {list(weight.shape)}" if weight.shape else weight.scheme
        for weight in summary.weights.values()
        if weight.codes in checkpoint and not checkpoint[weight.codes].encoding
    }
    rows = outline(checkpoint, aliases, remarks, fold=not everything, lines=lines)
    table(rows, "<<<><", [{}, {"fg": "cyan"}, {}, {"fg": "green"}, {"fg": "yellow"}])
    if tied:
        say()
        say("Tied", bold=True)
        for names in tied if everything else tied[:_SHOWN]:
            say_wrapped(" = ".join(names))
        _say_rest(len(tied), everything)
    _show_values("Metadata", checkpoint.metadata, everything)
    _show_values("Extras", checkpoint.extras, everything)
    nodes = (node_of(tensor) for name, tensor in checkpoint.items() if name not in aliases)
    stored = Counter((node.dtype, node.shape) for node in nodes)
    sizes: Counter[str] = Counter()
    for (dtype, shape), count in stored.items():
        sizes[dtype.name] += count * prod(shape) * dtype.itemsize
    totals = [
        counted(len(checkpoint), "tensor") + (f" ({len(aliases):,} tied)" if aliases else ""),
        counted(sum(count * prod(shape) for (_, shape), count in stored.items()), "value"),
        human_bytes(sizes.total()),
    ]
    kinds = ", ".join(f"{name} {human_bytes(size)}" for name, size in sizes.most_common())
    say()
    say_wrapped(", ".join(totals) + (f" ({kinds})" if len(sizes) > 1 else ""), indent="")
    _show_quantization(checkpoint, summary)


def _show_quantization(checkpoint: loadstone.Checkpoint, summary: Summary) -> None:
    counts = Counter(weight.scheme for weight in summary.weights.values())
    if counts:
        schemes = ", ".join(f"{name} ({counted(n, 'weight')})" for name, n in counts.most_common())
        count = _parameters(checkpoint, summary)
        parameters = "" if count is None else f"; {counted(count, 'parameter')} in all"
        say_wrapped(f"Quantised: {schemes}{parameters}", indent="")
    if summary.problem:
        say_wrapped(f"The true shapes are not known. {summary.problem}", indent="")


def _show_values(title: str, values: Mapping[str, Any], everything: bool) -> None:
    if not values:
        return
    names = list(values)
    if not everything and len(names) > _SHOWN:  # the least nested say the most
        chosen = set(sorted(names, key=lambda name: name.count("."))[:_SHOWN])
        names = [name for name in names if name in chosen]
    room = (terminal_width() or 400) // 2
    texts = [value_text(values[name]) for name in names]
    texts = [text if len(text) <= room else f"{text[: room - 3]}..." for text in texts]
    say()
    say(title, bold=True)
    table(((f"  {name}", text) for name, text in zip(names, texts, strict=True)), "<<")
    _say_rest(len(values), everything)


def _say_rest(count: int, everything: bool) -> None:
    if count > _SHOWN and not everything:
        say(f"  and {count - _SHOWN:,} more (--all shows them)", dim=True)
