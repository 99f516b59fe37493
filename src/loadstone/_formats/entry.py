"""The `loadstone` metadata entry: ties, nesting, plain values and checksums, as versioned JSON."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from typing import Any

from loadstone._errors import FormatError, LimitError, warn
from loadstone._formats import tagged
from loadstone._formats.reading import Input
from loadstone._formats.writing import Document
from loadstone._limits import DEFAULT_LIMITS, LimitUsage
from loadstone._storage.folders import Folder
from loadstone._storage.memory import Memory
from loadstone._tensors.tensor import Tensor, node_of, set_stays_numpy
from loadstone._text import some

KEY = "loadstone"
VERSION = 2
"""The latest that is read. A file is written in the earliest that can hold it."""
_VALUE_COST = 3  # in opcodes: low enough that the limit on names is what bounds an honest log
_VALUES_OF_A_TENSOR = 5  # what a tensor's place in the header, and its checksum, count for

Fields = dict[str, Any]


class NewerVersionError(FormatError):
    """The file may be whole, and only a later release can tell."""


@dataclass(frozen=True)
class _AnnotatedDocument(Document):
    fields: Fields = field(default_factory=dict)


def annotated(document: Document, fields: Fields) -> Document:
    """With further fields for its entry."""
    return _AnnotatedDocument(**vars(document), fields=fields)


def scored(document: Document, metric: float | None) -> Document:
    """A step of a training run, with the metric by which the best steps are kept."""
    return document if metric is None else annotated(document, {"metric": repr(metric)})


def metric_of(fields: Fields) -> float | None:
    try:
        return float(fields["metric"])
    except (KeyError, TypeError, ValueError, OverflowError):
        return None


def describe(document: Document) -> Fields:
    """What the stored tensors do not say of a document; nothing for a flat one without ties.

    Raises LimitError for what the default limits would not read back.
    """
    fields: Fields = {"ties": document.ties} if document.ties else {}
    if isinstance(document, _AnnotatedDocument):
        fields |= document.fields
    if not document.is_flat or any(map(tagged.is_random_key, document.tensors.values())):
        encoder = tagged.Encoder()
        fields["tree"] = encoder.encode(document.tree)
        if encoder.version > 1:
            fields["version"] = encoder.version
        _require_readable(fields, len(document.tensors))
    return fields


def _require_readable(fields: Fields, tensors: int) -> None:
    """Have the reader try the entry, with the room that the rest of the header leaves."""
    limits = replace(DEFAULT_LIMITS, names=DEFAULT_LIMITS.names - _VALUES_OF_A_TENSOR * tensors)
    try:
        parse(render(fields), Input(Memory(b""), "", Folder(""), LimitUsage(limits), []))
    except LimitError as error:
        raise LimitError(
            "the plain values are too many or too deeply nested to be read back, so nothing was "
            "written. Keep long series in arrays."
        ) from error


def render(fields: Fields) -> str:
    return json.dumps({"version": 1, **fields}, separators=(",", ":"))


def parse(text: Any, file: Input) -> Fields:
    if type(text) is not str:
        raise file.damaged(f"its {KEY} metadata is not text")
    fields = file.json(text, f"its {KEY} metadata")
    if not isinstance(fields, dict) or type(fields.get("version")) is not int:
        raise file.damaged(f"its {KEY} metadata has no version")
    # From version 2 on, the number is one of the fields that the seal covers.
    version = fields.pop("version") if fields["version"] == 1 else fields["version"]
    require_known(version, file.label)
    tables = [fields.get(key, {}) for key in ("ties", "checksums")]
    if version < 1 or not all(
        isinstance(table, dict) and all(type(value) is str for value in table.values())
        for table in tables
    ):
        raise file.damaged(f"its {KEY} metadata makes no sense")
    _check_limits(fields, file)
    return fields


def require_known(version: int, label: str) -> None:
    if version > VERSION:
        raise NewerVersionError(
            label,
            f"it was written by a newer loadstone (metadata version {version}; this one reads up "
            f"to {VERSION}). Upgrade loadstone.",
        )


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

        def tensor(name: str, stays_numpy: bool, encoding: str | None) -> Any:
            if name not in tensors:
                stale[name] = None
                return None
            unused.pop(name, None)
            leaf = Tensor(node_of(tensors[name]), encoding or tensors[name].encoding)
            set_stays_numpy(leaf, stays_numpy)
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
