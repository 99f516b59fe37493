"""Finding the recipe of a port."""

from __future__ import annotations

import contextlib
from math import prod
from typing import Any

from loadstone._errors import MismatchError
from loadstone._formats.onnx.names import GraphNames, graph_names
from loadstone._formats.reading import Input
from loadstone._inspecting.layers import is_training_state
from loadstone._inspecting.match.folding import fold
from loadstone._inspecting.match.pairing import Pairing
from loadstone._inspecting.match.report import MatchReport
from loadstone._inspecting.sources import open_inspected
from loadstone._limits import LimitUsage
from loadstone._models.checkpoint import Checkpoint, model_of
from loadstone._models.model import Model
from loadstone._storage.folders import Folder
from loadstone._transforms.recipes.recipe import Recipe
from loadstone._transforms.state_dicts import as_state_dicts

_FEWEST_WEIGHTS = 16  # values; a smaller constant of a graph is a shape, an axis or an epsilon


def match(source: Any, like: Any, *, progress: bool = False) -> MatchReport:
    """Work out the recipe that gives one checkpoint the names and layouts of another.

    If both hold the same model, tensors are paired by their values, through transposes, reshapes,
    casts, and fused or split matrices. Otherwise they are paired by shape, name and order.

    Args:
        source: The checkpoint to port: anything that `open` takes, or a live model.
        like: The same model in the other framework, or a freshly initialised one.
        progress: Show a progress bar on a terminal, while the pairs are compared in full.

    Returns:
        The recipe, with what is unmatched and what had to be guessed.

    Raises:
        MismatchError: No tensor of the source fits any of the reference.

    Example:
        >>> report = loadstone.match("bert_model.ckpt", like=BertForPreTraining(config))
        >>> loadstone.convert("bert_model.ckpt", "bert/", recipe=report.recipe)
    """
    with (
        contextlib.closing(open_inspected(source)) as opened,
        contextlib.closing(open_inspected(like)) as other,
    ):
        ours, theirs = as_state_dicts(opened).tensors, as_state_dicts(other).tensors
        graph = _graph_names(model_of(source) if isinstance(source, Checkpoint) else opened)
        constants = {
            name
            for name in graph.constants
            if name in ours and prod(ours[name].shape) < _FEWEST_WEIGHTS
        }
        pairing = Pairing(
            {n: t for n, t in ours.items() if n not in constants}, theirs, graph.hints
        )
        pairing.run(progress)
    if not pairing.pairs:
        raise MismatchError(
            opened.label,
            f"none of its tensors fits any of {other.label or 'the reference'}. Check that both "
            "are one architecture, of one size.",
        )
    left, aliases = pairing.unused()
    unused = [name for name in left if not is_training_state(name)]
    dropped = (
        [name for name in ours if name in constants]
        + aliases
        + list(filter(is_training_state, left))
    )
    return MatchReport(
        recipe=Recipe(fold(pairing.pairs, [*dropped, *unused], theirs)),
        sources={
            name: pair.sources for pair in pairing.pairs for name in (*pair.targets, *pair.ties)
        },
        missing=tuple(pairing.unmade()),
        unused=tuple(unused),
        dropped=tuple(dropped),
        ambiguous={
            name: pair.doubt for pair in pairing.pairs if pair.doubt for name in pair.targets
        },
    )


def _graph_names(model: Model) -> GraphNames:
    if model.format != "onnx" or not model.origin.roots:
        return GraphNames({}, set())
    root = model.origin.roots[0]
    return graph_names(Input(root, "", Folder(root.label), LimitUsage(model.limits), []))
