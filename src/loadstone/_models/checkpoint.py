"""The public Checkpoint: a Model, seen as a mapping of tensors."""

from __future__ import annotations

import copy
from collections.abc import Collection, ItemsView, Iterator, Mapping, ValuesView
from typing import Any, Self

from loadstone._errors import MissingNameError
from loadstone._models.model import Model
from loadstone._models.subtrees import subtree
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._text import counted, human_bytes, quoted, shortened, suggestion
from loadstone._trees.contents import HasTree
from loadstone._trees.ties import tied_names

_LONGEST_LABEL = 120


class Checkpoint(Mapping[str, Tensor], HasTree):
    """A read-only mapping from names to lazy tensors, in file order.

    `open` and `merge` make one; the constructor is not public. Asking for a name that it lacks
    raises a `MismatchError` that is also a `KeyError`.

    Example:
        >>> with loadstone.open("model/") as checkpoint:
        ...     shapes = {name: tensor.shape for name, tensor in checkpoint.items()}
    """

    def __init__(self, model: Model) -> None:
        self._model, self._tensors = model, model.tensors

    @property
    def format(self) -> str:
        """The format's name, such as "torch-zip" or "safetensors"."""
        return self._model.format

    @property
    def metadata(self) -> dict[str, Any]:
        """The file's own metadata."""
        return dict(self._model.metadata)

    @property
    def config(self) -> dict[str, Any] | None:
        """A copy of the model's config, or None if it has none."""
        return copy.deepcopy(self._model.config)

    @property
    def tree(self) -> Any:
        """The structure that was saved, with lazy tensors as leaves."""
        return self._model.tree

    @property
    def extras(self) -> dict[str, Any]:
        """Every leaf that is not a tensor, by name."""
        return self._model.extras

    @property
    def tied(self) -> list[list[str]]:
        """Groups of names for the very same tensor."""
        return tied_names(self._tensors)

    def subtree(self, prefix: str) -> Checkpoint:
        """What lies under a prefix, with the prefix removed.

        Args:
            prefix: The start of some names, such as "state_dict", or a pipeline's component.

        Returns:
            A checkpoint that shares the open files. Closing either closes both.

        Raises:
            MismatchError: Nothing lies under the prefix.
        """
        return Checkpoint(subtree(self._model, prefix)) if prefix else self

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors.get(name)
        if tensor is not None:
            return tensor
        hint = suggestion(str(name), self._tensors) or f" {self._model.overview()}"
        if name in self.extras:
            hint = " That name is a plain value; look in .extras."
        raise MissingNameError(self._model.label, f"there is no tensor {quoted(str(name))}.{hint}")

    def get(self, name: str, default: Any = None) -> Any:
        return self._tensors.get(name, default)

    def items(self) -> ItemsView[str, Tensor]:
        return self._tensors.items()

    def values(self) -> ValuesView[Tensor]:
        return self._tensors.values()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def close(self) -> None:
        """Release the files. Arrays that were read stay valid; lazy tensors do not."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        label = self._model.label and shortened(self._model.label, _LONGEST_LABEL)
        return f"<Checkpoint {label!r}: {self.format}, {counted(len(self), 'tensor')}>"

    def _repr_html_(self) -> str:
        from loadstone._folding import branches_of, render

        note = f"{self.format}, {_total(self.values())}"
        branches = branches_of(self._tensors, _describe, _total)
        return render(self._model.label or "Checkpoint", note, branches)


def _describe(tensor: Tensor) -> str:
    encoding = f" {tensor.encoding}" if tensor.encoding else ""
    return f"{dtype_of(tensor).name} {list(tensor.shape)}{encoding}, {human_bytes(tensor.nbytes)}"


def _total(tensors: Collection[Tensor]) -> str:
    sizes = {node_of(tensor).identity(): tensor.nbytes for tensor in tensors}  # ties count once
    return f"{counted(len(tensors), 'tensor')}, {human_bytes(sum(sizes.values()))}"


def model_of(checkpoint: Checkpoint) -> Model:
    return checkpoint._model
