"""What a merge method is given, and what it is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from loadstone._dtypes import DType
from loadstone._engine.node import Node
from loadstone._transforms.merging.parameters import Parameter, Value


class Term(NamedTuple):
    node: Node
    values: Mapping[str, Value]
    """Of the parameters that each model has for itself."""


class Operands(NamedTuple):
    """One floating tensor, as each model has it. All have one shape."""

    base: Node | None
    terms: list[Term]
    values: Mapping[str, Value]
    dtype: DType
    """Of the result."""
    seed: str
    """The merge's seed with the tensor's name."""


class Method(NamedTuple):
    name: str
    merge: Callable[[Operands], Node]
    """Raises ValueError if the parameters' values make no sense together."""
    parameters: Mapping[str, Parameter]
    needs_base: bool = False
    sets_base_apart: bool = True
    """If not, a base is one of the terms like any other."""
    least: int = 1
    most: int | None = None
    """The number of terms."""

    def refuses(self, bases: int, others: int) -> str | None:
        """What it needs that so many sources do not give."""
        if self.needs_base and not bases:
            return "needs a 'base_model', which must be among the sources of each slice"
        if self.sets_base_apart and bases > 1:
            return "takes the base model once, and here it is listed again"
        count = others if self.sets_base_apart else bases + others
        if self.least <= count <= (self.most or count):
            return None
        wanted = f"exactly {self.most}" if self.most else f"at least {self.least}"
        besides = " besides the base" if self.sets_base_apart and bases else ""
        return f"takes {wanted} model{'s' * (self.least > 1)}{besides}, and has {count}"
