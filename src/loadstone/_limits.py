"""The caps on what a file may ask for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from loadstone._errors import GET_AGAIN, DamagedError, LimitError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Caps on the time and memory that a file can cost. Raise them for a file that you trust.

    Each attribute is a keyword argument. A file past one raises `LimitError`, which names it.

    Example:
        >>> loadstone.open("last.ckpt", limits=loadstone.Limits(opcodes=10**8))
    """

    header_bytes: int = 100_000_000
    """The size of a header, an index or an archive's directory, as in safetensors itself."""
    pickle_bytes: int = 256 << 20
    """The part of a pickle held in memory. Array data stays in the file and does not count."""
    opcodes: int = 18_000_000
    """Pickle instructions and protobuf fields, weighted by cost: a tensor takes about 65.

    Tensors with data of their own in the file extend this limit, up to four times.
    """
    depth: int = 200
    """Containers nested in one another."""
    names: int = 5_000_000
    """Tensors and other values, counted once for each path that leads to them."""
    rank: int = 32
    """The axes of one tensor."""
    expansion_ratio: int = 200
    """How many times its stored size compressed, broadcast or sparse data may always become."""
    expansion_bytes: int = 1 << 30
    """How much, in all, the data that expands by more than `expansion_ratio` may become."""

    def _exceeded(self, limit: str, file: str | None, what: str) -> LimitError:
        return LimitError(
            file,
            f"{what}, past the limit {limit}={getattr(self, limit):,}. If you trust the file, "
            f"raise it with Limits({limit}=...) or --limit {limit}=...",
        )

    def _check(self, limit: str, value: int, file: str | None, what: str) -> None:
        if value > getattr(self, limit):
            raise self._exceeded(limit, file, f"{what} is {value:,}")


DEFAULT_LIMITS = Limits()

_OPCODES_PER_BYTE = 2
_MOST_PER_TENSOR = 512  # what the dearest spelling of one costs: a storage under pickle.dump
_MOST_TIMES_LIMIT = 4
_MOST_ELEMENTS = 1 << 58  # times the widest dtype, still a signed 64-bit number of bytes
_MOST_AXES = 64  # NumPy's own limit


class LimitUsage:
    """What one checkpoint has used of its limits, over all its files and pickles."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.opcodes = self.pickle_bytes = self._expanded = 0
        self.opaque_bytes = 0
        """The bytes in its pickles that are neither an array's data nor a checkpoint."""
        self.most_opcodes = limits.opcodes
        """The limit, and what the checkpoint's data has earned on top of it."""
        self.imports: dict[tuple[str, str], None] = {}
        """The module and name of every global that its pickles mention."""
        self.devices: dict[Any, str] = {}
        """For each source of a torch storage, where torch had it, unless that was the CPU."""
        self.gradients: dict[Any, tuple[bool, bool]] = {}
        """For the node of a torch tensor: whether it is a Parameter, and requires a gradient."""

    def for_part(self) -> LimitUsage:
        """A fresh count, for one of the many files of a set. Their imports stay in one list."""
        part = LimitUsage(self.limits)
        part.imports = self.imports
        return part

    def note_device(self, source: Any, location: Any) -> None:
        if type(location) is str and location != "cpu":
            self.devices[source] = location

    def charge(self, opcodes: int, file: str, what: str) -> None:
        """Count work against the limit on opcodes. `what` says what there is too much of."""
        self.opcodes += opcodes
        if self.opcodes > self.most_opcodes:
            raise self.limits._exceeded("opcodes", file, what)

    def earn(self, size: int, tensors: int = 1) -> None:
        """Let tensors with `size` bytes of their own in the file pay for their description.

        The limits are for what a file costs beyond its size, not for files that are merely large.
        """
        room = _MOST_TIMES_LIMIT * self.limits.opcodes - self.most_opcodes
        if size > 0 and room > 0:
            self.most_opcodes += min(_OPCODES_PER_BYTE * size, _MOST_PER_TENSOR * tensors, room)

    def shape(self, sizes: Any, file: str, what: str = "a tensor") -> tuple[int, ...]:
        """A shape from a file, once it is known to be one that an array can have."""
        if type(sizes) in (tuple, list):
            if len(sizes) > self.limits.rank:
                raise self.limits._exceeded("rank", file, f"{what} has {len(sizes):,} axes")
            count = 1
            for size in sizes:
                if type(size) is not int or not 0 <= size < _MOST_ELEMENTS:
                    break
                count *= size or 1
            else:
                if count < _MOST_ELEMENTS and len(sizes) <= _MOST_AXES:
                    return tuple(sizes)
        raise DamagedError(file, f"{what} has an impossible shape. {GET_AGAIN}")

    def most_expanded(self, stored: int) -> int:
        """The largest size that `expand` would still let so many stored bytes become."""
        limits = self.limits
        return max(stored * limits.expansion_ratio, limits.expansion_bytes - self._expanded)

    def expand(self, stored: int, size: int, file: str, what: str) -> LimitError | None:
        """Count data that grows from `stored` bytes to `size`; an error if it may not."""
        limits = self.limits
        if size <= stored * limits.expansion_ratio:
            return None
        if self._expanded + size <= limits.expansion_bytes:
            self._expanded += size
            return None
        growth = (
            f"{what} would expand from {stored:,} to {size:,} bytes, "
            f"more than expansion_ratio={limits.expansion_ratio:,} allows"
        )
        return limits._exceeded("expansion_bytes", file, growth)
