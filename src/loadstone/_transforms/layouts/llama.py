"""What Meta's and Megatron's layouts both become: a Llama, or a Qwen, in transformers' layout."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from loadstone._engine.boxes import Shape
from loadstone._errors import DamagedError, FormatError, MismatchError
from loadstone._filesets.hub_names import CONFIG
from loadstone._models.assets import render_json
from loadstone._models.history import Names
from loadstone._models.model import Model
from loadstone._tensors.tensor import Tensor, dtype_of
from loadstone._text import quoted, some

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
KEEP_NAMES = "Leave the layout out to keep its own names."
PAIRED = "reorder the rotary pairs"
CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}


class Settings:
    """A model's own settings, with nothing in them taken on trust."""

    def __init__(self, values: Mapping[str, Any], label: str | None) -> None:
        self.values, self._label = values, label

    def count(self, key: str, default: int | None = None) -> int:
        value = default if self.values.get(key) is None else self.values[key]
        if type(value) is not int or not 0 < value < 1 << 40:
            raise self._wrong(key)
        return value

    def number(self, key: str, default: float) -> float:
        value = default if self.values.get(key) is None else self.values[key]
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise self._wrong(key)
        return float(value)

    def _wrong(self, key: str) -> DamagedError:
        return DamagedError(
            self._label, f"its settings have no usable {quoted(key)}. Correct them."
        )

    def unsupported(self, what: str) -> FormatError:
        return FormatError(
            self._label,
            f"it has {what}, and loadstone knows no model of transformers that computes the same. "
            f"{KEEP_NAMES}",
        )


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    vocabulary: int

    def config(self, model_type: str, *, eps: float, context: int, tied: bool) -> dict[str, Any]:
        return {
            "architectures": [CLASSES[model_type]],
            "model_type": model_type,
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "hidden_act": "silu",
            "rms_norm_eps": eps,
            "max_position_embeddings": context,
            "tie_word_embeddings": tied,
        }

    def require_heads(self, settings: Settings) -> None:
        whole_groups = self.kv_heads > 0 and self.heads % self.kv_heads == 0
        if not whole_groups or self.width % self.heads or self.head_size % 2 or not self.head_size:
            raise settings.unsupported(
                f"{self.heads} heads of size {self.head_size} in {self.kv_heads} groups"
            )


def llama3_scaling(factor: float) -> dict[str, Any]:
    """Meta's and Megatron's code both fix all but the factor."""
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


def in_halves(tensor: Tensor, head_size: int) -> Tensor:
    """Rows that rotate in neighbouring pairs, as transformers rotates them: half a head apart."""
    rest = tensor.shape[1:]
    pairs = tensor.reshape(tensor.shape[0] // head_size, head_size // 2, 2, *rest)
    return pairs.transpose(0, 2, 1, *range(3, pairs.ndim)).reshape(tensor.shape)


class Port:
    """The new tensors, each with the old one that it was made from."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._tensors: dict[str, Tensor] = {}
        self._sources: dict[str, Names] = {}
        self._operations: dict[str, Names] = {}

    def has(self, name: str) -> bool:
        return name in self._model.tensors

    def get(self, name: str, shape: Shape | None = None, *, ndim: int = 2) -> Tensor:
        """An old tensor, which must have that shape, or else that many axes."""
        tensor, label = self._model.tensors.get(name), self._model.label
        if tensor is None:
            raise MismatchError(label, f"a Llama-style model needs {quoted(name)}. {KEEP_NAMES}")
        if tensor.shape != shape if shape else tensor.ndim != ndim:
            raise MismatchError(
                label,
                f"{quoted(name)} has the shape {tensor.shape}, but its settings call for "
                f"{shape or f'{ndim} axes'}. Check that they and the weights belong together.",
            )
        if dtype_of(tensor).kind != "f" or dtype_of(tensor).itemsize < 2:
            raise MismatchError(
                label, f"{quoted(name)} is quantised to {dtype_of(tensor)}. {KEEP_NAMES}"
            )
        return tensor

    def put(self, name: str, tensor: Tensor, sources: Names, *operations: str) -> None:
        self._tensors[name], self._sources[name] = tensor, sources
        self._operations[name] = operations

    def finish(self, config: dict[str, Any], spare: set[str]) -> Model:
        """`spare` are the old tensors that are no part of the model."""
        used = spare.union(*self._sources.values())
        if unknown := [name for name in self._model.tensors if name not in used]:
            raise MismatchError(
                self._model.label,
                f"{config['architectures'][0]} has no place for {some(unknown, 4)}. {KEEP_NAMES}",
            )
        dtype = dtype_of(self._tensors[EMBEDDING]).name
        config = {**config, "dtype": dtype, "torch_dtype": dtype}
        model = self._model.deriving(self._tensors, self._sources, self._operations)
        model = model.with_assets({CONFIG: render_json(config)})
        return replace(model, config_name=CONFIG, stored_config=None)
