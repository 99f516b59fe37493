"""What a model's config and side files say of its quantisation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from loadstone._errors import DamagedError, FormatError, LoadstoneError
from loadstone._models.model import Model
from loadstone._text import quoted

# MLX writes the first two alike. Early compressed-tensors wrote the third.
_KEYS = ("quantization", "quantization_config", "compression_config")
_SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": "",
}
_OLD_AWQ_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


@dataclass(frozen=True)
class Settings:
    """The quantisation entry of a config. Without one, `method` is None."""

    method: str | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    file: str | None = None
    parsed: dict[str, Any] = field(default_factory=dict)
    """Where a scheme keeps what it has worked out from the values, for the next layer."""

    def within(self, values: Any, what: str) -> Settings:
        """An object that is nested in this one."""
        if not isinstance(values, dict):
            raise DamagedError(self.file, f"{quoted(what)} is not an object. Correct the file.")
        return Settings(self.method, values, self.file)

    def count(self, key: str, most: int = 1 << 40) -> int:
        """A whole number from 1 to `most`."""
        value = self.values.get(key)
        if type(value) is not int or not 1 <= value <= most:
            raise self.unknown(key)
        return value

    def block(self, key: str) -> tuple[int, int]:
        """The rows and columns of a block."""
        match self.values.get(key):
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise self.unknown(key)

    def choice(self, key: str, *known: str) -> str:
        """One of `known`, in any letter case. The first is the default."""
        value = str(self.values.get(key) or known[0]).lower()
        if value not in known:
            raise self.unknown(key)
        return value

    def unknown(self, key: str) -> FormatError:
        value = quoted(str(self.values[key]), 80) if key in self.values else "missing"
        return FormatError(
            self.file,
            f"{self.method} weights whose {key} is {value} cannot be dequantised. Use the library "
            "that wrote them, or leave out dequantize to keep them as they are stored.",
        )


def read_settings(model: Model) -> Settings:
    """From the config, or else from the file that the quantising tool keeps beside it."""
    beside = next(_side_files(model), Settings())
    for values in _entries(model.config or {}):
        method = _method(values)
        # A side file may say what an older transformers left out, such as checkpoint_format.
        merged = {**beside.values, **values} if beside.method == method else values
        return Settings(method, merged, model.assets.describe(model.config_name))
    return beside


def method_of(model: Model) -> str | None:
    """The config's method, for work that a broken config must not stop."""
    try:
        return read_settings(model).method
    except LoadstoneError:
        return None


def _entries(config: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A model of several parts may keep the entry in a part's config, such as text_config."""
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        yield from (part[key] for key in _KEYS if _is_entry(key, part.get(key)))


def _is_entry(key: str, value: Any) -> bool:
    if not isinstance(value, dict) or not value:
        return False
    # Other programs use the shorter keys for other things.
    return key == "quantization_config" or bool(_method(value))


def _method(values: Mapping[str, Any]) -> str:
    if method := values.get("quant_method"):
        return str(method).lower()
    if values.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    if "quant_algo" in values:
        return "modelopt"
    return "mlx" if values.keys() >= {"bits", "group_size"} and "sym" not in values else ""


def _side_files(model: Model) -> Iterator[Settings]:
    for name, method in _SIDE_FILES.items():
        if values := model.assets.json(name):
            if isinstance(values.get("quantization"), dict):
                values = values["quantization"]
            values = {_OLD_AWQ_NAMES.get(key, key): value for key, value in values.items()}
            method = str(values.get("quant_method") or method).lower()
            yield Settings(method, values, model.assets.describe(name))


def without_settings(model: Model) -> Model:
    """The model, with nothing left that tells a loader to expect quantised weights."""
    model = model.with_assets({name: None for name in _SIDE_FILES if model.assets.has(name)})
    if model.config is None:
        return model
    config = _plain(model.config)
    return model.with_config(
        {key: _plain(value) if isinstance(value, dict) else value for key, value in config.items()}
    )


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in config.items()
        if key not in ("quantization_config", "_pre_quantization_dtype", "quantize_activations")
        if not (key in _KEYS and _is_entry(key, value))
    }
