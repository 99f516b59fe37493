"""Merging one tensor: finding it in each model, checking that they fit, and its parameters."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence

from loadstone._dtypes import FLOAT32, DType
from loadstone._engine.boxes import Box
from loadstone._engine.buffers import copy
from loadstone._engine.computed import Elementwise
from loadstone._engine.evaluation import Part
from loadstone._engine.node import Node
from loadstone._engine.reader import Reader, subject
from loadstone._errors import MismatchError
from loadstone._numpy import Array, np
from loadstone._tensors.casts import cast, is_wide_float
from loadstone._tensors.tensor import node_of
from loadstone._text import quoted
from loadstone._transforms.cast import never_cast
from loadstone._transforms.merging.config import MergeConfig
from loadstone._transforms.merging.inputs import Input, split_layer
from loadstone._transforms.merging.methods.base import Operands, Term
from loadstone._transforms.merging.parameters import Settings, Value, resolve
from loadstone._transforms.merging.slots import Inputs, Slot
from loadstone._transforms.merging.vocabulary import Alignment, size_remedy
from loadstone._trees.ties import tied_names

# Buffers that older transformers stored, and that it computes for itself.
_COMPUTED = re.compile(r"\.(inv_freq|masked_bias|position_ids|(attn|attention)\.bias)$")


class _MustBeEqual(Elementwise):
    """Values that cannot be averaged, and so must be the same in every model."""

    __slots__ = ()

    def compute(self, out: Array, reader: Reader, *values: Array) -> None:
        if not all(np.array_equal(values[0], other) for other in values[1:]):
            raise MismatchError(
                f"{subject(reader.name)} differs between the models, and {self.dtype.name} values "
                "cannot be blended. Leave it out with --exclude, or take the weights with --select."
            )
        copy(out, values[0])


class _Repeat(Elementwise):
    """A layer's tensor in a further place. Loaders must not take the two for a tie."""

    __slots__ = ()

    def parameters(self) -> Hashable:
        return id(self)

    def assemble(self, box: Box, out: Array, reader: Reader, parts: Sequence[Part]) -> None:
        parts[0].fill(out)


