"""The files that a model needs besides its weights: its config, its tokenizer, and so on."""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from loadstone._errors import DamagedError, SourceError
from loadstone._filesets.hub_names import ADAPTER_CONFIG, MODULES
from loadstone._filesets.listing import parse_json
from loadstone._formats.reading import decode_text
from loadstone._limits import DEFAULT_LIMITS, Limits
from loadstone._models import asset_names
from loadstone._storage.base import Root
from loadstone._storage.folders import Folder

_CONFIGS_THAT_NAME_CODE = (
    *("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "model_index.json", "modular_config.json"),
)
_CUSTOM_GENERATE = "custom_generate/generate.py"
_MOST_BYTES = 1 << 30  # an asset is held in memory; the largest tokenizers are a tenth of this


class Assets:
    """Those of a folder, with changes laid over them. A file is read once, when it is asked for.

    `weights` are the files that were opened with it: once another save has replaced them, the
    folder's assets are that save's too.
    """

    def __init__(
        self,
        folder: Folder | None = None,
        limits: Limits = DEFAULT_LIMITS,
        *,
        weights: Sequence[Root] = (),
        read: Mapping[str, bytes] | None = None,
        also: Collection[str] = (),
    ) -> None:
        self.folder, self._limits, self._weights = folder, limits, weights
        self._also = also
        self._read = dict(read or {})
        self._changes: dict[str, bytes | None] = {}

    def names(self) -> list[str]:
        """The files that go along to another folder, with '/' after a subfolder."""
        found = dict.fromkeys(self._found()) | self._changes
        return sorted(name for name in found if self._changes.get(name, b"") is not None)

    def _found(self) -> list[str]:
        if self.folder is None:
            return []
        listed = self.folder.names()
        # Where a folder cannot be listed, as on a plain web server, each name is asked for.
        candidates = [*filter(asset_names.is_asset, listed or asset_names.KNOWN), *self._also]
        if asset_names.TEMPLATES in listed:
            templates = self.folder.child(asset_names.TEMPLATES)
            names = templates.names() if templates else []
            candidates += [f"{asset_names.TEMPLATES}/{n}" for n in names if n.endswith(".jinja")]
        found = list(filter(self.has, candidates))
        return found + self._code(self._entry_points(found, listed))

    def _entry_points(self, found: list[str], listed: list[str]) -> Iterator[str]:
        if _CUSTOM_GENERATE.partition("/")[0] in listed:
            yield _CUSTOM_GENERATE
        for name in found:
            with contextlib.suppress(DamagedError):  # it is copied as it is, and names nothing
                if name in _CONFIGS_THAT_NAME_CODE:
                    yield from asset_names.code_named_by(self.json(name) or {})
                elif name == MODULES and isinstance(modules := self._parsed(name), list):
                    for module in modules:
                        if isinstance(module, dict):
                            yield from asset_names.code_file(str(module.get("type")))

    def _code(self, entry_points: Iterable[str]) -> list[str]:
        pending, found = list(entry_points), dict[str, bool]()
        while pending:
            name = pending.pop()
            if name not in found:
                found[name] = self.has(name)
                if found[name] and name.endswith(".py"):
                    pending += asset_names.named_by_code(name, decode_text(self.read(name) or b""))
        return [name for name, is_there in found.items() if is_there]

    def others(self, taken: Collection[str]) -> list[str]:
        """The folder's entries that are neither assets nor among `taken`."""
        if self.folder is None:
            return []
        used = {name.partition("/")[0] for name in [*self.names(), *taken]}
        return [name for name in self.folder.names() if name not in used and name[0] != "."]

    def has(self, name: str) -> bool:
        if name in self._changes:
            return self._changes[name] is not None
        return name in self._read or (self.folder is not None and self.folder.has(name))

    def describe(self, name: str) -> str:
        """That file, as messages call it."""
        return self.folder.describe(name) if self.folder else name

    def read(self, name: str) -> bytes | None:
        """The whole file, or None if there is none of that name."""
        if name in self._changes or self.folder is None or not self.has(name):
            return self._changes.get(name)
        if name not in self._read:
            with contextlib.closing(self.folder.open(name)) as file:
                if file.size > _MOST_BYTES:
                    self._limits._check("header_bytes", file.size, file.label, "its size")
                data = file.read_all()
            for root in self._weights:
                root.require_current()
            self._read[name] = data
        return self._read[name]

    def json(self, name: str) -> dict[str, Any] | None:
        """A file that holds a JSON object, or None if there is none of that name."""
        if not self.has(name):
            return None
        values = self._parsed(name)
        if not isinstance(values, dict):
            raise DamagedError(self.describe(name), "it does not hold a JSON object. Correct it.")
        return values

    def _parsed(self, name: str) -> Any:
        return parse_json(self.read(name) or b"", self.describe(name), self._limits)

    def contents(self) -> dict[str, bytes]:
        """Every file that goes along, for another folder."""
        names = self.names()
        for name in names:
            if self.folder and (outside := self.folder.leads_outside(name)):
                raise SourceError(
                    self.describe(name),
                    f"this is a link out of the folder, to {outside}, and is not copied in case "
                    "that is private. Put a copy of the file in its place, or remove the link.",
                )
        return {name: self.read(name) or b"" for name in names}

    def changed(self, files: Mapping[str, bytes | None]) -> Assets:
        """With these files added or replaced, or where the value is None, removed."""
        other = copy.copy(self)
        other._changes = {**self._changes, **files}
        return other

    def without_adapter(self) -> Assets:
        """Without an adapter that lies beside the weights, which transformers would apply."""
        if not self.has(ADAPTER_CONFIG):
            return self
        return self.changed(dict.fromkeys(asset_names.ADAPTER_FILES))


def render_json(values: Any) -> bytes:
    """As transformers writes its configs."""
    return (json.dumps(values, indent=2) + "\n").encode()
