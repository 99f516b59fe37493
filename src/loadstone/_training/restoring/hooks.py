"""The parts of a torch module whose own hooks may accept names and shapes that do not fit.

Hooks can move values about, so these parts get new tensors, as from `torch.load`. To learn what the
hooks accept before anything changes, they are first run on a copy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from loadstone._errors import LoadstoneError, MismatchError
from loadstone._frameworks import framework_of, torch_modules
from loadstone._tensors.tensor import Tensor, dtype_of
from loadstone._text import some
from loadstone._training.restoring.findings import Later
from loadstone._training.restoring.module_keys import ModuleKeys
from loadstone._trees.rebuild import rebuild

Outcome = tuple[set[str], set[str]]
"""The missing keys and the unexpected ones."""


class HookedPart:
    def __init__(self, whole: ModuleKeys, name: str, module: Any) -> None:
        self._whole, self._name, self._module = whole, name, module
        self.prefix = torch_modules.prefix_of(name)
        self._own = {key for key in whole.template if key.startswith(self.prefix)}
        self._given = {
            key: whole.walk.saved.at(path)
            for key, path in whole.sources.items()
            if key.startswith(self.prefix) and key not in whole.excluded
        }
        saved = whole.saved_versions or {}
        names = [each for each in whole.versions if f"{each}.".startswith(f"{name}.") or not name]
        self._versions = {each: saved.get(each, {}) for each in names}
        self._outcome: Outcome | None = None

    def plan(self) -> dict[str, Later] | None:
        """Its entries of the state dict, or None if the hooks make no difference."""
        whole, walk = self._whole, self._whole.walk
        without_hooks = (
            self._own - self._given.keys() - whole.excluded,
            self._given.keys() - self._own,
        )
        is_reshaped = any(map(whole.is_reshaped, self._given))
        try:
            self._outcome = self._rehearse()
        except LoadstoneError:
            raise
        except Exception as error:  # the hooks are the caller's code
            if is_reshaped:
                return None  # the usual check says which shapes
            walk.problem(whole.path, f"its load_state_dict refuses the checkpoint ({error}).")
        is_outdated = any(prefix.startswith(self.prefix) for prefix in whole.outdated())
        if self._outcome == without_hooks and not is_reshaped and not is_outdated:
            return None
        missing, unexpected = self._outcome or (set(), set())
        whole.versions |= self._versions
        for key in sorted(self._own - whole.excluded | missing):
            value, path = whole.template.get(key), whole.path_of(key)
            if framework := framework_of(value):
                if key in missing:
                    walk.tensors.into(value, framework, path, None)
                else:
                    walk.tensors.loaded_elsewhere(
                        value, framework, path, walk.saved.tensors.get(path)
                    )
            elif key in missing:
                walk.findings.missing.append(path)
        walk.findings.unexpected += map(whole.path_of, sorted(unexpected - self._given.keys()))
        return {
            key: walk.anew(whole.template.get(key), saved, whole.sources[key])
            for key, saved in self._given.items()
            if key not in unexpected
        }

    def _rehearse(self) -> Outcome | None:
        """None if the module cannot be copied. Values are read only if the hooks need them."""
        try:
            return self._try(False, lambda t: torch_modules.meta_tensor(t.shape, dtype_of(t).name))
        except Exception as error:
            if "size mismatch" in str(error):
                raise
        return self._try(True, lambda tensor: tensor.read("torch"))

    def _try(self, with_values: bool, array: Callable[[Tensor], Any]) -> Outcome | None:
        spare = torch_modules.spare_copy(self._module, with_values=with_values)
        if spare is None:
            return None
        state = {
            key.removeprefix(self.prefix): rebuild(saved, array)
            for key, saved in self._given.items()
        }
        versions = {
            name.removeprefix(self._name).removeprefix("."): settings
            for name, settings in self._versions.items()
        }
        found = torch_modules.rehearse(
            spare, torch_modules.with_versions(state, versions), self._module is self._whole.module
        )
        missing, unexpected = ({self.prefix + key for key in keys} for keys in found)
        return missing - self._whole.excluded, unexpected

    def require_as_rehearsed(self, missing: list[str], unexpected: list[str]) -> None:
        """Where there could be no rehearsal, this is the first that is known of a misfit."""
        keys = [key for key in (*missing, *unexpected) if key.startswith(self.prefix)]
        if self._outcome is None and keys:
            raise MismatchError(
                self._whole.walk.saved.label,
                f"the module's load_state_dict left {some(keys)} unmatched, and the state is now "
                "partly overwritten. Leave those out with exclude=, or pass a recipe.",
            )