class TensorMerger:
    def __init__(
        self, config: MergeConfig, inputs: Inputs, donor: Input, alignment: Alignment | None
    ) -> None:
        self._config, self._inputs, self._donor, self._alignment = config, inputs, donor, alignment
        groups = (names for each in inputs.values() for names in tied_names(each.tensors))
        self._aliases = {name: names for names in groups for name in names}
        self._counters = {name for each in inputs.values() for name in never_cast(each.tensors)}
        self._first_names: dict[object, str] = {}
        self._in_layers: dict[Hashable, Node] = {}
        self.problems: list[str] = []
        """Why the models do not fit, a sentence each."""

    def merge(self, slot: Slot) -> Node | None:
        """None for a tensor that is left out, or that has a problem."""
        node = self._merge(slot)
        if node is None or not self._config.is_sliced or not split_layer(slot.name):
            return node
        if node.identity() in self._in_layers:
            return _Repeat(node.shape, node.dtype, node)
        self._in_layers[node.identity()] = node
        return node

    def _merge(self, slot: Slot) -> Node | None:
        models = [self._inputs[source.model] for source in slot.slice.sources]
        found = [
            model.find(name, self._aliases.get(name, ()))
            for model, name in zip(models, slot.names, strict=True)
        ]
        nodes = [node_of(tensor) for tensor in found if tensor is not None]
        if len(nodes) < len(models):
            if not _COMPUTED.search(slot.name):
                lacking = next(n for n, tensor in enumerate(found) if tensor is None)
                self.problems.append(
                    f"{models[lacking].label} has no {quoted(slot.names[lacking])}."
                )
            return None
        is_base = [source.model == slot.slice.base for source in slot.slice.sources]
        base = is_base.index(True) if any(is_base) else None
        # A tensor under two names must get the same random draws under both.
        first_name = self._first_names.setdefault(
            (id(slot.slice), *(node.identity() for node in nodes)), slot.name
        )
        alignment = self._alignment
        is_aligned = alignment is not None and alignment.concerns(slot.name, nodes[0].shape)
        if not self._fit(slot, models, nodes, 1 if is_aligned else 0):
            return None
        if alignment and is_aligned:
            nodes = alignment.aligned(slot.name, list(zip(models, nodes, strict=True)), base)
        if slot.names[0] in self._counters:
            return nodes[base or 0]
        if not all(node.dtype.kind == "f" for node in nodes):
            return self._unblended(slot, nodes)
        return self._blended(slot, nodes, base, first_name)

    def _fit(self, slot: Slot, models: list[Input], nodes: list[Node], first_axis: int) -> bool:
        shapes = [(model.label, node.shape) for model, node in zip(models, nodes, strict=True)]
        if expected := self._in_donor(slot):  # the config will describe the donor's shapes
            shapes.insert(0, (self._donor.label, expected))
        first, usual = shapes[0]
        for label, shape in shapes:
            if shape[first_axis:] != usual[first_axis:] or len(shape) != len(usual):
                self.problems.append(
                    f"{quoted(slot.name)} has shape {usual} in {first}, but {shape} in {label}. "
                    f"{size_remedy(slot.name) if shape[1:] == usual[1:] else size_remedy('')}"
                )
                return False
        return True

    def _in_donor(self, slot: Slot) -> tuple[int, ...] | None:
        names = [slot.names[0]]
        if self._config.is_sliced and (layer := split_layer(slot.name)):
            names.append(f"{layer[0]}0{layer[2]}")
        own = next(filter(None, map(self._donor.own_name, names)), None)
        return self._donor.tensors[own].shape if own else None

    def _unblended(self, slot: Slot, nodes: list[Node]) -> Node | None:
        if len({node.dtype.kind in "biu" for node in nodes}) > 1:
            dtypes = " and ".join(dict.fromkeys(node.dtype.name for node in nodes))
            self.problems.append(f"{quoted(slot.name)} is {dtypes}, which cannot be blended.")
            return None
        return _MustBeEqual(nodes[0].shape, nodes[0].dtype, *nodes) if nodes[1:] else nodes[0]

    def _blended(self, slot: Slot, nodes: list[Node], base: int | None, first_name: str) -> Node:
        config, method = self._config, self._config.method
        if config.dtype and config.dtype.itemsize < FLOAT32.itemsize:
            nodes = [cast(node, config.dtype) for node in nodes]
        apart = base if method.sets_base_apart else None
        scopes = [slot.slice.settings, config.settings]
        terms = [
            Term(
                node, self._values([source.settings, *scopes], name, slot.depth, source.model.label)
            )
            for number, (source, name, node) in enumerate(
                zip(slot.slice.sources, slot.names, nodes, strict=True)
            )
            if number != apart
        ]
        operands = Operands(
            None if apart is None else nodes[apart],
            terms,
            self._values(scopes, slot.name, slot.depth, None),
            config.out_dtype or config.dtype or _widest(nodes),
            f"{config.seed} {first_name}",
        )
        try:
            return method.merge(operands)
        except ValueError as error:
            raise config.place.error(f"for {quoted(slot.name)}, {error}.") from None

    def _values(
        self, scopes: list[Settings], tensor: str, depth: float, model: str | None
    ) -> Mapping[str, Value]:
        """Those of one model's parameters, or with no `model` of the others."""
        values = {}
        for name, parameter in self._config.method.parameters.items():
            if parameter.per_model == (model is not None):
                value = resolve(name, scopes, tensor, depth)
                if (value := parameter.default if value is None else value) is None:
                    raise self._config.place.error(
                        f"no {quoted(name)} is given for {quoted(tensor)}"
                        f"{f' of {model}' if model else ''}. Add it under 'parameters', or end its "
                        "filters with a value that has no filter."
                    )
                values[name] = value
        return values


def _widest(nodes: list[Node]) -> DType:
    dtypes = {node.dtype for node in nodes}
    widest = max(dtypes, key=lambda dtype: dtype.itemsize)
    is_enough = len(dtypes) == 1 or widest.itemsize >= FLOAT32.itemsize
    return widest if is_enough and is_wide_float(widest) else FLOAT32
