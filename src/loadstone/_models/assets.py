"""The files that a model needs besides its weights: its config, its tokenizer, and so on."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from loadstone._errors import DamagedError
from loadstone._filesets.search import INDEX
from loadstone._formats.reading import Input
from loadstone._limits import DEFAULT_LIMITS, Limits, LimitUsage
from loadstone._storage.folders import Folder
from loadstone._storage.memory import Memory

# What transformers and its kin keep beside the weights: configs, tokenizers, chat templates,
# and the code of a custom model.
_COMPANIONS = (".json", ".txt", ".model", ".spm", ".jinja", ".tiktoken", ".vocab", ".codes", ".py")
# Asked for one by one where a folder cannot be listed, as on a plain web server.
_USUAL = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
)


class Assets:
    """Those of a folder, with changes laid over them. Nothing is read until it is asked for."""

    def __init__(
        self,
        folder: Folder | None = None,
        limits: Limits = DEFAULT_LIMITS,
        changes: Mapping[str, bytes | None] | None = None,
    ) -> None:
        self.folder, self._limits = folder, limits
        self._changes = dict(changes or {})

    def names(self) -> list[str]:
        """The files that go along to another folder, with '/' after a subfolder."""
        found = companion_names(self.folder) if self.folder else []
        return [name for name in {**dict.fromkeys(found), **self._changes} if self.has(name)]

    def has(self, name: str) -> bool:
        if name in self._changes:
            return self._changes[name] is not None
        return self.folder is not None and self.folder.has(name)

    def describe(self, name: str) -> str:
        """That file, as messages call it."""
        return self.folder.describe(name) if self.folder else name

    def read(self, name: str) -> bytes | None:
        """The whole file, or None if there is none of that name."""
        if name in self._changes or self.folder is None or not self.folder.has(name):
            return self._changes.get(name)
        with contextlib.closing(self.folder.open(name)) as file:
            self._limits._check("header_bytes", file.size, file.label, "its size")
            return file.read_all()

    def json(self, name: str) -> dict[str, Any] | None:
        """A file that holds a JSON object, or None if there is none of that name."""
        data = self.read(name)
        if data is None:
            return None
        root = Memory(data)
        root.label = self.describe(name)
        file = Input(root, name, Folder(root.label), LimitUsage(self._limits), [])
        values = file.json(file.text("it"), "it")
        if not isinstance(values, dict):
            raise DamagedError(root.label, "it does not hold a JSON object. Correct the file.")
        return values

    def changed(self, files: Mapping[str, bytes | None]) -> Assets:
        """With these files added or replaced, or where the value is None, removed."""
        return Assets(self.folder, self._limits, {**self._changes, **files})


def render_json(values: Any) -> bytes:
    """As transformers writes its configs."""
    return (json.dumps(values, indent=2) + "\n").encode()


def companion_names(folder: Folder) -> list[str]:
    return [
        name
        for name in folder.names() or _USUAL
        if name.endswith(_COMPANIONS) and not name.startswith(".")
        if INDEX.removesuffix("json") not in name and folder.has(name)
    ]
