"""From a Llama-style Megatron model to transformers' Llama, or with their extras, Qwen 2 or 3."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from loadstone._engine.boxes import Shape
from loadstone._models.history import Names
from loadstone._models.model import Model
from loadstone._tensors.tensor import Tensor
from loadstone._transforms.layouts.llama import (
    EMBEDDING,
    HEAD,
    PAIRED,
    Port,
    Settings,
    Sizes,
    in_halves,
)
from loadstone._transforms.layouts.megatron_settings import (
    require_llama_style,
    rope_config,
    unpadded_vocabulary,
)

_TRAINING_STATE = re.compile(
    r"(chained_\d+\.)*(optimizer|rng_state|rerun_state_machine_state)[./]"
    r"|.*\._extra_state|.*\.inv_freq$"
)
# From other spellings to Megatron Core's with Transformer Engine, in turn.
_SPELLINGS = {
    r"^(module\.|model\.)+|^language_model\.": "",
    r"^(encoder|transformer)\.": "decoder.",
    r"\.final_norm\.": ".final_layernorm.",
    r"\.input_(layer)?norm\.": ".self_attention.linear_qkv.layer_norm_",
    r"\.(pre_mlp_layernorm|post_attention_(layer)?norm)\.": ".mlp.linear_fc1.layer_norm_",
    r"\.query_key_value\.": ".linear_qkv.",
    r"\.dense\.": ".linear_proj.",
    r"\.dense_h_to_4h\.": ".linear_fc1.",
    r"\.dense_4h_to_h\.": ".linear_fc2.",
}
_QKV, _PROJECTION = "self_attention.linear_qkv", "self_attention.linear_proj"
_UP, _DOWN = "mlp.linear_fc1", "mlp.linear_fc2"
_WORDS, _OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"


def to_transformers(model: Model) -> Model:
    settings = Settings(model.config or {}, model.label)
    names = _usual_names(model.tensors)
    require_llama_style(settings, names)
    porter = _Porter(Port(model), settings, names)
    porter.port_all()
    spare = {name for name in model.tensors if _TRAINING_STATE.match(name)}
    ported = porter.port.finish(porter.config(), spare)
    if porter.sizes.vocabulary == porter.rows != settings.values.get("vocab_size"):
        ported = ported.noting("The args do not give the true vocab_size, so its padding was kept")
    if not any(name.startswith(("tokenizer", "vocab")) for name in ported.assets.names()):
        ported = ported.noting("Megatron keeps no tokenizer with the weights; copy yours in")
    return ported


def _usual_names(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """From each name in the usual spelling to the one that it has here."""
    names = {}
    for own in tensors:
        name = own
        for pattern, usual in _SPELLINGS.items():
            name = re.sub(pattern, usual, name)
        names[name] = own
    return names


class _Porter:
    def __init__(self, port: Port, settings: Settings, names: dict[str, str]) -> None:
        self.port, self._settings, self._names = port, settings, names
        self._layers = settings.count("num_layers")
        # A distributed checkpoint stacks the layers along a first axis.
        self._is_stacked = f"decoder.layers.{_PROJECTION}.weight" in names
        self._is_interleaved = bool(settings.values.get("rotary_interleaved"))
        self.rows = port.get(names.get(_WORDS, _WORDS)).shape[0]
        self.sizes = self._sizes(port, settings)

    def _own(self, layer: int, part: str) -> str:
        name = f"decoder.layers.{part}" if self._is_stacked else f"decoder.layers.{layer}.{part}"
        return self._names.get(name, name)

    def _has(self, part: str) -> bool:
        return self.port.has(self._own(0, part))

    def _get(self, layer: int, part: str, shape: Shape) -> tuple[Tensor, Names]:
        own = self._own(layer, part)
        if self._is_stacked:
            return self.port.get(own, (self._layers, *shape))[layer], (own,)
        return self.port.get(own, shape), (own,)

    def _sizes(self, port: Port, settings: Settings) -> Sizes:
        def matrix(part: str) -> Shape:
            return port.get(self._own(0, f"{part}.weight"), ndim=2 + self._is_stacked).shape[-2:]

        heads = settings.count("num_attention_heads")
        head_size = settings.count("kv_channels", matrix(_PROJECTION)[1] // heads)
        # The args keep a num_query_groups of 1 while grouping is off, so the shapes decide.
        groups = (matrix(_QKV)[0] // head_size - heads) // 2
        sizes = Sizes(
            layers=self._layers,
            width=settings.count("hidden_size"),
            heads=heads,
            kv_heads=groups,
            head_size=head_size,
            mlp_width=matrix(_DOWN)[1],
            vocabulary=unpadded_vocabulary(settings, self.rows),
        )
        sizes.require_heads(settings)
        return sizes

    def port_all(self) -> None:
        self._port_vocabulary(_WORDS, EMBEDDING)
        for layer in range(self._layers):
            self._port_layer(layer)
        norm = self._names.get("decoder.final_layernorm.weight", "decoder.final_layernorm.weight")
        self.port.put("model.norm.weight", self.port.get(norm, (self.sizes.width,)), (norm,))
        if _OUTPUT in self._names or self._settings.values.get(
            "untie_embeddings_and_output_weights"
        ):
            self._port_vocabulary(_OUTPUT, HEAD)

    def _port_vocabulary(self, name: str, new: str) -> None:
        own, kept = self._names.get(name, name), self.sizes.vocabulary
        steps = [f"drop {self.rows - kept} rows of padding"] if kept < self.rows else []
        self.port.put(new, self.port.get(own, (self.rows, self.sizes.width))[:kept], (own,), *steps)

    def _port_layer(self, layer: int) -> None:
        sizes, start = self.sizes, f"model.layers.{layer}"

        def move(part: str, new: str, *shape: int) -> None:
            self.port.put(f"{start}.{new}", *self._get(layer, part, shape))

        move(f"{_QKV}.layer_norm_weight", "input_layernorm.weight", sizes.width)
        self._split_qkv(layer, "weight", sizes.width)
        queries = sizes.heads * sizes.head_size
        move(f"{_PROJECTION}.weight", "self_attn.o_proj.weight", sizes.width, queries)
        move(f"{_UP}.layer_norm_weight", "post_attention_layernorm.weight", sizes.width)
        self._split_gate(layer, "weight", sizes.width)
        move(f"{_DOWN}.weight", "mlp.down_proj.weight", sizes.width, sizes.mlp_width)
        if self._has(f"{_QKV}.bias"):
            self._split_qkv(layer, "bias")
        if self._has(f"{_PROJECTION}.bias"):
            move(f"{_PROJECTION}.bias", "self_attn.o_proj.bias", sizes.width)
        if self._has(f"{_DOWN}.bias"):
            self._split_gate(layer, "bias")
            move(f"{_DOWN}.bias", "mlp.down_proj.bias", sizes.width)
        if self._has("self_attention.q_layernorm.weight"):
            for role in "qk":
                norm = self._get(
                    layer, f"self_attention.{role}_layernorm.weight", (sizes.head_size,)
                )
                self._put_rotating(f"{start}.self_attn.{role}_norm.weight", *norm)

    def _split_qkv(self, layer: int, kind: str, *columns: int) -> None:
        """Each group has its query heads, then its key head, then its value head."""
        groups, size = self.sizes.kv_heads, self.sizes.head_size
        queries = self.sizes.heads // groups * size
        group_rows = queries + 2 * size
        fused, sources = self._get(layer, f"{_QKV}.{kind}", (groups * group_rows, *columns))
        by_group = fused.reshape(groups, group_rows, *columns)
        for role, first, rows in (
            ("q", 0, queries),
            ("k", queries, size),
            ("v", queries + size, size),
        ):
            part = by_group[:, first : first + rows].reshape(groups * rows, *columns)
            put = self.port.put if role == "v" else self._put_rotating
            put(f"model.layers.{layer}.self_attn.{role}_proj.{kind}", part, sources, "split QKV")

    def _put_rotating(self, name: str, tensor: Tensor, sources: Names, *operations: str) -> None:
        if self._is_interleaved:
            tensor, operations = in_halves(tensor, self.sizes.head_size), (*operations, PAIRED)
        self.port.put(name, tensor, sources, *operations)

    def _split_gate(self, layer: int, kind: str, *columns: int) -> None:
        rows = self.sizes.mlp_width
        for index, (role, suffix) in enumerate((("gate", "_w"), ("up", "_v"))):
            name = f"model.layers.{layer}.mlp.{role}_proj.{kind}"
            if self._has(f"{_UP}.{kind}{suffix}"):  # saved with singleton_local_shards
                self.port.put(name, *self._get(layer, f"{_UP}.{kind}{suffix}", (rows, *columns)))
            else:
                fused, sources = self._get(layer, f"{_UP}.{kind}", (2 * rows, *columns))
                half = fused[index * rows : (index + 1) * rows]
                self.port.put(name, half, sources, "split gate and up")

    def config(self) -> dict[str, Any]:
        settings = self._settings
        model_type, biases = self._model_type()
        eps = settings.number("norm_epsilon", settings.number("layernorm_epsilon", 1e-5))
        context = settings.count("max_position_embeddings", settings.count("seq_length", 4096))
        tied = _OUTPUT not in self._names
        config = self.sizes.config(model_type, eps=eps, context=context, tied=tied)
        # Only the tokenizer knows its ids, and transformers' defaults would be another's.
        token_ids = {"bos_token_id": None, "eos_token_id": None}
        return config | biases | rope_config(settings) | token_ids

    def _model_type(self) -> tuple[str, dict[str, bool]]:
        qkv, projection, mlp = (self._has(f"{part}.bias") for part in (_QKV, _PROJECTION, _DOWN))
        has_norms = self._has("self_attention.q_layernorm.weight")
        if qkv == projection and not has_norms:
            return "llama", {"attention_bias": qkv, "mlp_bias": mlp}
        if qkv == projection and not mlp:
            return "qwen3", {"attention_bias": qkv}
        if qkv and not (projection or mlp or has_norms):
            return "qwen2", {}
        raise self._settings.unsupported("this mix of biases and norms of queries and keys")
