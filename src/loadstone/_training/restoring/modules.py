"""torch modules, which get back their own state dict, filled in place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from loadstone._frameworks import framework_of, get_framework, torch_modules
from loadstone._tensors.tensor import Tensor
from loadstone._training.restoring.findings import Later, Place
from loadstone._training.restoring.hooks import HookedPart
from loadstone._training.restoring.module_keys import ModuleKeys, is_extra_state
from loadstone._training.restoring.saved import ABSENT
from loadstone._training.restoring.walk import Walk
from loadstone._trees import live
from loadstone._trees.naming import join


class ModulePlan(ModuleKeys):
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
        if framework_of(value) and not is_extra_state(key):
            is_buffer = isinstance(saved, Tensor) and not self._is_parameter(key)
            if is_buffer and walk.tensors.fits_only_by_value(path, saved, value):
                return walk.adopt(saved, path)  # such as a counter that `half()` has rounded
            return walk.visit(value, path, Place.STATE)
        if live.is_plain(value) and not is_extra_state(key):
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


def plan(walk: Walk, module: Any, template: Mapping[str, Any], path: str | None) -> Later:
    with walk.inside(get_framework("torch")):
        return ModulePlan(walk, module, template, path).plan()
