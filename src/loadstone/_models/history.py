"""What the transforms have done to a model, for the report of a conversion."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

Names = tuple[str, ...]


@dataclass(frozen=True)
class History:
    left_out: Names = ()
    """The source's names, of tensors and of plain values, that are gone."""
    prefix: str = ""
    """What selecting took off the start of every name. Reports give names without it."""
    sources: Mapping[str, Names] = field(default_factory=dict)
    """From a name to the original ones that it was made from, where they differ."""
    operations: Mapping[str, Names] = field(default_factory=dict)
    """From a name to what was done to its tensor, in order."""
    notes: tuple[tuple[str, str | None], ...] = ()
    """Other changes, each with the name that it concerns, if there is one."""

    def sources_of(self, name: str) -> Names:
        return self.sources.get(name, (name,))

    def dropping(self, names: Iterable[str]) -> History:
        dropped = dict.fromkeys(names)
        gone = [self.prefix + source for name in dropped for source in self.sources_of(name)]
        return replace(
            self,
            left_out=tuple(dict.fromkeys([*self.left_out, *gone])),
            sources={name: olds for name, olds in self.sources.items() if name not in dropped},
            operations={
                name: done for name, done in self.operations.items() if name not in dropped
            },
        )

    def deriving(
        self, sources: Mapping[str, Names], operations: Mapping[str, Names] | None = None
    ) -> History:
        """After new tensors were made. `sources` maps each one's name to those that it replaces."""
        used = {old for olds in sources.values() for old in olds}
        all_sources = {name: olds for name, olds in self.sources.items() if name not in used}
        steps = {name: done for name, done in self.operations.items() if name not in used}
        for name, olds in sources.items():
            originals = tuple(first for old in olds for first in self.sources_of(old))
            if originals != (name,):
                all_sources[name] = originals
            earlier = tuple(step for old in olds for step in self.operations.get(old, ()))
            if done := earlier + (operations or {}).get(name, ()):
                steps[name] = done
        return replace(self, sources=all_sources, operations=steps)
