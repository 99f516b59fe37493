"""The whole model of a ZeRO checkpoint, with the values that zero_to_fp32.py gives."""

from __future__ import annotations

import re
from math import prod
from typing import Any

from loadstone._dtypes import FLOAT32
from loadstone._engine.node import Unreadable
from loadstone._errors import DamagedError, FormatError
from loadstone._filesets.listing import Listing
from loadstone._filesets.rank_files import ONE_SAVE, RankFile, RankReader, whole_number
from loadstone._filesets.zero.flat import Shapes, cut_groups, cut_partitions, unpadded
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._text import quoted
from loadstone._trees.contents import Contents
from loadstone._trees.opaque import Opaque

_OPTIMIZER_FILE = re.compile(r"((?:bf16_|fp16_)?)zero_pp_rank_\d+_mp_rank_00_optim_states\.pt")
_MODEL_FILE = "mp_rank_00_model_states.pt"
_UNKNOWN_FILES = {
    r"expert_|expp_rank": "mixture-of-experts files",
    r"^layer_": "pipeline layer files",
    r"mp_rank_(?!00_)": "model-parallel ranks",
}
_UNIVERSAL = "Convert it with DeepSpeed's ds_to_universal.py, or save the gathered model."
_COUNTERS = ("global_steps", "global_samples", "ds_version")


def read_model(listing: Listing, parts: list[str]) -> Contents:
    reader = RankReader(listing, "a DeepSpeed ZeRO checkpoint")
    for pattern, what in _UNKNOWN_FILES.items():
        if name := next((name for name in parts if re.search(pattern, name)), None):
            raise reader.unknown(f"{what} ({quoted(name)})", _UNIVERSAL)
    if "offloaded_tensors" in listing.names:
        raise reader.unknown("tensors offloaded to NVMe", "Save the gathered model instead.")
    optimizer = _Optimizer(reader, parts)
    if optimizer.stage == 3:
        ranks = range(len(optimizer.vectors))
        model_files = reader.require(f"zero_pp_rank_{rank}_{_MODEL_FILE}" for rank in ranks)
    else:
        model_files = reader.require([_MODEL_FILE])
    model = _ModelFile(reader, reader.read(model_files[0]))
    if optimizer.stage == 3:
        shapes = {name: shape for group in model.groups for name, shape in group.items()}
        parameters = cut_partitions(reader, shapes, optimizer.vectors)
        parameters |= model.frozen_in_shares(model_files[1:])
    else:
        parameters = cut_groups(reader, model.groups, optimizer.vectors, optimizer.paddings)
    metadata = {"zero_stage": optimizer.stage, "ranks": len(optimizer.vectors)}
    tree = model.state_dict(parameters, partitioned=optimizer.stage == 3)
    return Contents("deepspeed-zero", tree, metadata | model.counters(), reader.records)


class _Optimizer:
    """The flat master weights in every rank's optimizer file."""

    def __init__(self, reader: RankReader, parts: list[str]) -> None:
        found = [match for name in parts if (match := _OPTIMIZER_FILE.fullmatch(name))]
        if not found:
            raise reader.missing("the '*_optim_states.pt' files, which hold the weights")
        pattern = found[0][1] + "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
        first = reader.read(*reader.require([pattern.format(0)]))
        state = self._state(first)
        self.stage, ranks = self._stage(state), self._ranks(first)
        if self.stage not in (1, 2, 3):
            raise reader.unknown("an unknown zero_stage", "Upgrade loadstone.")
        self.paddings = state.get("param_alignment_paddings")
        others = reader.require(pattern.format(rank) for rank in range(1, ranks))
        if len(found) > ranks:
            raise DamagedError(
                reader.label,
                f"DeepSpeed saved {ranks:,} ranks, but the folder has {len(found):,} optimizer "
                "files. Move away those that are left from another save.",
            )
        self.vectors = [self._vectors(first, ranks)]
        self.vectors += [self._vectors(file, ranks) for file in reader.read_each(others)]

    def _state(self, file: RankFile) -> dict[Any, Any]:
        state = file.state.get("optimizer_state_dict")
        if not isinstance(state, dict):
            raise file.damaged("it holds no state of a ZeRO optimizer")
        return state

    def _stage(self, state: dict[Any, Any]) -> int:
        stage = state.get("zero_stage", 1)  # BF16_Optimizer writes none, and has stage 1's layout
        if type(stage) is Opaque and stage._args:  # an enum
            stage = stage._args[0]
        return whole_number(stage) or 0

    def _ranks(self, file: RankFile) -> int:
        counts = self._state(file).get("partition_count")
        counts = [whole_number(n) or 0 for n in (counts if type(counts) is list else [counts])]
        if not counts or not all(counts):
            raise file.damaged("it does not say how many ranks there are")
        return int(max(counts))

    def _vectors(self, file: RankFile, ranks: int) -> list[Tensor]:
        state = self._state(file)
        if (self._stage(state), self._ranks(file)) != (self.stage, ranks):
            raise file.damaged("its ZeRO stage or its number of ranks differs from rank 0's")
        key = "fp32_flat_groups" if self.stage == 3 else "single_partition_of_fp32_groups"
        vectors = state.get(key)
        if type(vectors) is not list or any(type(v) is not Tensor or v.ndim != 1 for v in vectors):
            raise file.damaged(f"it has no flat weights under {quoted(key)}")
        return vectors


