"""How a configuration names a model: a path, a Hub name or a URL, perhaps with an adapter."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from loadstone._models.checkpoint import Checkpoint
from loadstone._models.opening import SourceLike
from loadstone._storage.locate import is_url, label_of
from loadstone._storage.remote.hub_urls import repository_of_name
from loadstone._transforms.merging.parameters import Place
from loadstone._trees.opaque import brief


@dataclass(frozen=True)
class Reference:
    key: Hashable
    """Equal for two ways of naming one model."""
    label: str = field(compare=False)
    source: SourceLike = field(compare=False)
    adapter: SourceLike | None = field(compare=False, default=None)


def parse_reference(place: Place, value: Any, home: str | None) -> Reference:
    """`home` is the configuration's own folder."""
    adapter = None
    if _is_table(value, "model"):  # as mergekit writes a reference out
        fields = place.table(value, ("model", "lora"))
        value, adapter = fields.get("model"), fields.get("lora")
    elif isinstance(value, str) and _local(value.strip(), home) is None:
        # A '+' in a URL's query is not an adapter's.
        if split := re.fullmatch(r"([^?+]+)\+(.+)", value):
            value, adapter = split.groups()
    source = _source(place, value, home)
    if adapter is None:
        return Reference((_key(source),), _label(source, place), source)
    adapter = _source(place, adapter, home)
    label = f"{_label(source, place)}+{_label(adapter, place)}"
    return Reference((_key(source), _key(adapter)), label, source, adapter)


def _is_table(value: Any, key: str) -> bool:
    """Whether it describes a model, and is not itself a mapping of tensors."""
    if isinstance(value, Checkpoint) or not isinstance(value, Mapping):
        return False
    inner = value.get(key)
    return isinstance(inner, str | os.PathLike | Checkpoint) or _is_table(inner, "path")


def _source(place: Place, value: Any, home: str | None) -> Any:
    revision = None
    if _is_table(value, "path"):
        fields = place.table(value, ("path", "revision"))
        value, revision = fields["path"], fields.get("revision")
    if isinstance(value, Mapping | bytes | os.PathLike) or hasattr(value, "read"):
        return value
    if type(value) not in (str, int) or not str(value).strip():
        raise place.error(f"{brief(value)} names no model. Put a path or a Hub name in quotes.")
    name = str(value).strip()
    if is_url(name):
        return name
    pinned = name if revision is None else f"{name}@{revision}"
    return _local(name, home) or repository_of_name(pinned) or name


def _local(name: str, home: str | None) -> str | None:
    """mergekit looks in the working directory. Beside the file is the next best guess."""
    path = os.path.expanduser(name)
    places = [path, os.path.join(home, path)] if home else [path]
    return next(filter(os.path.exists, places), None)


def _key(source: Any) -> Hashable:
    if is_url(source):
        return str(source).rstrip("/")
    return os.path.realpath(source) if isinstance(source, str | os.PathLike) else id(source)


def _label(source: Any, place: Place) -> str:
    return label_of(source) if isinstance(source, str | os.PathLike) else place.path
