"""`torch.load` and the functions of safetensors, for any checkpoint and with no code run.

Change the import, and keep the calls:

    from loadstone.compat import load_file, safe_open, save_file, torch_load
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import IO, Any, Self

from loadstone._errors import MismatchError, UsageError
from loadstone._formats import safetensors
from loadstone._frameworks import framework_of, get_framework
from loadstone._loading.load import load
from loadstone._loading.open import open as open_checkpoint
from loadstone._loading.torch_load import load_as_torch
from loadstone._models.checkpoint import model_of
from loadstone._saving.metadata import text_metadata
from loadstone._saving.save import save
from loadstone._tensors.tensor import Tensor, dtype_of, node_of

__all__ = ["load_file", "safe_open", "save_file", "torch_load"]

_Path = str | os.PathLike[str]
_FRAMEWORKS = {
    **dict.fromkeys(("pt", "torch", "pytorch"), "torch"),
    **dict.fromkeys(("np", "numpy"), "numpy"),
    **dict.fromkeys(("flax", "jax"), "jax"),
    "paddle": "paddle",
}
_BACKENDS = ("mmap", "pread")  # both give the same tensors


def torch_load(
    f: _Path | IO[bytes],
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """`torch.load`, without running code from the file.

    Args:
        f: A path, a URL or a binary file object. A file object is left after what was read.
        map_location: A device, a table from the saved devices to others, or a function of a storage
            and its saved device. Without it, each tensor goes to the device that it was saved from,
            or to the CPU if this machine has no such device.
        pickle_module: Must be None.
        weights_only: Namespaces, paths and dates come back as themselves either way. An object
            of any other class is an error if this is true, and else an inert `Opaque`.
        mmap: Map the file where a tensor's layout allows.
        **pickle_load_args: Only `encoding="utf-8"`, which is the default.

    Returns:
        What was saved, with torch tensors.

    Raises:
        FormatError: The file is one object, such as a whole module, or has sparse or quantised
            tensors. `loadstone.load` reads those too.
        ValueError: An argument cannot be honoured.

    Example:
        >>> model.load_state_dict(torch_load("last.ckpt", map_location="cpu")["state_dict"])
    """
    if pickle_module is not None:
        raise UsageError(
            "torch_load runs no unpickler, so it takes no pickle_module. Leave it out."
        )
    for name, value in pickle_load_args.items():
        if (name, str(value).lower().replace("-", "")) != ("encoding", "utf8"):
            raise UsageError(f"torch_load cannot honour {name}={value!r}. Leave it out.")
    return load_as_torch(f, map_location, mmap=bool(mmap), plain_only=bool(weights_only))


def _device(device: Any, framework: str) -> Any:
    """safetensors takes a number for a GPU."""
    if isinstance(device, int):
        device = f"{'cuda' if framework == 'torch' else 'gpu'}:{device}"
    if framework == "numpy" and device not in ("cpu", None):
        raise UsageError(f"NumPy arrays cannot be on the device {device!r}. Use 'cpu'.")
    return None if framework == "numpy" else device


def _require_backend(backend: str) -> None:
    if backend not in _BACKENDS:
        raise UsageError(f"the backend is 'mmap' or 'pread', not {backend!r}.")


class _Slice:
    """What `get_slice` gives. Indexing it reads only that part."""

    def __init__(self, tensor: Tensor, read: Callable[[Tensor], Any]) -> None:
        self._tensor, self._read = tensor, read

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        return safetensors.code_of(dtype_of(self._tensor))

    def __getitem__(self, index: Any) -> Any:
        return self._read(self._tensor[index])


class safe_open:  # noqa: N801
    """`safetensors.safe_open`, for a checkpoint of any format.

    It has `keys`, `offset_keys`, `metadata`, `get_tensor`, `get_tensors` and `get_slice`.

    Args:
        filename: Anything that `loadstone.open` takes.
        framework: "pt", "np", "flax" or "paddle".
        device: Where the tensors go.
        backend: "mmap" or "pread". It has no effect.

    Raises:
        ValueError: The framework or the device is not supported.

    Example:
        >>> with safe_open("model.safetensors", "pt") as file:
        ...     rows = file.get_slice("embed.weight")[:10]
    """

    def __init__(
        self, filename: _Path, framework: str, device: Any = "cpu", *, backend: str = "mmap"
    ) -> None:
        if framework not in _FRAMEWORKS:
            known = ", ".join(_FRAMEWORKS)
            raise UsageError(f"loadstone cannot give {framework!r} tensors. Use one of: {known}.")
        _require_backend(backend)
        self._framework = _FRAMEWORKS[framework]
        self._device = _device(device, self._framework)
        get_framework(self._framework, self._device)
        self._checkpoint = open_checkpoint(filename)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._checkpoint.close()

    def keys(self) -> list[str]:
        """The names of the tensors, sorted."""
        return sorted(self._checkpoint)

    def offset_keys(self) -> list[str]:
        """The names of the tensors, in the file's order."""
        return list(self._checkpoint)

    def metadata(self) -> dict[str, str] | None:
        """The file's metadata, or None if it has none."""
        return text_metadata(model_of(self._checkpoint)) or None

    def get_tensor(self, name: str) -> Any:
        """Read one tensor."""
        return self._read(self._checkpoint[name])

    def get_tensors(self) -> dict[str, Any]:
        """Read every tensor."""
        plain = {name: Tensor(node_of(tensor)) for name, tensor in self._checkpoint.items()}
        tensors: dict[str, Any] = load(plain, self._framework, device=self._device)
        return tensors

    def get_slice(self, name: str) -> _Slice:
        """A lazy tensor, with `get_shape()` and `get_dtype()`."""
        return _Slice(self._checkpoint[name], self._read)

    def _read(self, tensor: Tensor) -> Any:
        return tensor.read(self._framework, self._device)


def load_file(filename: _Path, device: Any = "cpu", *, backend: str = "mmap") -> dict[str, Any]:
    """`safetensors.torch.load_file`, for a checkpoint of any format.

    Args:
        filename: Anything that `loadstone.open` takes.
        device: Where the tensors go.
        backend: "mmap" or "pread". It has no effect.

    Returns:
        The torch tensors by name.

    Raises:
        DamagedError: The file is cut short, or fails a checksum.

    Example:
        >>> model.load_state_dict(load_file("model.safetensors"))
    """
    with safe_open(filename, "pt", device, backend=backend) as file:
        return file.get_tensors()


def save_file(
    tensors: Mapping[str, Any], filename: _Path, metadata: Mapping[str, str] | None = None
) -> None:
    """`safetensors.torch.save_file`, atomically, and for the arrays of any framework.

    Tensors that share memory, or are not contiguous, are each written in full.

    Args:
        tensors: The tensors by name.
        filename: The file to write, whatever its suffix.
        metadata: Text to store with them.

    Raises:
        MismatchError: A value is no tensor, or a name or the metadata is not text.

    Example:
        >>> save_file(model.state_dict(), "model.safetensors", {"format": "pt"})
    """
    for name, value in tensors.items():
        if not isinstance(name, str) or not (framework_of(value) or isinstance(value, Tensor)):
            raise MismatchError(
                f"save_file takes tensors by name, and {name!r} is a {type(value).__name__}. Use "
                "loadstone.save for nested and plain values."
            )
    save(dict(tensors), filename, metadata=metadata, tied="copy", format="safetensors")
