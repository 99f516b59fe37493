"""Copies between the host and a torch accelerator that go on while the host does other work."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from loadstone._frameworks import Wait
from loadstone._numpy import Array


def runtime_of(device: Any) -> Any | None:
    """`torch.cuda` or `torch.xpu`, and None for a device that has no streams."""
    kind = torch.device(device).type
    return getattr(torch, kind) if kind in ("cuda", "xpu") else None


def pinned(size: int) -> Array | None:
    """None if the system will pin no more. Copies through other memory are slower, and as right."""
    try:
        array: Array = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
    except RuntimeError:
        return None
    return array


def fence(device: Any) -> Wait | None:
    """What waits for all that this thread has queued on the device so far."""
    runtime = runtime_of(device)
    return runtime.current_stream(device).record_event().synchronize if runtime else None


@functools.cache
def _side_stream(runtime: Any, device: Any) -> Any:
    """One for good, because torch keeps device memory apart for each stream that has used any."""
    return runtime.Stream(device)


@contextlib.contextmanager
def downloading(pairs: Sequence[tuple[Any, Any]]) -> Iterator[None]:
    """Copy each tensor on a device into the one on the host, and wait for that on the way out.

    The copies come after the kernels that the caller has queued. Later kernels, on whichever
    stream, cannot overtake them, since the caller gets no chance to queue any.
    """
    by_device: dict[Any, list[tuple[Any, Any]]] = {}
    for source, target in pairs:
        by_device.setdefault(source.device, []).append((source, target))
    with contextlib.ExitStack() as stack:
        for device, copies in by_device.items():
            runtime: Any = runtime_of(device)
            side = _side_stream(runtime, device)
            side.wait_stream(runtime.current_stream(device))
            stack.callback(side.synchronize)
            with runtime.stream(side):
                for source, target in copies:
                    # Left to copy_, these would be applied on the host before the values arrive.
                    target.copy_(source.resolve_conj().resolve_neg(), non_blocking=True)
        yield
