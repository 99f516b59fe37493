"""Whether the models' tokens agree, and lining their embeddings up with one tokenizer."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Sequence
from typing import Any

from loadstone._dtypes import FLOAT32
from loadstone._engine.boxes import whole
from loadstone._engine.node import Node
from loadstone._engine.views import view
from loadstone._errors import MismatchError
from loadstone._models import ties
from loadstone._models.asset_names import TOKENIZER_FILES
from loadstone._models.model import Model
from loadstone._models.tokenizers.ids import VOCABULARY_FILES, token_ids
from loadstone._tensors.casts import cast
from loadstone._tensors.tensor import node_of
from loadstone._tensors.tiled import join
from loadstone._text import quoted
from loadstone._transforms.merging.inputs import Input
from loadstone._transforms.sums import Sum

_REMEDY = "Set tokenizer_source to 'base' or to one model, which lines the embeddings up."
# Rows that a vocabulary holds free, and that a fine-tune may have given a name.
_SPARE = re.compile(r"[<\[].*(reserved|unused|placeholder|dummy|special_\d|control_\d|pad\d)", re.I)
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_GENERATION = "generation_config.json"


def has_tokenizer(model: Model) -> bool:
    return any(map(model.assets.has, VOCABULARY_FILES))


def size_remedy(name: str) -> str:
    return _REMEDY if ties.has_row_for_each_token(name) else "Merge models of one architecture."


def require_same_tokens(inputs: Sequence[Input]) -> None:
    """A row must mean one token in every model."""
    distinct: dict[object, Input] = {}
    for each in inputs:
        files = tuple(map(each.model.assets.read, VOCABULARY_FILES))
        listed = tuple(each.model.metadata.get("tokenizer.ggml.tokens", ()))
        distinct.setdefault((files, listed), each)
    if len(distinct) < 2:
        return
    rows: dict[int, tuple[str, Input]] = {}
    for each in distinct.values():
        for token, number in token_ids(each.model).items():
            known, owner = rows.setdefault(number, (token, each))
            if known != token and owner is not each and _SPARE.match(known):
                rows[number] = token, each
            elif known != token and owner is not each and not _SPARE.match(token):
                raise MismatchError(
                    each.label,
                    f"its vocabulary does not fit: token {number} is {quoted(token)} here, but "
                    f"{quoted(known)} in {owner.label}. {_REMEDY}",
                )


def with_tokenizer_of(model: Model, source: Input) -> Model:
    """With that model's tokenizer files, and the ids of its special tokens."""
    if source.model.assets is model.assets:
        return model
    wanted = (*TOKENIZER_FILES, _GENERATION)
    theirs = {name: data for name, data in source.model.assets.contents().items() if name in wanted}
    model = model.with_assets({**dict.fromkeys(wanted), **theirs})
    ids = {key: source.config[key] for key in _SPECIAL_IDS if key in source.config}
    return model.with_config({**model.config, **ids}) if model.config else model


class Alignment:
    """Gives each model a row for each token of one tokenizer, as mergekit does.

    A model that lacks a token gets the base's row, or else the mean of the rows that there are.
    """

    def __init__(self, source: Input, fallback: Input) -> None:
        """A model with no tokenizer of its own is taken to have that of `fallback`."""
        self._source, self._fallback = source, fallback
        self._ids = {source: token_ids(source.model)}
        if not self._ids[source]:
            raise MismatchError(source.label, "it has no tokenizer to take. Name another model.")
        rows = [t.shape[0] for name, t in source.tensors.items() if self.concerns(name, t.shape)]
        self.size = min([max(self._ids[source].values()) + 1, *rows])
        self._tokens = {number: token for token, number in self._ids[source].items()}

    def concerns(self, name: str, shape: tuple[int, ...]) -> bool:
        return bool(shape) and ties.has_row_for_each_token(name)

    def with_size(self, config: dict[str, Any]) -> dict[str, Any]:
        config = copy.deepcopy(config)
        for level in (config, config.get("text_config")):
            if isinstance(level, dict) and "vocab_size" in level:
                level["vocab_size"] = self.size
        return config

    def aligned(self, name: str, given: list[tuple[Input, Node]], base: int | None) -> list[Node]:
        nodes = [node for _, node in given]
        shifts = zip(*(self._shifts(model, node.shape[0]) for model, node in given), strict=True)
        parts: list[list[Node]] = [[] for _ in given]
        start = 0
        for shift, run in itertools.groupby(shifts):
            span = range(start, start := start + sum(1 for _ in run))
            rows = [
                None if by is None else _rows(n, span, by)
                for n, by in zip(nodes, shift, strict=True)
            ]
            spare = None if all(rows) else self._spare(name, rows, base, span, nodes[0])
            for own, node, found in zip(parts, nodes, rows, strict=True):
                own.append(cast(found or spare or node, node.dtype))
        return [own[0] if len(own) == 1 else join(own, 0) for own in parts]

    def _shifts(self, model: Input, count: int) -> list[int | None]:
        """For each row of the result, how much further on the model has that token."""
        if model not in self._ids:
            self._ids[model] = token_ids(model.model) or token_ids(self._fallback.model)
        ids = self._ids[model] or self._ids[self._source]
        found = (ids.get(self._tokens.get(number, ""), count) for number in range(self.size))
        return [old - new if old < count else None for new, old in enumerate(found)]

    def _spare(
        self, name: str, rows: list[Node | None], base: int | None, span: range, like: Node
    ) -> Node:
        if base is not None and (of_base := rows[base]):
            return of_base
        if present := [found for found in rows if found]:
            return Sum(present, [1] * len(present), FLOAT32, len(present))
        own = self._source.find(name)
        if own is None or own.shape[1:] != like.shape[1:]:
            raise MismatchError(
                self._source.label,
                f"none of the merged models has a row of {quoted(name)} for its token "
                f"{quoted(self._tokens.get(span.start, ''))}. Take the tokenizer of one of them.",
            )
        return _rows(node_of(own), span, 0)


def _rows(node: Node, span: range, shift: int) -> Node:
    picks = (range(span.start + shift, span.stop + shift), *whole(node.shape[1:]))
    return view(node, picks, tuple(range(len(picks))))
