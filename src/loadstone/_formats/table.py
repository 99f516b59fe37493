"""The formats. Each module is imported when its turn comes."""

from __future__ import annotations

import importlib
from functools import partial

from loadstone._formats import containers, saves
from loadstone._formats.impostors import explain
from loadstone._formats.reading import Input
from loadstone._formats.writing import Writer
from loadstone._pickles import embedded
from loadstone._trees.contents import Contents

# Each has `read(file: Input) -> Contents | None`, with None for a file of another format.
# Those with the surest signature come first.
READERS = (
    "safetensors",
    "torch.zip",
    "torch.legacy",
    "torch.tar",
    "gguf",
    "numpy",
    "keras",
    "tensorflow",
    "pickle",
    "flax",
    "onnx",
)

# Each has `WRITER`.
WRITERS = {
    ".safetensors": "safetensors",
    ".pt": "torch.writer",
    ".pth": "torch.writer",
    ".bin": "torch.writer",
    ".ckpt": "torch.writer",
    ".pth.tar": "torch.writer",
    ".pt.tar": "torch.writer",
    ".npz": "numpy.writer",
    ".pdparams": "paddle.writer",
}

_LEAST_MODEL = 512  # bytes


def read(file: Input) -> Contents:
    contents = try_read(file)
    if contents is None:
        raise explain(file)
    return contents


def try_read(file: Input) -> Contents | None:
    """None if the file is in none of the formats."""
    usage = file.usage
    before = usage.opaque_bytes
    token = embedded.reader.set(partial(containers.read_embedded, file, try_read))
    try:
        contents = _read_one(file)
        if contents is None:
            return try_read(file.unpacked) if file.unpacked else None
        if len(file.span) < file.source.size:
            contents = saves.read_others(file, contents, _read_one)
    finally:
        embedded.reader.reset(token)
    if usage.opaque_bytes - before > max(_LEAST_MODEL, file.source.size // 3):
        containers.refuse_opaque_model(file, contents)
    return contents


def _read_one(file: Input) -> Contents | None:
    # A tar starts with a name, and then a member: either could pass for another format.
    for name in ("torch.tar",) if file.is_tar else READERS:
        contents: Contents | None = importlib.import_module(f"{__package__}.{name}").read(file)
        if contents is not None:
            if not file.is_tar and file.archive is not None:
                file.span = range(file.archive.start, file.archive.end)
            return contents
    return None


def writer_for(suffix: str) -> Writer:
    writer: Writer = importlib.import_module(f"{__package__}.{WRITERS[suffix]}").WRITER
    return writer
