"""Telling when the bytes in a pickle may be a checkpoint of their own."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from loadstone._storage import compressed
from loadstone._storage.base import Source

SHORTEST = 16
"""No file with a tensor or an import in it has fewer bytes."""
HEAD = 264
"""The bytes that hold every signature."""

SURE = re.compile(
    rb"PK\x03\x04|\x93NUMPY|\x89HDF\r\n|GGUF.\0\0.|....TFL3|.{257}ustar"
    rb"|....\0\0\0\0\{\s*\"|\x80\x02\x8a\x0a\x6c\xfc",  # safetensors, and torch before 1.6
    re.DOTALL,
)
"""Other data does not start like this by chance."""
PICKLE = re.compile(rb"\x80[\x02-\x05]|\([dl]p\d+\n|[}\]]q[\x00\x01]|\(*c[\w.]+\n[\w.]+\n")
"""Protocols 0 and 1 have no signature: these are the ways in which they start a container."""
_ONNX = rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]"
_MSGPACK = rb"([\x81-\x8f]|\xde..)[\xa1-\xbf\xd9]"
_ANY = re.compile(
    b"|".join((SURE.pattern, PICKLE.pattern, compressed.SIGNATURE, _ONNX, _MSGPACK)), re.DOTALL
)

reader: ContextVar[Callable[[Source], Any] | None] = ContextVar("reader", default=None)
"""While a file is being opened: gives the tree in such bytes, or None if they hold no tensor."""


def may_be_file(head: bytes, *, text: bool = False) -> bool:
    """With `text`, the bytes are spelled as Latin-1 in UTF-8."""
    if text:
        head = head.decode(errors="ignore").encode("latin-1", "replace")
    return _ANY.match(head) is not None
