"""Meta's tokenizer.model, which is SentencePiece's up to Llama 2 and tiktoken's from Llama 3."""

from __future__ import annotations

import base64
from dataclasses import replace
from typing import Any

from loadstone._errors import GET_AGAIN, DamagedError, MismatchError
from loadstone._models.model import Model
from loadstone._models.tokenizers.sentencepiece import merges_of_scores, read_sentencepiece
from loadstone._models.tokenizers.vocabulary import (
    BYTE_LEVEL,
    CONTROL,
    NORMAL,
    SPACE_PREFIX,
    Vocabulary,
)
from loadstone._models.tokenizers.writing import special_ids, tokenizer_files

_FILE = "tokenizer.model"
_SENTENCEPIECE_START = b"\n"
# The file has only the ordinary tokens. Meta's code puts 256 special ones after them.
_SPECIAL_COUNT = 256
_NAMED = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}
_STOPS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")


def tokenizer_of(
    model: Model, rows: int, context: int
) -> tuple[dict[str, bytes | None], dict[str, Any]]:
    """The changes to the model's assets, and the token ids for its config."""
    data, label = model.assets.read(_FILE), model.assets.describe(_FILE)
    if data is None:
        return {}, {"bos_token_id": None, "eos_token_id": None}
    files: dict[str, bytes | None] = {}
    if data.startswith(_SENTENCEPIECE_START):
        found = read_sentencepiece(data, label, model.limits)
        vocabulary = replace(found.vocabulary, options={SPACE_PREFIX: found.space_prefix})
        stops: Any = special_ids(vocabulary).get("eos")
    else:
        vocabulary = _read_tiktoken(data, label)
        stops = [vocabulary.tokens.index(text) for text in _STOPS]
        files[_FILE] = None  # under that name, other tools would take it for SentencePiece's
    if len(vocabulary.tokens) > rows:
        raise MismatchError(
            label,
            f"it has {len(vocabulary.tokens):,} tokens, but the model has only {rows:,}. Put the "
            "model's own tokenizer in its place.",
        )
    files |= tokenizer_files(vocabulary, context, label)
    return files, {"bos_token_id": special_ids(vocabulary).get("bos"), "eos_token_id": stops}


def _read_tiktoken(data: bytes, label: str) -> Vocabulary:
    """Each line is a token in base64 and its rank, which is both its id and its turn to merge."""
    fields = data.removeprefix(b"\xef\xbb\xbf").split()
    try:
        pairs = zip(map(int, fields[1::2]), fields[::2], strict=True)
        by_rank = {rank: base64.b64decode(token, validate=True) for rank, token in pairs}
        alphabet = _byte_alphabet()
        tokens = [by_rank[r].decode("latin-1").translate(alphabet) for r in range(len(by_rank))]
    except (ValueError, KeyError) as error:
        raise DamagedError(label, f"it is not a Llama tokenizer. {GET_AGAIN}") from error
    count = len(tokens)
    reserved = (f"reserved_special_token_{number}" for number in range(_SPECIAL_COUNT))
    special = [f"<|{_NAMED.get(at) or next(reserved)}|>" for at in range(_SPECIAL_COUNT)]
    vocabulary = Vocabulary(
        model=BYTE_LEVEL,
        tokens=tokens + special,
        types=[NORMAL] * count + [CONTROL] * _SPECIAL_COUNT,
        pre_tokenizer="llama-bpe",
        special_ids={"bos": count, "eos": count + 1},
    )
    # With no scores, the merges come in the order of the tokens that they make.
    return replace(vocabulary, merges=[" ".join(pair) for pair in merges_of_scores(vocabulary)])


def _byte_alphabet() -> dict[int, int]:
    """GPT-2's stand-ins for the bytes that Latin-1 does not show."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    return {byte: 256 + place for place, byte in enumerate(hidden)}
