"""A tokenizer as llama.cpp holds it, and its keys in GGUF."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from loadstone._errors import GET_AGAIN, DamagedError, FormatError
from loadstone._formats.gguf.metadata import BOOL, FLOAT32, INT32, STRING, UINT32, ArrayType, Value
from loadstone._text import quoted

BYTE_LEVEL, SENTENCEPIECE = "gpt2", "llama"
SPACE = "▁"
"""How SentencePiece spells a space."""
DEFAULT_TEMPLATE = "default"

# The types of tokens. SentencePiece numbers them the same way.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

# From transformers' word for a special token to GGUF's, which has this spelling.
ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "sep": "seperator",
    "pad": "padding",
    "mask": "mask",
    "eot": "eot",
    "eom": "eom",
}
ADD_BOS, ADD_EOS, ADD_SEP = "add_bos_token", "add_eos_token", "add_sep_token"
SPACE_PREFIX, CLEAN_SPACES = "add_space_prefix", "clean_spaces"
NFC, PREPEND_SCHEME = "normalizer.nfc", "metaspace.prepend_scheme"
_OPTIONS = {
    **dict.fromkeys((ADD_BOS, ADD_EOS, ADD_SEP, SPACE_PREFIX, CLEAN_SPACES, NFC), bool),
    PREPEND_SCHEME: str,
}
_PREFIX = "tokenizer.ggml."
_TEMPLATE, _TEMPLATE_NAMES = "tokenizer.chat_template", "tokenizer.chat_templates"


@dataclass(kw_only=True)
class Vocabulary:
    model: str
    """`BYTE_LEVEL` or `SENTENCEPIECE`."""
    pre_tokenizer: str = "default"
    tokens: list[str]
    types: list[int]
    scores: list[float] | None = None
    """For SentencePiece: of two neighbours, those that make the higher score are joined first."""
    merges: list[str] | None = None
    """For byte-level BPE: two tokens and a space between, in the order in which they apply."""
    special_ids: dict[str, int] = field(default_factory=dict)
    """By the keys of `ROLES`."""
    options: dict[str, bool | str] = field(default_factory=dict)
    chat_templates: dict[str, str] = field(default_factory=dict)


def padding_token(token_id: int) -> str:
    """Stands for a row of the embedding that has no token."""
    return f"[PAD{token_id}]"


def tokenizer_metadata(vocabulary: Vocabulary) -> dict[str, Value]:
    keys = {
        "model": Value(STRING, vocabulary.model),
        "pre": Value(STRING, vocabulary.pre_tokenizer),
        "tokens": Value(ArrayType(STRING), vocabulary.tokens),
        "token_type": Value(ArrayType(INT32), vocabulary.types),
    }
    if vocabulary.scores is not None:
        keys["scores"] = Value(ArrayType(FLOAT32), vocabulary.scores)
    if vocabulary.merges is not None:
        keys["merges"] = Value(ArrayType(STRING), vocabulary.merges)
    for role, token_id in vocabulary.special_ids.items():
        keys[f"{ROLES[role]}_token_id"] = Value(UINT32, token_id)
    for name, option in vocabulary.options.items():
        keys[name] = Value(BOOL if isinstance(option, bool) else STRING, option)
    metadata = {_PREFIX + key: value for key, value in keys.items()}

    templates = {_safe_name(name): text for name, text in vocabulary.chat_templates.items()}
    if DEFAULT_TEMPLATE in templates:
        metadata[_TEMPLATE] = Value(STRING, templates.pop(DEFAULT_TEMPLATE))
    for name, text in templates.items():
        metadata[f"{_TEMPLATE}.{name}"] = Value(STRING, text)
    if templates:
        metadata[_TEMPLATE_NAMES] = Value(ArrayType(STRING), list(templates))
    return metadata


def _safe_name(name: str) -> str:
    return re.sub("[^A-Za-z0-9]", "_", name)


def vocabulary_of_gguf(metadata: Mapping[str, Any], label: str | None) -> Vocabulary | None:
    """None if the file has no tokenizer."""

    def get(key: str, kind: type, item: type | None = None) -> Any:
        value: Any = metadata.get(key)
        item_types = set(map(type, value)) if isinstance(value, list) else set()
        fits = type(value) is kind and item_types <= {item}
        if value is not None and not fits:
            raise DamagedError(label, f"its metadata {quoted(key)} has the wrong type. {GET_AGAIN}")
        return value

    model, tokens = get(f"{_PREFIX}model", str), get(f"{_PREFIX}tokens", list, str)
    if model in (None, "none", "no_vocab") or not tokens:
        return None
    if model not in (BYTE_LEVEL, SENTENCEPIECE):
        raise FormatError(
            label,
            f"its tokenizer is of the kind {quoted(model)}, and loadstone writes back only "
            "byte-level BPE and SentencePiece. Leave the layout out to keep GGUF's names.",
        )
    vocabulary = Vocabulary(
        model=model,
        pre_tokenizer=get(f"{_PREFIX}pre", str) or "default",
        tokens=tokens,
        types=get(f"{_PREFIX}token_type", list, int) or [NORMAL] * len(tokens),
        scores=get(f"{_PREFIX}scores", list, float),
        merges=get(f"{_PREFIX}merges", list, str),
    )
    if {len(vocabulary.types), len(vocabulary.scores or tokens)} != {len(tokens)}:
        raise DamagedError(label, f"its tokenizer's lists differ in length. {GET_AGAIN}")
    for role, word in ROLES.items():
        token_id = get(f"{_PREFIX}{word}_token_id", int)
        if token_id is not None and 0 <= token_id < len(tokens):  # llama.cpp ignores any other
            vocabulary.special_ids[role] = token_id
    for name, kind in _OPTIONS.items():
        if (option := get(_PREFIX + name, kind)) is not None:
            vocabulary.options[name] = option
    for key in metadata:
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."):
            name = _safe_name(key[len(_TEMPLATE) + 1 :]) or DEFAULT_TEMPLATE
            vocabulary.chat_templates[name] = get(key, str)
    return vocabulary
