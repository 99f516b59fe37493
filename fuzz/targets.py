"""The table of targets, and mutations that keep JSON valid."""

import json
import random
from functools import partial

from fuzz import files, folders, made

_FORMATS = (
    *("torch-zip", "torch-legacy", "torch-tar", "torchscript", "torch-dcp", "safetensors"),
    *("tf-bundle", "tf-v1", "paddle", "npy", "npz", "gguf", "flax", "onnx"),
)
# From a target to how the names of its cases start.
_FOLDERS = {
    **{name: (name,) for name in ("zero", "fsdp", "meta", "megatron", "orbax")},
    "quantized": ("awq", "bnb", "ct-", "fp8", "gptq", "mlx", "mxfp4"),
}
# Each takes the folders of cases and a scratch folder.
TARGETS = {
    **{name: partial(files.format_seeds, name) for name in _FORMATS},
    **{name: partial(folders.case_seeds, starts) for name, starts in _FOLDERS.items()},
    "pickle": files.pickle_seeds,  # the pickle inside a torch zip
    "entry": files.entry_seeds,  # the JSON of the loadstone metadata
    "recipe": files.recipe_seeds,
    "ocdbt": folders.ocdbt_seeds,  # a node, as it is before it is compressed
    "ranks": folders.own_rank_seeds,  # what loadstone's own ranks save together
    "archive": made.archive_seeds,
    "adapter": made.adapter_seeds,
    "hub": made.hub_seeds,  # an index, a config and a tokenizer, on their way to GGUF
}

_ODD_VALUES = (None, True, 0, -1, 1, 3, 1 << 31, 1 << 70, 0.5, float("nan"), "", "../x", [], {})


def mutate_json(data: bytes, rng: random.Random) -> bytes | None:
    """With one value changed or dropped, or None if this is not JSON.

    Changing bytes seldom gives a value of another type, which is what a config's reader must bear.
    """
    try:
        top = [json.loads(data)]
    except (ValueError, RecursionError):
        return None
    places, pending = [], [top]
    while pending:
        node = pending.pop()
        for key in node if isinstance(node, dict) else range(min(len(node), 8)):
            places.append((node, key))
            if isinstance(node[key], dict | list):
                pending.append(node[key])
    node, key = rng.choice(places)
    other, other_key = rng.choice(places)
    choice = rng.randrange(8)
    if choice == 0 and node is not top:
        del node[key]
    elif choice == 1:
        node[key] = json.loads(json.dumps(other[other_key]))
    elif choice == 2:
        node[key] = [node[key]]
    else:
        node[key] = rng.choice(_ODD_VALUES)
    return json.dumps(top[0]).encode()
