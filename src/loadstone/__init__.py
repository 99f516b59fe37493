"""Open, load and convert model checkpoints: with no framework, running no code, lazily."""

import importlib as _importlib
import typing as _typing

from loadstone._errors import (
    DamagedError,
    FormatError,
    LimitError,
    LoadstoneError,
    MismatchError,
    SourceError,
)

# The usual formats are imported now, so that the first load does not wait for them.
from loadstone._formats import safetensors as _safetensors  # noqa: F401
from loadstone._formats.torch import zip as _torch_zip  # noqa: F401
from loadstone._limits import Limits
from loadstone._loading.load import load
from loadstone._loading.open import open
from loadstone._tensors.tensor import Tensor
from loadstone._trees.checkpoint import Checkpoint
from loadstone._trees.opaque import Opaque

if _typing.TYPE_CHECKING:
    from loadstone._inspecting.diff import DiffReport, TensorDiff, diff
    from loadstone._loading.fetch import fetch
    from loadstone._loading.verify import VerifyReport, verify
    from loadstone._saving.convert import convert
    from loadstone._saving.disk import create, raw
    from loadstone._saving.publish import WriteReport
    from loadstone._saving.save import save
    from loadstone._tensors.combine import apply, concatenate, stack
    from loadstone._training.checkpointer import Checkpointer
    from loadstone._training.restore import RestoreReport, restore
    from loadstone._training.state import state_dict
    from loadstone._transforms.recipes.recipe import Recipe
    from loadstone._transforms.recipes.rule import Rule

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "Checkpointer",
    "DamagedError",
    "DiffReport",
    "FormatError",
    "LimitError",
    "Limits",
    "LoadstoneError",
    "MismatchError",
    "Opaque",
    "Recipe",
    "RestoreReport",
    "Rule",
    "SourceError",
    "Tensor",
    "TensorDiff",
    "VerifyReport",
    "WriteReport",
    "apply",
    "concatenate",
    "convert",
    "create",
    "diff",
    "fetch",
    "load",
    "open",
    "raw",
    "restore",
    "save",
    "stack",
    "state_dict",
    "verify",
]

# Imported on first use, so that a short command starts quickly.
_LATER = {
    "VerifyReport": "_loading.verify",
    "verify": "_loading.verify",
    "save": "_saving.save",
    "WriteReport": "_saving.publish",
    "convert": "_saving.convert",
    "DiffReport": "_inspecting.diff",
    "TensorDiff": "_inspecting.diff",
    "diff": "_inspecting.diff",
    "apply": "_tensors.combine",
    "concatenate": "_tensors.combine",
    "stack": "_tensors.combine",
    "Recipe": "_transforms.recipes.recipe",
    "Rule": "_transforms.recipes.rule",
    "state_dict": "_training.state",
    "RestoreReport": "_training.restore",
    "restore": "_training.restore",
    "Checkpointer": "_training.checkpointer",
    "create": "_saving.disk",
    "raw": "_saving.disk",
    "fetch": "_loading.fetch",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any:
        if name not in _LATER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_importlib.import_module(f"{__name__}.{_LATER[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
