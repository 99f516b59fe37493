"""The members of a tar, found by the standard tarfile under the limits."""

from __future__ import annotations

import tarfile

from loadstone._errors import CUT_SHORT, GET_AGAIN, DamagedError, LoadstoneError
from loadstone._limits import LimitUsage
from loadstone._storage.base import Source
from loadstone._storage.compressed import SourceFile
from loadstone._text import quoted

_BLOCK = tarfile.BLOCKSIZE
_LONGEST_HEADER = 16 << 10  # tarfile's time on an extended header grows with its square
_HEADER_COST = 150  # in opcodes, by the time that one takes
_PARSE_ERRORS = (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError)


class _Headers(SourceFile):
    """tarfile trusts the sizes of extended headers, so each of its reads is counted."""

    def __init__(self, source: Source, usage: LimitUsage) -> None:
        super().__init__(source)
        self._usage = usage

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= _LONGEST_HEADER:
            raise ValueError("an extended header is too long")
        cost = _HEADER_COST * (size // _BLOCK) ** 2
        self._usage.charge(cost, self.source.name, "the tar has too many members")
        return super().read(size) or b""


def list_members(source: Source, usage: LimitUsage) -> list[tarfile.TarInfo]:
    """In order, with any repeats. A tar that is cut short or garbled anywhere is refused."""
    members: list[tarfile.TarInfo] = []
    try:
        with tarfile.open(fileobj=_Headers(source, usage), mode="r:", encoding="utf-8") as tar:
            for member in tar:
                if member.size < 0:
                    raise ValueError("a member has a negative size")
                if member.isreg() and not member.issparse():
                    source.require(member.offset_data, member.size, quoted(member.name))
                    usage.earn(member.size)
                usage.opcodes += len(member.pax_headers)  # those of the whole tar are copied
                member.pax_headers = {}
                members.append(member)
            end = tar.offset
    except LoadstoneError:
        raise
    except _PARSE_ERRORS as error:
        raise DamagedError(source.name, f"the tar is garbled or cut short. {GET_AGAIN}") from error
    # tarfile takes a damaged or missing header for the end, and the members after it would vanish.
    if end + _BLOCK > source.size:
        raise DamagedError(source.name, f"the tar stops before its end marker. {CUT_SHORT}")
    if any(source.read(end, min(2 * _BLOCK, source.size - end))):
        raise DamagedError(source.name, f"the tar is garbled at byte {end:,}. {GET_AGAIN}")
    return members
