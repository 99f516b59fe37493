"""Reading each quantised group as one ordinary weight."""

from __future__ import annotations

from loadstone._collector import no_collections
from loadstone._models.model import Model
from loadstone._models.quantization.settings import without_settings
from loadstone._models.quantization.weights import decode_weights
from loadstone._models.replacing import replacing
from loadstone._tensors.tensor import Tensor


def dequantize(model: Model) -> Model:
    """What `dequantize=True` does. A model with nothing quantised is returned as it is."""
    with no_collections():
        weights = decode_weights(model)
        if not weights.decoded and weights.settings.method is None:
            return model
        replacements: dict[str, dict[str, Tensor]] = {name: {} for name in weights.runtime_scales}
        sources, operations = {}, {}
        for group, tensor in weights.decoded:
            replacements |= {name: {} for name in group.members.values()}
            replacements[group.members["codes"]] = {group.name: tensor}
            sources[group.name] = tuple(group.members.values())
            operations[group.name] = (f"dequantize {tensor.encoding}",)
        history = model.history.dropping(weights.runtime_scales).deriving(sources, operations)
        return without_settings(replacing(model, replacements, history))
