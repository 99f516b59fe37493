"""The public Recipe, and chains of them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TypeAlias

from loadstone._errors import LoadstoneError, UsageError
from loadstone._limits import DEFAULT_LIMITS
from loadstone._tensors.tensor import Tensor, bare
from loadstone._text import quoted
from loadstone._transforms.recipes import files
from loadstone._transforms.recipes.mapping import Traced, run
from loadstone._transforms.recipes.rule import Rule
from loadstone._trees.collect import collect
from loadstone._trees.naming import name_tensors


class Recipe:
    """A checked table of rules from source names to target names.

    Each name goes to the first rule that matches it. Called on a mapping of tensors, a recipe
    returns another, and reads nothing. `convert` adds `metadata` to that of the file it writes.
    """

    def __init__(self, rules: Iterable[Rule], *, metadata: Mapping[str, str] | None = None) -> None:
        self._rules = tuple(rules)
        self._metadata = dict(metadata or {})
        self._label: str | None = None
        for rule in self._rules:
            if not isinstance(rule, Rule):
                raise TypeError(f"a recipe is made of Rule objects, not {type(rule).__name__}")
        if not all(isinstance(part, str) for pair in self._metadata.items() for part in pair):
            raise UsageError("a recipe's metadata maps text to text. Put its values in quotes.")
        _require_reachable(self._rules)

    @classmethod
    def load(cls, name_or_path: str | os.PathLike[str]) -> Recipe:
        """A built-in recipe, or one from a TOML file."""
        label = os.fsdecode(name_or_path)
        text = files.read(name_or_path)
        try:
            rules, metadata = files.parse(text)
            recipe = cls(rules, metadata=metadata)
        except LoadstoneError as error:
            raise UsageError(label, str(error)) from None
        recipe._label = label
        return recipe

    @property
    def rules(self) -> tuple[Rule, ...]:
        return self._rules

    @property
    def metadata(self) -> Mapping[str, str]:
        return MappingProxyType(self._metadata)

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Raises one MismatchError that lists every name that does not fit."""
        return apply_recipes(self, tensors)

    def __repr__(self) -> str:
        return f"Recipe.load({self._label!r})" if self._label else f"Recipe({list(self._rules)})"


OneRecipe: TypeAlias = Recipe | str | os.PathLike[str]
RecipeLike: TypeAlias = OneRecipe | Iterable[OneRecipe] | None


def _require_reachable(rules: Sequence[Rule]) -> None:
    """A rule behind a wider one would never run, and its transpose would be silently missing."""
    literal: dict[str, int] = {}  # looked up, because a generated table can have thousands
    wide: list[tuple[int, Rule]] = []
    for number, rule in enumerate(rules, 1):
        for pattern in rule._sources:
            names = list(pattern.examples())
            takers = [
                literal.get(name) or next((n for n, other in wide if other._match(name)), None)
                for name in names
            ]
            if all(takers) and not (rule.drop and rules[(takers[0] or 1) - 1].drop):
                raise UsageError(
                    f"rule {number} can never get {quoted(pattern.text)}, because rule "
                    f"{takers[0]} takes it first. Put the narrower rule first; to give one "
                    "tensor several names, use tie."
                )
        if any(pattern.names for pattern in rule._sources):
            wide.append((number, rule))
        else:
            literal |= {pattern.spell({}): number for pattern in rule._sources}


def as_recipes(recipe: RecipeLike) -> list[Recipe]:
    """What `recipe=` takes, as a chain."""
    if recipe is None:
        return []
    several = isinstance(recipe, Iterable) and not isinstance(recipe, str | bytes | Mapping)
    chain = []
    for item in recipe if several else [recipe]:  # type: ignore[union-attr]
        if not isinstance(item, Recipe | str | os.PathLike):
            raise TypeError(
                f"a recipe is a Recipe, a built-in's name or a path, not {type(item).__name__}"
            )
        chain.append(item if isinstance(item, Recipe) else Recipe.load(item))
    return chain


def trace(recipes: Sequence[Recipe], tensors: Mapping[str, Tensor]) -> dict[str, Traced]:
    """Run a chain, keeping where each tensor came from."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"a recipe takes a mapping of tensors, not {type(tensors).__name__}")
    if not all(type(name) is str and type(value) is Tensor for name, value in tensors.items()):
        tensors = name_tensors(collect(tensors), DEFAULT_LIMITS)
    traced = {name: Traced(bare(tensor), (name,)) for name, tensor in tensors.items()}
    for recipe in recipes:
        traced = run(recipe.rules, traced, recipe._label)
    return traced


def apply_recipes(recipe: RecipeLike, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors after a recipe or a chain of them; as they are after none."""
    return {name: made.tensor for name, made in trace(as_recipes(recipe), tensors).items()}
