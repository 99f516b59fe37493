"""The transforms that options ask for, in their order.

The larger ones are imported when they are asked for, so that other work starts quickly.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from loadstone._dtypes import DType
from loadstone._filesets.hub_names import TRANSFORMERS
from loadstone._models.components import each_component
from loadstone._models.model import Model
from loadstone._models.opening import SourceLike
from loadstone._transforms.cast import cast, keep_groups_whole
from loadstone._transforms.rename import Renames, rename
from loadstone._transforms.select import Globs, filter_names, select
from loadstone._transforms.state_dicts import as_state_dicts

if TYPE_CHECKING:
    from loadstone._transforms.recipes.recipe import RecipeLike

Adapter = SourceLike | tuple[SourceLike, float]
Adapters = Adapter | Sequence[Adapter] | None


def effective_weights(model: Model, *, dequantize: bool, lora: Adapters) -> Model:
    """The weights that the model computes with. Closing the result closes the adapters too."""
    if dequantize:
        from loadstone._transforms.dequantize import dequantize as dequantized

        model = each_component(model, dequantized)
    if lora is not None:
        from loadstone._transforms.lora import merge_adapters

        model = merge_adapters(model, lora)
        if model.loader is TRANSFORMERS:
            model = replace(model, assets=model.assets.without_adapter())
    return model


@dataclass(frozen=True, kw_only=True)
class Steps:
    """The options of `convert` that change the model."""

    select: str | None = None
    layout: str | None = None
    include: Globs = ()
    exclude: Globs = ()
    rename: Renames = ()
    recipe: RecipeLike = None
    dtype: DType | None = None

    def __call__(self, model: Model) -> Model:
        source = model
        model = as_state_dicts(select(model, self.select), keep_others=True)
        if self.layout is not None:
            from loadstone._transforms.layouts import to_layout

            model = to_layout(model, self.layout)
        model = filter_names(model, self.include, self.exclude)
        model = rename(model, self.rename)
        if self.recipe is not None:
            from loadstone._transforms.recipes.porting import port
            from loadstone._transforms.recipes.recipe import as_recipes

            if recipes := as_recipes(self.recipe):
                model = port(model, recipes)
        spared = keep_groups_whole(source, model)
        if self.dtype is None or model.lists_components:
            return cast(model, self.dtype, spared)
        return each_component(model, lambda part: cast(part, self.dtype, spared))
