"""The formats. Each module is imported when its turn comes."""

from __future__ import annotations

import importlib

from loadstone._formats.impostors import explain
from loadstone._formats.reading import Input
from loadstone._formats.writing import Writer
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


def read(file: Input) -> Contents:
    contents = try_read(file)
    if contents is None:
        raise explain(file)
    return contents


def try_read(file: Input) -> Contents | None:
    """None if the file is in none of the formats."""
    for name in READERS:
        contents: Contents | None = importlib.import_module(f"{__package__}.{name}").read(file)
        if contents is not None:
            return contents
    return None


def writer_for(suffix: str) -> Writer:
    writer: Writer = importlib.import_module(f"{__package__}.{WRITERS[suffix]}").WRITER
    return writer
