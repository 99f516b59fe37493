"""One tree: `_METADATA` gives each leaf's path, and the leaf is the zarr array of that name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from loadstone._errors import GET_AGAIN, DamagedError, FormatError
from loadstone._filesets.listing import Listing
from loadstone._filesets.orbax import MANIFEST, TREE_FILE, zarr
from loadstone._filesets.orbax.ocdbt import read_ocdbt
from loadstone._filesets.orbax.stores import Files, Store
from loadstone._filesets.rank_files import holds
from loadstone._text import quoted

RESAVE = "Restore it with orbax.checkpoint, and write the tree with loadstone.save."
_STRINGS = "_strings.json"
_LIST_INDEX = 1  # a key_type; 2 is a dict's key or a field
_EMPTY: dict[str, Callable[[], Any]] = {
    "None": lambda: None,
    "Dict": dict,
    "List": list,
    "Tuple": tuple,
    "NamedTuple": lambda: None,
}


class _Leaf(NamedTuple):
    path: tuple[str | int, ...]
    kind: str
    is_stored: bool

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))


class _Branch(dict[Any, Any]):
    """A container that a path made, unlike an empty dict that is a leaf."""


def read_tree(listing: Listing) -> Any:
    if not holds(listing, TREE_FILE):
        raise FormatError(
            listing.label,
            f"this is an Orbax checkpoint with no {TREE_FILE}: unfinished, or in the layout from "
            f"before 2024, which loadstone does not read. {RESAVE}",
        )
    about = listing.json(TREE_FILE)
    entries = about.get("tree_metadata") if isinstance(about, dict) else None
    if not isinstance(entries, dict):
        raise _garbled(listing)
    leaves = [_parse_leaf(listing, entry) for entry in entries.values()]
    files = Files(listing)
    is_ocdbt = about.get("use_ocdbt", MANIFEST in listing.names)
    store: Store = read_ocdbt(files) if is_ocdbt else files
    arrays = zarr.Arrays(
        listing,
        store,
        version=3 if about.get("use_zarr3") else 2,
        stores_every_chunk=bool(about.get("store_array_data_equal_to_fill_value")),
    )
    strings = listing.json(_STRINGS) if holds(listing, _STRINGS) else {}
    array_names = [leaf.name for leaf in leaves if leaf.is_stored and leaf.kind != "string"]
    if len(set(array_names)) < len(array_names):
        raise DamagedError(listing.label, f"two of its leaves have one name. {GET_AGAIN}")
    tensors = arrays.read_all(array_names)

    def value(leaf: _Leaf) -> Any:
        if leaf.kind in _EMPTY:
            return _EMPTY[leaf.kind]()
        if not leaf.is_stored:
            raise FormatError(
                listing.label,
                f"Orbax left {quoted(leaf.name)} out of its arrays, as a placeholder or in the "
                f"old 'checkpoint' file, which loadstone does not read. {RESAVE}",
            )
        if leaf.kind != "string":
            return tensors[leaf.name]
        if not isinstance(strings, dict) or leaf.name not in strings:
            raise DamagedError(
                listing.label, f"its {_STRINGS} does not have {quoted(leaf.name)}. {GET_AGAIN}"
            )
        return strings[leaf.name]

    return _nest(listing, [(leaf.path, value(leaf)) for leaf in leaves])


def _garbled(listing: Listing) -> DamagedError:
    label = listing.folder.describe(TREE_FILE)
    return DamagedError(label, f"it is not the {TREE_FILE} that Orbax writes. {GET_AGAIN}")


def _parse_leaf(listing: Listing, entry: Any) -> _Leaf:
    match entry:
        case {"key_metadata": list(keys), "value_metadata": {"value_type": str(kind), **more}}:
            listing.limits._check("depth", len(keys), listing.label, "the nesting of its tree")
            path = tuple(_parse_key(listing, key) for key in keys)
            return _Leaf(path, kind, kind not in _EMPTY and not more.get("skip_deserialize"))
    raise _garbled(listing)


def _parse_key(listing: Listing, key: Any) -> str | int:
    match key:
        case {"key": str() | int() as name, "key_type": int(kind)}:
            text = str(name)
            is_index = kind == _LIST_INDEX and text.isascii() and text.isdigit() and len(text) < 10
            return int(text) if is_index else text
    raise _garbled(listing)


def _nest(listing: Listing, leaves: list[tuple[tuple[str | int, ...], Any]]) -> Any:
    top = _Branch()
    for path, value in leaves:
        branch = top
        key: str | int | None = None  # the whole tree is under None
        for below in path:
            if type(branch.get(key)) is not _Branch:
                # A partial save keeps the entry of an empty container that it then filled.
                if branch.get(key):
                    raise _garbled(listing)
                branch[key] = _Branch()
            branch, key = branch[key], below
        if key not in branch:
            branch[key] = value
        elif value:
            raise _garbled(listing)
    return _with_lists(top.get(None, {}))


def _with_lists(node: Any) -> Any:
    if type(node) is not _Branch:
        return node
    if node and all(type(key) is int and key < len(node) for key in node):
        return [_with_lists(node[index]) for index in range(len(node))]
    return {key: _with_lists(child) for key, child in node.items()}
