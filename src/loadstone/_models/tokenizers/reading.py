"""From the tokenizer of a model folder to a Vocabulary that gives the same tokens in llama.cpp."""

from __future__ import annotations

import collections
import re
from typing import Any

from loadstone._errors import FormatError, MismatchError
from loadstone._limits import Limits
from loadstone._models.architectures.settings import Settings, shown
from loadstone._models.assets import Assets
from loadstone._models.tokenizers.added import add_tokens
from loadstone._models.tokenizers.files import DEFINITION, SENTENCEPIECE_MODEL, TokenizerFiles
from loadstone._models.tokenizers.pretokenizers import recognise
from loadstone._models.tokenizers.sentencepiece import (
    SentencePiece,
    read_sentencepiece,
    scores_of_merges,
)
from loadstone._models.tokenizers.special import chat_templates, set_special_tokens
from loadstone._models.tokenizers.vocabulary import (
    BYTE,
    BYTE_LEVEL,
    CLEAN_SPACES,
    NFC,
    NORMAL,
    PREPEND_SCHEME,
    SENTENCEPIECE,
    SPACE,
    SPACE_PREFIX,
    UNUSED,
    Vocabulary,
    padding_token,
)
from loadstone._text import quoted

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_PADDING_SCORE = -10000.0
# What tokenizer.json has in place of SentencePiece's own normalisation.
_FROM_SENTENCEPIECE = "Precompiled", "Strip", "Replace"


def read_vocabulary(
    assets: Assets, settings: Settings, limits: Limits, notes: list[str]
) -> Vocabulary:
    """It has one token for each row of the embedding."""
    files = TokenizerFiles(assets, settings.architecture.model_type)
    size = settings.count("vocab_size")
    if any(step.get("type") == "ByteLevel" for step in files.steps("pre_tokenizer")):
        vocabulary = _byte_level(files, size, notes)
    elif files.definition or assets.has(SENTENCEPIECE_MODEL):
        vocabulary = _sentencepiece(files, settings, limits, notes)
    else:
        raise FormatError(
            settings.label,
            f"a GGUF file holds the model's tokenizer, and there is no {DEFINITION} or "
            f"{SENTENCEPIECE_MODEL} beside the weights. Copy the tokenizer's files there.",
        )
    _require_distinct_text(files, vocabulary)
    set_special_tokens(files, vocabulary, settings)
    vocabulary.chat_templates = chat_templates(files)
    stated = {CLEAN_SPACES: files.config.get("clean_up_tokenization_spaces")}
    if settings.architecture.tokenizer.states_space_prefix:
        stated[SPACE_PREFIX] = files.config.get("add_prefix_space")
    vocabulary.options |= {key: value for key, value in stated.items() if isinstance(value, bool)}
    return vocabulary


def _byte_level(files: TokenizerFiles, size: int, notes: list[str]) -> Vocabulary:
    model = _bpe_model(files)
    tokens, types = _tokens_by_id(files, model, size)
    vocabulary = Vocabulary(model=BYTE_LEVEL, tokens=tokens, types=types)
    vocabulary.merges = _merges(files, model, " ")
    for step in files.steps("normalizer"):
        if step.get("type") != "NFC":
            raise files.unsupported("normalizer", step)
        vocabulary.options[NFC] = True
    add_tokens(files, vocabulary, notes)
    steps, ignore_merges = files.steps("pre_tokenizer"), bool(model.get("ignore_merges"))
    entry = recognise(steps, vocabulary, ignore_merges=ignore_merges)
    if entry is None:
        what = f"pre-tokenizer (pre_tokenizer, with ignore_merges {shown(ignore_merges)})"
        raise files.unsupported(what, steps)
    vocabulary.pre_tokenizer = entry.name
    return vocabulary


def _sentencepiece(
    files: TokenizerFiles, settings: Settings, limits: Limits, notes: list[str]
) -> Vocabulary:
    size, habit = settings.count("vocab_size"), settings.architecture.tokenizer.space_prefix
    original = _original_model(files, limits)
    if original:
        vocabulary = _padded(files, original.vocabulary, size)
        space_prefix = original.space_prefix if habit is None else habit
        if original.normalises:
            notes.append(
                "llama.cpp does not normalise text as this tokenizer does, so give it text in "
                "NFKC with single spaces"
            )
    else:
        vocabulary = _sentencepiece_of_definition(files, size, notes)
    if files.definition:
        space_prefix = _check_spaces(files, vocabulary, has_original=original is not None)
    if isinstance(stated := files.config.get("add_prefix_space"), bool):
        space_prefix = stated
    if not space_prefix:
        vocabulary.options[SPACE_PREFIX] = False
    if BYTE not in vocabulary.types:
        notes.append("The tokenizer has no byte tokens, so llama.cpp stops at an unknown character")
    add_tokens(files, vocabulary, notes)
    return vocabulary


def _original_model(files: TokenizerFiles, limits: Limits) -> SentencePiece | None:
    """tokenizer.model, unless tokenizer.json, which transformers prefers, has moved on from it."""
    data = files.assets.read(SENTENCEPIECE_MODEL)
    if data is None:
        return None
    original = read_sentencepiece(data, files.assets.describe(SENTENCEPIECE_MODEL), limits)
    if not files.definition:
        return original
    pieces = dict(enumerate(original.vocabulary.tokens))
    added = {token["content"] for token in files.added_tokens}
    ids = files.field(_bpe_model(files), "vocab", dict)
    agree = all(
        token in added or (type(token_id) is int and pieces.get(token_id) == token)
        for token, token_id in ids.items()
    )
    return original if agree and len(ids) + len(added) >= len(pieces) else None


