"""An adapter's settings, from PEFT's adapter_config.json or from diffusers' metadata."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loadstone._errors import DamagedError, FormatError
from loadstone._lazy import cached_property
from loadstone._models.patterns import starts_like
from loadstone._text import quoted

# Each of these changes the formula, or the base that the adapter was trained on.
_VARIANTS = (
    *("layer_replication", "trainable_token_indices", "target_parameters", "use_qalora"),
    *("alora_invocation_tokens", "arrow_config", "use_bdlora", "kasa_config"),
)
# The others, such as PiSSA, take the adapter's first value out of the base.
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_DEFAULT_ALPHA = 8
_PLAIN_NAME = re.compile(r"\w+(?:\.\w+)*")
_LARGEST_ALPHA = 1e30  # well inside float32


@dataclass(frozen=True)
class Options:
    """Ranks and targets are not here: the tensors show them."""

    values: Mapping[str, Any]
    file: str | None

    def __post_init__(self) -> None:
        if str(self.values.get("peft_type") or "LORA").upper() != "LORA":
            raise self._unknown("peft_type", "Merge it with PEFT.")
        if str(self.values.get("init_lora_weights")).lower() not in _PLAIN_INITS:
            remedy = (
                "It was trained on a changed base. Have PEFT save it as a plain LoRA "
                "(path_initial_model_for_weight_conversion), or merge it with PEFT."
            )
            raise self._unknown("init_lora_weights", remedy)
        for key in _VARIANTS:
            if self.values.get(key):
                raise self._unknown(key, "Merge it with PEFT, if PEFT can.")

    def _unknown(self, key: str, remedy: str) -> FormatError:
        value = quoted(str(self.values[key]), 80)
        return FormatError(
            self.file, f"an adapter whose {key} is {value} cannot be merged. {remedy}"
        )

    def has(self, key: str) -> bool:
        return bool(self.values.get(key))

    def scaling(self, module: str, rank: int) -> float:
        """What the product of a module's two factors is multiplied by."""
        alpha = self._alpha(module)
        if type(alpha) not in (int, float) or not abs(alpha) < _LARGEST_ALPHA:
            raise DamagedError(
                self.file, f"the alpha of {quoted(module)} is not a number. Correct it."
            )
        return float(alpha) / (math.sqrt(rank) if self.has("use_rslora") else rank)

    def _alpha(self, module: str) -> Any:
        """That of the first pattern to match the name's end, from its start or after a dot."""
        parts = module.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        keys = (None, *(ending.replace("_", ".") for ending in endings))
        for _, pattern, alpha in sorted(p for key in keys for p in self._patterns.get(key, ())):
            if starts_like(rf"(?:.*\.)?(?:{pattern})$", self.file)(module):
                return alpha
        return self.values.get("lora_alpha", _DEFAULT_ALPHA)

    @cached_property
    def _patterns(self) -> dict[str | None, list[tuple[int, str, Any]]]:
        """There may be one for each module, so plain names are filed by their text."""
        patterns = self.values.get("alpha_pattern") or {}
        if not isinstance(patterns, dict):
            raise DamagedError(self.file, "alpha_pattern is not an object. Correct it.")
        filed: dict[str | None, list[tuple[int, str, Any]]] = {}
        for place, (pattern, alpha) in enumerate(patterns.items()):
            key = pattern.replace("_", ".") if _PLAIN_NAME.fullmatch(pattern) else None
            filed.setdefault(key, []).append((place, pattern, alpha))
        return filed

    def has_own_copy(self, name: str) -> bool:
        """Whether a tensor is in a module that was copied and trained whole."""
        modules = self.values.get("modules_to_save")
        return isinstance(modules, list) and any(f"{module}." in name for module in modules)
