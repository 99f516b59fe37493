"""Reading an adapter: PEFT's, diffusers' and kohya's names all come to the same changes."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from loadstone._codecs.floats import widen
from loadstone._engine.sweep import read_all
from loadstone._errors import DamagedError, FormatError, MismatchError
from loadstone._filesets.hub_names import ADAPTER_CONFIG
from loadstone._filesets.listing import parse_json
from loadstone._models.model import Model
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._text import quoted, some
from loadstone._transforms.lora.options import Options

_PEFT_PREFIX = "base_model.model."
_METADATA_KEY = "lora_adapter_metadata"
_NAMED = r"(?:\.[\w-]+)??"  # the adapter's own name, which a live model's state dict has
_ROLES = {
    "down": rf"\.lora_A{_NAMED}\.weight|(?:[._]lora|\.lora_linear_layer)[._]down\.weight",
    "up": rf"\.lora_B{_NAMED}\.weight|(?:[._]lora|\.lora_linear_layer)[._]up\.weight",
    "embedding_down": rf"\.lora_embedding_A{_NAMED}",
    "embedding_up": rf"\.lora_embedding_B{_NAMED}",
    "up_bias": rf"\.lora_B{_NAMED}\.bias|\.lora_up\.bias",
    "magnitude": rf"\.lora_magnitude_vector{_NAMED}(?:\.weight)?",
    "dora_scale": r"\.dora_scale",
    "alpha": r"(?:(?:[._]lora|\.lora_linear_layer)\.down\.weight)?\.alpha",
    "difference": r"\.diff",
    "bias_difference": r"\.diff_b",
}
_ROLE = re.compile("|".join(f"(?P<{role}>{ending})$" for role, ending in _ROLES.items()))
# Parts of names that PEFT's and diffusers' wrappers add.
_WRAPPER = re.compile(r"\.(?:base_layer|processor|modules_to_save(?:\.default)?)(?=\.|$)")
_COMPONENT = re.compile(r"((?:unet|transformer|prior|decoder|controlnet|text_encoder)(?:_\d)?)\.")


@dataclass
class Change:
    """What an adapter does to one module. `module` is as the adapter spells it."""

    module: str
    names: dict[str, str] = field(default_factory=dict)
    """The adapter's name for the tensor in each role."""
    scaling: float = 1.0
    options: Options | None = None


@dataclass
class Adapter:
    model: Model
    changes: list[Change]
    replacements: dict[str, str]
    """From the name of a tensor that is saved whole to the adapter's name for it."""
    options: Options | None

    def tensor(self, change: Change, *roles: str) -> Tensor | None:
        """The change's tensor in the first of the roles that it has."""
        names = (change.names[role] for role in roles if role in change.names)
        return next((self.model.tensors[name] for name in names), None)


def read_adapter(model: Model) -> Adapter:
    """Sort every tensor into a change or a replacement."""
    options = _options(model)
    changes: dict[str, Change] = {}
    replacements: dict[str, str] = {}
    for name in model.tensors:
        plain = name.removeprefix(_PEFT_PREFIX)
        if found := _ROLE.search(plain):
            module = _WRAPPER.sub("", plain[: found.start()])
            taken, key = changes.setdefault(module, Change(module)).names, str(found.lastgroup)
        elif _is_surplus(name, model):
            continue
        else:
            taken, key = replacements, _WRAPPER.sub("", plain)
        if taken.setdefault(key, name) != name:
            raise MismatchError(
                model.label,
                f"{quoted(taken[key])} and {quoted(name)} are for the same place. Save one "
                "adapter to a file.",
            )
    # An `alpha` with no factors beside it is a parameter of that name.
    for change in [change for change in changes.values() if change.names.keys() == {"alpha"}]:
        replacements[f"{changes.pop(change.module).module}.alpha"] = change.names["alpha"]
    if not changes:
        raise FormatError(
            model.label,
            f"this is not a LoRA adapter: no name has lora_A or lora_down. {model.overview()}",
        )
    adapter = Adapter(model, list(changes.values()), replacements, options.get(""))
    _set_scalings(adapter, options)
    return adapter


