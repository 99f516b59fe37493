"""Fitting an adapter's changes to the tensors of a base."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

from loadstone._engine.boxes import Shape
from loadstone._engine.node import Node
from loadstone._models.model import Model
from loadstone._models.quantization.weights import CONV1D_LAYERS, is_conv1d
from loadstone._tensors.combine import concatenate
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._text import quoted
from loadstone._transforms.lora.adapter import Adapter, Change
from loadstone._transforms.lora.nodes import product
from loadstone._transforms.lora.targets import Target


class Delta(NamedTuple):
    """What one adapter adds to one tensor of the base."""

    name: str
    values: Node
    scale: float
    magnitudes: Node | None = None
    """DoRA's, one for each index of `axis`."""
    axis: int = 0


class MisfitError(Exception):
    """Says which shapes differ. They are gathered, and reported together."""


class Fitting:
    """One change, and the weights that it is for. `tensors` are the base's, with replacements."""

    def __init__(
        self, base: Model, tensors: Mapping[str, Tensor], adapter: Adapter, change: Change
    ) -> None:
        self._base, self._tensors, self._adapter, self._change = base, tensors, adapter, change

    def deltas(self, target: Target, scale: float) -> Iterator[Delta]:
        scaling = scale * self._change.scaling
        biases = [f"{name.removesuffix('weight')}bias" for name in target.names]
        whole = (
            ("difference", target.names, scale),
            ("up_bias", biases, scaling),
            ("bias_difference", biases, scale),
        )
        for role, names, weight in whole:
            if (values := self._tensor(role)) is not None:
                for name, share in self._shares(role, values, target._replace(names=names)):
                    if share.shape != self._shape(name):
                        raise self._misfit(role, share.shape, name)
                    yield Delta(name, node_of(share), weight)
        if self._tensor("up", "embedding_up") is not None:
            yield from self._low_rank(target, scaling)

    def _tensor(self, *roles: str) -> Tensor | None:
        return self._adapter.tensor(self._change, *roles)

    def _shape(self, name: str) -> Shape:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise MisfitError(
                f"{quoted(self._change.module)} changes {quoted(name)}, which is absent"
            )
        if dtype_of(tensor).kind != "f":
            raise MisfitError(f"{quoted(name)} holds {dtype_of(tensor).name}, not floats")
        return tensor.shape

    def _misfit(self, role: str, shape: Shape, *names: str) -> MisfitError:
        found = " and ".join(f"{quoted(name)} is {list(self._shape(name))}" for name in names)
        return MisfitError(f"{quoted(self._change.names[role])} is for {list(shape)}, but {found}")

    def _shares(self, role: str, rows: Tensor, target: Target) -> list[tuple[str, Tensor]]:
        """The rows that belong to each of the target's tensors."""
        if len(target.names) == 1 and not target.swaps_halves:
            return [(target.names[0], rows)]
        sizes = [prod(self._shape(name)[:1]) for name in target.names]
        if rows.shape[:1] != (sum(sizes),):
            raise self._misfit(role, rows.shape, *target.names)
        if target.swaps_halves:
            rows = concatenate([rows[sizes[0] // 2 :], rows[: sizes[0] // 2]])
        shares = []
        for name, size in zip(target.names, sizes, strict=True):
            shares.append((name, rows[:size]))
            rows = rows[size:]
        return shares

    def _low_rank(self, target: Target, scaling: float) -> Iterator[Delta]:
        role = "up" if "up" in self._change.names else "embedding_up"
        up, down = self._tensor(role), self._tensor("down", "embedding_down")
        assert up is not None and down is not None
        for name, share in self._shares(role, up, target):
            shape, made = self._shape(name), (share.shape[0], *down.shape[1:])
            transposed = role == "embedding_up" or self._is_transposed(name, made)
            made = made[::-1] if transposed else made
            if prod(share.shape[2:]) != 1 or not _fits(made, shape, transposed):
                raise self._misfit(role, made, name)
            values = product(node_of(share), node_of(down), shape, transposed=transposed)
            yield Delta(name, values, scaling, *self._magnitudes(target, name, int(transposed)))

    def _is_transposed(self, name: str, made: Shape) -> bool:
        """PEFT goes by the layer's class, and overrules a `fan_in_fan_out` that is wrong."""
        if is_conv1d(self._base, name):
            return True
        options, config = self._change.options, self._base.config or {}
        if not (options and options.has("fan_in_fan_out")) or made[::-1] != self._shape(name):
            return False
        is_native = "model_type" in config and "auto_map" not in config
        return name.endswith(CONV1D_LAYERS) or not is_native

    def _magnitudes(self, target: Target, name: str, axis: int) -> tuple[Node | None, int]:
        """DoRA's magnitudes and their axis, given the axis of the outputs."""
        role = "magnitude" if "magnitude" in self._change.names else "dora_scale"
        values, shape = self._tensor(role), self._shape(name)
        if values is None:
            return None, axis
        # LyCORIS may keep a magnitude for each input instead.
        if role == "dora_scale" and values.shape[:2] == (1, shape[1]) and len(target.names) == 1:
            return self._vector(role, values, name, 1), 1
        shares = dict(self._shares(role, values.reshape(-1), target))
        return self._vector(role, shares[name], name, axis), axis

    def _vector(self, role: str, values: Tensor, name: str, axis: int) -> Node:
        if prod(values.shape) != self._shape(name)[axis]:
            raise self._misfit(role, values.shape, name)
        return node_of(values)


def _fits(made: Shape, shape: Shape, transposed: bool) -> bool:
    """A matrix also fits a convolution's kernel laid flat, and a 1 by 1 kernel fits a matrix."""
    if made == shape or transposed or len(shape) < 2:
        return made == shape
    is_flat = len(made) == 2 or (len(shape) == 2 and made[:2] == shape)
    return is_flat and (made[0], prod(made[1:])) == (shape[0], prod(shape[1:]))
