"""The public Recipe, and chains of them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TypeAlias

from loadstone._errors import LoadstoneError, UsageError
from loadstone._limits import DEFAULT_LIMITS
from loadstone._models.model import Model
from loadstone._tensors.tensor import Tensor, bare
from loadstone._text import quoted
from loadstone._transforms.cast import never_cast
from loadstone._transforms.recipes import files
from loadstone._transforms.recipes.lookup import RuleLookup
from loadstone._transforms.recipes.mapping import Traced, run
from loadstone._transforms.recipes.rule import Rule
from loadstone._trees.collect import collect
from loadstone._trees.naming import name_tensors


class Recipe:
    """A checked table of rules from source names to target names.

    Each name goes to the first rule that matches it. Called on a mapping of tensors, a recipe
    returns another, and reads nothing. `convert` adds `metadata` to that of the file it writes.

    Args:
        rules: The rules, in the order in which they are tried.
        metadata: Text for the metadata of the file that is written.

    Raises:
        UsageError: A rule can never match, because an earlier one takes all its names.

    Example:
        >>> recipe = loadstone.Recipe([loadstone.Rule("module.*", "*")])
        >>> loadstone.convert("last.ckpt", "model.safetensors", recipe=recipe)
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
        """Read a built-in recipe, or one from a TOML file.

        Args:
            name_or_path: A built-in's name, or the path of a file.

        Returns:
            The recipe, checked.

        Raises:
            MissingFileError: There is no such built-in recipe or file.
            UsageError: The file is not a valid recipe.

        Example:
            >>> loadstone.Recipe.load("bert-google-tf1")
        """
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
        """The rules, in order."""
        return self._rules

    @property
    def metadata(self) -> Mapping[str, str]:
        """What `convert` adds to the metadata of the file that it writes."""
        return MappingProxyType(self._metadata)

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Apply the rules, lazily.

        Args:
            tensors: A `Checkpoint`, or any mapping of tensors or arrays.

        Returns:
            The target tensors by name, in the order of their sources.

        Raises:
            MismatchError: Some names do not fit. The one error lists them all.

        Example:
            >>> ported = recipe(loadstone.open("bert_model.ckpt"))
        """
        return apply_recipes(self, tensors)

    def __repr__(self) -> str:
        return f"Recipe.load({self._label!r})" if self._label else f"Recipe({list(self._rules)})"


OneRecipe: TypeAlias = Recipe | str | os.PathLike[str]
RecipeLike: TypeAlias = OneRecipe | Iterable[OneRecipe] | None


def _require_reachable(rules: Sequence[Rule]) -> None:
    """A rule behind a wider one would never run, and its transpose would be silently missing."""
    lookup = RuleLookup(rules)
    for number, rule in enumerate(rules, 1):
        for pattern in rule._sources:
            takers = (lookup.first(name, before=number) for name in pattern.examples())
            taker = next(takers)
            if taker and all(takers) and not (rule.drop and rules[taker.number - 1].drop):
                raise UsageError(
                    f"rule {number} can never get {quoted(pattern.text)}, because rule "
                    f"{taker.number} takes it first. Put the narrower rule first; to give one "
                    "tensor several names, use tie."
                )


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


def trace(
    recipes: Sequence[Recipe], tensors: Mapping[str, Tensor], model: Model | None = None
) -> dict[str, Traced]:
    """Run a chain, keeping where each tensor came from. `model` is what they belong to."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"a recipe takes a mapping of tensors, not {type(tensors).__name__}")
    if not all(type(name) is str and type(value) is Tensor for name, value in tensors.items()):
        tensors = name_tensors(collect(tensors), DEFAULT_LIMITS)
    traced = {name: Traced(bare(tensor), (name,)) for name, tensor in tensors.items()}
    casts = any(rule.dtype is not None for recipe in recipes for rule in recipe.rules)
    spared = never_cast(model or tensors) if casts else ()
    for recipe in recipes:
        traced = run(recipe.rules, traced, recipe._label, spared)
    return traced


def apply_recipes(recipe: RecipeLike, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors after a recipe or a chain of them; as they are after none."""
    return {name: made.tensor for name, made in trace(as_recipes(recipe), tensors).items()}