class _ModelFile:
    """Rank 0's model file: the names and shapes, and all that the optimizer does not hold."""

    def __init__(self, reader: RankReader, file: RankFile) -> None:
        self._reader, self._file = reader, file
        state = file.state
        if (whole_number(state.get("mp_world_size")) or 1) > 1:
            raise reader.unknown("model-parallel ranks", _UNIVERSAL)
        if state.get("ds_autoep_layers") or state.get("autoep_layers"):
            raise reader.unknown("AutoEP expert layers", _UNIVERSAL)
        groups = state.get("param_shapes")
        if type(groups) is not list:
            raise reader.unknown(
                "no list of param_shapes", "Use the zero_to_fp32.py that was saved with it."
            )
        self.groups = [self._shapes(group) for group in groups]
        self._module = self._named(state.get("module"))

    def _named(self, values: Any) -> dict[str, Any]:
        values = {} if values is None else values
        if not isinstance(values, dict) or not all(type(name) is str for name in values):
            raise self._file.damaged("it is not the model file that DeepSpeed writes")
        self._reader.listing.usage.charge(
            16 * len(values), self._file.label, "it names too many parameters"
        )
        return values

    def _shapes(self, values: Any) -> Shapes:
        usage, label = self._reader.listing.usage, self._file.label
        return {
            name: usage.shape(shape, label, quoted(name))
            for name, shape in self._named(values).items()
        }

    def counters(self) -> dict[str, Any]:
        state = self._file.state
        return {key: state[key] for key in _COUNTERS if type(state.get(key)) in (int, str)}

    def frozen_in_shares(self, other_files: list[str]) -> dict[str, Tensor]:
        """At stage 3, frozen parameters are spread over the model files."""
        shapes = self._shapes(self._file.state.get("frozen_param_shapes"))
        if not shapes:
            return {}
        fragments = [self._fragments(self._file)]
        fragments += map(self._fragments, self._reader.read_each(other_files))
        frozen = {}
        for name, shape in shapes.items():
            shares = self._reader.joined(name, [own.get(name) for own in fragments], 0)
            size = prod(shape)
            if prod(shares.shape) != size + -size % len(fragments):
                raise DamagedError(
                    self._reader.label,
                    f"the ranks' parts of {quoted(name)} do not add up to its shape. {ONE_SAVE}",
                )
            frozen[name] = unpadded(shares, shape)
        return frozen

    def _fragments(self, file: RankFile) -> dict[Any, Any]:
        if file.state.get("global_steps") != self._file.state.get("global_steps"):
            raise file.damaged("it is from another step than rank 0's")
        fragments = file.state.get("frozen_param_fragments")
        return fragments if isinstance(fragments, dict) else {}

    def state_dict(self, parameters: dict[str, Tensor], *, partitioned: bool) -> dict[str, Any]:
        """The module's state in its own order, with these parameters in place of its copies."""
        state, module = self._file.state, self._module
        tree = module | parameters
        if not partitioned:
            frozen = self._named(state.get("frozen_param_fragments"))
            tree |= {name: value for name, value in frozen.items() if name not in tree}
        listed = state.get("buffer_names")
        buffers = {n for n in listed if type(n) is str} if type(listed) is list else set()
        for name in buffers & module.keys():
            if type(module[name]) is Tensor and dtype_of(module[name]).kind == "f":
                tree[name] = module[name].astype(FLOAT32)
        ties = self._ties(parameters)
        for name, value in module.items():
            is_placeholder = partitioned and type(value) is Tensor and value.shape == (0,)
            if is_placeholder and name not in parameters and name not in buffers:
                tree[name] = self._lost(value)
        for alias, name in ties.items():
            if alias not in parameters and type(name) is str and name in tree:
                tree[alias] = tree[name]
        return tree

    def _ties(self, parameters: dict[str, Tensor]) -> dict[str, Any]:
        """From each alias to the name under which its values are stored."""
        listed = self._file.state.get("shared_params")
        if listed is not None:
            return self._named(listed)
        # Older versions list none, but the module's copies share their storage.
        places = {n: node_of(t).identity() for n, t in self._module.items() if type(t) is Tensor}
        stored = {place: name for name, place in places.items() if name in parameters}
        return {alias: stored[place] for alias, place in places.items() if place in stored}

    def _lost(self, placeholder: Tensor) -> Tensor:
        error = FormatError(
            self._reader.label,
            "DeepSpeed saved no values for it, since the optimizer did not hold it. Leave it out, "
            "and take it from the model that training began with.",
        )
        return Tensor(Unreadable(placeholder.shape, dtype_of(placeholder), error))
