"""Finding the base's tensor that a name in an adapter means."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from loadstone._errors import MismatchError
from loadstone._lazy import cached_property
from loadstone._models.model import Model
from loadstone._text import quoted, some
from loadstone._transforms.lora import diffusion

# The same layers get these before their names, or lose them, with the class that holds them.
_WRAPPERS = (
    *("model", "transformer(?!_blocks)", "language_model", "text_model", "base_model"),
    *("module", "_orig_mod", "state_dict", "diffusion_model", "bert", "roberta"),
)
_KOHYA_COMPONENT = re.compile(r"lora_(unet|transformer|prior_unet|te\d?)_")
_COMPONENT = re.compile(r"(unet|transformer(?:_\d)?|diffusion_model|text_encoder(?:_\d)?)\.")
_DENOISERS = ("unet", "transformer", "diffusion_model", "prior_unet")
# Where a single-file Stable Diffusion checkpoint keeps the parts that diffusers keeps in folders.
_SINGLE_FILE_PARTS = {
    "model.diffusion_model.": "unet",
    "cond_stage_model.transformer.": "text_encoder",
    "conditioner.embedders.0.transformer.": "text_encoder",
}
_WEIGHTS = (".weight", ".in_proj_weight")  # the second is nn.MultiheadAttention's


class Target(NamedTuple):
    """The weights that a module of an adapter changes. Several share its outputs, in order."""

    names: list[str]
    swaps_halves: bool = False


class _Part:
    """The names in a whole base, or in one of its components."""

    def __init__(self, names: Iterable[str], start: str, config: Mapping[str, Any]) -> None:
        self.names = {name[len(start) :]: name for name in names if name.startswith(start)}
        family = re.findall(r"\w+", str(config.get("model_type") or "")[:100])
        self._wrappers = re.compile(f"^(?:(?:{'|'.join((*_WRAPPERS, *family))})_)+")
        layers = config.get("layers_per_block")
        self._layers_per_block = layers if type(layers) is int and layers > 0 else 2

    def key(self, name: str) -> str:
        """What is the same in every spelling of a name."""
        bare = self._wrappers.sub("", name.replace(".", "_"))
        module, _, leaf = bare.rpartition("_")
        return f"{diffusion.unet_name(module, self._layers_per_block)}_{leaf}"

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, full in self.names.items():
            found.setdefault(self.key(name), []).append(full)
        return found

    def find(self, name: str) -> list[str]:
        """Every tensor that the name could mean."""
        return [self.names[name]] if name in self.names else self._by_key.get(self.key(name), [])


class Targets:
    """A base, looked at through the names of adapters."""

    def __init__(self, model: Model) -> None:
        self._label = model.label
        tensors = model.tensors
        if model.lists_components:
            parts = {path: part for path, part in model.components.items() if part.tensors}
            self._whole = _Part(tensors, "", {})
            self._parts = {
                path: _Part(tensors, f"{path}.", part.config or {}) for path, part in parts.items()
            }
        else:
            self._whole = _Part(tensors, "", model.config or {})
            known = ((path, _Part(tensors, at, {})) for at, path in _SINGLE_FILE_PARTS.items())
            self._parts = {path: part for path, part in known if part.names}

    @property
    def has_components(self) -> bool:
        return bool(self._parts)

    def tensor(self, name: str) -> str | None:
        """The base's name for a tensor that an adapter saves whole."""
        return next(filter(None, (self._one(*place) for place in self._places(name))), None)

    def weights(self, module: str) -> Target | None:
        for part, name in self._places(module):
            flat = name.replace(".", "_")
            spellings = [name, *diffusion.attention_names(flat)]
            for weight in (spelling + leaf for spelling in spellings for leaf in _WEIGHTS):
                if found := self._one(part, weight):
                    return Target([found])
            shares = [self._one(part, f"{share}.weight") for share in diffusion.flux_names(flat)]
            if shares and all(shares):
                return Target(list(map(str, shares)), flat == diffusion.FLUX_SWAPPED)
        return None

    def _one(self, part: _Part, name: str) -> str | None:
        found = part.find(name)
        if len(found) > 1:
            raise MismatchError(
                self._label,
                f"the adapter's {quoted(name)} could mean any of {some(found)}. Open the one part "
                "of the model that the adapter is for, with subtree, and give that as the source.",
            )
        return found[0] if found else None

    def _places(self, name: str) -> list[tuple[_Part, str]]:
        """Where to look for a name, and under what name there, in order."""
        component, rest = component_of(name)
        if not self._parts:
            return [(self._whole, name), (self._whole, rest)]
        path, _, inner = name.partition(".")
        if path in self._parts:
            return [(self._parts[path], inner)]
        if component == "text_encoder_3" and component not in self._parts:
            component = "text_encoder_2"  # kohya calls T5 the third, even where there are two
        paths = _DENOISERS if component in ("", "unet") else (component,)
        places = [(self._parts[path], rest) for path in paths if path in self._parts]
        return places if component else [*places, (self._whole, name)]


def component_of(name: str) -> tuple[str, str]:
    """The pipeline's component that a name starts with, or '', and the rest of the name.

    The denoiser is "unet", even where it is a transformer.
    """
    found = _KOHYA_COMPONENT.match(name) or _COMPONENT.match(name)
    if not found:
        return "", name
    component, rest = found[1], name[found.end() :]
    if component in ("te", "te1"):
        return "text_encoder", rest
    if re.fullmatch(r"te\d", component):
        return f"text_encoder_{component[2]}", rest
    return "unet" if component in _DENOISERS else component, rest
