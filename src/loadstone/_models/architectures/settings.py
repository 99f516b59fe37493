"""A config as transformers understands it, with its defaults filled in."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from loadstone._errors import FormatError
from loadstone._models.architectures.table import Architecture, architecture, model_types
from loadstone._text import quoted

_LARGEST_UINT32 = (1 << 32) - 1
_LARGEST_FLOAT32 = 3.4e38


class Settings:
    def __init__(self, kind: Architecture, config: Mapping[str, Any], label: str | None) -> None:
        self.architecture, self.label = kind, label
        inner = config.get(kind.inner_config or "")
        stated = dict(config)
        if isinstance(inner, dict):
            stated |= {name: value for name, value in inner.items() if name != "architectures"}
        self.stated = {kind.aliases.get(name, name): value for name, value in stated.items()}
        """What the config itself gives."""

    @classmethod
    def of_config(cls, config: Mapping[str, Any], label: str | None) -> Settings:
        """Refuses an architecture that has no data file."""
        model_type, known = config.get("model_type"), model_types()
        if model_type not in known:
            raise FormatError(
                label,
                f"loadstone cannot write the model_type {shown(model_type)} "
                f"(architectures {shown(config.get('architectures'))}) as GGUF. It writes "
                f"{', '.join(known)}. For others, use llama.cpp's convert_hf_to_gguf.py.",
            )
        return cls(architecture(model_type), config, label)

    def get(self, name: str) -> Any:
        kind = self.architecture
        value = self.stated.get(name, kind.defaults.get(name))
        if value is None and name in kind.formulas:
            return self.evaluate(kind.formulas[name])
        return value

    def count(self, name: str) -> int:
        return self.as_count(name, self.get(name))

    def as_count(self, name: str, value: Any) -> int:
        """A whole number that GGUF can hold, and that can be divided by."""
        number = self.as_number(name, value)
        if number % 1 or number > _LARGEST_UINT32:
            raise self.invalid(name, value, "a whole number of 32 bits")
        return int(number)

    def as_number(self, name: str, value: Any) -> float:
        if type(value) not in (int, float) or not 0 < value < _LARGEST_FLOAT32:
            raise self.invalid(name, value, "a positive number")
        return float(value)

    def evaluate(self, formula: str) -> int:
        words = ["*", *formula.split()]
        result = 1
        for operator, word in zip(words[::2], words[1::2], strict=True):
            operand = int(word) if word.isdigit() else self.count(word)
            result = result * operand if operator == "*" else result // operand
        return result

    @property
    def layers(self) -> int:
        return self.count(self.architecture.metadata["block_count"].setting)

    @property
    def context(self) -> int:
        return self.count(self.architecture.metadata["context_length"].setting)

    def invalid(self, name: str, value: Any, expected: str) -> FormatError:
        return FormatError(
            self.label, f"its setting {quoted(name)} is {shown(value)}, not {expected}. Correct it."
        )

    def unsupported(self, name: str, value: Any, reason: str) -> FormatError:
        """`reason` continues a sentence that starts with llama.cpp."""
        return FormatError(
            self.label,
            f"its config has {name} = {shown(value)}, and llama.cpp {reason}, so a GGUF file would "
            "compute a different model. Keep the model in another format or, if it was not "
            "trained that way, correct the config.",
        )


def shown(value: Any, width: int = 200) -> str:
    """A value as its JSON file spells it, cut to fit in a message."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= width else f"{text[:width]}..."
