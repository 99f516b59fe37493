"""Comparing two checkpoints."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from loadstone._errors import MissingNameError, UsageError, warn
from loadstone._inspecting.diff.renames import find_renames
from loadstone._inspecting.diff.report import DiffReport, TensorDiff
from loadstone._inspecting.diff.tensors import compare_tensors
from loadstone._inspecting.diff.values import same_value
from loadstone._inspecting.sources import open_inspected
from loadstone._models.components import all_tensors
from loadstone._models.model import Model
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted, some
from loadstone._transforms.select import Globs, as_globs, matcher
from loadstone._transforms.state_dicts import as_state_dicts

if TYPE_CHECKING:
    from loadstone._transforms.recipes.recipe import RecipeLike

Tensors = Mapping[str, Tensor]


def diff(
    a: Any,
    b: Any,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    recipe: RecipeLike = None,
    include: Globs = (),
    exclude: Globs = (),
    dequantize: bool = False,
    values: bool = True,
    progress: bool = False,
) -> DiffReport:
    """Compare two checkpoints of any formats, in fixed memory.

    Values match if `abs(a - b) <= atol + rtol * abs(b)`, or if both are NaN. With no tolerance the
    dtypes must match too. A GGUF file and a transformers model are compared under the latter's
    names.

    Args:
        a: Anything that `open` takes, or a live model or state as `save` takes it.
        b: The same.
        rtol: The error allowed, relative to `b`.
        atol: The error allowed besides.
        recipe: Applied to `a` first. It maps tensors only, so plain values are not compared.
        include: Compare only the names that match one of these globs, or lie under one.
        exclude: Leave out the names that do.
        dequantize: Read each quantised group as the one weight that it stands for.
        values: Whether plain values, such as an epoch, are compared too.
        progress: Show a progress bar on a terminal.

    Returns:
        What differs, for each tensor and rolled up by layer and by kind.

    Raises:
        MismatchError: A glob of `include` matches nothing, or the recipe does not fit.
        DamagedError: A checksum does not hold.

    Example:
        >>> loadstone.diff("base/", "tuned/").by_kind["mlp.up_proj.weight"].rel_l2
        0.0132
    """
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not 0 <= tolerance < math.inf:
            raise UsageError(f"{name} is zero or a positive number such as 1e-5, not {tolerance}.")
    with contextlib.ExitStack() as stack:
        models = [
            stack.enter_context(contextlib.closing(open_inspected(s, dequantize))) for s in (a, b)
        ]
        first, second = _tensors(models[0], models[1], recipe)
        ours, theirs = _values(*models) if values and recipe is None else ({}, {})
        if is_kept := _filter(as_globs(include), as_globs(exclude), [first, second, ours, theirs]):
            first, second, ours, theirs = (
                {name: item for name, item in side.items() if is_kept(name)}
                for side in (first, second, ours, theirs)
            )
        found = compare_tensors(_paired(first, second), float(rtol), float(atol), progress)
        only_a, only_b = _absent(first, second), _absent(second, first)
        renamed = find_renames(only_a, only_b)
    changed = {
        name: (value, theirs[name])
        for name, value in ours.items()
        if name in theirs and not same_value(value, theirs[name], rtol, atol)
    }
    values_a, values_b = _absent(ours, theirs), _absent(theirs, ours)
    differs = only_a or only_b or changed or values_a or values_b
    return DiffReport(
        equal=not differs and all(entry.equal for entry in found.values()),
        a=models[0].label,
        b=models[1].label,
        only_a=tuple(only_a),
        only_b=tuple(only_b),
        renamed=renamed,
        tensors={name: found[name] for name in sorted(found, key=lambda name: _rank(found[name]))},
        values=changed,
        values_only_a=values_a,
        values_only_b=values_b,
    )


def _tensors(a: Model, b: Model, recipe: RecipeLike) -> tuple[Tensors, Tensors]:
    if recipe is not None:
        from loadstone._transforms.recipes.recipe import apply_recipes

        return apply_recipes(recipe, a.tensors), b.tensors
    if "gguf" in (a.layout, b.layout):
        from loadstone._transforms.gguf.pairing import pair_with_gguf

        return pair_with_gguf(a, b)
    if a.components and b.components:
        return all_tensors(a), all_tensors(b)
    return a.tensors, b.tensors


def _values(a: Model, b: Model) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """A pickled module's own attributes count only beside those of another."""
    plain_a, plain_b = as_state_dicts(a), as_state_dicts(b)
    if plain_a is not a and plain_b is not b:
        return a.extras, b.extras
    return plain_a.extras, plain_b.extras


def _filter(
    include: list[str], exclude: list[str], sides: list[Mapping[str, Any]]
) -> Callable[[str], bool] | None:
    if not include and not exclude:
        return None
    names = [name for side in sides for name in side]
    for glob in include:
        if not any(map(matcher([glob]), names)):
            raise MissingNameError(f"no name on either side matches {quoted(glob)}. Try *{glob}*.")
    if idle := [glob for glob in exclude if not any(map(matcher([glob]), names))]:
        warn(f"These exclusions matched nothing: {some(idle)}.")
    included, excluded = matcher(include or ["*"]), matcher(exclude)
    if not any(included(name) and not excluded(name) for name in names):
        raise MissingNameError("the exclusions leave nothing to compare. Exclude less.")
    return lambda name: included(name) and not excluded(name)


def _paired(first: Tensors, second: Tensors) -> dict[str, tuple[Tensor, Tensor]]:
    return {name: (tensor, second[name]) for name, tensor in first.items() if name in second}


def _absent(side: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    return {name: item for name, item in side.items() if name not in other}


def _rank(entry: TensorDiff) -> tuple[bool, bool, float]:
    return entry.equal, entry.max_abs is not None, -(entry.max_abs or 0.0)
