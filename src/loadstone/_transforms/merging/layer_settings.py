"""Making a config true of a model whose layers were put together from slices."""

from __future__ import annotations

import copy
from typing import Any

from loadstone._errors import MismatchError
from loadstone._transforms.merging.inputs import Input
from loadstone._transforms.merging.slots import stack_of

_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_DENSE_LAYERS = "mlp_only_layers"
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_USUAL_PATTERNS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}

Layers = list[tuple[Input, int]]
"""The model and the layer that each new layer mainly comes from."""


def with_layers(config: dict[str, Any], donor: Input, layers: Layers) -> dict[str, Any]:
    config = copy.deepcopy(config)
    level, old = _level(config), len(donor.stacks[stack_of(donor)])
    counts = [key for key in _COUNTS if key in level]
    if not counts and len(layers) != old:
        raise MismatchError(
            donor.label,
            f"its config has none of {', '.join(_COUNTS)}, so the new number of layers cannot be "
            "written into it. Merge whole models, or add the key.",
        )
    level.update(dict.fromkeys(counts, len(layers)))
    models = {model: _lists(_level(model.config), model) for model, _ in [(donor, 0), *layers]}
    for key, usual in models[donor].items():
        level[key] = [models[model].get(key, usual)[number] for model, number in layers]
    if _DENSE_LAYERS in level:
        level[_DENSE_LAYERS] = [new for new, dense in enumerate(level[_DENSE_LAYERS]) if dense]
    if not {_DENSE_LAYERS, "layer_types"} & models[donor].keys():
        _require_same_kinds(donor, layers)
    return config


def _level(config: dict[str, Any]) -> dict[str, Any]:
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def _lists(level: dict[str, Any], model: Input) -> dict[str, list[Any]]:
    """The settings that have a value for each layer, whether they are written so or by a rule."""
    numbers = range(len(model.stacks[stack_of(model)]))
    lists = {
        key: value
        for key, value in level.items()
        if isinstance(value, list) and len(value) == len(numbers)
        if "layer" in key or "rope" in key or "heads" in key
    }
    if isinstance(dense := level.get(_DENSE_LAYERS), list):
        lists[_DENSE_LAYERS] = [number in dense for number in numbers]
    period = level.get("sliding_window_pattern", _USUAL_PATTERNS.get(str(level.get("model_type"))))
    if isinstance(period, int) and period > 0:
        lists.setdefault("layer_types", [_LOCAL if (n + 1) % period else _GLOBAL for n in numbers])
    elif level.get("use_sliding_window") and isinstance(
        full := level.get("max_window_layers"), int
    ):
        lists.setdefault("layer_types", [_GLOBAL if n < full else _LOCAL for n in numbers])
    return lists


def _require_same_kinds(donor: Input, layers: Layers) -> None:
    """Where layers differ by a rule that is not known here, each must stay where it fits."""
    own = donor.stacks[stack_of(donor)]
    if len({frozenset(kinds) for kinds in own.values()}) == 1:
        return
    for new, (model, number) in enumerate(layers):
        if set(model.stacks[stack_of(model)][number]) != set(own.get(new) or own[max(own)]):
            raise MismatchError(
                model.label,
                f"its layers are of several kinds, and the config would expect another kind than "
                f"layer {number} as layer {new}. Choose ranges that keep each kind in its place.",
            )
