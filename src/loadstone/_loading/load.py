"""Loading a whole checkpoint."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from loadstone._dtypes import as_dtype
from loadstone._engine.sweep import Named
from loadstone._errors import warn
from loadstone._frameworks import Framework, get_framework
from loadstone._loading.open import open
from loadstone._models.checkpoint import model_of
from loadstone._models.opening import SourceLike
from loadstone._progress import progress_bar
from loadstone._tensors.handover import hand_over
from loadstone._tensors.tensor import Tensor, node_of
from loadstone._text import some
from loadstone._transforms.cast import cast
from loadstone._transforms.steps import Adapters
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
    """The saved tree, with arrays of the framework in place of tensors.

    Tied tensors stay one array. `dtype` casts the floating tensors of 16 bits or more. `mmap`
    maps the file copy-on-write where a tensor's layout allows, and checks no checksums.
    """
    adapter, numpy = get_framework(framework, device), get_framework("numpy")
    wanted = None if dtype is None else as_dtype(dtype)
    with open(source, verify=verify, dequantize=dequantize, lora=lora) as checkpoint:
        model = cast(model_of(checkpoint), wanted)
        reads: list[Named] = []
        adapters: list[Framework] = []
        places: dict[Hashable, int] = {}
        place_of: dict[int, int] = {}
        groups: dict[bool, list[int]] = {}
        for name, tensor in model.tensors.items():
            target = numpy if tensor._stays_numpy else adapter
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
            return tensor.read(framework, device)  # a key of a dict, which has no name

        tree = rebuild(model.tree, array, lambda r: adapter.revive(r._type_name, r._args))
        lost = []
        for name, tensor in model.tensors.items():
            if tensor._attributes and hasattr(array(tensor), "__dict__"):
                vars(array(tensor)).update(rebuild(tensor._attributes, array))
            elif tensor._attributes:
                lost.append(name)
        if lost:
            warn(
                f"{some(lost)} had further tensors as attributes, which {framework} arrays cannot "
                "carry. loadstone.open lists them."
            )
        return tree
