"""The `loadstone` metadata entry: ties, nesting, plain values and checksums, as versioned JSON."""

from __future__ import annotations

import json
from typing import Any

from loadstone._errors import FormatError, warn
from loadstone._formats import tagged
from loadstone._formats.reading import Input
from loadstone._formats.writing import Document
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._text import some

KEY = "loadstone"
VERSION = 1
_VALUE_COST = 20  # in opcodes, by the time that decoding a list or a tagged value takes

Fields = dict[str, Any]


def describe(document: Document) -> Fields:
    """What the stored tensors do not say of a document; nothing for a flat one without ties."""
    fields: Fields = {"ties": document.ties} if document.ties else {}
    if not document.is_flat:
        fields["tree"] = tagged.encode(document.tree)
    return fields


def render(fields: Fields) -> str:
    return json.dumps({"version": VERSION, **fields}, separators=(",", ":"))


def parse(text: Any, file: Input) -> Fields:
    if type(text) is not str:
        raise file.damaged(f"its {KEY} metadata is not text")
    fields = file.json(text, f"its {KEY} metadata")
    if not isinstance(fields, dict) or type(fields.get("version")) is not int:
        raise file.damaged(f"its {KEY} metadata has no version")
    version = fields.pop("version")
    if version > VERSION:
        raise FormatError(
            file.label,
            f"it was written by a newer loadstone (metadata version {version}; this one reads up "
            f"to {VERSION}). Upgrade loadstone.",
        )
    tables = [fields.get(key, {}) for key in ("ties", "checksums")]
    if version < 1 or not all(
        isinstance(table, dict) and all(type(value) is str for value in table.values())
        for table in tables
    ):
        raise file.damaged(f"its {KEY} metadata makes no sense")
    _check_limits(fields, file)
    return fields


def _check_limits(fields: Fields, file: Input) -> None:
    """A container takes at most two levels of JSON: its tag and its list."""
    level: list[Any] = [fields]
    for _ in range(2 * file.limits.depth + 8):
        below = (part.values() if type(part) is dict else part for part in level)
        level = [part for parts in below for part in parts if type(part) in (dict, list)]
        file.usage.charge(_VALUE_COST * len(level), file.label, "it has too many values")
        if not level:
            return
    raise file.limits._exceeded("depth", file.label, "its values nest too deeply")


def tree_of(fields: Fields, stored: dict[str, Tensor], file: Input) -> Any:
    """The tree that was saved, or the flat tensors if another tool has since changed the set."""
    ties = {alias: name for alias, name in fields.get("ties", {}).items() if alias not in stored}
    tensors = stored | {alias: stored[name] for alias, name in ties.items() if name in stored}
    stale = dict.fromkeys(alias for alias in ties if alias not in tensors)
    tree: Any = tensors
    if "tree" in fields:
        unused = dict.fromkeys(tensors)

        def tensor(name: str, stays_numpy: bool) -> Any:
            if name not in tensors:
                stale[name] = None
                return None
            unused.pop(name, None)
            leaf = Tensor(node_of(tensors[name]), tensors[name].encoding)
            leaf._stays_numpy = stays_numpy
            return leaf

        try:
            tree = tagged.decode(fields["tree"], tensor)
        except RecursionError as error:
            raise file.limits._exceeded(
                "depth", file.label, "its values nest too deeply"
            ) from error
        except (ValueError, TypeError, OverflowError) as error:
            raise file.damaged(f"the tree in its {KEY} metadata makes no sense") from error
        stale |= unused
    if stale:
        warn(
            f"{file.label}: its {KEY} metadata does not match its tensors ({some(stale, 3)}), so "
            "it opens as flat tensors, without its nesting and plain values."
        )
        return tensors
    return tree
