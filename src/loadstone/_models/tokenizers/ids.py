"""Which token has which id, whatever the kind of tokenizer."""

from __future__ import annotations

from typing import Any

from loadstone._models.model import Model
from loadstone._models.tokenizers.files import CONFIG, DEFINITION, TokenizerFiles
from loadstone._models.tokenizers.sentencepiece import read_tokens

_SENTENCEPIECE = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
_BY_TOKEN, _BY_LINE = "vocab.json", "vocab.txt"
VOCABULARY_FILES = (DEFINITION, _BY_TOKEN, _BY_LINE, *_SENTENCEPIECE, "added_tokens.json", CONFIG)


def token_ids(model: Model) -> dict[str, int]:
    """Empty if the model has no tokenizer."""
    if listed := model.metadata.get("tokenizer.ggml.tokens"):
        return {str(token): number for number, token in enumerate(listed)}
    files = TokenizerFiles(model.assets, "")
    tokens = {number: token for token, number in _ordinary(model, files).items()}
    if not tokens:
        return {}
    added = files.added_tokens if model.assets.has(DEFINITION) else []
    tokens |= {entry["id"]: entry["content"] for entry in [*added, *files.configured_tokens]}
    return {token: number for number, token in tokens.items()}


def _ordinary(model: Model, files: TokenizerFiles) -> dict[str, int]:
    assets = model.assets
    vocabulary: Any
    if assets.has(DEFINITION):
        file, vocabulary = DEFINITION, files.field(files.definition, "model", dict).get("vocab")
        if isinstance(vocabulary, list) and all(isinstance(v, list) and v for v in vocabulary):
            vocabulary = {str(entry[0]): number for number, entry in enumerate(vocabulary)}
    elif assets.has(_BY_TOKEN):
        file, vocabulary = _BY_TOKEN, assets.json(_BY_TOKEN)
    elif (text := files.text(_BY_LINE)) is not None:
        return {token: number for number, token in enumerate(text.removesuffix("\n").split("\n"))}
    else:
        name = next(filter(assets.has, _SENTENCEPIECE), None)
        data = assets.read(name) if name else None
        tokens = read_tokens(data, assets.describe(name), model.limits) if name and data else []
        return {token: number for number, token in enumerate(tokens)}
    if not isinstance(vocabulary, dict) or not all(
        type(n) is int and n >= 0 for n in vocabulary.values()
    ):
        raise files.damaged("it does not give each token an id", file)
    return vocabulary
