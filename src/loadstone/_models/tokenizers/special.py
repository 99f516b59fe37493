"""The special tokens, whether a text gets them by itself, and the chat templates."""

from __future__ import annotations

from typing import Any

from loadstone._models.architectures.settings import Settings, shown
from loadstone._models.tokenizers.files import CONFIG, TokenizerFiles
from loadstone._models.tokenizers.pretokenizers import pre_tokenizers
from loadstone._models.tokenizers.vocabulary import (
    ADD_BOS,
    ADD_EOS,
    ADD_SEP,
    DEFAULT_TEMPLATE,
    SENTENCEPIECE,
    Vocabulary,
)

TEMPLATE_FILE, TEMPLATE_FOLDER = "chat_template.jinja", "additional_chat_templates"
_CONFIGURED_ROLES = "bos", "eos", "unk", "sep", "pad", "mask"
_LISTS = "additional_special_tokens", "extra_special_tokens"


def named_special_tokens(files: TokenizerFiles) -> set[str]:
    """The texts that transformers makes special because the config names them."""
    entries = [_role_text(files, role) for role in _CONFIGURED_ROLES]
    for name in _LISTS:
        listed = files.config.get(name) or files.special_tokens.get(name)
        if isinstance(listed, dict | list):
            entries += listed.values() if isinstance(listed, dict) else listed
    return {text for entry in entries if (text := _text(entry))}


def _role_text(files: TokenizerFiles, role: str) -> str | None:
    key = f"{role}_token"
    return _text(files.config.get(key, files.special_tokens.get(key)))


def _text(entry: Any) -> str | None:
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def set_special_tokens(files: TokenizerFiles, vocabulary: Vocabulary, settings: Settings) -> None:
    """Fill in their ids, and the options that add them to a text."""
    ids, tokens = vocabulary.special_ids, vocabulary.tokens
    added = {token["content"] for token in files.added_tokens}
    for role in _CONFIGURED_ROLES:
        text, in_config = _role_text(files, role), settings.stated.get(f"{role}_token_id")
        # The tokenizer's word comes first: a fine-tune often changes it and not the model's config.
        if (text in added or role in ("bos", "eos")) and text in tokens:
            ids[role] = tokens.index(text)
            continue
        if role == "eos" and isinstance(in_config, list) and in_config:
            in_config = in_config[0]
        if type(in_config) is int and 0 <= in_config < len(tokens):
            ids[role] = in_config

    options = vocabulary.options
    for step in files.steps("post_processor"):
        if step.get("type") == "ByteLevel":
            options.setdefault(ADD_BOS, False)
            options.setdefault(ADD_EOS, False)
        elif step.get("type") == "TemplateProcessing":
            _apply_template(files, vocabulary, step)
        else:
            raise files.unsupported("post_processor", step)
    for name in (ADD_BOS, ADD_EOS, ADD_SEP):
        if isinstance(files.config.get(name), bool):
            options.setdefault(name, files.config[name])
    # Left unsaid, llama.cpp would add a token that tokenizer.json does not.
    assumed = (
        vocabulary.model == SENTENCEPIECE or pre_tokenizers()[vocabulary.pre_tokenizer].adds_bos
    )
    if (assumed and files.definition) or len(
        tokens
    ) == settings.architecture.tokenizer.size_without_bos:
        options.setdefault(ADD_BOS, False)


def _apply_template(files: TokenizerFiles, vocabulary: Vocabulary, step: dict[str, Any]) -> None:
    """llama.cpp can put its BOS before a text and its EOS after it, and nothing else."""
    single = _template_tokens(files, step, "single")
    if single.count(None) != 1:
        raise files.unsupported("post_processor", step)
    before, after = single[: single.index(None)], single[single.index(None) + 1 :]
    if max(len(before), len(after)) > 1 or any(t not in vocabulary.tokens for t in before + after):
        raise files.unsupported("post_processor", step)
    ids, options = vocabulary.special_ids, vocabulary.options
    if before:
        ids["bos"], options[ADD_BOS] = vocabulary.tokens.index(str(before[0])), True
    if after:
        last = vocabulary.tokens.index(str(after[0]))
        if ids.get("eos", last) != last:
            ids["eot"] = ids["eos"]  # so that it still ends a reply
        ids["eos"], options[ADD_EOS] = last, True

    pair = _template_tokens(files, step, "pair")
    if pair.count(None) == 2:
        rest = pair[pair.index(None) + 1 :]
        if between := rest[: rest.index(None)]:
            separators = [_role_text(files, "sep"), _role_text(files, "eos")]
            options[ADD_SEP] = any(text in separators for text in between[len(after) :])
            if options[ADD_SEP] and "eos" in ids:
                ids.setdefault("sep", ids["eos"])


def _template_tokens(files: TokenizerFiles, step: dict[str, Any], name: str) -> list[str | None]:
    """None stands for a text."""
    tokens: list[str | None] = []
    for piece in files.field(step, name, list):
        match piece:
            case {"SpecialToken": {"id": str(text)}}:
                tokens.append(text)
            case {"Sequence": _}:
                tokens.append(None)
            case _:
                raise files.damaged(f"its post_processor has the piece {shown(piece)}")
    return tokens


def chat_templates(files: TokenizerFiles) -> dict[str, str]:
    """By name. Files of their own take precedence over the config, as in transformers."""
    if (default := files.text(TEMPLATE_FILE)) is not None:
        templates = {DEFAULT_TEMPLATE: default}
        for path in files.assets.names():
            folder, _, name = path.partition("/")
            if folder == TEMPLATE_FOLDER and name.endswith(".jinja"):
                templates[name.removesuffix(".jinja")] = files.text(path) or ""
        return templates
    stated = (files.assets.json("chat_template.json") or files.config).get("chat_template")
    if stated is None or isinstance(stated, str):
        return {DEFAULT_TEMPLATE: stated} if stated else {}
    templates = {}
    for entry in stated if isinstance(stated, list) else [stated]:
        match entry:
            case {"name": str(name), "template": str(text)}:
                templates[name] = text
            case _:
                raise files.damaged(f"its chat_template has the entry {shown(entry)}", CONFIG)
    return templates
