"""Reading tensors into the arrays of a framework."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from loadstone._dtypes import UINT8
from loadstone._engine.buffers import Allocator, allocate
from loadstone._engine.maps import Maps
from loadstone._engine.reader import subject
from loadstone._engine.relay import buffer_size, relay
from loadstone._engine.ring import Ring
from loadstone._engine.sweep import Named, read_into, require_readable
from loadstone._errors import MismatchError, warn
from loadstone._frameworks import Framework
from loadstone._numpy import Array
from loadstone._progress import Advance
from loadstone._tensors.casts import cast
from loadstone._text import some


def hand_over(
    tensors: Sequence[Named],
    frameworks: Sequence[Framework],
    *,
    device: Any = None,
    mmap: bool = False,
    verify: bool | None = None,
    thorough: bool = True,
    advance: Advance | None = None,
) -> list[Any]:
    """Each tensor as an array of the framework at the same index. NumPy ignores the device."""
    require_readable(tensors)
    verify = False if mmap else verify
    groups: dict[Framework, list[int]] = {}
    for index, framework in enumerate(frameworks):
        groups.setdefault(framework, []).append(index)
    fitted = {f: _fit([tensors[index] for index in group], f) for f, group in groups.items()}
    maps = Maps() if mmap else None
    results: list[Any] = [None] * len(tensors)
    for framework, group in groups.items():
        if framework.is_host(device):
            arrays = _share(fitted[framework], framework, device, maps, verify, thorough, advance)
        else:
            arrays = _upload(fitted[framework], framework, device, verify, thorough, advance)
        for index, array in zip(group, arrays, strict=True):
            results[index] = array
    return results


def _fit(tensors: list[Named], framework: Framework) -> list[Named]:
    """Refuse what the framework cannot hold, and narrow what it would, but with a warning."""
    narrowed: dict[str, list[str | None]] = {}
    for index, (name, node) in enumerate(tensors):
        if reason := framework.refuses(node.shape, node.dtype):
            raise MismatchError(f"{subject(name)}: {reason}. Use framework='numpy', or cast it.")
        if (dtype := framework.holds_as(node.dtype)) is not node.dtype:
            narrowed.setdefault(f"from {node.dtype} to {dtype}", []).append(name)
            tensors[index] = name, cast(node, dtype)
    for change, names in narrowed.items():
        which = f"tensors {some([str(n) for n in names])}" if names[1:] else subject(names[0])
        warn(
            f"{framework.name} narrows {which} {change}, which can change values. "
            f"{framework.narrowing}."
        )
    return tensors


def _share(
    tensors: list[Named],
    framework: Framework,
    device: Any,
    maps: Maps | None,
    verify: bool | None,
    thorough: bool,
    advance: Advance | None,
) -> list[Any]:
    """Read or map into host memory, which the framework then takes over."""
    alignment, allocator = framework.alignment, Allocator(node.nbytes for _, node in tensors)
    arrays, unread, buffers, mapped = [], [], [], 0
    for tensor in tensors:
        node = tensor[1]
        array = maps.array(node) if maps else None
        if array is None or (alignment > 1 and array.ctypes.data % alignment):
            array = _aligned(allocator(node.shape, node.dtype), alignment)
            unread.append(tensor)
            buffers.append(array)
        else:
            mapped += array.nbytes
        arrays.append(array)
    if advance:
        advance(mapped)
    read_into(unread, buffers, verify=verify, thorough=thorough, advance=advance)
    return [
        framework.from_numpy(array, node.dtype, device)
        for (_, node), array in zip(tensors, arrays, strict=True)
    ]


def _aligned(array: Array, alignment: int) -> Array:
    if alignment == 1 or not array.size or not array.ctypes.data % alignment:
        return array
    spare = allocate((array.nbytes + alignment,), UINT8)
    start = -spare.ctypes.data % alignment
    return spare[start : start + array.nbytes].view(array.dtype).reshape(array.shape)


def _upload(
    tensors: list[Named],
    framework: Framework,
    device: Any,
    verify: bool | None,
    thorough: bool,
    advance: Advance | None,
) -> list[Any]:
    """Send the tensors to an accelerator one after another, in fixed host memory."""
    sent = {}
    with contextlib.closing(Ring(buffer_size(tensors), [(framework, device)])) as ring:
        relayed = relay(tensors, ring, verify=verify, thorough=thorough, advance=advance)
        for index, pieces in relayed:
            node = tensors[index][1]
            sent[index] = framework.upload(node.shape, node.dtype, device, pieces)
    return [
        sent[index] if index in sent else framework.upload(node.shape, node.dtype, device, ())
        for index, (_, node) in enumerate(tensors)
    ]


def fill(
    tensors: Sequence[Named],
    arrays: Sequence[Any],
    frameworks: Sequence[Framework],
    *,
    verify: bool | None = None,
    thorough: bool = False,
    advance: Advance | None = None,
) -> None:
    """Read into mutable arrays that have the tensors' shapes and dtypes, in fixed memory."""
    require_readable(tensors)
    direct, views, rest = [], [], []
    for index, (array, framework) in enumerate(zip(arrays, frameworks, strict=True)):
        if (view := framework.writable(array)) is not None:
            direct.append(tensors[index])
            views.append(view)
        else:
            rest.append(index)
    read_into(direct, views, verify=verify, thorough=thorough, advance=advance)
    if not rest:
        return
    staged = [tensors[index] for index in rest]
    places = dict.fromkeys((frameworks[i], frameworks[i].device_of(arrays[i])) for i in rest)
    with contextlib.closing(Ring(buffer_size(staged), places)) as ring:
        for place, pieces in relay(staged, ring, verify=verify, thorough=thorough, advance=advance):
            for part, values in pieces:
                try:
                    frameworks[rest[place]].assign(arrays[rest[place]], values, part)
                except MismatchError as error:
                    raise error._about(subject(staged[place][0])) from None
