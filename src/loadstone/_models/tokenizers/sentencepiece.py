"""SentencePiece: its model file, and the step between its scores and BPE's merges."""

from __future__ import annotations

import struct
from typing import NamedTuple

from loadstone._errors import FormatError
from loadstone._formats.protobuf import Budget, Message, Wire
from loadstone._limits import Limits, LimitUsage
from loadstone._models.tokenizers.vocabulary import BYTE, NORMAL, SENTENCEPIECE, Vocabulary
from loadstone._storage.memory import Memory

# The numbers of the fields in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _SPACE_AS_SUFFIX = 3, 24
_CHARACTER_MAP, _DUMMY_PREFIX, _FOLDS_SPACES = 2, 3, 4
_MODEL_TYPES = {1: "unigram", 2: "bpe", 3: "word", 4: "char"}
_FIRST_BYTE = b"\n"  # the tag of a piece
_LONGEST_PIECE = 512  # the most characters that its trainer allows


class SentencePiece(NamedTuple):
    vocabulary: Vocabulary
    space_prefix: bool
    normalises: bool
    """Whether it rewrites characters or folds runs of spaces first."""


def read_tokens(data: bytes, label: str, limits: Limits) -> list[str]:
    """The pieces of a model of any type, in the order of their ids."""
    wire = _wire(data, label, limits)
    return _read_pieces(wire, data, Message(wire, range(len(data))).spans(_PIECES)).tokens


def _wire(data: bytes, label: str, limits: Limits) -> Wire:
    if not data.startswith(_FIRST_BYTE):
        raise FormatError(
            label,
            "it is not a SentencePiece model. Put the model's tokenizer.json in the same folder, "
            "or download this file again.",
        )
    return Wire(Memory(data, label), Budget(LimitUsage(limits), label), "its vocabulary", data)


def read_sentencepiece(data: bytes, label: str, limits: Limits) -> SentencePiece:
    wire = _wire(data, label, limits)
    model = Message(wire, range(len(data)))
    trainer, normalizer = model.child(_TRAINER), model.child(_NORMALIZER)
    model_type = _MODEL_TYPES.get(trainer.integer(_MODEL_TYPE) or 1, "unknown")
    if model_type != "bpe" or trainer.integer(_SPACE_AS_SUFFIX):
        option = "treat_whitespace_as_suffix" if model_type == "bpe" else f"model_type {model_type}"
        raise FormatError(
            label,
            f"it has SentencePiece's {option}, so llama.cpp would give the model other tokens "
            "than it was trained on. Keep the model in another format.",
        )
    folds_spaces = _FOLDS_SPACES not in normalizer or normalizer.integer(_FOLDS_SPACES)
    return SentencePiece(
        _read_pieces(wire, data, model.spans(_PIECES)),
        space_prefix=_DUMMY_PREFIX not in normalizer or bool(normalizer.integer(_DUMMY_PREFIX)),
        normalises=bool(folds_spaces or normalizer.span(_CHARACTER_MAP)),
    )


def _read_pieces(wire: Wire, data: bytes, spans: list[range]) -> Vocabulary:
    tokens, types, score_bits = [], [], []
    for span in spans:
        fields = dict(wire.fields(span))
        text, bits, kind = fields.get(_TEXT), fields.get(_SCORE, 0), fields.get(_TYPE, NORMAL)
        if not (isinstance(text, range) and isinstance(bits, int) and isinstance(kind, int)):
            raise wire.damaged()
        if bits >> 32 or not NORMAL <= kind <= BYTE:
            raise wire.damaged()
        tokens.append(data[text.start : text.stop].decode("utf-8", "surrogateescape"))
        types.append(kind)
        score_bits.append(bits)
    scores = struct.unpack(f"<{len(spans)}f", struct.pack(f"<{len(spans)}I", *score_bits))
    return Vocabulary(model=SENTENCEPIECE, tokens=tokens, types=types, scores=list(scores))


def scores_of_merges(tokens: list[str], merged: list[str]) -> list[float]:
    """Scores that join pieces in the order of the merges. `merged` is what each merge makes."""
    ranks = {token: rank for rank, token in enumerate(dict.fromkeys(merged))}
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def merges_of_scores(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Every way to make a token of two others, with the best scores first."""
    tokens, scores = vocabulary.tokens, vocabulary.scores or [0.0] * len(vocabulary.tokens)
    ordinary = [token_id for token_id, kind in enumerate(vocabulary.types) if kind == NORMAL]
    known = {tokens[token_id] for token_id in ordinary}
    merges = []
    for token_id in sorted(ordinary, key=lambda token_id: -scores[token_id]):
        token = tokens[token_id]
        for cut in range(1, min(len(token), _LONGEST_PIECE)):
            if token[:cut] in known and token[cut:] in known:
                merges.append((token[:cut], token[cut:]))
    return merges
