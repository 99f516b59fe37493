"""From a config to the architecture's metadata in GGUF, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from loadstone._errors import FormatError
from loadstone._formats.gguf.metadata import ARCHITECTURE, FLOAT32, UINT32, Value
from loadstone._models.architectures.rope import FACTORS, rope_config, rope_metadata
from loadstone._models.architectures.settings import Settings, shown
from loadstone._models.architectures.table import Architecture, architecture, model_types
from loadstone._models.architectures.tensors import EMBEDDING, HEAD, require_layers
from loadstone._models.architectures.window import window_config, window_metadata
from loadstone._numpy import Array, np
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted, some

_EXPERTS, _EXPERTS_USED = "expert_count", "expert_used_count"
_HEADS, _KEY_HEADS = "attention.head_count", "attention.head_count_kv"
# Keys that change nothing in the weights' meaning, or nothing with this value.
_HARMLESS = "pooling_type", "vocab_size", "tensor_data_layout"
_NEUTRAL = {_EXPERTS: 0, _EXPERTS_USED: 0, "attention.causal": True}


def require_supported(settings: Settings) -> None:
    """Refuse the options with which llama.cpp would compute something else."""
    kind = settings.architecture
    classes = settings.stated.get("architectures") or kind.classes[:1]
    if not isinstance(classes, list) or classes[0] not in kind.classes:
        raise settings.unsupported("architectures", classes, f"runs only {kind.classes[0]}")
    code = settings.stated.get("auto_map")
    if isinstance(code, dict) and any(name.startswith("AutoModel") for name in code):
        raise settings.unsupported("auto_map", code, "cannot run a model's own code")
    for name in kind.unsupported:
        if settings.get(name):
            raise settings.unsupported(name, settings.get(name), f"ignores that in {kind.gguf}")
    for name, values in kind.required.items():
        if settings.get(name) not in values:
            raise settings.unsupported(name, settings.get(name), f"always takes {shown(values[0])}")
    for name, value in _fixed(settings).items():
        if settings.get(name) != value:
            raise settings.unsupported(name, settings.get(name), f"takes {value} for this model")


def architecture_metadata(settings: Settings, notes: list[str]) -> dict[str, Value]:
    kind = settings.architecture
    keys = {}
    for key, (name, stored_as, _, if_stated) in kind.metadata.items():
        if if_stated and not settings.stated.get(name):
            continue
        if stored_as == "float32":
            keys[key] = Value(FLOAT32, settings.as_number(name, settings.get(name)))
        else:
            keys[key] = Value(UINT32, settings.count(name))
    if _KEY_HEADS in keys and keys[_HEADS].data % keys[_KEY_HEADS].data:
        name = kind.metadata[_KEY_HEADS].setting
        raise settings.invalid(name, settings.get(name), "a divisor of the number of heads")
    if _EXPERTS in keys and keys[_EXPERTS_USED].data > keys[_EXPERTS].data:
        name = kind.metadata[_EXPERTS_USED].setting
        raise settings.invalid(name, settings.get(name), "at most the number of experts")
    keys |= rope_metadata(settings) | window_metadata(settings, notes)
    return {f"{kind.gguf}.{key}": value for key, value in keys.items()}


def _fixed(settings: Settings) -> dict[str, int]:
    values: dict[str, int] = {}
    for name, formula, when in settings.architecture.fixed:
        if all(settings.get(other) == value for other, value in (when or {}).items()):
            values.setdefault(name, settings.evaluate(formula))
    return values


def config_of_gguf(
    metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], label: str | None
) -> dict[str, Any]:
    """The config with which transformers computes what llama.cpp does."""
    kind = _architecture_of(metadata, label)
    prefix = f"{kind.gguf}."
    keys = {
        key.removeprefix(prefix): short_decimal(value)
        for key, value in metadata.items()
        if key.startswith(prefix)
    }
    config: dict[str, Any] = {"architectures": [kind.classes[0]], "model_type": kind.model_type}
    config |= _take_settings(kind, keys, label)
    if EMBEDDING in tensors and tensors[EMBEDDING].ndim:
        config["vocab_size"] = len(tensors[EMBEDDING])
    config["tie_word_embeddings"] = HEAD not in tensors
    for name, rule in kind.tensors.items():
        if rule.when:
            config[rule.when] = config.get(rule.when) or name.format(layer=0) in tensors
    for name, values in kind.required.items():
        if name != "is_causal":
            config[name] = values[0]
    # A null takes the formula, where a missing setting would take transformers' default.
    settings = Settings(kind, dict.fromkeys(kind.formulas) | config, label)
    require_layers(settings, tensors)
    config |= {name: settings.get(name) for name in kind.formulas} | _fixed(settings)
    config |= rope_config(settings, keys, _read_factors(settings, tensors))
    config |= window_config(settings, keys)
    _require_understood(settings, keys)
    return config


def _architecture_of(metadata: Mapping[str, Any], label: str | None) -> Architecture:
    name = metadata.get(ARCHITECTURE)
    known = [kind for kind in map(architecture, model_types()) if kind.way_back]
    named = [kind for kind in known if kind.gguf == name]
    if not named:
        raise FormatError(
            label,
            f"its architecture is {shown(name)}, and loadstone knows transformers' layout only for "
            f"{', '.join(sorted({kind.gguf for kind in known}))}. Leave the layout out to keep "
            "GGUF's names.",
        )
    has_experts = bool(metadata.get(f"{name}.{_EXPERTS}"))
    return next((kind for kind in named if (_EXPERTS in kind.metadata) == has_experts), named[0])


def _take_settings(kind: Architecture, keys: dict[str, Any], label: str | None) -> dict[str, Any]:
    config: dict[str, Any] = {}
    checker = Settings(kind, {}, label)
    for key, (name, stored_as, optional, _) in kind.metadata.items():
        value, full_key = keys.pop(key, None), f"{kind.gguf}.{key}"
        if optional and not value:
            continue
        check = checker.as_number if stored_as == "float32" else checker.as_count
        if config.setdefault(name, check(full_key, value)) != value:
            raise FormatError(
                label,
                f"its {full_key} is {value}, and transformers needs it to be {name}, which is "
                f"{config[name]}. Get the model's original folder.",
            )
    return config


def _read_factors(settings: Settings, tensors: Mapping[str, Tensor]) -> Array | None:
    rope = settings.architecture.rope
    if FACTORS not in tensors or rope is None or "llama3" not in rope.scalings:
        return None
    if tensors[FACTORS].shape != (-(-settings.count("head_dim") // 2),):
        raise settings.invalid(FACTORS, tensors[FACTORS].shape, "half as long as a head")
    factors: Array = tensors[FACTORS].astype("float32").read()
    return factors


def _require_understood(settings: Settings, keys: Mapping[str, Any]) -> None:
    kind, neutral = settings.architecture, dict(_NEUTRAL)
    if kind.rope:
        neutral["rope.dimension_count"] = settings.count("head_dim")
    unknown = [
        f"{kind.gguf}.{key}"
        for key, value in keys.items()
        if key not in _HARMLESS and neutral.get(key) != value
    ]
    if unknown:
        raise FormatError(
            settings.label,
            f"loadstone knows no setting of {quoted(kind.classes[0])} for its metadata "
            f"{some(unknown)}. Leave the layout out to keep GGUF's names.",
        )


def short_decimal(value: Any) -> Any:
    """A float32 as the short decimal that was rounded to it: 1e-05, not 9.999999747e-06."""
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            return float(str(np.float32(value)))
    return value
