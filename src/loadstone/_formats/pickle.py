"""A plain pickle of tensors or arrays, and the formats that are one."""

from __future__ import annotations

from functools import partial
from typing import Any

from loadstone._errors import DamagedError, FormatError
from loadstone._formats import paddle
from loadstone._formats.reading import Input
from loadstone._formats.torch.legacy import TORCH
from loadstone._formats.torch.storages import storage_kind
from loadstone._pickles import joblib
from loadstone._pickles.arrays import ARRAYS
from loadstone._pickles.embedded import PICKLE
from loadstone._pickles.machine import unpickle
from loadstone._trees.contents import Contents
from loadstone._trees.opaque import Opaque

# With no framework of its own, the file's arrays load as the caller's tensors.
VOCABULARY = TORCH | ARRAYS


def read(file: Input) -> Contents | None:
    is_sure = PICKLE.match(file.head) or file.head == b"\x80"
    if not is_sure and not file.head.startswith(b"("):
        return None
    marks, arrays = paddle.Marks(), joblib.Arrays(VOCABULARY)
    vocabulary = VOCABULARY | marks.vocabulary | arrays.vocabulary
    try:
        tree, end = unpickle(file.source, 0, file.usage, vocabulary, partial(_persistent, file))
    except DamagedError:
        if is_sure:
            raise
        return None
    file.span = range(end)
    if arrays.gaps:
        return Contents("joblib", tree)
    return paddle.from_pickle(file, tree, marks) or Contents("pickle", tree)


def _persistent(file: Input, key: Any) -> Opaque:
    if type(key) is tuple and len(key) > 1 and storage_kind(key[1]):
        raise FormatError(
            file.label,
            "this is one record of a PyTorch checkpoint that was unzipped, as some browsers and "
            "sites do. Open the original file, or zip the whole folder again and open that.",
        )
    return Opaque("persistent_id", (key,))
