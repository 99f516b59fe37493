"""torch modules, which get back their own state dict, filled in place."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from loadstone._frameworks import framework_of, get_framework, torch_modules
from loadstone._tensors.tensor import Tensor
from loadstone._training.restoring.findings import Later, Place
from loadstone._training.restoring.hooks import HookedPart
from loadstone._training.restoring.saved import ABSENT
from loadstone._trees import live
from loadstone._trees.naming import children, join

if TYPE_CHECKING:
    from loadstone._training.restoring.walk import Walk


class ModulePlan:
    """Keys are those of the live module's state dict. Paths are names in the checkpoint."""

    def __init__(self, walk: Walk, module: Any, template: dict[str, Any], path: str | None) -> None:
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
        saved, value = (
            self.walk.saved.tensors.get(self.sources.get(key, "")),
            self.template.get(key),
        )
        if saved is None or _is_extra_state(key) or not framework_of(value):
            return False
        return (
            hasattr(value, "materialize") or tuple(value.shape) != saved.shape
        )  # lazy, or resized

    def outdated(self) -> list[str]:
        """The prefixes of the submodules that another version of their code saved."""
        return [
            torch_modules.prefix_of(name)
            for name, settings in (self.saved_versions or {}).items()
            if settings and settings != self.versions.get(name, settings)
        ]

    def plan(self) -> Later:
        tensors = self.walk.saved.tensors
        misfits = [key for key in self.template if key not in self.sources or self.is_reshaped(key)]
        misfits += [
            k for k, name in self.sources.items() if k not in self.template and name in tensors
        ]
        misfits = [key for key in misfits if key not in self.excluded]
        hooked = torch_modules.hooked_modules(self.module, [*misfits, *self.outdated()])
        parts: dict[str, Later] = {}
        taken: list[HookedPart] = []
        for name, module in hooked.items():
            part = HookedPart(self, name, module)
            if (entries := part.plan()) is not None:
                parts |= entries
                taken.append(part)
        prefixes = tuple(part.prefix for part in taken)
        for key, value in self.template.items():
            if not key.startswith(prefixes) or key in self.excluded:
                parts[key] = self._entry(key, value)
        for key in self.excluded:
            self.walk.saved.use_all(self.path_of(key))
        self._check_buffers()
        for name, parameter in self.module.named_parameters():
            self.walk.parameter_names.setdefault(id(parameter), name)

        def finish() -> None:
            values = {key: part() for key, part in parts.items()}
            state = torch_modules.with_versions(values, self.versions)
            if not taken:
                self.module.load_state_dict(state)
                return
            result = torch_modules.load_leniently(self.module, state, is_root=True)
            for part in taken:
                part.require_as_rehearsed(*result)

        return finish

    def _entry(self, key: str, value: Any) -> Later:
        walk, path = self.walk, self.path_of(key)
        saved = walk.saved.at(path)
        if saved is ABSENT or key in self.excluded:
            return walk.visit(value, path, Place.STATE)
        if framework_of(value) and not _is_extra_state(key):
            is_buffer = isinstance(saved, Tensor) and not self._is_parameter(key)
            if is_buffer and walk.tensors.fits_only_by_value(path, saved, value):
                return walk.adopt(saved, path)  # such as a counter that `half()` has rounded
            return walk.visit(value, path, Place.STATE)
        if live.is_plain(value) and not _is_extra_state(key):
            return walk.visit(value, path, Place.STATE)
        # The module's own code takes these, whatever they hold now.
        if (
            isinstance(value, (dict, *live.SEQUENCES))
            or framework_of(value)
            or live.is_plain(value)
        ):
            return walk.anew(value, saved, path)
        return walk.visit(value, path, Place.STATE)

    def _is_parameter(self, key: str) -> bool:
        try:
            self.module.get_buffer(key)
        except AttributeError:
            return True
        return False

    def _check_buffers(self) -> None:
        """Those that are not in the state dict are the constructor's to compute."""
        for key in torch_modules.on_meta(self.module):
            if key not in self.template and not self._is_parameter(key):
                if not self._is_excluded(key):
                    self.walk.problem(
                        join(self.path, key),
                        "this buffer is on the meta device, and no state dict holds it. Compute it "
                        "again on a real device first.",
                    )
        for key in torch_modules.unwritten_buffers(self.module):
            if key not in self.sources or key in self.excluded:
                self.walk.findings.unwritten.append(self.path_of(key))


def plan(walk: Walk, module: Any, template: dict[str, Any], path: str | None) -> Later:
    with walk.inside(get_framework("torch")):
        return ModulePlan(walk, module, template, path).plan()


def _is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == "_extra_state"


def _entry_above(key: str, template: dict[str, Any]) -> str | None:
    """The entry of the state dict that is this key, or holds it as a list or a wrapper does."""
    while key and key not in template:
        key = key.rpartition(".")[0]
        if (framework := framework_of(template.get(key))) and not _is_extra_state(key):
            if not framework.parts(template[key]):
                return None
    return key or None
