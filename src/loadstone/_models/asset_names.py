"""Which files of a model folder its loaders read. Nothing else is copied: it may be private."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from loadstone._filesets.hub_names import ADAPTER_CONFIG, CONFIG, MODULES, PEFT, PIPELINE_INDEX

# What says which model the weights are.
MODEL_FILES = (
    *(CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX, MODULES, "generation_config.json"),
    *("quantize_config.json", "quant_config.json", "quantization_config.json"),
    *("hf_quant_config.json", "params.json", "open_clip_config.json"),
    *("modular_model_index.json", "modular_config.json", "model_config.yaml"),
    *("sentence_bert_config.json", "config_sentence_transformers.json", "router_config.json"),
)
# The names in transformers' own tokenizers, and in mistral-common's.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model"),
    *("sentencepiece.bpe.model", "sentencepiece.model", "spm.model", "spm_char.model"),
    *("source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
    *("bpe.codes", "dict.txt", "byte_maps.json", "emoji.json", "entity_vocab.json"),
    *("normalizer.json", "prophetnet.tokenizer", "word_pronunciation.json", "word_shape.json"),
    *("tiktoken.model", "tekken.json", "chat_template.jinja", "chat_template.json"),
)
_OTHER_FILES = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "scheduler_config.json", "guider_config.json"),
    *("lstm_config.json", "cnn_config.json", "wordembedding_config.json"),
    *("whitespacetokenizer_config.json", "phrasetokenizer_config.json", "idf.json"),
)
KNOWN = (*MODEL_FILES, *TOKENIZER_FILES, *_OTHER_FILES)
TEMPLATES = "additional_chat_templates"
ADAPTER_FILES = (ADAPTER_CONFIG, *PEFT.order)

# Vocabularies that a model's own code names, and files with a version or a family in their name.
_PATTERNS = re.compile(
    r"[^.].*\.(tiktoken|spm|vocab|codes|bpe)"
    r"|(?!\.).*(tok|piece|spm|bpe|vocab|^sp\b).*\.model(\.v\d\w*)?"
    r"|(?!\.).*vocab.*\.(json|txt)"
    r"|tokenizer\.\d[\d.]*\.json"
    r"|sentence_[\w-]+_config\.json"
    # As transformers names a model's own code, which a config need not mention.
    r"|(modeling|configuration|tokenization|(image_|video_)?processing|feature_extraction)_\w+\.py",
    re.IGNORECASE,
)
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from[ \t]+\.([\w.]*)[ \t]+import[ \t]+\(?([\w, \t]*)", re.M)
_QUOTED_FILE = re.compile(r"""["']([\w.-]+\.\w+)["']""")
_VOCABULARY_TABLE = re.compile(r"vocab_files_names\s*=\s*\{([^{}]{0,2000})\}", re.IGNORECASE)


def is_asset(name: str) -> bool:
    return name in KNOWN or _PATTERNS.fullmatch(name) is not None


def code_named_by(config: Mapping[str, Any]) -> Iterator[str]:
    """The Python files in which a config says that its classes are."""
    references: list[Any] = []
    if isinstance(classes := config.get("auto_map"), dict):
        for value in classes.values():
            references += value if isinstance(value, list) else [value]
    if isinstance(pipelines := config.get("custom_pipelines"), dict):
        references += [task.get("impl") for task in pipelines.values() if isinstance(task, dict)]
    if isinstance(own := config.get("_class_name"), list):
        references.append(".".join(map(str, own)))
    for reference in references:
        if isinstance(reference, str):
            yield from code_file(reference)
    for value in config.values():
        if isinstance(value, dict) and "auto_map" in value:
            yield from code_named_by(value)


def code_file(reference: str) -> Iterator[str]:
    """The file behind 'module.Class', if that can be a file of the folder."""
    module = reference.rpartition("--")[2].rpartition(".")[0]
    if re.fullmatch(r"[\w-]+(\.[\w-]+)*", module):
        yield module.replace(".", "/") + ".py"


def named_by_code(name: str, source: str) -> Iterator[str]:
    """The files that a Python file imports from beside itself, or names as its vocabulary."""
    parent = name[: name.rfind("/") + 1]
    for module, members in _RELATIVE_IMPORT.findall(source):
        for imported in [module] if module else re.findall(r"\w+", members):
            if not imported.startswith("."):
                path = parent + imported.replace(".", "/")
                yield from (f"{path}.py", f"{path}/__init__.py")
    for table in _VOCABULARY_TABLE.findall(source):
        yield from _QUOTED_FILE.findall(table)
