"""Splitting a tensor's name into the layer that it is in, and what it is there."""

from __future__ import annotations

import re
from typing import NamedTuple

_LONGEST = 1000  # characters of a name in which a layer is looked for
# Lists of layers, as transformers, timm, diffusers, Flax, GGUF and optimizers call them.
_STACK = r"(?:[a-z_0-9]*(?:layers?|blocks?|stages?)|h|blk|resnets|attentions|levels|features|state)"
_NUMBERS = r"\d+(?:[./]\d+)*(?=[./]|$)"
_LAYERS = (
    # The innermost list wins, but T5's `block.0.layer.1` is one half of a block.
    re.compile(rf"(?:.*[./])?(?<!\d[./])layer[./_-]?{_NUMBERS}(?!.*(?:layers|blocks)[./]\d)"),
    re.compile(rf"(?:.*[./])?(?!layer[./]){_STACK}[./_-]?{_NUMBERS}"),
    # A Sequential, and the modules that Flax and Keras number by themselves.
    re.compile(rf"(?:.*?[./])??(?:[A-Z][^./]*_|(?<=layers[./])[^./]*_)?{_NUMBERS}(?=.)"),
)
_EXPERT = re.compile(r"(experts?[./_])\d+(?=[./]|$)")
_TRAINING_STATE = re.compile(
    r"(^|[./])\.?(optim\w*|opt_state|lr_scheduler\w*|scheduler|callbacks|loops|rng\w*|global_step"
    r"|save_counter|beta\d_power|adam\w*|adafactor\w*|momentum\w*|rmsprop\w*|lamb\w?\d?|exp_avg\w*)"
    r"([./]|$)",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"(\d{1,18})")


class Place(NamedTuple):
    layer: str
    """Such as "model.layers.3". It is empty for an embedding, a head and the like."""
    kind: str
    """The rest of the name, with "*" for an expert's number: "mlp.experts.*.up_proj.weight"."""


def place_of(name: str) -> Place:
    """Where a tensor belongs in a table of layers by kind."""
    if len(name) > _LONGEST:
        return Place("", name)
    searched = name
    if "expert" in name and (expert := _EXPERT.search(name)):
        searched = name[: expert.start()]
        name = f"{name[: expert.end(1)]}*{name[expert.end() :]}"
    for pattern in _LAYERS:
        if found := pattern.match(searched):
            return Place(found[0], name[found.end() + 1 :])
    return Place("", name)


def is_training_state(name: str) -> bool:
    """Whether the name is of an optimizer's slot or a trainer's record, and not of a weight."""
    return _TRAINING_STATE.search(name) is not None


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts layer 2 before layer 10."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(_DIGITS.split(name))]
