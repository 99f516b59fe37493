"""What matching finds: which tensors of the source make which of the reference."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import gcd
from typing import Any

from loadstone._inspecting.match.arrangements import Arrangement
from loadstone._tensors.tensor import Tensor
from loadstone._transforms.recipes.rule import Rule


@dataclass
class Pair:
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    arrangement: Arrangement
    """From the joined sources to what is then split."""
    axis: int = 0
    """Along which several sources are joined, or several targets split off."""
    by_value: bool = True
    doubt: str | None = None
    others: list[Arrangement] = field(default_factory=list)
    """Those that fit the samples as well."""
    ties: list[str] = field(default_factory=list)
    dtype: str | None = None

    def keys(self, reference: Mapping[str, Tensor]) -> dict[str, Any]:
        """The operations of its rule."""
        keys: dict[str, Any] = {"concatenate": self.axis} if self.sources[1:] else {}
        keys |= self.arrangement.keys()
        if self.targets[1:]:
            keys["split"] = self.axis
            sizes = [reference[name].shape[self.axis] for name in self.targets]
            if len(set(sizes)) > 1:
                keys["ratio"] = tuple(size // gcd(*sizes) for size in sizes)
        return keys | ({"dtype": self.dtype} if self.dtype else {})

    def made(self, source: Mapping[str, Tensor], reference: Mapping[str, Tensor]) -> list[Tensor]:
        """A lazy tensor for each target."""
        rule = Rule(["a"] * len(self.sources), ["b"] * len(self.targets), **self.keys(reference))
        return [
            made for made, _ in rule._make([source[name] for name in self.sources], spared=True)
        ]
