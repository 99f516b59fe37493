"""Sliding-window attention, in a config and in GGUF."""

from __future__ import annotations

from typing import Any

from loadstone._formats.gguf.metadata import UINT32, Value
from loadstone._models.architectures.settings import Settings

_SIZE, _PERIOD = "attention.sliding_window", "attention.sliding_window_pattern"
_SLIDING, _FULL = "sliding_attention", "full_attention"


def window_metadata(settings: Settings, notes: list[str]) -> dict[str, Value]:
    """Refuses a window that llama.cpp would not apply as transformers does."""
    window = settings.architecture.window
    if window is None or (window.switch and not settings.get(window.switch)):
        return {}
    layer_types = _layer_types(settings)
    if _SLIDING not in layer_types or settings.get("sliding_window") is None:
        return {}
    size = settings.count("sliding_window")
    if window.period is not None:
        return {_SIZE: Value(UINT32, size), **_period(settings, layer_types, window.period)}
    if size >= settings.context:
        return {}
    if window.tolerated is None or size < window.tolerated:
        name = f"{window.switch} on, with sliding_window" if window.switch else "sliding_window"
        raise settings.unsupported(name, size, "attends to the whole context in this architecture")
    notes.append(
        f"llama.cpp does not apply this architecture's sliding_window, so it computes the same "
        f"model only in a context of up to {size:,} tokens"
    )
    return {}


def _layer_types(settings: Settings) -> list[str]:
    window, layers = settings.architecture.window, settings.layers
    assert window
    stated = settings.get("layer_types")
    if stated is not None:
        if not isinstance(stated, list) or len(stated) != layers:
            raise settings.invalid("layer_types", stated, f"a list of {layers:,} kinds")
        if any(kind not in (_SLIDING, _FULL) for kind in stated):
            raise settings.unsupported("layer_types", stated, "has no such attention here")
        return stated
    if window.period is not None:
        period = settings.get("sliding_window_pattern") or window.period
        return _alternating(layers, settings.as_count("sliding_window_pattern", period))
    first = window.first_layer and settings.get(window.first_layer)
    first = settings.as_count(str(window.first_layer), first) if first else 0
    return [_FULL if layer < first else _SLIDING for layer in range(layers)]


def _period(settings: Settings, layer_types: list[str], usual: int) -> dict[str, Value]:
    layers = len(layer_types)
    if layer_types == _alternating(layers, usual):
        return {}
    period = [*layer_types, _FULL].index(_FULL) + 1
    if layer_types != _alternating(layers, period):
        raise settings.unsupported("layer_types", layer_types, "needs them to repeat evenly")
    return {_PERIOD: Value(UINT32, period)}


def _alternating(layers: int, period: int) -> list[str]:
    return [_SLIDING if (layer + 1) % period else _FULL for layer in range(layers)]


def window_config(settings: Settings, keys: dict[str, Any]) -> dict[str, Any]:
    """The config's entries. It takes the keys that it understands out of `keys`."""
    window = settings.architecture.window
    size = keys.pop(_SIZE, None)
    if window is None or window.period is None:
        return {}
    period = keys.pop(_PERIOD, window.period)
    if not size:
        period = 1
    config = {"sliding_window": size or settings.context}
    if isinstance(period, list):
        return {**config, "layer_types": [_SLIDING if slides else _FULL for slides in period]}
    period = settings.as_count(_PERIOD, period)
    layer_types = _alternating(settings.layers, period)
    return {**config, "sliding_window_pattern": period, "layer_types": layer_types}
