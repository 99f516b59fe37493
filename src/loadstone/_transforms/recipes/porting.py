"""Recipes as a transform."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from loadstone._errors import MismatchError
from loadstone._models.model import Model
from loadstone._transforms.recipes.recipe import Recipe, trace


def port(model: Model, recipes: Sequence[Recipe]) -> Model:
    """A recipe maps tensors, so the plain values stay behind."""
    made = trace(recipes, model.tensors, model)
    if not made:
        raise MismatchError(model.label, f"the recipe leaves nothing to write. {model.overview()}")
    ported = model.deriving(
        {name: traced.tensor for name, traced in made.items()},
        {name: traced.sources for name, traced in made.items()},
        {name: traced.steps for name, traced in made.items()},
    )
    metadata = dict(model.metadata)
    for recipe in recipes:
        metadata |= recipe.metadata
    return replace(ported, metadata=metadata)
