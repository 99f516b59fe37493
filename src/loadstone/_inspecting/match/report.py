"""What `match` found."""

from __future__ import annotations

from dataclasses import dataclass

from loadstone._reports import Report
from loadstone._text import counted, printable
from loadstone._transforms.recipes import files
from loadstone._transforms.recipes.recipe import Recipe


@dataclass(frozen=True, kw_only=True, repr=False)
class MatchReport(Report):
    """What `match` found.

    Attributes:
        recipe: The port. It drops whatever it does not take.
        sources: For each name of the reference that the recipe makes, the names that it is made of.
        missing: The tensors of the reference that the recipe does not make.
        unused: The weights of the source that it does not take.
        dropped: What else it leaves out: optimizer state, a graph's constants, a tie's other names.
        ambiguous: For each name of the reference whose source or layout is a guess, why.

    Example:
        >>> loadstone.match("bert_model.ckpt", "bert/").ambiguous
        {}
    """

    recipe: Recipe
    sources: dict[str, tuple[str, ...]]
    missing: tuple[str, ...]
    unused: tuple[str, ...]
    dropped: tuple[str, ...]
    ambiguous: dict[str, str]

    @property
    def unmatched(self) -> tuple[str, ...]:
        """The names that found no partner: those in `missing`, then those in `unused`."""
        return self.missing + self.unused

    def toml(self) -> str:
        """The recipe as a file.

        Returns:
            Its text, which starts with comments on what is unmatched or ambiguous.
        """
        remarks = [f"Not made: {name}" for name in self.missing]
        remarks += [f"Not used, and dropped: {name}" for name in self.unused]
        remarks += [f"Check {name}: {reason}." for name, reason in self.ambiguous.items()]
        comments = "".join(f"# {printable(remark)}\n" for remark in remarks)
        return "\n".join(filter(None, [comments, files.render(self.recipe.rules)]))

    def __repr__(self) -> str:
        found = (
            f"{counted(len(self.sources), 'tensor')} by {counted(len(self.recipe.rules), 'rule')}"
        )
        left = f"{len(self.unmatched):,} unmatched, {len(self.ambiguous):,} ambiguous"
        return f"<MatchReport: {found}, {left}>"
