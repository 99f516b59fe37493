"""Settling what a writer gets: a plain tree, its names, its ties, and nothing it would refuse."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from loadstone._dtypes import FLOAT32
from loadstone._engine.sweep import require_readable
from loadstone._errors import MismatchError, UsageError
from loadstone._formats import entry
from loadstone._formats.writing import Document, Writer, is_flat
from loadstone._models.model import Model
from loadstone._models.ties import stored_name
from loadstone._tensors.casts import is_wide_float
from loadstone._tensors.tensor import Tensor, attributes_of, bare, dtype_of, node_of
from loadstone._text import some
from loadstone._trees.naming import name_tensors
from loadstone._trees.plain import FLATTENED, Notes, Simplifier, is_versions
from loadstone._trees.rebuild import rebuild
from loadstone._trees.ties import tied_names


def make_document(
    model: Model,
    writer: Writer,
    notes: Notes,
    *,
    change: Callable[[Tensor], Tensor] | None = None,
    metadata: Mapping[str, str] | None = None,
    tied: str = "once",
    checksums: bool = False,
    is_remade: Callable[[str, str], bool] | None = None,
) -> Document:
    """`change` is applied to each tensor.

    `is_remade` says whether the file's reader, given a tie's stored name, makes the other. If not,
    that name gets a copy.
    """
    if tied not in ("once", "copy"):
        raise UsageError(f"tied is 'once' or 'copy', not {tied!r}.")
    for key, value in (metadata or {}).items():
        if not isinstance(key, str) or not isinstance(value, str) or key == entry.KEY:
            raise MismatchError(
                f"metadata maps text to text, under any name but '{entry.KEY}', and {key!r} does "
                "not. Convert it with str(), or put it in the tree."
            )
    if change is None and _is_ready(model):
        tree, tensors = model.tree, model.tensors
    else:
        tree = _plain_tree(model, writer, notes)
        tree = rebuild(tree, lambda tensor: bare(change(tensor) if change else tensor))
        tensors = name_tensors(tree, model.limits)
    nodes = list(map(node_of, tensors.values()))
    require_readable([(n, node) for n, node in zip(tensors, nodes, strict=True) if node.problem()])
    if any(itertools.starmap(writer.refuses, {(node.dtype, node.shape) for node in nodes})):
        raise _refusal(tensors, writer)
    ties = _ties(tensors, is_remade, notes) if tied == "once" else {}
    return Document(tree, tensors, ties, None if metadata is None else dict(metadata), checksums)


def _is_ready(model: Model) -> bool:
    """Whether it is a flat dict, as the largest models are, which needs no copy."""
    tree = model.tree
    if type(tree) is OrderedDict and not is_versions(getattr(tree, "_metadata", {})):
        return False
    return type(tree) in (dict, OrderedDict) and is_flat(tree, model.tensors)


def _ties(
    tensors: dict[str, Tensor], is_remade: Callable[[str, str], bool] | None, notes: Notes
) -> dict[str, str]:
    ties = {}
    for names in tied_names(tensors):
        stored = stored_name(names)
        for alias in (name for name in names if name != stored):
            if is_remade is None or is_remade(alias, stored):
                ties[alias] = stored
            else:
                notes.add("The loader would not tie these again, so they are full copies", alias)
    return ties


def _plain_tree(model: Model, writer: Writer, notes: Notes) -> Any:
    """As much of the structure as the writer takes, in a tree whose naming gives the same names."""
    wanted = model.tensors
    if writer.nests:
        tree = Simplifier(notes, as_text=writer.as_text)(model.tree)
        named = name_tensors(tree, model.limits)
        if named == wanted and not any(attributes_of(tensor) for tensor in wanted.values()):
            return tree
    extras = model.extras
    if writer.nests:
        notes.add(FLATTENED)
        return Simplifier(notes, as_text=writer.as_text)({**wanted, **extras})
    if not isinstance(model.tree, dict) or not wanted.keys() <= model.tree.keys():
        notes.add("The format has no nesting, so tensors were written flat under their names")
    for name in extras:
        notes.add("The format holds only tensors, so these values were left out", name)
    return wanted


def _refusal(tensors: Mapping[str, Tensor], writer: Writer) -> MismatchError:
    refused: dict[str, list[str]] = {}
    casts: set[bool] = set()
    for name, tensor in tensors.items():
        if what := writer.refuses(dtype_of(tensor), tensor.shape):
            refused.setdefault(what, []).append(name)
            is_castable = all(is_wide_float(leaf.dtype) for leaf in node_of(tensor).leaves())
            casts.add(is_castable and not writer.refuses(FLOAT32, tensor.shape))
    listed = "; ".join(f"{what} ({some(names)})" for what, names in refused.items())
    remedy = "Cast with --dtype float32" if True in casts else "Leave them out with --exclude"
    if len(casts) > 1:
        remedy += " and leave out with --exclude those that are not floats of 16 bits or more"
    return MismatchError(
        f"the {writer.format} format cannot hold {listed}. {remedy}, or write another format."
    )
