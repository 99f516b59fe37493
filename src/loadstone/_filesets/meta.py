"""Meta's Llama checkpoints: params.json, and a consolidated.NN.pth for each model-parallel rank.

Nothing records the number of ranks or the axes that they cut: the names and shapes decide.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from loadstone._errors import DamagedError
from loadstone._filesets.listing import Listing
from loadstone._filesets.rank_files import ONE_SAVE, RankReader, holds, whole_number
from loadstone._formats.reading import Input
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted
from loadstone._trees.contents import Contents

PARAMS = "params.json"
_RANK_FILE = r"consolidated\.[0-9]{2,6}\.pth"
_QUERY = "layers.0.attention.wq.weight"
_EMBEDDING = "tok_embeddings.weight"
_LAYER = r"layers\.\d+\."
_KEYS_OR_VALUES = rf"{_LAYER}attention\.w[kv]\.weight"
_BY_ROWS = rf"({_LAYER}(attention\.w[qkv]|feed_forward\.w[13])|output)\.weight"
_BY_COLUMNS = rf"{_LAYER}(attention\.wo|feed_forward\.w2)\.weight"
_REPEATED = rf"({_LAYER}(attention|ffn)_)?norm\.weight|(.*\.)?rope\.freqs"


def _rank_file(rank: int) -> str:
    return f"consolidated.{rank:02}.pth"


def claim(listing: Listing) -> list[str] | None:
    parts = [name for name in listing.names if re.fullmatch(_RANK_FILE, name)]
    if not listing.names and listing.has(_rank_file(0)):
        parts = [_rank_file(0)]
    return parts if len(parts) > 1 or (parts and holds(listing, PARAMS)) else None


def assemble(listing: Listing, parts: list[str]) -> Contents:
    reader = RankReader(listing, "a Llama checkpoint in Meta's layout")
    params = listing.json(*reader.require([PARAMS]))
    params = params.get("model", params) if isinstance(params, dict) else None
    if not isinstance(params, dict):
        raise DamagedError(listing.folder.describe(PARAMS), "it holds no settings. Correct it.")
    first = reader.read(*reader.require([_rank_file(0)]))
    count = _count_ranks(first.contents.tree, params) or len(parts)
    others = reader.require(_rank_file(rank) for rank in range(1, count))
    if len(parts) > count:
        raise DamagedError(
            listing.label,
            f"its shapes and {PARAMS} call for {count:,} consolidated files, but it has "
            f"{len(parts):,}. {ONE_SAVE}",
        )
    if not others:
        return replace(first.contents, config=params, layout="meta")
    states = [first.state, *(file.state for file in reader.read_each(others))]
    tree = {name: _join(reader, name, values, params) for name, values in reader.by_name(states)}
    return Contents("meta-llama", tree, {"ranks": count}, reader.records, params, "meta")


def whole_of(file: Input, contents: Contents) -> str | None:
    if not file.name.startswith("consolidated.") or not re.fullmatch(_RANK_FILE, file.name):
        return None
    is_whole = file.name == _rank_file(0) and (_count_ranks(contents.tree, {}) or 1) == 1
    if is_whole and not file.folder.has(_rank_file(1)):
        return None
    return f"the Llama checkpoint in {file.folder.label}"


def _count_ranks(state: Any, params: dict[str, Any]) -> int | None:
    """From the share of the query heads that one rank has."""
    query = state.get(_QUERY) if isinstance(state, dict) else None
    if type(query) is not Tensor or query.ndim != 2 or not query.shape[0]:
        return None
    heads, head_size = whole_number(params.get("n_heads")), whole_number(params.get("head_dim"))
    rows = heads * head_size if heads and head_size else query.shape[1]
    return None if rows % query.shape[0] else rows // query.shape[0]


def _join(reader: RankReader, name: Any, parts: list[Any], params: dict[str, Any]) -> Any:
    if not any(type(part) is Tensor or isinstance(part, dict | list | tuple) for part in parts):
        return parts[0]
    name = str(name)
    if re.fullmatch(_REPEATED, name):
        return reader.repeated(name, parts)
    if name == _EMBEDDING:  # Llama 1 and 2 cut its width, and Llama 3 its vocabulary
        is_wide = reader.repeated(name, parts).shape[1:] == (params.get("dim"),)
        return reader.joined(name, parts, 0 if is_wide else 1)
    if re.fullmatch(_KEYS_OR_VALUES, name):
        # With more ranks than heads, neighbouring ranks hold copies of one head.
        heads = whole_number(params.get("n_kv_heads")) or len(parts)
        if len(parts) % heads == 0 and _is_one_head(reader.repeated(name, parts), params):
            parts = parts[:: len(parts) // heads]
    if re.fullmatch(_BY_ROWS, name):
        return reader.joined(name, parts, 0)
    if re.fullmatch(_BY_COLUMNS, name):
        return reader.joined(name, parts, 1)
    raise reader.unknown(
        f"the tensor {quoted(name)}, of which it is not known how the ranks cut it",
        "Only the text models of Llama 1 to 3 are joined. Use the model's own script.",
    )


def _is_one_head(part: Tensor, params: dict[str, Any]) -> bool:
    heads = whole_number(params.get("n_heads")) or 1
    return part.ndim == 2 and part.shape[0] == params.get("head_dim", part.shape[1] // heads)
