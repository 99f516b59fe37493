"""Keeping some of a model: what is under a prefix, and what globs match."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from loadstone._errors import MissingNameError
from loadstone._models.model import Model
from loadstone._models.subtrees import subtree
from loadstone._tensors.tensor import bare
from loadstone._text import quoted
from loadstone._trees.plain import FLATTENED, Notes, Simplifier

Globs = str | Iterable[str]


def select(model: Model, prefix: str | None) -> Model:
    """What lies under the prefix, with the prefix removed."""
    if not prefix:
        return model
    part = subtree(model, prefix)
    start, earlier = part.history.prefix, model.history
    kept = {name: start + name for name in [*part.tensors, *part.extras]}
    gone = {*model.tensors, *model.extras} - {prefix, *kept.values()}
    earlier = earlier.dropping(n for n in [*model.tensors, *model.extras] if n in gone)
    steps = {
        name: earlier.operations[old] for name, old in kept.items() if old in earlier.operations
    }
    return replace(part, history=replace(part.history, left_out=earlier.left_out, operations=steps))


def filter_names(model: Model, include: Globs, exclude: Globs) -> Model:
    """The tensors and plain values that match a glob of `include` and none of `exclude`."""
    include, exclude = as_globs(include), as_globs(exclude)
    if not include and not exclude:
        return model
    require_matches(model, include)
    names = [*model.tensors, *model.extras]
    idle = [glob for glob in exclude if not any(map(matcher([glob]), names))]
    model = model.noting("These exclusions matched nothing", idle)
    included, excluded = matcher(include or ["*"]), matcher(exclude)
    kept = {name for name in names if included(name) and not excluded(name)}
    if names and not kept:
        raise MissingNameError(
            model.label, f"the exclusions leave nothing to write. {model.overview()}"
        )
    return keep_only(model, kept)


def keep_only(model: Model, kept: set[str]) -> Model:
    """With the named tensors and plain values, in their nesting if that can keep their names."""
    history = model.history.dropping(n for n in [*model.tensors, *model.extras] if n not in kept)
    tensors = {name: tensor for name, tensor in model.tensors.items() if name in kept}
    notes = Notes()
    tree = _Pruner(notes, keep=kept.__contains__)(model.tree)
    pruned = model.holding(tree, replace(history, notes=(*history.notes, *notes.pairs())))
    if pruned.tensors == tensors:
        return pruned
    flat: dict[str, Any] = {name: bare(tensor) for name, tensor in tensors.items()}
    flat |= {name: value for name, value in model.extras.items() if name in kept}
    return model.holding(flat, history).noting(FLATTENED)


class _Pruner(Simplifier):
    """Leaves values as they are: which can be stored is for the writer to say."""

    def _leaf(self, value: Any, path: str | None) -> Any:
        return value


def as_globs(globs: Globs | None) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs or ())


def matcher(globs: list[str]) -> Callable[[str], bool]:
    """Whether any glob matches a name. A name with brackets in it also matches itself."""
    pattern = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")
    literal = set(globs)
    # A name with no wildcard also stands for all that is under it.
    plain = [glob.rstrip("./") for glob in globs if not re.search(r"[*?[]", glob)]
    starts = tuple(glob + separator for glob in plain for separator in "./")
    return lambda name: name in literal or name.startswith(starts) or bool(pattern.match(name))


def require_matches(model: Model, globs: list[str]) -> None:
    for glob in globs:
        matches = matcher([glob])
        if not any(map(matches, model.tensors)) and not any(map(matches, model.extras)):
            wider = f"*{glob.strip('*')}*"
            would_match = any(map(matcher([wider]), model.tensors))
            hint = f" Did you mean {quoted(wider)}?" if would_match else ""
            raise MissingNameError(
                model.label, f"no name matches {quoted(glob)}.{hint} {model.overview()}"
            )
