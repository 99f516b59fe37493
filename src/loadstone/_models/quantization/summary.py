"""How a model is quantised, for a listing. It never fails: a listing must show what is stored."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from loadstone._engine.boxes import Shape
from loadstone._errors import LoadstoneError
from loadstone._models.components import split
from loadstone._models.model import Model
from loadstone._models.quantization.signs import may_be_quantized


class Weight(NamedTuple):
    scheme: str
    shape: Shape | None
    """None where the group cannot be decoded."""
    codes: str
    """The member that holds the packed values, or else the first."""
    members: list[str]


@dataclass
class Summary:
    weights: dict[str, Weight] = field(default_factory=dict)
    runtime_scales: set[str] = field(default_factory=set)
    problem: str | None = None
    """Why `dequantize` would be refused."""

    def under(self, start: str) -> Summary:
        """The weights whose members all have this start, with it removed."""

        def short(name: str) -> str:
            return name.removeprefix(start)

        weights = {
            short(name): Weight(w.scheme, w.shape, short(w.codes), list(map(short, w.members)))
            for name, w in self.weights.items()
            if all(member.startswith(start) for member in w.members)
        }
        scales = {short(name) for name in self.runtime_scales if name.startswith(start)}
        return Summary(weights, scales, self.problem)


def summarize(model: Model) -> Summary:
    summary = Summary()
    parts = split(model)[1].items() if model.lists_components else ()
    for start, part in [(f"{path}.", part) for path, part in parts] or [("", model)]:
        if may_be_quantized(part.tensors):
            _add(summary, start, part)
    return summary


def _add(summary: Summary, start: str, model: Model) -> None:
    from loadstone._models.quantization.settings import method_of
    from loadstone._models.quantization.table import find_groups
    from loadstone._models.quantization.weights import decode_weights

    described: list[tuple[str, dict[str, str], str, Shape | None]]
    try:
        weights = decode_weights(model, shapes_only=True)
        described = [(*group, str(t.encoding), t.shape) for group, t in weights.decoded]
        summary.runtime_scales.update(start + name for name in weights.runtime_scales)
    except LoadstoneError as error:
        summary.problem = summary.problem or str(error)
        method = method_of(model)
        found = find_groups(model.tensors, method)
        described = [(*group, method or scheme.name, None) for scheme, group in found]
    for name, roles, scheme_name, shape in described:
        members = [start + member for member in roles.values()]
        codes = start + roles["codes"] if "codes" in roles else members[0]
        summary.weights[start + name] = Weight(scheme_name, shape, codes, members)
