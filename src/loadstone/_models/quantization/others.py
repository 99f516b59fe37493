"""Groups of the schemes that cannot be decoded. Casts must spare them, and dequantising refuse."""

from __future__ import annotations

from loadstone._errors import FormatError
from loadstone._models.quantization.groups import (
    Decoded,
    Group,
    Layer,
    Scheme,
    Tensors,
    gather,
)
from loadstone._models.quantization.signs import is_narrow
from loadstone._text import some

# For each scheme, the last part of the name of its codes, then those of the other members.
_LAYOUTS = {
    "quanto": ("weight._data", "weight._scale", "weight._shift"),
    "quanto in 4 bits": ("weight._data._data", "weight._scale", "weight._shift"),
    "torchao": ("_weight_qdata", "_weight_scale", "_weight_zero_point", "_weight_scale_and_zero"),
    "HQQ": ("W_q", "scale", "zero"),
    "AQLM": ("codes", "codebooks", "scales"),
    "EXL2": ("q_weight", "q_scale", "q_scale_max", "q_groups", "q_invperm"),
    "EXL3": ("trellis", "suh", "svh"),
    "Marlin": ("B", "s"),
    "ComfyUI's scaled FP8": ("weight", "scale_weight", "scale_input"),
    "integers with scales": (
        *("weight", "weight_scale", "weight_scales", "weight_scale_inv", "weight_zero_point"),
        *("weight_offset", "weight_scaler", "scales", "scale", "zeros", "scales_and_zeros"),
    ),
}
_BY_COMPANION: dict[str, list[tuple[str, ...]]] = {}
for _layout in _LAYOUTS.values():
    for _companion in _layout[1:]:
        _BY_COMPANION.setdefault(_companion, []).append(_layout)
_ENDINGS = tuple(_BY_COMPANION)


def find(name: str, tensors: Tensors, method: str | None) -> Group | None:
    for ending in _ENDINGS:
        if name != ending and not name.endswith(f".{ending}"):
            continue
        start = name.removesuffix(ending)
        for codes, *companions in _BY_COMPANION[ending]:
            if is_narrow(tensors.get(start + codes)) and tensors[start + codes].ndim:
                endings = {"codes": codes} | {f"its {leaf}": leaf for leaf in companions}
                return gather(f"{start}weight", start, endings, tensors)
    return None


def decode(layer: Layer) -> Decoded:
    members = list(layer.group.members.values())
    leaves = {name.removeprefix(layer.group.name.removesuffix("weight")) for name in members}
    scheme = next(name for name, layout in _LAYOUTS.items() if leaves <= set(layout))
    raise FormatError(
        layer.file,
        f"{some(members)} are quantised in a way that cannot be dequantised ({scheme}). If a "
        "config.json describes them, open its folder. If not, use the library that wrote them.",
    )


# ".s" and not "s", which would have every bias looked at.
SCHEME = Scheme("unknown", tuple(f".{e}" if len(e) == 1 else e for e in _ENDINGS), find, decode)
