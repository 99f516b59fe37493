"""The files that a model folder needs besides its weights."""

from __future__ import annotations

from loadstone._filesets.search import INDEX
from loadstone._storage.folders import Folder

# What transformers and its kin keep beside the weights: configs, tokenizers, chat templates,
# and the code of a custom model.
_COMPANIONS = (".json", ".txt", ".model", ".spm", ".jinja", ".tiktoken", ".vocab", ".codes", ".py")
# Asked for one by one where a folder cannot be listed, as on a plain web server.
_USUAL = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
)


def companion_names(folder: Folder) -> list[str]:
    return [
        name
        for name in folder.names() or _USUAL
        if name.endswith(_COMPANIONS) and not name.startswith(".")
        if INDEX.removesuffix("json") not in name and folder.has(name)
    ]
