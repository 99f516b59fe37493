"""A Lightning plugin that keeps a Trainer's checkpoints as safetensors, with no pickle."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import Any

from loadstone._errors import UsageError
from loadstone._formats import safetensors
from loadstone._loading.load import load
from loadstone._models.model import Model
from loadstone._saving.documents import make_document
from loadstone._saving.plan import plan_document
from loadstone._saving.targets import PathLike, Target, parse_target
from loadstone._trees.collect import collect
from loadstone._trees.plain import Notes

__all__ = ["CheckpointIO"]

# Lightning is published under two names, and each Trainer takes only its own package's plugins.
_PACKAGES = {"lightning": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


def _base_classes() -> tuple[type, ...]:
    installed = [name for name in _PACKAGES if importlib.util.find_spec(name)]
    if not installed:
        raise ModuleNotFoundError(
            "loadstone.lightning needs Lightning. Run: pip install lightning", name="lightning"
        )
    used = [name for name in installed if name in sys.modules] or installed
    return tuple(importlib.import_module(f"{_PACKAGES[n]}.plugins").CheckpointIO for n in used)


_Base: Any = type("_Base", _base_classes(), {})


class CheckpointIO(_Base):  # type: ignore[misc]
    """Has a Trainer save each checkpoint as one safetensors file with checksums, atomically.

    The files keep Lightning's names, such as `last.ckpt`. The Trainer also resumes from pickled
    checkpoints through it, without running their code.

    Example:
        >>> trainer = Trainer(plugins=loadstone.lightning.CheckpointIO())
        >>> trainer.fit(model, data, ckpt_path="last.ckpt")
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        """Write a checkpoint.

        Args:
            checkpoint: The Trainer's state.
            path: A file on a disk or in an object store.
            storage_options: Must be None.

        Raises:
            MismatchError: Something in the state, such as a hyperparameter, cannot be stored.
            SourceError: Writing failed. An older file of that name is as it was.
        """
        if storage_options is not None:
            raise UsageError("loadstone's CheckpointIO takes no storage_options. Leave them out.")
        model = Model.in_memory(collect(checkpoint))
        document = make_document(model, safetensors.WRITER, Notes(), checksums=True)
        plan_document(document, _target(path)).write()

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read a checkpoint.

        Args:
            path: A file that this plugin or Lightning itself wrote.
            map_location: The device for the tensors. By default the CPU.
            weights_only: Has no effect, since no code from a file is ever run.

        Returns:
            The Trainer's state.

        Raises:
            DamagedError: A checksum failed.
        """
        if callable(map_location) or isinstance(map_location, dict):
            raise UsageError("map_location is a device here, not a function or a table.")
        state: dict[str, Any] = load(path, "torch", device=map_location)
        return state

    def remove_checkpoint(self, path: PathLike) -> None:
        """Delete a checkpoint, if it is there.

        Args:
            path: Its file.

        Raises:
            SourceError: It could not be deleted.
        """
        target = _target(path)
        target.sink().remove([target.name])


def _target(path: PathLike) -> Target:
    return parse_target(path, "safetensors")
