"""The tokenizer's files in a model folder, parsed, and the errors about them."""

from __future__ import annotations

from typing import Any, TypeVar

from loadstone._errors import DamagedError, FormatError
from loadstone._formats.reading import decode_text
from loadstone._lazy import cached_property
from loadstone._models.architectures.settings import shown
from loadstone._models.assets import Assets
from loadstone._models.tokenizers.pretokenizers import definition, pre_tokenizers

DEFINITION, CONFIG, SENTENCEPIECE_MODEL = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
)
_SPECIAL_TOKENS, _ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
_VOCABULARY, _MERGES = "vocab.json", "merges.txt"
# Without a tokenizer.json, the class says how text is split. These are the defaults for each type.
_CLASSES = {
    "gpt2": "GPT2Tokenizer",
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
}

Kind = TypeVar("Kind")


class TokenizerFiles:
    def __init__(self, assets: Assets, model_type: str) -> None:
        self.assets, self._model_type = assets, model_type
        self.config = assets.json(CONFIG) or {}
        self.special_tokens = assets.json(_SPECIAL_TOKENS) or {}

    @cached_property
    def definition(self) -> dict[str, Any]:
        """What tokenizer.json holds or would hold. It is empty for SentencePiece alone."""
        if (stated := self.assets.json(DEFINITION)) is not None:
            return stated
        if self.assets.has(SENTENCEPIECE_MODEL) or not self.assets.has(_VOCABULARY):
            return {}
        name = self.config.get("tokenizer_class") or _CLASSES.get(self._model_type)
        known = pre_tokenizers().values()
        entry = next(
            (e for e in known if e.tokenizer_class == str(name).removesuffix("Fast")), None
        )
        if entry is None or self.config.get("add_prefix_space"):
            option = "add_prefix_space in" if entry else "tokenizer_class"
            raise self.unsupported(option, name, CONFIG)
        if (merges := self.text(_MERGES)) is None:
            raise self.damaged(f"it needs a {_MERGES} beside it", _VOCABULARY)
        lines = [line for line in merges.split("\n") if line and not line.startswith("#version")]
        model = {"vocab": self.assets.json(_VOCABULARY), "merges": lines}
        return {"pre_tokenizer": definition(entry), "model": model}

    @cached_property
    def added_tokens(self) -> list[dict[str, Any]]:
        """As tokenizer.json lists them."""
        return self._checked(self.field(self.definition, "added_tokens", list), DEFINITION)

    @cached_property
    def configured_tokens(self) -> list[dict[str, Any]]:
        """The added tokens of the other files, in the same form. A later one takes precedence."""
        by_text = self.assets.json(_ADDED_TOKENS) or {}
        listed = [{"id": token_id, "content": text} for text, token_id in by_text.items()]
        decoder = self.field(self.config, "added_tokens_decoder", dict, CONFIG)
        configured = [
            {**entry, "id": int(key)} if key.isdecimal() and isinstance(entry, dict) else entry
            for key, entry in decoder.items()
        ]
        return self._checked(listed, _ADDED_TOKENS) + self._checked(configured, CONFIG)

    def _checked(self, tokens: list[Any], file: str) -> list[dict[str, Any]]:
        for token in tokens:
            match token:
                case {"id": int(token_id), "content": str()} if token_id >= 0:
                    continue
            raise self.damaged(f"the added token {shown(token)} lacks its id or its text", file)
        return tokens

    def steps(self, stage: str) -> list[dict[str, Any]]:
        """The normalizer, pre_tokenizer or post_processor, with sequences unpacked."""
        steps, pending = [], [self.definition.get(stage)]
        while pending:
            match step := pending.pop():
                case None:
                    pass
                case {"type": "Sequence"}:
                    lists = [value for value in step.values() if isinstance(value, list)]
                    pending += [inner for items in lists for inner in reversed(items)]
                case dict():
                    steps.append(step)
                case _:
                    raise self.damaged(f"its {stage} is {shown(step)}")
        return steps

    def field(
        self, parent: dict[str, Any], name: str, kind: type[Kind], file: str = DEFINITION
    ) -> Kind:
        """A list or a table, which is empty if it is absent."""
        value = parent.get(name) or kind()
        if not isinstance(value, kind):
            raise self.damaged(f"its {name} is {shown(value)}", file)
        return value

    def text(self, name: str) -> str | None:
        """With line ends as Python reads them, whichever system saved the file."""
        data = self.assets.read(name)
        return None if data is None else decode_text(data).replace("\r\n", "\n")

    def damaged(self, what: str, file: str = DEFINITION) -> DamagedError:
        return DamagedError(
            self.assets.describe(file), f"{what}. Save or download the tokenizer again."
        )

    def unsupported(self, what: str, value: Any, file: str = DEFINITION) -> FormatError:
        return FormatError(
            self.assets.describe(file),
            f"loadstone knows no match in llama.cpp for its {what} {shown(value, 600)}, and with "
            "another the model would get tokens that it was not trained on. Keep the model in "
            "another format, or try llama.cpp's convert_hf_to_gguf.py.",
        )
