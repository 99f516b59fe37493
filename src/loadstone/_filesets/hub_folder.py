"""Which weights a model folder means, as its own loader has it."""

from __future__ import annotations

import contextlib
from typing import Any

from loadstone._errors import DamagedError, FormatError, MissingPartError
from loadstone._filesets import hub_names
from loadstone._filesets.hub_names import CONFIG, DIFFUSERS, INDEX, NAMED_WEIGHTS, TRANSFORMERS
from loadstone._filesets.listing import Listing
from loadstone._storage.folders import require_inside
from loadstone._text import quoted, some


def usual_weights(listing: Listing) -> str | None:
    """The file, or the index, that the folder's loader reads when it is asked for no variant."""
    config = _config(listing)
    named = config.get(NAMED_WEIGHTS)
    if isinstance(named, str):
        label = listing.folder.describe(CONFIG)
        name = require_inside(named, label)
        if not listing.has(name):
            raise MissingPartError(
                label,
                f"its {NAMED_WEIGHTS} names {quoted(named)}, which is missing. Download that file, "
                "or remove the entry.",
            )
        return name
    loaders = [TRANSFORMERS, DIFFUSERS]
    if hub_names.loader_of_config(config) is DIFFUSERS:
        loaders.reverse()
    return next((name for loader in loaders for name in loader.order if listing.has(name)), None)


def _config(listing: Listing) -> dict[str, Any]:
    """A config that is not JSON does not stop the weights from opening."""
    if listing.has(CONFIG):
        with contextlib.suppress(DamagedError):
            config = listing.json(CONFIG)
            return config if isinstance(config, dict) else {}
    return {}


def other_weights(listing: Listing) -> str | None:
    """Where there are no usual weights: a lone index, a lone variant, or another loader's file."""
    visible = [name for name in listing.names if not name.startswith(".")]
    for suffix in (".safetensors", ".bin"):
        indexes = [name for name in visible if name.endswith(suffix + INDEX)]
        if len(indexes) == 1 and hub_names.loader_of_file(indexes[0]) is None:
            return indexes[0]
    for loader in hub_names.LOADERS:
        if loader.shards:
            found = _only_variant(listing, loader, visible)
        else:
            found = next(filter(listing.has, loader.order), None)
        if found:
            return found
    return None


def _only_variant(listing: Listing, loader: hub_names.Loader, names: list[str]) -> str | None:
    """Shards without an index are returned as one of them."""
    variants: dict[str | None, dict[str, str]] = {}
    for name in names:
        plain = hub_names.plain_name(name)
        if plain and plain[0] in (loader.safetensors, loader.torch) and listing.has(name):
            if hub_names.parse_shard(name):
                role = f"{plain[0]} shard"
            else:
                role = plain[0] + (INDEX if name.endswith(".json") else "")
            variants.setdefault(plain[1], {}).setdefault(role, name)
    order = [*loader.order, f"{loader.safetensors} shard", f"{loader.torch} shard"]
    best = {
        variant: next(files[role] for role in order if role in files)
        for variant, files in variants.items()
    }
    if None not in best and len(best) > 1:
        raise FormatError(
            listing.label,
            f"the folder holds several variants: {some(best.values())}. Name the one to open.",
        )
    return best.get(None) or next(iter(best.values()), None)