def _padded(files: TokenizerFiles, vocabulary: Vocabulary, size: int) -> Vocabulary:
    count = len(vocabulary.tokens)
    if count > size:
        raise _too_large(files, SENTENCEPIECE_MODEL, count, size)
    vocabulary.tokens += map(padding_token, range(count, size))
    vocabulary.types += [UNUSED] * (size - count)
    vocabulary.scores = [*(vocabulary.scores or ()), *[_PADDING_SCORE] * (size - count)]
    return vocabulary


def _sentencepiece_of_definition(files: TokenizerFiles, size: int, notes: list[str]) -> Vocabulary:
    model = _bpe_model(files)
    if not model.get("byte_fallback"):
        what = "pre-tokenizer (pre_tokenizer, with neither ByteLevel nor byte_fallback)"
        raise files.unsupported(what, files.steps("pre_tokenizer"))
    tokens, types = _tokens_by_id(files, model, size)
    for token_id, token in enumerate(tokens):
        if _BYTE_TOKEN.fullmatch(token):
            types[token_id] = BYTE
    merged = _merges(files, model, "")
    if len(set(merged)) == len(merged):  # SentencePiece's own have every way to make a token
        notes.append(
            "llama.cpp joins any two pieces that make a token, and this tokenizer only those in "
            "its merges, so some words may be cut differently"
        )
    scores = scores_of_merges(tokens, merged)
    return Vocabulary(model=SENTENCEPIECE, tokens=tokens, types=types, scores=scores)


def _check_spaces(files: TokenizerFiles, vocabulary: Vocabulary, *, has_original: bool) -> bool:
    """Refuse a tokenizer.json that does more than respell spaces. Does it put one at the start?"""
    respells = space_prefix = False
    for step in files.steps("normalizer"):
        if step == {"type": "Prepend", "prepend": SPACE}:
            space_prefix = True
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}:
            respells = True
        elif not (has_original and step.get("type") in _FROM_SENTENCEPIECE):
            raise files.unsupported("normalizer", step)
    for step in files.steps("pre_tokenizer"):
        if respells and step.get("type") == "Split" and step.get("pattern") == {"String": " "}:
            continue  # no space is left to split at
        if step.get("type") != "Metaspace" or step.get("replacement") != SPACE:
            raise files.unsupported("pre-tokenizer (pre_tokenizer)", step)
        if step.get("split", True) and any(SPACE in token[1:] for token in vocabulary.tokens):
            raise files.unsupported("pre-tokenizer (pre_tokenizer)", step)
        scheme = step.get("prepend_scheme")
        if isinstance(scheme, str):
            vocabulary.options[PREPEND_SCHEME] = scheme
        respells = True
        space_prefix |= scheme != "never" and bool(step.get("add_prefix_space", True))
    if not respells:
        raise files.unsupported("pre-tokenizer (pre_tokenizer)", None)
    return space_prefix


def _bpe_model(files: TokenizerFiles) -> dict[str, Any]:
    model = files.field(files.definition, "model", dict)
    if model.get("type", "BPE" if "merges" in model else None) != "BPE":
        raise files.unsupported("model type", model.get("type"))
    for option in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise files.unsupported(option, model[option])
    return model


def _tokens_by_id(
    files: TokenizerFiles, model: dict[str, Any], size: int
) -> tuple[list[str], list[int]]:
    ids = files.field(model, "vocab", dict)
    if set(map(type, ids.values())) != {int} or min(ids.values()) < 0:
        raise files.damaged("its vocab does not give each token an id")
    if (count := max(ids.values()) + 1) > size:
        raise _too_large(files, DEFINITION, count, size)
    by_id = dict(zip(ids.values(), ids, strict=True))
    if len(by_id) < len(ids):
        raise files.damaged("its vocab gives one id to several tokens")
    tokens, types = list(map(by_id.get, range(size))), [NORMAL] * size
    for token_id in set(range(size)).difference(by_id):
        tokens[token_id], types[token_id] = padding_token(token_id), UNUSED
    return tokens, types  # type: ignore[return-value]


def _merges(files: TokenizerFiles, model: dict[str, Any], between: str) -> list[str]:
    """Each as its two halves, with that text between."""
    merges = files.field(model, "merges", list)
    try:
        pairs = merges if merges and type(merges[0]) is list else (m.split(" ") for m in merges)
        return [left + between + right for left, right in pairs]
    except (AttributeError, TypeError, ValueError) as error:
        raise files.damaged("its merges are not pairs of tokens") from error


def _too_large(files: TokenizerFiles, file: str, count: int, size: int) -> MismatchError:
    return MismatchError(
        files.assets.describe(file),
        f"it has {count:,} tokens, but the model's vocab_size is {size:,}. Use the model's own "
        "tokenizer, or resize its embedding.",
    )


def _require_distinct_text(files: TokenizerFiles, vocabulary: Vocabulary) -> None:
    """llama.cpp aborts on a vocabulary that has a token twice."""
    if len(set(vocabulary.tokens)) < len(vocabulary.tokens):
        ((token, _),) = collections.Counter(vocabulary.tokens).most_common(1)
        file = DEFINITION if files.definition else SENTENCEPIECE_MODEL
        raise files.damaged(f"the token {quoted(token)} has several ids", file)
