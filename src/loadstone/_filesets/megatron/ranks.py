"""Joining Megatron's mp_rank folders into the model that one rank alone would have saved."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

from loadstone._errors import DamagedError
from loadstone._filesets.listing import Listing
from loadstone._filesets.megatron import KIND, RANK_FILE, counters_of, parallel_sizes, settings_of
from loadstone._filesets.rank_files import (
    ONE_SAVE,
    RankFile,
    RankReader,
    side_by_side,
    whole_number,
)
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted
from loadstone._trees.contents import Contents
from loadstone._trees.naming import name_tensors

_SAVE_DISTRIBUTED = "Load it with Megatron, and save it with --ckpt-format torch_dist."
_LAYER = re.compile(r"((?:.*?\.)?(?:decoder|encoder|transformer)\.layers\.)([0-9]{1,9})(\..*)")
_EXTRA_STATE = re.compile(r"\._extra_state\d*(\.|$)")  # a rank's own FP8 scaling history
# The output layer's copy of a tied embedding, which the last pipeline stage holds.
_TIED_COPY = re.compile(r"output_layer\.weight|word_embeddings_for_head\.weight")


def _ending(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(^|\.)({pattern})$")


# Each pair of names is Megatron Core's, then that of the older models.
_QKV = _ending(r"(linear_qkv|query_key_value)\.(weight|bias)")
_UP = _ending(r"mlp\.(linear_fc1|dense_h_to_4h)\.(weight|bias)")
_DOWN = {"linear_fc1": "linear_fc2", "dense_h_to_4h": "dense_4h_to_h"}
_VOCABULARY = _ending(r"(word_embeddings(_for_head)?|output_layer)\.weight")
_INTO_RESIDUAL = r"(attention\.(linear_proj|dense)|mlp\.(linear_fc2|dense_4h_to_h))"
_BY_COLUMNS = _ending(rf"(self_)?{_INTO_RESIDUAL}\.weight")
_REPEATED = _ending(
    rf"(self_)?{_INTO_RESIDUAL}\.bias|\w*norm[._](weight|bias)"
    r"|(position|tokentype)_embeddings\.weight|inv_freq"
)


def read_ranks(listing: Listing, folders: list[str]) -> Contents:
    reader = RankReader(listing, KIND)
    first_name = f"{folders[0]}/{RANK_FILE}"
    first = reader.read(*reader.require([first_name]))
    settings = settings_of(first.state)
    if settings is None:
        raise reader.unknown("no args that tell its ranks", _SAVE_DISTRIBUTED)
    width, stages, experts = parallel_sizes(settings)
    if experts > 1:
        raise reader.unknown("expert parallelism", _SAVE_DISTRIBUTED)
    names = reader.require(_rank_files(width, stages))
    if len(folders) > len(names) or names[0] != first_name:
        raise DamagedError(
            listing.label,
            f"Megatron saved {len(names):,} ranks, but there are {len(folders):,} mp_rank "
            "folders. Move away those that are left from another save.",
        )
    files = itertools.chain([first], reader.read_each(names[1:]))
    joiner = _Joiner(reader, first, settings)
    by_stage = [joiner.stage(list(itertools.islice(files, width))) for _ in range(stages)]
    if len({len(chunks) for chunks in by_stage}) > 1:
        raise DamagedError(listing.label, f"its stages differ in their chunks. {ONE_SAVE}")
    # Virtual stages go round the pipeline once for each chunk.
    tree = joiner.chain([chunk for lap in zip(*by_stage, strict=True) for chunk in lap])
    metadata = {"ranks": len(names), **counters_of(first.state)}
    return Contents("megatron", tree, metadata, reader.records, settings, "megatron")


def _rank_files(width: int, stages: int) -> Iterator[str]:
    for stage in range(stages):
        for rank in range(width):
            yield f"mp_rank_{rank:02}{f'_{stage:03}' if stages > 1 else ''}/{RANK_FILE}"


class _Joiner:
    def __init__(self, reader: RankReader, first: RankFile, settings: dict[str, Any]) -> None:
        self._reader, self._settings = reader, settings
        self._counters = counters_of(first.state)

    def stage(self, files: list[RankFile]) -> list[dict[str, Tensor]]:
        """The chunks of one pipeline stage, each joined over its tensor-parallel ranks."""
        by_rank = [self._chunks(file) for file in files]
        if len({len(chunks) for chunks in by_rank}) > 1:
            raise files[0].damaged("the ranks of its stage differ in their chunks")
        return [self._join_chunk(list(states)) for states in zip(*by_rank, strict=True)]

    def _chunks(self, file: RankFile) -> list[dict[str, Tensor]]:
        state = file.state
        if counters_of(state) != self._counters:
            raise file.damaged("it is from another iteration than the first rank's")
        virtual = itertools.takewhile(state.__contains__, map("model{}".format, itertools.count()))
        keys = ["model"] if "model" in state else list(virtual)
        if not keys:
            raise file.damaged("it holds no model")
        limits = self._reader.listing.limits
        named = name_tensors({key: state[key] for key in keys}, limits, file.label)
        chunks: dict[str, dict[str, Tensor]] = {key: {} for key in keys}
        for path, tensor in named.items():
            key, _, name = path.partition(".")
            if not _EXTRA_STATE.search(name):
                chunks.setdefault(key, {})[name] = tensor
        return list(chunks.values())

    def _join_chunk(self, states: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        if len(states) == 1:
            return states[0]
        parts = self._reader.by_name(states)
        return {name: self._join(name, values, states[0]) for name, values in parts}

    def _join(self, name: str, parts: list[Tensor], state: dict[str, Tensor]) -> Tensor:
        reader = self._reader
        if _REPEATED.search(name):
            return reader.repeated(name, parts)
        if _BY_COLUMNS.search(name):
            return reader.joined(name, parts, 1)
        if _QKV.search(name) and not self._settings["checkpoint_version"]:
            raise reader.unknown(
                "no checkpoint_version, so its heads are in an old order", _SAVE_DISTRIBUTED
            )
        up = _UP.search(name)
        if not (up or _QKV.search(name) or _VOCABULARY.search(name)):
            raise reader.unknown(
                f"the tensor {quoted(name)}, of which it is not known how the ranks cut it",
                _SAVE_DISTRIBUTED,
            )
        joined = reader.joined(name, parts, 0)
        if up is None:
            return joined
        down = state.get(f"{name[: up.start(3)]}{_DOWN[up[3]]}.weight")
        rows = parts[0].shape[0]
        if down is None or down.ndim != 2 or rows not in (down.shape[1], 2 * down.shape[1]):
            raise DamagedError(reader.label, f"{quoted(name)} does not fit its MLP. {ONE_SAVE}")
        if rows == down.shape[1]:
            return joined
        # In a gated MLP, each rank has its part of the gate and then its part of the up matrix.
        half = rows // 2
        return side_by_side([*(p[:half] for p in parts), *(p[half:] for p in parts)], 0)

    def chain(self, chunks: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """The chunks of the pipeline as one model. Each numbers its layers from 0."""
        if len(chunks) == 1:
            return chunks[0]
        is_tied = not self._settings.get("untie_embeddings_and_output_weights", True)
        tree: dict[str, Tensor] = {}
        layers = 0
        for chunk in chunks:
            first_layer = layers
            for name, tensor in chunk.items():
                if layer := _LAYER.fullmatch(name):
                    number = first_layer + int(layer[2])
                    name, layers = f"{layer[1]}{number}{layer[3]}", max(layers, number + 1)
                if name in tree:
                    raise self._reader.unknown(
                        f"{quoted(name)} in several stages", _SAVE_DISTRIBUTED
                    )
                if not (is_tied and _TIED_COPY.fullmatch(name)):
                    tree[name] = tensor
        wanted = whole_number(self._settings.get("num_layers"))
        if wanted not in (None, layers):
            raise self._reader.unknown(
                f"{layers:,} layers in its stages for num_layers={wanted}", _SAVE_DISTRIBUTED
            )
        return tree
