"""Reshaping by the names of axes, such as "in heads size -> (heads size) in"."""

from __future__ import annotations

import re
from collections import Counter
from math import prod

from loadstone._errors import MismatchError, UsageError
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted, some

_REST = "..."
_AXIS = re.compile(r"([^\W\d]\w*)(?:=([1-9][0-9]{0,17}))?")

Side = list[list[str]]
"""For each axis of a tensor, the named axes that it is made of, slowest first."""


class Rearrangement:
    """Splits, permutes and merges axes. The notation is a part of einops', with sizes inline."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._sizes: dict[str, int] = {}
        sides = "=".join(map(str.strip, text.split("="))).split("->")
        if len(sides) != 2:
            raise self._refusal("needs one '->', as in 'a b c -> (a b) c'")
        self._before, self._after = map(self._parse, sides)
        self._merges_rest = re.search(r"\([^()]*\.\.\.", sides[1]) is not None
        before, after = _flat(self._before), _flat(self._after)
        left, right = Counter(before), Counter(after)
        if odd := [name for name in left | right if not left[name] == right[name] == 1]:
            raise self._refusal(f"must have {some(odd)} once on each side")
        for group in self._before:
            unknown = [name for name in group if name not in self._sizes]
            if _REST in group and len(group) > 1:
                raise self._refusal("cannot split an axis into '...'")
            if len(unknown) > 1:
                raise self._refusal(
                    f"needs the size of all but one of {some(unknown)}, as in '{unknown[0]}=2'"
                )

    def _refusal(self, fault: str) -> UsageError:
        return UsageError(f"the reshape {quoted(self._text)} {fault}.")

    def _parse(self, text: str) -> Side:
        side = []
        for item in re.findall(r"\([^()]*\)|[^\s(),]+|[()]", text):
            group = []
            for word in (item.strip("()") if len(item) > 1 else item).replace(",", " ").split():
                if axis := _AXIS.fullmatch(word):
                    group.append(axis[1])
                    if axis[2] and self._sizes.setdefault(axis[1], int(axis[2])) != int(axis[2]):
                        raise self._refusal(f"gives {quoted(axis[1])} two sizes")
                elif word == _REST:
                    group.append(word)
                elif word != "1":
                    raise self._refusal(
                        f"has {quoted(word)}, which is none of name, name=SIZE, 1, ... and a "
                        "group of those in parentheses"
                    )
            side.append(group)
        return side

    def __call__(self, tensor: Tensor) -> Tensor:
        named = len(self._before) - ([_REST] in self._before)
        rest = [f"{_REST}{axis}" for axis in range(tensor.ndim - named)]
        before = _spread(self._before, rest, merge=False)
        after = _spread(self._after, rest, merge=self._merges_rest)
        if len(before) != tensor.ndim:
            raise self._misfit(tensor)
        sizes = dict(self._sizes)
        for group, size in zip(before, tensor.shape, strict=True):
            known = prod(sizes.get(name, 1) for name in group)
            sizes |= {name: size // known for name in group if name not in sizes}
            if prod(sizes[name] for name in group) != size:
                raise self._misfit(tensor)
        names = _flat(before)
        tensor = tensor.reshape([sizes[name] for name in names])
        tensor = tensor.transpose([names.index(name) for name in _flat(after)])
        return tensor.reshape([prod(sizes[name] for name in group) for group in after])

    def _misfit(self, tensor: Tensor) -> MismatchError:
        return MismatchError(f"the shape {tensor.shape} does not fit {quoted(self._text)}")


def _flat(side: Side) -> list[str]:
    return [name for group in side for name in group]


def _spread(side: Side, rest: list[str], *, merge: bool) -> Side:
    """The side with the axes that '...' stands for: one by one, or merged in their group."""
    groups: Side = []
    for group in side:
        if group == [_REST] and not merge:
            groups += [[name] for name in rest]
        else:
            groups.append([axis for name in group for axis in (rest if name == _REST else [name])])
    return groups
