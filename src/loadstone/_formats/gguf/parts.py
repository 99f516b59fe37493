"""A GGUF model, which may be split over several files."""

from __future__ import annotations

import re

from loadstone._engine.threads import run_all
from loadstone._errors import DamagedError, FormatError
from loadstone._formats.gguf.header import MAGIC, Header
from loadstone._formats.gguf.metadata import SPLIT_COUNT, SPLIT_NUMBER, SPLIT_TENSORS
from loadstone._formats.gguf.tensors import tensors_of
from loadstone._formats.reading import Input
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted
from loadstone._trees.contents import Contents

_MIXED = "The parts are from different saves, or misnamed; download them again."


def read_model(file: Input) -> Contents:
    parts = _parts(Header(file))
    tensors: dict[str, Tensor] = {}
    for part in parts:
        for name, tensor in tensors_of(part, parts[0]):
            if name in tensors:
                raise part.file.damaged(f"there are two tensors called {quoted(name)}")
            tensors[name] = tensor
    stated = [part.metadata.get(SPLIT_TENSORS, len(tensors)) for part in parts]
    if len(parts) > 1 and any(count != len(tensors) for count in stated):
        raise DamagedError(
            file.label,
            f"its parts hold {len(tensors):,} tensors, not as {SPLIT_TENSORS} says. {_MIXED}",
        )
    return Contents("gguf", tensors, parts[0].metadata, layout="gguf")


def _place(header: Header) -> tuple[int, int]:
    """Which part this is, from 0, and of how many."""
    number, count = header.metadata.get(SPLIT_NUMBER, 0), header.metadata.get(SPLIT_COUNT, 1)
    if count in (0, 1):  # merging the parts leaves a count of 0
        return 0, 1
    if type(number) is not int or type(count) is not int or not 0 <= number < count < 1 << 16:
        raise header.file.damaged(f"its {SPLIT_NUMBER} and {SPLIT_COUNT} make no sense")
    return number, count


def _parts(given: Header) -> list[Header]:
    file, (own, count) = given.file, _place(given)
    if count == 1:
        return [given]
    ending = f"-{own + 1:05}-of-{count:05}"
    named = re.fullmatch(rf"(.*){ending}(\D*)", file.name.rpartition("/")[2], re.DOTALL)
    if not named:
        raise FormatError(
            file.label,
            f"it is part {own + 1} of {count} of a model, and the others are found by its name. "
            f"Open it by a path that ends in {ending}.gguf, with the others beside it.",
        )
    parts = {own: given}

    def open_part(number: int) -> None:
        other = file.companion(f"{named[1]}-{number + 1:05}-of-{count:05}{named[2]}")
        if not other.head.startswith(MAGIC):
            raise other.damaged("this part of the model is not a GGUF file")
        parts[number] = Header(other)
        if _place(parts[number]) != (number, count):
            raise DamagedError(other.label, f"it is not part {number + 1} of {count}. {_MIXED}")

    run_all(open_part, (n for n in range(count) if n != own), file.source.root.threads or 1)
    return [parts[number] for number in range(count)]
