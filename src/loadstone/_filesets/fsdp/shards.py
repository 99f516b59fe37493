"""One tensor of an FSDP checkpoint, put together from what each rank pickled of it."""

from __future__ import annotations

from math import prod
from typing import Any

from loadstone._dtypes import DType
from loadstone._engine.boxes import Shape
from loadstone._errors import DamagedError
from loadstone._filesets.fsdp import sharded_kind
from loadstone._filesets.rank_files import ONE_SAVE, RankReader, whole_number
from loadstone._formats.torch.tensors import dtype_name, stored_dtype
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._tensors.tiled import Tiled
from loadstone._text import quoted
from loadstone._trees.opaque import Opaque, attributes

GATHER = "Load it with the program that wrote it, and save it with torch.distributed.checkpoint."

Axes = tuple[int | None, ...]
"""For each axis of a device mesh, the tensor's axis that it cuts, or None if it repeats."""


class Shards:
    """Takes each rank's value in turn, and keeps only its tensors and their places."""

    def __init__(self, reader: RankReader, name: str) -> None:
        self._reader, self._name = reader, name
        self._plain: list[Tensor] = []
        self._shape: Shape | None = None
        self._dtype: DType | None = None
        self._axes: Axes | None = None
        self._by_origin: dict[Shape, Tensor] = {}
        self._by_coordinate: dict[Shape, Tensor] = {}
        self.world_size = 0
        """The least number of ranks that there must have been."""

    @property
    def is_sharded(self) -> bool:
        return self._shape is not None

    def add(self, value: Any) -> None:
        kind = sharded_kind(value)
        if kind == "ShardedTensor":
            self._add_sharded_tensor(value._state)
        elif kind == "DTensor":
            self._add_dtensor(value)
        else:
            self._plain.append(value)

    def _add_sharded_tensor(self, state: Any) -> None:
        if type(state) is not tuple or len(state) < 3 or type(state[0]) is not list:
            raise self._unknown("a ShardedTensor in a form that is not known")
        shards, metadata, group = state[:3]
        properties = self._field(metadata, "tensor_properties")
        saved = properties._state if type(properties) is Opaque else None
        self._describe(
            self._field(metadata, "size"), saved[0] if type(saved) is tuple and saved else None
        )
        self.world_size = whole_number(self._field(group, "global_world_size")) or 0
        for shard in shards:
            origin = self._sizes(self._field(self._field(shard, "metadata"), "shard_offsets"))
            tensor = self._local(self._field(shard, "tensor"))
            # With hybrid sharding, several ranks hold the same shard.
            if 0 not in tensor.shape:
                self._by_origin.setdefault(origin, tensor)

    def _add_dtensor(self, value: Opaque) -> None:
        spec = self._field(value, "_spec")
        meta = self._field(spec, "tensor_meta")
        if type(meta) is not Opaque or len(meta._args) < 3:
            raise self._unknown("a DTensor in a form that is not known")
        shape = self._describe(meta._args[0], meta._args[2])
        axes = self._cut_axes(spec, len(shape))
        if self._axes not in (None, axes):
            raise self._misfit()
        self._axes = axes
        coordinate = self._field(self._field(spec, "mesh"), "_coordinate_on_dim")
        if coordinate is None:  # this rank is outside the mesh
            return
        coordinate = self._sizes(coordinate)
        if len(coordinate) != len(axes):
            raise self._misfit()
        self._by_coordinate.setdefault(coordinate, self._local(self._field(value, "_local_tensor")))

    def _cut_axes(self, spec: Any, ndim: int) -> Axes:
        placements = self._field(spec, "placements")
        if (
            type(placements) not in (tuple, list)
            or len(placements) > self._reader.listing.limits.rank
        ):
            raise self._misfit()
        axes: list[int | None] = []
        for placement in placements:
            kind = placement._type_name.rpartition(".")[2] if type(placement) is Opaque else "?"
            if kind not in ("Shard", "Replicate"):
                raise self._unknown(f"the placement {quoted(kind)}")
            axis = self._field(placement, "dim") if kind == "Shard" else None
            if kind == "Shard" and (type(axis) is not int or not -ndim <= axis < ndim):
                raise self._misfit()
            axes.append(None if axis is None else axis % ndim)
        order = (attributes(spec) or {}).get("shard_order")
        for entry in order[: len(axes)] if type(order) is tuple else ():
            cuts = self._sizes(entry._args[-1]) if type(entry) is Opaque and entry._args else ()
            if list(cuts) != sorted(cuts):
                raise self._unknown("a shard_order of its own")
        return tuple(axes)

    def _describe(self, sizes: Any, dtype: Any) -> Shape:
        shape = self._sizes(sizes)
        if self._shape not in (None, shape):
            raise self._misfit()
        self._shape, self._dtype = shape, stored_dtype(dtype_name(dtype))
        return shape

    def _field(self, record: Any, name: str) -> Any:
        state = attributes(record) if type(record) is Opaque else None
        if state is None or name not in state:
            raise self._unknown(f"no {quoted(name)} where torch keeps it")
        return state[name]

    def _sizes(self, sizes: Any) -> Shape:
        return self._reader.listing.usage.shape(sizes, self._reader.label, quoted(self._name))

    def _local(self, value: Any) -> Tensor:
        if type(value) is not Tensor:
            kind = value._type_name if type(value) is Opaque else type(value).__name__
            raise self._unknown(f"shards of the type {quoted(kind)}")
        return value

    def whole(self) -> Tensor:
        if self._shape is None:
            return self._reader.repeated(self._name, self._plain)
        if self._plain:
            raise self._misfit()
        parts = self._by_origin | self._place_on_mesh(self._shape)
        first = next(iter(parts.values()), None)
        dtype = self._dtype if first is None else dtype_of(first)
        if dtype is None:
            raise self._misfit()
        tiles = [(origin, node_of(part)) for origin, part in parts.items()]
        if len(tiles) == 1 and first is not None and first.shape == self._shape:
            return first
        held = sum(prod(part.shape) for part in parts.values())
        if held < prod(self._shape):
            raise self._reader.missing(f"the ranks that hold the rest of {quoted(self._name)}")
        node = Tiled(self._shape, dtype, tiles, self._reader.label, quoted(self._name))
        return Tensor(node, first.encoding if first else None)

    def _place_on_mesh(self, shape: Shape) -> dict[Shape, Tensor]:
        """Each axis of the mesh cuts what the earlier ones left, as torch.chunk does."""
        # How a mesh keeps its shape changes between versions of torch; the coordinates do not.
        mesh = [max(places) + 1 for places in zip(*self._by_coordinate, strict=True)]
        parts: dict[Shape, Tensor] = {}
        for coordinate, tensor in self._by_coordinate.items():
            origin, sizes = [0] * len(shape), list(shape)
            for axis, place, count in zip(self._axes or (), coordinate, mesh, strict=True):
                if axis is not None:
                    step = -(-sizes[axis] // count)
                    origin[axis] += place * step
                    sizes[axis] = max(0, min(step, sizes[axis] - place * step))
            if 0 in sizes and 0 in tensor.shape:
                continue
            if tensor.shape != tuple(sizes):
                raise self._reader.missing(f"the shards of {quoted(self._name)} do not fill it")
            parts.setdefault(tuple(origin), tensor)
        return parts

    def _misfit(self) -> DamagedError:
        return DamagedError(
            self._reader.label, f"the ranks' parts of {quoted(self._name)} do not agree. {ONE_SAVE}"
        )

    def _unknown(self, what: str) -> Exception:
        return self._reader.unknown(f"{what} in {quoted(self._name)}", GATHER)
