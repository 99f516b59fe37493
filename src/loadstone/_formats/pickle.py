"""A plain pickle of tensors or arrays, and the formats that are one."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from loadstone._errors import DamagedError, FormatError, warn
from loadstone._formats import paddle
from loadstone._formats.impostors import is_joblib
from loadstone._formats.reading import Input
from loadstone._formats.torch.legacy import TORCH
from loadstone._formats.torch.storages import storage_kind
from loadstone._pickles.arrays import ARRAYS
from loadstone._pickles.machine import unpickle
from loadstone._trees.contents import Contents
from loadstone._trees.opaque import Opaque

# Protocols 0 and 1 have no signature: these are the ways in which they start a container.
_START = re.compile(rb"\x80([\x02-\x05]|\Z)|\([dl]p\d+\n|[}\]]q[\x00\x01]|\(*c[\w.]+\n[\w.]+\n")

# With no framework of its own, the file's arrays load as the caller's tensors.
VOCABULARY = TORCH | ARRAYS


def read(file: Input) -> Contents | None:
    if not _START.match(file.head) and not file.head.startswith(b"("):
        return None
    marks, persistent = paddle.Marks(), partial(_persistent, file)
    try:
        tree, end = unpickle(file.source, 0, file.usage, VOCABULARY | marks.vocabulary, persistent)
    except DamagedError:
        if _START.match(file.head) and not is_joblib(file):
            raise
        return None
    if file.source.read(end, min(64, file.source.size - end)).strip(b"\0\r\n "):
        warn(
            f"{file.label}: {file.source.size - end:,} bytes follow the first pickle in the file, "
            "and were not read."
        )
    return paddle.from_pickle(file, tree, marks) or Contents("pickle", tree)


def _persistent(file: Input, key: Any) -> Opaque:
    if type(key) is tuple and len(key) > 1 and storage_kind(key[1]):
        raise FormatError(
            file.label,
            "this is one record of a PyTorch checkpoint that was unzipped, as some browsers and "
            "sites do. Open the original file, or zip the whole folder again and open that.",
        )
    return Opaque("persistent_id", (key,))
