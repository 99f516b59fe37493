"""GGUF, the format of llama.cpp."""

from __future__ import annotations

from loadstone._errors import FormatError
from loadstone._formats.reading import Input
from loadstone._trees.contents import Contents

_FORERUNNERS = {b"lmgg": "GGML", b"fmgg": "GGMF", b"tjgg": "GGJT"}


def read(file: Input) -> Contents | None:
    if older := _FORERUNNERS.get(file.head[:4]):
        raise FormatError(
            file.label,
            f"this is a {older} file, a forerunner of GGUF that loadstone does not read. Get the "
            "model as GGUF or safetensors.",
        )
    if not file.head.startswith(b"GGUF"):
        return None
    from loadstone._formats.gguf.parts import read_model

    return read_model(file)
