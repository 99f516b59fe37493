"""Pairing the keys of a torch module's state dict with the names in a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from loadstone._frameworks import framework_of, torch_modules
from loadstone._training.restoring.walk import Walk
from loadstone._trees.naming import children, join


class ModuleKeys:
    """Keys are those of the live module's state dict. Paths are names in the checkpoint."""

    def __init__(
        self, walk: Walk, module: Any, template: Mapping[str, Any], path: str | None
    ) -> None:
        self.walk, self.module, self.template, self.path = walk, module, template, path
        self.sources = self._find_sources()
        """The path of each key that the checkpoint has, whether or not the module has it."""
        self.excluded = {key for key in {*template, *self.sources} if self._is_excluded(key)}
        self.versions: dict[str, Any] = dict(getattr(template, "_metadata", None) or {})
        self.saved_versions = self._find_versions()

    def path_of(self, key: str) -> str:
        return self.sources.get(key) or join(self.path, key)

    def _find_sources(self) -> dict[str, str]:
        saved, template = self.walk.saved, self.template
        start = 0 if self.path is None else len(self.path) + 1
        # At the top lies all the rest of the checkpoint, whose plain values are not for the module.
        entries = dict(children(saved.at(self.path)) or ()) if self.path is not None else {}
        sources: dict[str, str] = {}
        for name in sorted(saved.under(self.path), key=lambda name: name[start:] not in template):
            written = name[start:]
            forms = [written]
            if written not in template:
                forms = [torch_modules.key_in(self.module, written)]
                forms.append(torch_modules.key_in(self.module, written.removeprefix("module.")))
            key = next((form for form in forms if form in template), forms[0])
            if entry := _entry_above(key, template):
                sources.setdefault(entry, name[: len(name) - len(key) + len(entry)])
            elif name in saved.tensors or written in entries:
                sources.setdefault(key, name)
        return sources

    def _find_versions(self) -> dict[str, Any] | None:
        """The checkpoint's `_metadata`, under the live module's names."""
        saved = getattr(self.walk.saved.at(self.path), "_metadata", None)
        if not isinstance(saved, dict) or saved.keys() == self.versions.keys():
            return saved if isinstance(saved, dict) else None
        bare = {torch_modules.without_wrappers(str(name)): value for name, value in saved.items()}
        return {name: bare.get(torch_modules.without_wrappers(name), {}) for name in self.versions}

    def _is_excluded(self, key: str) -> bool:
        exclusions = self.walk.exclusions
        if not exclusions.globs:
            return False
        names = join(self.path, key), join(self.path, torch_modules.without_wrappers(key))
        if any(map(exclusions.covers, [self.path_of(key), *names])):
            exclusions.add(self.path_of(key))
            return True
        return False

    def is_reshaped(self, key: str) -> bool:
        saved = self.walk.saved.tensors.get(self.sources.get(key, ""))
        value: Any = self.template.get(key)
        if saved is None or is_extra_state(key) or not framework_of(value):
            return False
        is_lazy = hasattr(value, "materialize")
        return is_lazy or tuple(value.shape) != saved.shape

    def outdated(self) -> list[str]:
        """The prefixes of the submodules that another version of their code saved."""
        return [
            torch_modules.prefix_of(name)
            for name, settings in (self.saved_versions or {}).items()
            if settings and settings != self.versions.get(name, settings)
        ]


def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == "_extra_state"


def _entry_above(key: str, template: Mapping[str, Any]) -> str | None:
    """The entry of the state dict that is this key, or holds it as a list or a wrapper does."""
    while key and key not in template:
        key = key.rpartition(".")[0]
        if (framework := framework_of(template.get(key))) and not is_extra_state(key):
            if not framework.parts(template[key]):
                return None
    return key or None
