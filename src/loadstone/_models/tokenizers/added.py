"""Added tokens, which are cut out of a text before it is tokenized."""

from __future__ import annotations

import re
from typing import Any

from loadstone._errors import MismatchError
from loadstone._models.tokenizers.files import CONFIG, DEFINITION, TokenizerFiles
from loadstone._models.tokenizers.special import named_special_tokens
from loadstone._models.tokenizers.vocabulary import (
    BYTE_LEVEL,
    CONTROL,
    NORMAL,
    SPACE,
    UNKNOWN,
    USER_DEFINED,
    Vocabulary,
)
from loadstone._text import some

_ADDED_SCORE = -1000.0
# Many tokenizers leave such tokens unmarked. llama.cpp's converter takes them as special too.
_LOOKS_SPECIAL = re.compile(
    r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL
)


def add_tokens(files: TokenizerFiles, vocabulary: Vocabulary, notes: list[str]) -> None:
    """Put them in their places, and give them their types."""
    added = {token["id"]: token for token in files.added_tokens}
    is_marked = {
        token_id
        for token_id, token in added.items()
        if token_id < len(vocabulary.types) and vocabulary.types[token_id] in (CONTROL, UNKNOWN)
        if vocabulary.tokens[token_id] == token["content"]
    }
    for token in files.configured_tokens:
        added[token["id"]] = {**added.get(token["id"], {}), **token}
        if "special" in token:
            is_marked.discard(token["id"])
    _drop_surplus(files, vocabulary, added, notes)
    named = named_special_tokens(files)
    for token_id, token in added.items():
        if token_id not in is_marked:  # SentencePiece's own marks stand, unless the config differs
            _place(vocabulary, token_id, token["content"], token.get("special"), named)
    for token_id, text in enumerate(vocabulary.tokens):
        kind = vocabulary.types[token_id]
        if token_id not in added and (kind == USER_DEFINED or (kind == NORMAL and text in named)):
            _place(vocabulary, token_id, text, False, named)
    stripping = [t["content"] for t in added.values() if t.get("lstrip") or t.get("rstrip")]
    if stripping:
        notes.append(f"llama.cpp keeps the spaces that are stripped beside {some(stripping)}")


def _place(vocabulary: Vocabulary, token_id: int, text: str, special: Any, named: set[str]) -> None:
    is_control = special or text in named or _LOOKS_SPECIAL.fullmatch(text)
    vocabulary.types[token_id] = CONTROL if is_control else USER_DEFINED
    if vocabulary.scores is not None:
        vocabulary.scores[token_id] = _ADDED_SCORE
        if not is_control:  # llama.cpp looks for these before it respells the spaces
            text = text.replace(SPACE, " ")
    vocabulary.tokens[token_id] = text


def _drop_surplus(
    files: TokenizerFiles, vocabulary: Vocabulary, added: dict[int, Any], notes: list[str]
) -> None:
    size = len(vocabulary.tokens)
    surplus = [added.pop(token_id)["content"] for token_id in list(added) if token_id >= size]
    if not surplus:
        return
    if vocabulary.model == BYTE_LEVEL:
        raise MismatchError(
            files.assets.describe(DEFINITION if files.assets.has(DEFINITION) else CONFIG),
            f"the added tokens {some(surplus)} lie past the model's vocab_size of {size:,}. "
            "Resize the model's embedding, or use its own tokenizer.",
        )
    # Gemma 3's text models come with the token for images, and have no row for it.
    notes.append(f"The embedding has no row for the tokens {some(surplus)}, so they were left out")