def _is_surplus(name: str, model: Model) -> bool:
    """Beside a trained copy, PEFT may save it again, and the original that it no longer runs."""
    is_repeat = ".modules_to_save." in name and _WRAPPER.sub("", name) in model.tensors
    return is_repeat or ".original_module." in name


def _options(model: Model) -> dict[str, Options]:
    """By the component that they are for, with '' for a whole adapter."""
    if text := model.metadata.get(_METADATA_KEY):
        values = parse_json(str(text).encode(errors="replace"), model.label or "", model.limits)
        if not isinstance(values, dict):
            raise DamagedError(model.label, f"its {_METADATA_KEY} is not an object. Save it again.")
        parts: dict[str, dict[str, object]] = {}
        for key, value in values.items():
            component, _, option = key.removeprefix(model.history.prefix).rpartition(".")
            parts.setdefault(component, {})[option] = value
        return {component: Options(part, model.label) for component, part in parts.items()}
    values = model.assets.json(ADAPTER_CONFIG)
    return {} if values is None else {"": Options(values, model.assets.describe(ADAPTER_CONFIG))}


def _set_scalings(adapter: Adapter, options: dict[str, Options]) -> None:
    alphas = _read_alphas(adapter)
    for change in adapter.changes:
        module, prefix = change.module, _COMPONENT.match(change.module)
        if prefix and prefix[1] in options:
            change.options, module = options[prefix[1]], module[prefix.end() :]
        else:
            change.options = options.get("")
        rank = _rank(adapter, change)
        if rank is None:
            continue
        if "alpha" in change.names:
            change.scaling = alphas[change.names["alpha"]] / rank
        elif change.options:
            change.scaling = change.options.scaling(module, rank)
        elif any(name.startswith(_PEFT_PREFIX) for name in change.names.values()):
            raise FormatError(
                adapter.model.label,
                f"this is a PEFT adapter, and only its {ADAPTER_CONFIG} says how strong it is. "
                "Give the folder that has both files.",
            )


def _rank(adapter: Adapter, change: Change) -> int | None:
    """None for a change that has only whole differences."""
    roles = change.names.keys()
    if roles <= {"difference", "bias_difference"}:
        return None
    down = adapter.tensor(change, "down", "embedding_down")
    factors = roles & {"down", "up", "embedding_down", "embedding_up"}
    if factors not in ({"down", "up"}, {"embedding_down", "embedding_up"}):
        raise _incomplete(adapter, change, "not both of its two factors")
    if change.options and change.options.has("use_dora") and "magnitude" not in roles:
        raise _incomplete(adapter, change, "not the magnitudes that use_dora calls for")
    up = adapter.tensor(change, "up", "embedding_up")
    assert down is not None and up is not None
    if min(down.ndim, up.ndim) < 2 or down.shape[0] != up.shape[1] or not down.shape[0]:
        raise _incomplete(adapter, change, f"{list(up.shape)} by {list(down.shape)} is no product")
    return down.shape[0]


def _incomplete(adapter: Adapter, change: Change, what: str) -> DamagedError:
    return DamagedError(
        adapter.model.label,
        f"it has {some(change.names.values())}, but {what}. Save or download the adapter again.",
    )


def _read_alphas(adapter: Adapter) -> dict[str, float]:
    tensors, label = adapter.model.tensors, adapter.model.label
    names = [change.names["alpha"] for change in adapter.changes if "alpha" in change.names]
    for name in names:
        if math.prod(tensors[name].shape) != 1 or dtype_of(tensors[name]).kind not in "fiu":
            raise DamagedError(label, f"{quoted(name)} is not one number. Save the adapter again.")
    arrays = read_all([(name, node_of(tensors[name])) for name in names]) if names else []
    alphas = {}
    for name, array in zip(names, arrays, strict=True):
        alphas[name] = float(widen(array.reshape(1), dtype_of(tensors[name]))[0])
        if not math.isfinite(alphas[name]):
            raise DamagedError(label, f"{quoted(name)} is {alphas[name]}. Save the adapter again.")
    return alphas
