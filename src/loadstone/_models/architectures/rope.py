"""Rotary position embeddings: their base and scaling, in a config and in GGUF."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from loadstone._dtypes import DTYPES
from loadstone._engine.stored import Stored
from loadstone._errors import FormatError
from loadstone._formats.gguf.metadata import BOOL, FLOAT32, STRING, UINT32, Value
from loadstone._models.architectures.settings import Settings, shown
from loadstone._numpy import Array, np
from loadstone._storage.memory import Memory
from loadstone._tensors.tensor import Tensor

FACTORS = "rope_freqs.weight"
"""GGUF holds Llama 3's scaling as a tensor, with a divisor for each frequency."""

_BASE, _LOCAL_BASE = "rope.freq_base", "rope.freq_base_swa"
_TYPE, _FACTOR = "rope.scaling.type", "rope.scaling.factor"
_ORIGINAL_KEY, _ORIGINAL = (
    "rope.scaling.original_context_length",
    "original_max_position_embeddings",
)
# llama.cpp computes YaRN with these values, whatever the keys say.
_YARN_CONSTANTS = {
    "beta_fast": ("rope.scaling.yarn_beta_fast", Value(FLOAT32, 32.0)),
    "beta_slow": ("rope.scaling.yarn_beta_slow", Value(FLOAT32, 1.0)),
    "extrapolation_factor": ("rope.scaling.yarn_ext_factor", Value(FLOAT32, 1.0)),
    "truncate": ("rope.scaling.yarn_truncate", Value(BOOL, True)),
}
_COMMON_OPTIONS = "rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL
_OPTIONS = {
    "default": ("factor",),
    "linear": ("factor",),
    "yarn": ("factor", "finetuned", *_YARN_CONSTANTS),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
_USUAL_LLAMA3_CONTEXT = 8192


class _Llama3(NamedTuple):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


def rope_metadata(settings: Settings) -> dict[str, Value]:
    """Refuses what llama.cpp would compute differently."""
    rope = settings.architecture.rope
    if rope is None:
        return {}
    options, local = _options(settings)
    scaling = _require_supported(settings, options, ["default", *rope.scalings])
    metadata = {}
    if scaling in ("linear", "yarn"):
        metadata[_TYPE] = Value(STRING, scaling)
        metadata[_FACTOR] = Value(FLOAT32, settings.as_number("factor", options.get("factor")))
    if scaling == "yarn":
        metadata[_ORIGINAL_KEY] = Value(UINT32, settings.as_count(_ORIGINAL, options[_ORIGINAL]))
        for name, (key, constant) in _YARN_CONSTANTS.items():
            if options.get(name, constant.data) != constant.data:
                reason = f"computes YaRN only with {shown(constant.data)}"
                raise settings.unsupported(name, options[name], reason)
            if name in options:
                metadata[key] = constant
    metadata[_BASE] = Value(FLOAT32, settings.as_number("rope_theta", options["rope_theta"]))
    if local is not None:
        _require_supported(settings, local, ["default"])
        theta = settings.as_number("rope_local_base_freq", local["rope_theta"])
        metadata[_LOCAL_BASE] = Value(FLOAT32, theta)
    return metadata


def rope_factors(settings: Settings) -> Tensor | None:
    """The tensor `FACTORS`, if the model needs it."""
    if settings.architecture.rope is None:
        return None
    options, _ = _options(settings)
    if options["rope_type"] != "llama3":
        return None
    numbers: list[Any] = [settings.as_number(name, options.get(name)) for name in _Llama3._fields]
    scaling = _Llama3(*numbers)
    if scaling.high_freq_factor < scaling.low_freq_factor:
        raise settings.invalid("high_freq_factor", scaling.high_freq_factor, "the larger factor")
    theta = settings.as_number("rope_theta", options["rope_theta"])
    factors = _llama3_factors(_wavelengths(theta, settings.count("head_dim")), scaling)
    source = Memory(factors.astype("<f4").tobytes())
    return Tensor(Stored(source, 0, DTYPES["float32"], factors.shape))


def _options(settings: Settings) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Those of the layers with full attention, and of the others if they have their own."""
    rope, stated = settings.architecture.rope, settings.stated
    assert rope
    given = _table(settings, stated, "rope_scaling") or _table(settings, stated, "rope_parameters")
    local = None
    if rope.local_theta is not None:
        by_layer = _table(settings, stated, "rope_parameters")
        given = _table(settings, by_layer, "full_attention")
        given |= _table(settings, stated, "rope_scaling")
        local = _table(settings, by_layer, "sliding_attention")
        local.setdefault("rope_theta", stated.get("rope_local_base_freq", rope.local_theta))
        local.setdefault("rope_type", local.get("type", "default"))
    options = {
        "rope_theta": stated.get("rope_theta", rope.theta),
        "rope_type": given.get("type", "default"),
        "partial_rotary_factor": stated.get("partial_rotary_factor") or 1,
        _ORIGINAL: settings.context,
        **given,
    }
    if stated.get(_ORIGINAL) and local is None:
        options[_ORIGINAL] = stated[_ORIGINAL]
    return options, local


def _table(settings: Settings, parent: Mapping[str, Any], name: str) -> dict[str, Any]:
    table = parent.get(name) or {}
    if not isinstance(table, dict):
        raise settings.invalid(name, table, "a table of options")
    return {option: value for option, value in table.items() if value is not None}


def _require_supported(settings: Settings, options: dict[str, Any], scalings: list[str]) -> str:
    scaling: str = options["rope_type"]
    if scaling not in scalings:
        reason = f"has only {', '.join(scalings)} there"
        raise settings.unsupported("the rope_scaling option rope_type", scaling, reason)
    if options.get("partial_rotary_factor", 1) != 1:
        fraction = options["partial_rotary_factor"]
        raise settings.unsupported("partial_rotary_factor", fraction, "rotates whole heads")
    for name, value in options.items():
        if name not in (*_COMMON_OPTIONS, *_OPTIONS[scaling]):
            option = f"the rope_scaling option {name[:100]}"
            raise settings.unsupported(option, value, "does not apply it")
    return scaling


def _wavelengths(theta: float, head_size: int) -> Array:
    # Here and below, each step rounds as in torch, so that the bytes are the converter's.
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    powers = (float(np.float32(theta)) ** exponents.astype(np.float64)).astype(np.float32)
    frequencies = 1 / powers
    wavelengths: Array = 1 / frequencies * (2 * math.pi)
    return wavelengths


def _llama3_factors(wavelengths: Array, scaling: _Llama3) -> Array:
    """Short waves keep their frequency, long ones are slowed by the factor, and the rest blend."""
    factor, low, high, context = scaling
    with np.errstate(all="ignore"):
        blend = (1 / wavelengths * context - low) / (high - low)
        factors: Array = 1 / ((1 - blend) / factor + blend)
    factors[wavelengths > context / low] = factor
    factors[wavelengths < context / high] = 1
    return factors


def rope_config(settings: Settings, keys: dict[str, Any], factors: Array | None) -> dict[str, Any]:
    """The config's entries, in the form that transformers 4 and 5 both read.

    It takes the keys that it understands out of `keys`.
    """
    rope = settings.architecture.rope
    if rope is None:
        return {}
    # Without a key, llama.cpp takes this base for every architecture.
    theta = settings.as_number(_BASE, keys.pop(_BASE, 10000.0))
    config: dict[str, Any] = {"rope_theta": theta, "rope_scaling": None}
    if rope.local_theta is not None:
        config["rope_local_base_freq"] = keys.pop(_LOCAL_BASE, rope.local_theta)
    kind = keys.pop(_TYPE, "linear")
    factor = keys.pop(_FACTOR, None) or keys.pop("rope.scale_linear", None)
    original = keys.pop(_ORIGINAL_KEY, settings.context)
    keys.pop("rope.scaling.finetuned", None)
    for key, constant in _YARN_CONSTANTS.values():
        if keys.get(key) == constant.data:
            del keys[key]
    is_scaled = kind != "none" and factor not in (None, 1)
    if kind not in ("none", "linear", "yarn") or (is_scaled and factors is not None):
        raise FormatError(
            settings.label,
            f"its rope scaling {shown(kind)} has no match in transformers. Get the model's "
            "original folder.",
        )
    if is_scaled:
        config["rope_scaling"] = {"rope_type": kind, "factor": settings.as_number(_FACTOR, factor)}
        if kind == "yarn":
            config["rope_scaling"][_ORIGINAL] = original
    elif factors is not None and (factors != 1).any():
        scaling = _fit_llama3(settings, _wavelengths(theta, settings.count("head_dim")), factors)
        config["rope_scaling"] = {"rope_type": "llama3", **scaling._asdict()}
    return config


def _fit_llama3(settings: Settings, wavelengths: Array, factors: Array) -> _Llama3:
    """The file holds only the result, so find settings that give it."""
    with np.errstate(all="ignore"):
        for scaling in _candidates(wavelengths, factors):
            if np.allclose(_llama3_factors(wavelengths, scaling), factors, rtol=2e-5, atol=0):
                return scaling
    raise FormatError(
        settings.label,
        f"its tensor '{FACTORS}' is not Llama 3's rope scaling, so transformers has no setting "
        "for it. Get the model's original folder.",
    )


def _candidates(wavelengths: Array, factors: Array) -> Iterator[_Llama3]:
    largest = float(factors.max())
    if not 1 < largest < math.inf:
        return
    for context in (_USUAL_LLAMA3_CONTEXT, *(1 << bits for bits in range(4, 21))):
        yield _Llama3(largest, 1.0, 4.0, context)
    # Between the two bands the blend is a line in 1 / wavelength. Two points give that line: both
    # on the slope, or else the nearest in a band.
    turns = _USUAL_LLAMA3_CONTEXT / wavelengths.astype(np.float64)
    blend = (1 / factors.astype(np.float64) - 1 / largest) / (1 - 1 / largest)
    first, last = int((factors > 1).argmax()), int(factors.argmax()) - 1
    for start, end in ((first, last), (first - 1, first), (last, last + 1)):
        if 0 <= start < end and blend[start] != blend[end]:
            width = float((turns[start] - turns[end]) / (blend[start] - blend[end]))
            low = float(turns[end] - blend[end] * width)
            if low > 0 and width > 0:
                yield _Llama3(largest, low, low + width, _USUAL_LLAMA3_CONTEXT)
