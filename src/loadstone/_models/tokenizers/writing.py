"""From a Vocabulary to the tokenizer files that transformers loads."""

from __future__ import annotations

import json
from typing import Any

from loadstone._errors import GET_AGAIN, DamagedError, FormatError
from loadstone._models.assets import render_json
from loadstone._models.tokenizers import pretokenizers
from loadstone._models.tokenizers.files import CONFIG, DEFINITION
from loadstone._models.tokenizers.sentencepiece import merges_of_scores
from loadstone._models.tokenizers.special import TEMPLATE_FILE, TEMPLATE_FOLDER
from loadstone._models.tokenizers.vocabulary import (
    ADD_BOS,
    ADD_EOS,
    BYTE_LEVEL,
    CLEAN_SPACES,
    CONTROL,
    DEFAULT_TEMPLATE,
    NFC,
    PREPEND_SCHEME,
    SENTENCEPIECE,
    SPACE,
    SPACE_PREFIX,
    UNKNOWN,
    USER_DEFINED,
    Vocabulary,
    padding_token,
)
from loadstone._text import quoted

_ANY_CLASS = "PreTrainedTokenizerFast"  # it takes tokenizer.json as it is
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}  # llama.cpp's, where a file has none
# llama.cpp knows these by their text.
_TURN_ENDS = "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"


def special_ids(vocabulary: Vocabulary) -> dict[str, int]:
    defaults = _SENTENCEPIECE_IDS if vocabulary.model == SENTENCEPIECE else {}
    ids = {
        role: token_id for role, token_id in defaults.items() if token_id < len(vocabulary.types)
    }
    if UNKNOWN in vocabulary.types:
        ids["unk"] = vocabulary.types.index(UNKNOWN)
    return ids | vocabulary.special_ids


def stop_ids(vocabulary: Vocabulary) -> list[int]:
    """The tokens that end a reply."""
    ids, tokens = special_ids(vocabulary), vocabulary.tokens
    template = vocabulary.chat_templates.get(DEFAULT_TEMPLATE, "")
    stops = [ids[role] for role in ("eos", "eot", "eom") if role in ids]
    stops += [tokens.index(text) for text in _TURN_ENDS if text in template and text in tokens]
    return list(dict.fromkeys(stops))


def tokenizer_files(vocabulary: Vocabulary, context: int, label: str | None) -> dict[str, bytes]:
    """By name. `context` is the most tokens that the model takes."""
    if vocabulary.model == BYTE_LEVEL:
        stages, tokenizer_class, adds_bos = _byte_level(vocabulary, label)
    else:
        stages, tokenizer_class, adds_bos = _sentencepiece(vocabulary), _ANY_CLASS, True
    ids = _ids(vocabulary, label)
    stages["model"] = {"type": "BPE", **stages["model"], "vocab": ids}
    definition = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": _added_tokens(vocabulary),
        "post_processor": _post_processor(vocabulary, adds_bos),
        **stages,
    }
    try:
        files = {DEFINITION: json.dumps(definition, ensure_ascii=False).encode()}
    except UnicodeEncodeError as error:
        raise FormatError(
            label,
            "some of its tokens are not UTF-8, which tokenizer.json cannot hold. Get the model's "
            "original folder.",
        ) from error
    files[CONFIG] = render_json(_config(vocabulary, tokenizer_class, context))
    for name, template in vocabulary.chat_templates.items():
        path = TEMPLATE_FILE if name == DEFAULT_TEMPLATE else f"{TEMPLATE_FOLDER}/{name}.jinja"
        files[path] = template.encode()
    return files


