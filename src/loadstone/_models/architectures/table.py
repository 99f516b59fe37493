"""The architectures: a TOML file for each `model_type`, which serves both directions.

A file may name another in `extends`. Its tables are then laid over that one's, where `false`
removes an entry. A formula is settings and whole numbers, joined by ` * ` and ` / `.
"""

from __future__ import annotations

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

_FOLDER = Path(__file__).parent


class Key(NamedTuple):
    """A metadata key, which GGUF prefixes with the architecture's name."""

    setting: str
    type: str = "uint32"
    optional: bool = False
    """llama.cpp takes a file without it."""
    if_stated: bool = False
    """It is written only where the config itself gives the setting."""


class Stacked(NamedTuple):
    """One tensor for all experts, as transformers 5 holds them, and which share of its rows."""

    name: str
    part: int = 0
    parts: int = 1


class TensorRule(NamedTuple):
    name: str
    """In transformers. With `{expert}`, GGUF stacks the tensors along a new first axis."""
    shape: Sequence[str]
    """Formulas for the shape in GGUF, in NumPy's order."""
    other_name: str | None = None
    stacked: Stacked | None = None
    when: str | None = None
    """The setting that says whether the model has this tensor."""
    rotary_heads: str | None = None
    """The count of heads, where GGUF interleaves the two halves of each head's rows."""
    transposed: bool = False
    offset: float = 0.0
    """GGUF holds the values plus this."""


class Fixed(NamedTuple):
    """A setting that GGUF has no key for. The first entry whose `when` holds gives its value."""

    setting: str
    formula: str
    when: Mapping[str, int] | None = None


class Rope(NamedTuple):
    theta: float
    scalings: Sequence[str]
    local_theta: float | None = None
    """Where the layers with a sliding window have a base of their own."""


class Window(NamedTuple):
    """Sliding-window attention."""

    period: int | None = None
    """llama.cpp applies the window, and by default not to the last layer in each run this long."""
    switch: str | None = None
    """The setting that turns the window on."""
    first_layer: str | None = None
    """The setting below which layers have full attention."""
    tolerated: int | None = None
    """llama.cpp does not apply the window, and one of at least this size is let pass."""


class TokenizerHabits(NamedTuple):
    space_prefix: bool | None = None
    """Whether SentencePiece starts a text with a space, whatever its files say."""
    states_space_prefix: bool = False
    """The tokenizer's `add_prefix_space` is written even where it is llama.cpp's default."""
    size_without_bos: int | None = None


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model_type: str
    gguf: str
    classes: Sequence[str]
    """What the config's `architectures` may name. The way back writes the first."""
    way_back: bool = False
    """Whether a GGUF file is read back as this type."""
    inner_config: str | None = None
    """The entry of the config that holds the language model's settings."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """transformers' values for settings that a config leaves out."""
    formulas: Mapping[str, str] = field(default_factory=dict)
    """For settings that are null, or have no default."""
    required: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The only values that llama.cpp computes. The way back writes the first."""
    unsupported: Sequence[str] = ()
    """Settings that have to be off or absent."""
    fixed: Sequence[Fixed] = ()
    rope: Rope | None = None
    window: Window | None = None
    tokenizer: TokenizerHabits = field(default_factory=TokenizerHabits)
    metadata: Mapping[str, Key]
    tensors: Mapping[str, TensorRule]
    """By name in GGUF."""
    base_prefix: str
    """What the names lack in a model that was saved without its head."""
    prefixes: Mapping[str, str] = field(default_factory=dict)
    """Other starts of names, each with what it stands for."""
    buffers: Sequence[str] = ()
    """Globs of tensors that follow from the config."""
    other_towers: Sequence[str] = ()
    """Globs of tensors that are not part of the language model."""


def model_types() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("[!_]*.toml"))


@cache
def architecture(model_type: str) -> Architecture:
    """`model_type` is one of `model_types()`."""
    fields = _read(model_type)
    for name, kind in (("rope", Rope), ("window", Window), ("tokenizer", TokenizerHabits)):
        if name in fields:
            fields[name] = kind(**fields[name])
    fields["fixed"] = [Fixed(**entry) for entry in fields.get("fixed", ())]
    fields["required"] = _kept(fields["required"])
    fields["metadata"] = {key: Key(**entry) for key, entry in _kept(fields["metadata"]).items()}
    fields["tensors"] = {name: _rule(**entry) for name, entry in _kept(fields["tensors"]).items()}
    return Architecture(model_type=model_type, **fields)


def _rule(stacked: dict[str, Any] | None = None, **fields: Any) -> TensorRule:
    return TensorRule(stacked=Stacked(**stacked) if stacked else None, **fields)


def _kept(table: dict[str, Any]) -> dict[str, Any]:
    return {key: entry for key, entry in table.items() if entry is not False}


def _read(name: str) -> dict[str, Any]:
    fields = tomllib.loads((_FOLDER / f"{name}.toml").read_text("utf-8"))
    if "extends" not in fields:
        return fields
    base = _read(fields.pop("extends"))
    unsupported = [*base["unsupported"], *fields.get("unsupported", ())]
    return {**_laid_over(base, fields), "unsupported": unsupported}


def _laid_over(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _laid_over(base[key], value) if both_tables else value
    return merged
