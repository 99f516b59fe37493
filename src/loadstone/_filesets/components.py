"""The subfolders that make up a diffusers pipeline or a sentence-transformers model."""

from __future__ import annotations

from typing import Any

from loadstone._errors import DamagedError, MissingPartError
from loadstone._filesets.hub_names import CONFIG, MODULES, PIPELINE_INDEX
from loadstone._filesets.listing import Listing
from loadstone._storage.folders import require_inside
from loadstone._text import quoted

_ROUTER_CONFIG = "router_config.json"
_ROUTERS = ("Router", "Asym")
_MODEL_KEYS = {"model_type", "_diffusers_version", "in_features"}
_PREPROCESSING = ("tokenizer_config.json", "preprocessor_config.json", "scheduler_config.json")


def is_pipeline(listing: Listing) -> bool:
    return listing.has(PIPELINE_INDEX) and not listing.has(CONFIG)


def components(listing: Listing) -> dict[str, Listing]:
    """By their paths, in the order that the folder's index gives."""
    if is_pipeline(listing):
        return _pipeline_components(listing)
    return _modules(listing) if listing.has(MODULES) else {}


def _pipeline_components(listing: Listing) -> dict[str, Listing]:
    index, label = listing.json(PIPELINE_INDEX), listing.folder.describe(PIPELINE_INDEX)
    if not isinstance(index, dict):
        raise DamagedError(label, "it does not hold a JSON object. Download it again.")
    found = {}
    for name, entry in index.items():
        match entry:
            case [str(), str()] if not name.startswith("_"):
                child = _subfolder(listing, name, label)
                if child is None:
                    raise MissingPartError(
                        label,
                        f"it lists the component {quoted(name)}, whose folder is missing. Download "
                        "it, set its entry to [null, null], or open one component's folder.",
                    )
                found[name] = child
    return found


def _modules(listing: Listing) -> dict[str, Listing]:
    modules, label = listing.json(MODULES), listing.folder.describe(MODULES)
    if not isinstance(modules, list) or not all(isinstance(entry, dict) for entry in modules):
        return {}  # the name is common enough to be another program's
    found = {}
    for module in modules:
        path, kind = module.get("path"), str(module.get("type")).rpartition(".")[2]
        if not isinstance(path, str):
            continue
        # A module with nothing to save, such as Normalize, often has no folder.
        child = _subfolder(listing, path, label) if path else listing
        if child is None:
            continue
        if path:
            found[require_inside(path, label)] = child
        for route in _routes(child) if kind in _ROUTERS else ():
            if routed := _subfolder(child, route, label):
                found[require_inside(f"{path}/{route}" if path else route, label)] = routed
    return found


def _routes(listing: Listing) -> list[str]:
    name = next(filter(listing.has, (_ROUTER_CONFIG, CONFIG)), None)
    config: Any = listing.json(name) if name else None
    types = config.get("types") if isinstance(config, dict) else None
    return list(types) if isinstance(types, dict) else []


def _subfolder(listing: Listing, path: str, label: str) -> Listing | None:
    found: Listing | None = listing
    for part in require_inside(path, label).split("/"):
        found = found.child(part) if found else None
    return found


def require_weightless(listing: Listing) -> None:
    """Refuse a component that has no weights, although its config is a model's."""
    if not listing.has(CONFIG) or any(map(listing.has, _PREPROCESSING)):
        return
    config = listing.json(CONFIG)
    if isinstance(config, dict) and not _MODEL_KEYS.isdisjoint(config):
        raise MissingPartError(
            listing.label,
            "this component has a model's config, but no safetensors or .bin weights. Download "
            "them, or open another component's folder by itself.",
        )
