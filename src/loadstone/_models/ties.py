"""Which ties transformers makes again when it loads, and the name that it needs each under."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

TIE_KEY = "tie_word_embeddings"
# From the `_tied_weights_keys` of transformers' models. The earlier pattern is the better source.
_SHARED = re.compile(r"(^|\.)shared\.weight$")
_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|word_embeddings?|wte|embed_in|tok_embeddings|tokens_embed|embeddings)"
    r"\.weight$"
)
_HEAD_BIAS = re.compile(r"(^|\.)(predictions|lm_head)\.bias$")
_SOURCES = (_SHARED, _EMBEDDING, _HEAD_BIAS)
_HEAD = re.compile(
    r"(^|\.)(lm_head|(predictions|lm_head)\.decoder|proj_out|embed_out|generator_lm_head"
    r"|vocab_projector|lm_loss)\.(weight|bias)$"
)
_STACK_EMBEDDING = re.compile(r"(^|[._])(encoder|decoder)\.embed_tokens\.weight$")
# Models older than the habit of writing the library's version into a config.
_TIED_BY_DEFAULT = ("gpt2", "t5", "bert", "roberta", "xlm-roberta", "distilbert", "bart")
# For these the flag also says whether outputs are scaled, so it is not ours to change.
_SCALED_IF_TIED = ("t5", "mt5", "umt5", "longt5", "switch_transformers", "pop2piano", "udop")


def stored_name(names: Sequence[str]) -> str:
    """Of the names of one tensor: the embedding's, or else the first."""
    for pattern in _SOURCES:
        for name in names:
            if pattern.search(name):
                return name
    return names[0]


def is_head(name: str) -> bool:
    return _HEAD.search(name) is not None


def has_row_for_each_token(name: str) -> bool:
    return is_head(name) or any(pattern.search(name) for pattern in _SOURCES)


def is_remade(alias: str, stored: str, config: Mapping[str, Any]) -> bool:
    """Whether transformers, given only `stored`, gives the tensor its other name too."""
    if "model_type" not in config:
        return False
    if _SHARED.search(stored) and _STACK_EMBEDDING.search(alias):
        return says_tied(config) or config["model_type"] in _SCALED_IF_TIED
    is_source = any(pattern.search(stored) for pattern in _SOURCES)
    return is_source and _HEAD.search(alias) is not None and says_tied(config)


def says_tied(config: Mapping[str, Any]) -> bool:
    for level in (config, config.get("text_config")):
        if isinstance(level, dict) and TIE_KEY in level:
            return level[TIE_KEY] is True
    # transformers 4 wrote the flag only where it was false.
    return "transformers_version" in config or config.get("model_type") in _TIED_BY_DEFAULT


def head_and_embedding(names: Sequence[str], config: Mapping[str, Any]) -> tuple[str, str] | None:
    """The two weights that the config says are one, if both are there."""
    if not says_tied(config) or config.get("model_type") in (None, *_SCALED_IF_TIED):
        return None
    weights = [name for name in names if "layers." not in name]
    heads = [name for name in weights if _HEAD.search(name) and name.endswith("weight")]
    embeddings = list(filter(_SHARED.search, weights)) or list(filter(_EMBEDDING.search, weights))
    return (heads[0], embeddings[0]) if len(heads) == len(embeddings) == 1 else None
