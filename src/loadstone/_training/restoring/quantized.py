"""Dequantising the weights of which the live state does not hold the packed form."""

from __future__ import annotations

from loadstone._models.checkpoint import Checkpoint, model_of
from loadstone._tensors.tensor import Tensor
from loadstone._training.restoring.walk import Walk


def dequantized_for(checkpoint: Checkpoint, walk: Walk | None) -> Checkpoint | None:
    """None if nothing needs it. `walk` has tried the stored tensors; with none, decode all."""
    # Imported here, as a state that fits never needs them.
    from loadstone._models.quantization.members import members_of
    from loadstone._models.quantization.weights import decode_weights
    from loadstone._models.replacing import replacing
    from loadstone._transforms.dequantize import dequantize

    model = model_of(checkpoint)
    groups = members_of(model).groups
    if walk is None:
        return Checkpoint(dequantize(model)) if groups else None
    packed, is_needed = set[str](), False
    for group in groups:
        used = {role for role, name in group.members.items() if walk.saved.is_used(name)}
        if used - {"codes"} and not walk.exclusions.covers(group.name):
            packed.add(group.name)
        elif used or walk.findings.missing:
            is_needed = True
    if not is_needed:
        return None
    if not packed:
        return Checkpoint(dequantize(model))
    replacements: dict[str, dict[str, Tensor]] = {}
    for group, tensor in decode_weights(model).decoded:
        if group.name not in packed:
            replacements |= {name: {} for name in group.members.values()}
            replacements[group.members["codes"]] = {group.name: tensor}
    return Checkpoint(replacing(model, replacements, model.history))
