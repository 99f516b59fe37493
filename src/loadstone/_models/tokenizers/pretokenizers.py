"""Recognising a byte-level pre-tokenizer by the way that it splits text.

llama.cpp has each one built in under a name. Its converter finds the name from the tokens of a
sample text, which fails for any new vocabulary; the definition does not depend on one.
"""

from __future__ import annotations

import itertools
import math
import re
import tomllib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from loadstone._models.tokenizers.vocabulary import NORMAL, Vocabulary

_EACH_DIGIT = r"\p{N}"
_GPT2, _GPT2_BY_DIGIT = "gpt-2", "smollm"
# A vocabulary this large has a token of several digits, unless its training kept digits apart.
_TELLING_SIZE = 10_000
_JOINED_DIGIT = re.compile(r"[0-9](?:[^\n]|(?<=[^\n].))")  # in tokens that are a line each


class PreTokenizer(NamedTuple):
    name: str
    splits: Sequence[str]
    """Regular expressions, each of which cuts its matches out of the pieces so far."""
    ignore_merges: bool = False
    """A piece that is a token is taken whole, whatever the merges would make of it."""
    adds_bos: bool = False
    """What llama.cpp does if the file does not say."""
    nfc: bool = False
    """Whether text is normalised first, if the file does not say."""
    synonyms: Sequence[str] = ()
    """Other names that llama.cpp treats in the same way."""
    tokenizer_class: str | None = None
    """The class of transformers that models with this name come with."""


@cache
def pre_tokenizers() -> dict[str, PreTokenizer]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {name: PreTokenizer(name, **fields) for name, fields in table.items()}


def named(name: str) -> PreTokenizer | None:
    known = pre_tokenizers().values()
    return next((entry for entry in known if name in (entry.name, *entry.synonyms)), None)


def recognise(
    steps: list[dict[str, Any]], vocabulary: Vocabulary, *, ignore_merges: bool
) -> PreTokenizer | None:
    """`steps` is the `pre_tokenizer` of a tokenizer.json, without its nesting."""
    splits = _splits(steps)
    matches = [entry for entry in pre_tokenizers().values() if entry.splits == splits]
    if not matches:
        return None
    usual = matches[0]
    if usual.name == _GPT2 and _keeps_digits_apart(vocabulary):
        # transformers 5 drops SmolLM's step for digits when it saves the tokenizer.
        usual = pre_tokenizers()[_GPT2_BY_DIGIT]
    if usual.ignore_merges == ignore_merges or _merges_reach_every_token(vocabulary):
        return usual
    return next((entry for entry in matches if entry.ignore_merges == ignore_merges), None)


def definition(entry: PreTokenizer) -> dict[str, Any]:
    """The `pre_tokenizer` of a tokenizer.json."""
    splits = list(entry.splits)
    is_gpt2 = splits[-1:] == pre_tokenizers()[_GPT2].splits
    steps: list[dict[str, Any]] = [
        {"type": "Digits", "individual_digits": True}
        if split == _EACH_DIGIT
        else {"type": "Split", "pattern": {"Regex": split}, "behavior": "Isolated", "invert": False}
        for split in (splits[:-1] if is_gpt2 else splits)
    ]
    steps.append(byte_level(use_regex=is_gpt2))
    return {"type": "Sequence", "pretokenizers": steps} if len(steps) > 1 else steps[0]


def byte_level(*, use_regex: bool = True) -> dict[str, Any]:
    options = {"add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel", **options}


def _splits(steps: list[dict[str, Any]]) -> list[str] | None:
    splits = []
    for step in steps[:-1]:
        match step:
            case {"type": "Digits", "individual_digits": True}:
                splits.append(_EACH_DIGIT)
            case {"type": "Split", "pattern": {"Regex": str(pattern)}} if _isolates(step, pattern):
                splits.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
            case _:
                return None
    last = steps[-1]
    if last.get("type") != "ByteLevel" or last.get("add_prefix_space"):
        return None
    return [*splits, *pre_tokenizers()[_GPT2].splits] if last.get("use_regex", True) else splits


def _isolates(step: dict[str, Any], pattern: str) -> bool:
    # Removing what lies between the matches is the same where the pattern matches everything.
    keeps_matches = step.get("behavior") == "Removed" and step.get("invert")
    return step.get("behavior") == "Isolated" or bool(keeps_matches and pattern.endswith(r"|\s+"))


def _ordinary_tokens(vocabulary: Vocabulary) -> list[str]:
    pairs = zip(vocabulary.tokens, vocabulary.types, strict=True)
    return [token for token, kind in pairs if kind == NORMAL]


def _keeps_digits_apart(vocabulary: Vocabulary) -> bool:
    tokens = _ordinary_tokens(vocabulary)
    return len(tokens) >= _TELLING_SIZE and not _JOINED_DIGIT.search("\n".join(tokens))


def _merges_reach_every_token(vocabulary: Vocabulary) -> bool:
    """Whether BPE makes each token from its characters, so that `ignore_merges` changes nothing."""
    ranks = {merge: rank for rank, merge in enumerate(vocabulary.merges or ())}
    for token in reversed(_ordinary_tokens(vocabulary)):  # those that it misses come late
        parts = list(token)
        while len(parts) > 1:
            found = [ranks.get(f"{a} {b}", math.inf) for a, b in itertools.pairwise(parts)]
            if min(found) == math.inf:
                return False
            place = found.index(min(found))
            parts[place : place + 2] = [parts[place] + parts[place + 1]]
    return True