def _byte_level(vocabulary: Vocabulary, label: str | None) -> tuple[dict[str, Any], str, bool]:
    """The stages of tokenizer.json, the class, and whether llama.cpp adds a BOS by default."""
    entry = pretokenizers.named(vocabulary.pre_tokenizer)
    if entry is None:
        raise FormatError(
            label,
            f"loadstone does not know how its pre-tokenizer {quoted(vocabulary.pre_tokenizer)} "
            "splits text. Get the model's original folder, or leave the layout out.",
        )
    known = set(vocabulary.tokens)
    for merge in vocabulary.merges or ():
        left, _, right = merge.partition(" ")
        if not (left in known and right in known and left + right in known):
            raise DamagedError(label, f"the merge {quoted(merge)} is not of tokens. {GET_AGAIN}")
    is_own_name = entry.name == vocabulary.pre_tokenizer
    normalises = vocabulary.options.get(NFC, entry.nfc and is_own_name)
    stages = {
        "normalizer": {"type": "NFC"} if normalises else None,
        "pre_tokenizer": pretokenizers.definition(entry),
        "decoder": pretokenizers.byte_level(),
        "model": {"ignore_merges": entry.ignore_merges, "merges": vocabulary.merges or []},
    }
    # transformers 5 builds the stages from such a class, so it must agree with them.
    fits_class = is_own_name and normalises == entry.nfc
    return stages, (fits_class and entry.tokenizer_class) or _ANY_CLASS, entry.adds_bos


def _sentencepiece(vocabulary: Vocabulary) -> dict[str, Any]:
    unknown = special_ids(vocabulary).get("unk")
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    scheme = "never"
    if vocabulary.options.get(SPACE_PREFIX, True):
        scheme = "always" if vocabulary.options.get(PREPEND_SCHEME) == "always" else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme}
    return {
        "normalizer": None,
        "pre_tokenizer": {**metaspace, "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "unk_token": None if unknown is None else vocabulary.tokens[unknown],
            "fuse_unk": True,
            "byte_fallback": True,
            "merges": merges_of_scores(vocabulary),
        },
    }


def _ids(vocabulary: Vocabulary, label: str | None) -> dict[str, int]:
    """Padding at the end goes. Added tokens are listed too, which is what fixes their ids."""
    tokens, count = vocabulary.tokens, len(vocabulary.tokens)
    while count and tokens[count - 1] == padding_token(count - 1):
        count -= 1
    ids = {token: token_id for token_id, token in enumerate(tokens[:count])}
    if len(ids) < count:
        raise DamagedError(label, f"its tokenizer has a token twice. {GET_AGAIN}")
    return ids


def _added_tokens(vocabulary: Vocabulary) -> list[dict[str, Any]]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": token_id, "content": text, **flags, "special": kind != USER_DEFINED}
        for token_id, (text, kind) in enumerate(
            zip(vocabulary.tokens, vocabulary.types, strict=True)
        )
        if kind in (CONTROL, UNKNOWN, USER_DEFINED) and text != padding_token(token_id)
    ]


def _post_processor(vocabulary: Vocabulary, adds_bos: bool) -> dict[str, Any] | None:
    ids, options = special_ids(vocabulary), vocabulary.options
    before = [ids["bos"]] if options.get(ADD_BOS, adds_bos) and "bos" in ids else []
    after = [ids["eos"]] if options.get(ADD_EOS) and "eos" in ids else []
    if not before and not after:
        return None
    texts = {token_id: vocabulary.tokens[token_id] for token_id in before + after}

    def pieces(sequence: str, type_id: int) -> list[dict[str, Any]]:
        marks = [{"SpecialToken": {"id": texts[i], "type_id": type_id}} for i in before + after]
        text = {"Sequence": {"id": sequence, "type_id": type_id}}
        return [*marks[: len(before)], text, *marks[len(before) :]]

    return {
        "type": "TemplateProcessing",
        "single": pieces("A", 0),
        "pair": pieces("A", 0) + pieces("B", 1),
        "special_tokens": {
            text: {"id": text, "ids": [token_id], "tokens": [text]}
            for token_id, text in texts.items()
        },
    }


def _config(vocabulary: Vocabulary, tokenizer_class: str, context: int) -> dict[str, Any]:
    config: dict[str, Any] = {
        "tokenizer_class": tokenizer_class,
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": vocabulary.options.get(CLEAN_SPACES, False),
    }
    ids = special_ids(vocabulary)
    for role in ("bos", "eos", "unk", "sep", "pad", "mask"):
        # Naming an ordinary token here would make transformers cut it out of every text.
        if role in ids and vocabulary.types[ids[role]] in (CONTROL, UNKNOWN, USER_DEFINED):
            config[f"{role}_token"] = vocabulary.tokens[ids[role]]
        elif role not in ("sep", "mask"):
            config[f"{role}_token"] = None  # or the class would add a token of its own
    if vocabulary.options.get(SPACE_PREFIX) is False:
        config["add_prefix_space"] = False
    return config
