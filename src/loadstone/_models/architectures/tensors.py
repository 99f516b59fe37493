"""Which tensors of a transformers model make each tensor of GGUF, and how, in both directions."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

from loadstone._dtypes import FLOAT32
from loadstone._engine.boxes import Shape
from loadstone._errors import MismatchError
from loadstone._models.architectures.settings import Settings
from loadstone._models.architectures.table import TensorRule
from loadstone._tensors.combine import apply, stack
from loadstone._tensors.tensor import Tensor, dtype_of
from loadstone._text import counted, quoted

EMBEDDING, HEAD = "token_embd.weight", "output.weight"


@dataclass(frozen=True)
class Counterpart:
    """One tensor of GGUF, and what it is in transformers."""

    gguf_name: str
    shape: Shape
    """In GGUF."""
    rule: TensorRule
    layer: int
    rotary_heads: int | None

    @property
    def has_experts(self) -> bool:
        return "{expert}" in self.rule.name

    def names(self) -> Iterator[str]:
        """In transformers: one, or one for each expert."""
        for expert in range(self.shape[0] if self.has_experts else 1):
            yield self.rule.name.format(layer=self.layer, expert=expert)

    @property
    def source_shape(self) -> Shape:
        """Of the tensor that each of `names` has."""
        shape = self.shape[1:] if self.has_experts else self.shape
        return shape[::-1] if self.rule.transposed else shape

    @property
    def stacked_shape(self) -> Shape:
        """Of the tensor that `rule.stacked` names."""
        assert self.rule.stacked
        experts, rows, columns = self.shape
        return experts, rows * self.rule.stacked.parts, columns

    @property
    def operations(self) -> tuple[str, ...]:
        """What differs between the two, for reports."""
        applies = {
            "rotary halves": self.rotary_heads,
            "transpose": self.rule.transposed,
            "norm offset": self.rule.offset,
            "experts": self.has_experts,
        }
        return tuple(operation for operation, holds in applies.items() if holds)

    def to_gguf(self, sources: list[Tensor]) -> Tensor:
        """From the tensors of `names`, which have `source_shape`."""
        if self.has_experts:
            if len({dtype_of(source) for source in sources}) > 1:
                sources = [source.astype(FLOAT32) for source in sources]
            return stack(sources)
        (tensor,) = sources
        if self.rule.transposed:
            tensor = tensor.T
        if self.rotary_heads:
            halves = tensor.reshape(self.rotary_heads, 2, -1, *self.shape[1:])
            tensor = _swapped(halves).reshape(self.shape)
        if self.rule.offset:
            # llama.cpp's converter adds in float16 to float16 weights, and else in float32.
            wide = tensor if dtype_of(tensor).name == "float16" else tensor.astype(FLOAT32)
            tensor = apply(partial(operator.add, self.rule.offset), wide)
        return tensor

    def from_stacked(self, tensor: Tensor) -> Tensor:
        """From the tensor that `rule.stacked` names, which has `stacked_shape`."""
        assert self.rule.stacked
        rows, part = self.shape[1], self.rule.stacked.part
        return tensor[:, part * rows : (part + 1) * rows]

    def from_gguf(self, tensor: Tensor) -> list[Tensor]:
        """The tensors of `names`, from one that has `shape`."""
        if self.has_experts:
            return [tensor[expert] for expert in range(self.shape[0])]
        if self.rule.offset:
            tensor = apply(partial(operator.add, -self.rule.offset), tensor.astype(FLOAT32))
        if self.rotary_heads:
            pairs = tensor.reshape(self.rotary_heads, -1, 2, *self.shape[1:])
            tensor = _swapped(pairs).reshape(self.shape)
        return [tensor.T if self.rule.transposed else tensor]


def _swapped(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 2, 1, *range(3, tensor.ndim))


def require_layers(settings: Settings, tensors: Collection[str]) -> None:
    """Hold the config's depth to what is there, before anything is built for each layer."""
    if settings.layers > len(tensors):
        raise MismatchError(
            settings.label,
            f"its settings give it {counted(settings.layers, 'layer')}, but it has only "
            f"{counted(len(tensors), 'tensor')}. Convert the whole model.",
        )


def require_shape(name: str, tensor: Tensor, shape: Shape, label: str | None) -> None:
    if tensor.shape != shape:
        raise MismatchError(
            label,
            f"tensor {quoted(name)} has the shape {list(tensor.shape)}, and the model's settings "
            f"call for {list(shape)}. Check that they are this model's.",
        )


def counterparts(settings: Settings) -> list[Counterpart]:
    """Every tensor that such a model has, the head included, layer by layer."""
    kind = settings.architecture
    if kind.rope and settings.count("head_dim") % 2:
        raise settings.invalid("head_dim", settings.get("head_dim"), "an even number")
    found = []
    for name, rule in kind.tensors.items():
        if rule.when and not settings.get(rule.when):
            continue
        shape = tuple(map(settings.evaluate, rule.shape))
        heads = settings.count(rule.rotary_heads) if rule.rotary_heads else None
        for layer in range(settings.layers) if "{layer}" in name else [-1]:
            found.append(Counterpart(name.format(layer=layer), shape, rule, layer, heads))
    return sorted(found, key=operator.attrgetter("layer"))


class SourceNames:
    """Finds tensors under the several spellings that transformers loads."""

    def __init__(self, settings: Settings, names: Iterable[str]) -> None:
        kind = self._kind = settings.architecture
        self._names: dict[str, str] = {}
        for name in names:
            self._names.setdefault(self._canonical(name), name)
        self.head = self.find(kind.tensors[HEAD].name)
        if self.head and settings.get("tie_word_embeddings"):  # it may be the one that was saved
            self._names.setdefault(self._canonical(kind.tensors[EMBEDDING].name), self.head)
        self.embedding = self.find(kind.tensors[EMBEDDING].name)

    def _canonical(self, name: str) -> str:
        for start, meaning in self._kind.prefixes.items():
            if name.startswith(start):
                name = meaning + name.removeprefix(start)
        return name.removeprefix(self._kind.base_prefix)

    def find(self, name: str) -> str | None:
        return self._names.get(self._canonical(name))

    def of(self, counterpart: Counterpart) -> list[str] | None:
        """What the model calls each of `counterpart.names()`, or None if it lacks one."""
        other = counterpart.rule.other_name
        if other and (found := self.find(other.format(layer=counterpart.layer))):
            return [found]
        names = []
        for name in counterpart.names():
            if (found := self.find(name)) is None:
                return None
            names.append(found)
        return names

    def stacked(self, counterpart: Counterpart) -> str | None:
        """The name of the tensor that holds all its experts, if the model has one."""
        if counterpart.rule.stacked is None:
            return None
        name = counterpart.rule.stacked.name.format(layer=counterpart.layer)
        return self.find(name) or self.find(f"{name}.weight")


def matching(names: Iterable[str], globs: Iterable[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]
