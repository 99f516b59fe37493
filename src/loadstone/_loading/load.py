"""Loading a whole checkpoint."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from loadstone._dtypes import as_dtype
from loadstone._engine.sweep import Named
from loadstone._errors import warn
from loadstone._frameworks import Framework, get_framework
from loadstone._loading.open import open
from loadstone._models.checkpoint import model_of
from loadstone._models.model import Model
from loadstone._models.opening import SourceLike
from loadstone._progress import progress_bar
from loadstone._tensors.handover import hand_over
from loadstone._tensors.tensor import Tensor, attributes_of, node_of, stays_numpy
from loadstone._text import some
from loadstone._transforms.cast import cast
from loadstone._transforms.steps import Adapters
from loadstone._trees.module_state import stored_parts
from loadstone._trees.opaque import Opaque
from loadstone._trees.rebuild import rebuild


def load(
    source: SourceLike,
    framework: str = "numpy",
    *,
    device: Any = None,
    dtype: Any = None,
    mmap: bool = False,
    verify: bool = True,
    progress: bool = False,
    dequantize: bool = False,
    lora: Adapters = None,
) -> Any:
    """Read a whole checkpoint into the arrays of a framework. Tied tensors stay one array.

    Args:
        source: Anything that `open` takes.
        framework: "numpy", "torch", "jax", "tinygrad" or "paddle".
        device: Where the arrays go, as the framework names it.
        dtype: Cast the floating weights. Quantised groups, counters and integers stay as they are.
        mmap: Map the file copy-on-write where a tensor's layout allows, and check no checksums.
        verify: Whether checksums are checked.
        progress: Show a bar, if standard error is a terminal.
        dequantize: As for `open`.
        lora: As for `open`.

    Returns:
        The structure that was saved, with arrays in place of tensors.

    Raises:
        FormatError: The source is no checkpoint, or a tensor has no values to read.
        DamagedError: It is cut short, or fails a checksum.
        MismatchError: The framework cannot hold a tensor's dtype.

    Example:
        >>> model.load_state_dict(loadstone.load("model/", "torch"))
    """
    adapter = get_framework(framework, device)
    wanted = None if dtype is None else as_dtype(dtype)
    with open(source, verify=verify, dequantize=dequantize, lora=lora) as checkpoint:
        model = cast(model_of(checkpoint), wanted)
        array = read_tensors(model, adapter, device, mmap=mmap, verify=verify, progress=progress)
        return with_arrays(model, array, lambda r: adapter.revive(r._type_name, r._args), framework)


def read_tensors(
    model: Model,
    adapter: Framework,
    device: Any,
    *,
    mmap: bool = False,
    verify: bool = True,
    progress: bool = False,
) -> Callable[[Tensor], Any]:
    """Read them all. Returns what gives each tensor's array."""
    numpy = get_framework("numpy")
    reads: list[Named] = []
    adapters: list[Framework] = []
    places: dict[Hashable, int] = {}
    place_of: dict[int, int] = {}
    groups: dict[bool, list[int]] = {}
    for name, tensor in model.tensors.items():
        target = numpy if stays_numpy(tensor) else adapter
        key = node_of(tensor).identity(), target
        place_of[id(tensor)] = place = places.setdefault(key, len(reads))
        if place == len(reads):
            reads.append((name, node_of(tensor)))
            adapters.append(target)
            groups.setdefault(tensor._sliced, []).append(place)
    arrays: dict[int, Any] = {}
    with progress_bar(progress, "Loading", sum(node.nbytes for _, node in reads)) as advance:
        # A slice that the caller took costs its own size, and not that of its whole record.
        for is_slice, group in groups.items():
            made = hand_over(
                [reads[place] for place in group],
                [adapters[place] for place in group],
                device=device,
                mmap=mmap,
                verify=None if verify else False,
                thorough=not is_slice,
                advance=advance,
            )
            arrays.update(zip(group, made, strict=True))

    def array(tensor: Tensor) -> Any:
        if id(tensor) in place_of:
            return adapter.decoded(arrays[place_of[id(tensor)]], tensor.encoding)
        return tensor.read(adapter.name, device)  # a key of a dict, which has no name

    return array


def with_arrays(
    model: Model, array: Callable[[Tensor], Any], revive: Callable[[Opaque], Any], framework: str
) -> Any:
    """The model's tree, with arrays for its tensors and what `revive` makes of its records."""

    def revive_any(record: Opaque) -> Any:
        if (parts := stored_parts(record)) is None:
            return revive(record)
        items, others = rebuild(parts, array)
        state = OrderedDict(items)
        vars(state).update(others)
        return state

    tree, lost = rebuild(model.tree, array, revive_any), []
    for name, tensor in model.tensors.items():
        if attributes_of(tensor) and hasattr(array(tensor), "__dict__"):
            vars(array(tensor)).update(rebuild(attributes_of(tensor), array))
        elif attributes_of(tensor):
            lost.append(name)
    if lost:
        warn(
            f"{some(lost)} had further tensors as attributes, which {framework} arrays cannot "
            "carry. loadstone.open lists them."
        )
    return tree
