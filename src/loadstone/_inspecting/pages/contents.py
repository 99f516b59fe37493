"""What a page shows of each kind of report, as plain data for its script."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from loadstone._inspecting.diff.report import DiffReport
from loadstone._inspecting.history.report import HistoryReport, TensorHistory
from loadstone._inspecting.layers import natural_order, place_of
from loadstone._inspecting.stats.report import StatsReport
from loadstone._text import printable, shortened
from loadstone._trees.opaque import brief

AnyReport = DiffReport | StatsReport | HistoryReport

_LONGEST_TEXT = 300
_MOST_POINTS = 60  # of a curve in the table


def contents_of(report: AnyReport) -> dict[str, Any]:
    """A column is a heading and a kind. Those of the kind "heat" can be drawn as a heat map."""
    if isinstance(report, DiffReport):
        contents = _diff(report)
    else:
        contents = _stats(report) if isinstance(report, StatsReport) else _history(report)
    places = [place_of(row[0]) for row in contents["rows"]]
    layers = sorted({place.layer for place in places if place.layer}, key=natural_order)
    kinds = sorted({place.kind for place in places if place.layer}, key=natural_order)
    numbers = [{name: number for number, name in enumerate(names)} for names in (layers, kinds)]
    cells = [(numbers[0][layer], numbers[1][kind]) if layer else None for layer, kind in places]
    return {
        key: _plain(value)
        for key, value in {**contents, "layers": layers, "kinds": kinds, "cells": cells}.items()
    }


def _plain(value: Any) -> Any:
    """JSON has no NaN, and a page no use for more than five digits."""
    if isinstance(value, float):
        if math.isfinite(value):
            return float(f"{value:.5g}")
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, str):
        return shortened(printable(value), _LONGEST_TEXT)
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _diff(report: DiffReport) -> dict[str, Any]:
    rows: list[list[Any]] = []
    for name, entry in report.tensors.items():
        status = "frozen" if entry.max_abs == 0 else "close" if entry.equal else "changed"
        if entry.shape_a != entry.shape_b:
            status = f"now {list(entry.shape_b)}"
        figures = entry.rel_l2, entry.max_abs, entry.cosine
        rows.append([name, entry.unreadable or status, str(list(entry.shape_a)), *figures])
    for name in report.only_a:
        status = f"renamed to {report.renamed[name]}" if name in report.renamed else "only in A"
        rows.append([name, status, "", None, None, None])
    new_names = set(report.renamed.values())
    rows += [[n, "only in B", "", None, None, None] for n in report.only_b if n not in new_names]
    values = [f"{name}: {brief(a)} → {brief(b)}" for name, (a, b) in report.values.items()]
    values += [f"{name}: only in A" for name in report.values_only_a]
    values += [f"{name}: only in B" for name in report.values_only_b]
    return {
        "command": "diff",
        "figures": [
            ("Relative L2 change", report.total.rel_l2),
            ("Tensors changed", report.total.changed),
            ("Frozen", len(report.frozen)),
            ("On one side only", len(report.only_a) + len(report.only_b)),
        ],
        "notes": [("Plain values that differ", values)],
        "columns": [
            *(("Tensor", "text"), ("Status", "text"), ("Shape", "text")),
            *(("Relative L2", "heat"), ("Max abs", "heat"), ("Cosine", "precise")),
        ],
        "rows": rows,
        "curves": [],
    }


def _stats(report: StatsReport) -> dict[str, Any]:
    rows = [
        [
            *(name, f"{entry.dtype} {list(entry.shape)}", entry.std, entry.norm),
            *(entry.mean, entry.min, entry.max),
            *(
                entry.zeros and entry.zeros / math.prod(entry.shape),
                (entry.nan or 0) + (entry.inf or 0),
            ),
            entry.histogram,
        ]
        for name, entry in report.tensors.items()
    ]
    unread = [f"{name}: {e.unreadable}" for name, e in report.tensors.items() if e.unreadable]
    return {
        "command": "stats",
        "figures": [
            ("Tensors", len(rows)),
            ("Values", sum(math.prod(entry.shape) for entry in report.tensors.values())),
            ("NaN", report.nan),
            ("Infinite", report.inf),
        ],
        "notes": [("Not finite", report.nonfinite), ("Not read", unread)],
        "columns": [
            *(("Tensor", "text"), ("Type", "text"), ("Std", "heat"), ("Norm", "heat")),
            *(("Mean", "number"), ("Min", "number"), ("Max", "number")),
            *(("Share of zeros", "heat"), ("Not finite", "heat"), ("Histogram", "bars")),
        ],
        "rows": rows,
        "curves": [],
    }


def _history(report: HistoryReport) -> dict[str, Any]:
    bad, steps = report.first_nonfinite, report.steps
    went_bad = {name: step.step for step in reversed(steps) for name in step.nonfinite}
    rows = []
    for name, own in report.tensors.items():
        shares = _relative_updates(own)
        last = _last(own.norms)
        curves = _thinned(own.norms), _thinned(shares)
        rows.append(
            [
                name,
                _last(shares),
                max(filter(None, shares), default=0),
                last,
                went_bad.get(name),
                *curves,
            ]
        )
    numbers = [step.step for step in steps]
    return {
        "command": "history",
        "figures": [
            ("Steps", len(steps)),
            ("Tensors", len(rows)),
            ("Last norm", _last(step.norm for step in steps)),
            ("First step not finite", bad.step if bad else "none"),
        ],
        "notes": [
            ("Not finite at that step", bad.nonfinite if bad else ()),
            ("Not read", [f"Step {s.step}: {s.unreadable}" for s in steps if s.unreadable]),
        ],
        "columns": [
            *(("Tensor", "text"), ("Last relative update", "heat"), ("Largest", "heat")),
            *(("Norm", "heat"), ("Bad from", "number"), ("Norms", "line"), ("Updates", "line")),
        ],
        "rows": rows,
        "curves": [
            ("Norm of the weights", numbers, [step.norm for step in steps], bad and bad.step),
            ("Relative update", numbers, [s.relative_update for s in steps], bad and bad.step),
        ],
    }


def _relative_updates(own: TensorHistory) -> list[float | None]:
    before = (None, *own.norms)
    return [u / norm if u and norm else u for u, norm in zip(own.updates, before, strict=False)]


def _last(values: Iterable[float | None]) -> float | None:
    return next((value for value in reversed(list(values)) if value is not None), None)


def _thinned(values: Any) -> Any:
    return values[:: -max(1, len(values) // _MOST_POINTS)][::-1]
