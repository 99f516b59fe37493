"""Distributed checkpoints. Torch's own planner and writer are driven for each rank in turn."""

import dataclasses
import io
import itertools
import os
import pickle

import cramjam
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_same
from torch.distributed.checkpoint import _extension, filesystem, metadata, planner

import loadstone

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Shard(torch.Tensor):
    """One rank's box of a tensor, through the hooks that DTensor uses."""

    @staticmethod
    def __new__(cls, whole, box):
        self = torch.Tensor._make_subclass(cls, whole)
        self.origin, self.part = torch.Size(span.start for span in box), whole[box].clone()
        return self

    def __create_write_items__(self, name, _):
        chunk = metadata.ChunkStorageMetadata(self.origin, self.part.shape)
        properties = metadata.TensorProperties.create_from_tensor(self.part)
        data = planner.TensorWriteData(chunk, properties, self.shape)
        index = metadata.MetadataIndex(name, self.origin)
        return [planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)]

    def __create_chunk_list__(self):
        return [metadata.ChunkStorageMetadata(self.origin, self.part.shape)]

    def __get_tensor_shard__(self, _):
        return self.part


class Zstd(_extension.StreamTransformExtension):
    """As torch's ZStandard, which needs a package that the tests do not have."""

    registry_name = staticmethod(lambda: "stream.zstd")
    from_descriptor = transform_from = None

    def get_descriptor(self):
        return "stream.zstd/1"

    def transform_to(self, output):
        class Stream(io.BytesIO):
            def close(self):
                compressor = cramjam.zstd.Compressor()
                compressor.compress(self.getvalue())
                output.write(bytes(compressor.finish()))
                super().close()

        return Stream()


def save(states, make_writer, *, coordinated=True):
    planners, writers, plans = [dcp.DefaultSavePlanner() for _ in states], [], []
    for rank, state in enumerate(states):
        writers.append(make_writer())
        planners[rank].set_up_planner(state, is_coordinator=not rank)
        writers[rank].set_up_storage_writer(not rank, rank=rank, use_collectives=coordinated)
        plans.append(writers[rank].prepare_local_plan(planners[rank].create_local_plan()))
    ranks = range(len(states))
    for group in [ranks] if coordinated else [[rank] for rank in ranks]:
        merged, described = planners[group[0]].create_global_plan([plans[r] for r in group])
        merged = writers[group[0]].prepare_global_plan(merged)
        results = [
            writers[rank].write_data(planners[rank].finish_plan(plan), planners[rank]).value()
            for rank, plan in zip(group, merged, strict=True)
        ]
        writers[group[0]].finish(described, results)


GRID = torch.randn(7, 10, generator=torch.Generator().manual_seed(0))
HALF, SAME = GRID[:3].bfloat16(), GRID.T.contiguous()
BOXES = list(
    itertools.product([slice(0, 4), slice(4, 7)], [slice(0, 3), slice(3, 9), slice(9, 10)])
)


def states(**more):
    """Six ranks, of which three get none of the rows of `half`."""
    rows = [(slice(min(rank, 3), rank + 1), slice(0, 10)) for rank in range(6)]
    return [
        {"model": {"grid": Shard(GRID, box), "half": Shard(HALF, row), "same": SAME}, **more}
        for box, row in zip(BOXES, rows, strict=True)
    ]


def sharded(folder, *, coordinated=True, **options):
    more = {"groups": [{"lr": 0.1, "betas": (0.9, 0.99)}, torch.tensor(3)], "pair": (HALF, "x")}
    save(
        states(**more),
        lambda: dcp.FileSystemWriter(folder, sync_files=False, **options),
        coordinated=coordinated,
    )
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"single_file_per_rank": False},
        {"coordinated": False},
        {"_extensions": [Zstd()]},
        {"serialization_format": filesystem.SerializationFormat.SAFETENSORS},
    ],
)
def test_six_ranks(tmp_path, any_pieces, options):
    with loadstone.open(sharded(tmp_path, **options)) as checkpoint:
        assert checkpoint.format == "torch-dcp"
        assert_same(checkpoint["model.grid"][1::2, ::-3].read(), GRID.numpy()[1::2, ::-3])
        assert_same(pickle.loads(pickle.dumps(checkpoint))["model.grid"].read(), GRID)
        assert checkpoint.extras["groups.0.lr"] == 0.1
    state = loadstone.load(tmp_path, "torch")
    assert_same(state["model"]["grid"], GRID)
    assert_same(state["model"]["half"], HALF)
    assert_same(state["model"]["same"], SAME)
    assert_same(state["pair"][0], HALF)
    assert state["groups"] == [{"lr": 0.1, "betas": (0.9, 0.99)}, 3]
    report = loadstone.verify(tmp_path)
    assert ("model.grid" in report.checked) == ("serialization_format" not in options)


def test_a_real_save_with_unusual_dtypes(tmp_path):
    state = {
        "f8": GRID.to(torch.float8_e5m2),
        "u16": torch.arange(4).to(torch.uint16),
        "strided": GRID.T,
        "empty": torch.zeros(0, 3),
        "a.b": {"c": torch.tensor(True)},
    }
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    loaded = loadstone.load(tmp_path, "torch")
    assert list(loaded) == list(state)
    for name in "f8", "u16", "strided", "empty":
        assert_same(loaded[name], state[name])
    assert_same(loaded["a.b"]["c"], state["a.b"]["c"])


def test_the_hugging_face_writer(tmp_path):
    save(states(), lambda: dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True))
    files = sorted(tmp_path.rglob("*.safetensors"))
    for source in files[2], files[0].parent:
        with loadstone.open(source) as checkpoint:
            assert checkpoint.format == "torch-dcp"
            assert_same(checkpoint["model.grid"].read(), GRID)
            assert_same(checkpoint["model.half"].read(), HALF)
    files[1].unlink()
    with pytest.raises(loadstone.DamagedError, match="gap"):
        loadstone.open(files[0])


def test_only_the_chunks_that_are_needed_are_touched(tmp_path):
    save(states(), lambda: dcp.FileSystemWriter(tmp_path, sync_files=False))
    for rank in range(5):
        path = tmp_path / f"__{rank}_0.distcp"
        path.write_bytes(bytes(path.stat().st_size))
    with loadstone.open(tmp_path) as checkpoint:
        assert_same(checkpoint["model.grid"][BOXES[5]].read(), GRID[BOXES[5]])
        with pytest.raises(loadstone.DamagedError, match=r"model\.grid"):
            checkpoint["model.grid"].read()


def test_a_flipped_bit_fails_its_checksum(tmp_path, any_pieces):
    path = sharded(tmp_path) / "__1_0.distcp"
    data = bytearray(path.read_bytes())
    data[data.index(GRID[BOXES[1]].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    for job in loadstone.load, loadstone.verify:
        with pytest.raises(loadstone.DamagedError, match=r"model\.grid.*checksum"):
            job(tmp_path)


def test_a_ranks_file_stands_for_the_whole(tmp_path):
    path = sharded(tmp_path) / "__3_0.distcp"
    assert_same(loadstone.load(path)["model"]["grid"], GRID)
    os.remove(tmp_path / ".metadata")
    with pytest.raises(FileNotFoundError, match=r"\.metadata"):
        loadstone.open(path)


@pytest.mark.parametrize("name", ["__2_0.distcp", "__2.metadata"])
def test_a_missing_file_is_named(tmp_path, name):
    os.remove(sharded(tmp_path, coordinated=False) / name)
    with pytest.raises(FileNotFoundError, match=name):
        loadstone.open(tmp_path)


def move(**fields):
    def change(described):
        for index, info in described.storage_data.items():
            described.storage_data[index] = dataclasses.replace(info, **fields)

    return change


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda m: m.state_dict_metadata["model.grid"].chunks.pop(), "DamagedError", "gap"),
        (lambda m: m.storage_data.clear(), "DamagedError", "does not say where"),
        (move(relative_path="../elsewhere"), "FormatError", "outside its folder"),
        (move(length=1 << 40), "DamagedError", "ends at byte"),
        (move(transform_descriptors=["stream.rot13/1"]), "FormatError", "rot13"),
        (move(transform_descriptors=["stream.zstd/1"]), "DamagedError", "decompress"),
    ],
)
def test_wrong_metadata(tmp_path, change, error, words):
    path = sharded(tmp_path) / ".metadata"
    described = pickle.loads(path.read_bytes())
    change(described)
    path.write_bytes(pickle.dumps(described))
    with pytest.raises(getattr(loadstone, error), match=words):
        loadstone.load(tmp_path)


def test_compressed_chunks_are_dropped_and_decoded_again(tmp_path, monkeypatch):
    monkeypatch.setattr("loadstone._storage.zstd.CACHED_BYTES", 0)
    state = {str(number): torch.randn(300, 300).round() for number in range(5)}
    dcp.save(
        state, storage_writer=dcp.FileSystemWriter(tmp_path, _extensions=[Zstd()]), no_dist=True
    )
    with loadstone.open(tmp_path) as checkpoint:
        for name in [*state, *state]:
            assert_same(checkpoint[name].read(), state[name])


def test_nothing_in_the_metadata_or_a_value_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    dcp.save({"w": GRID, "trap": Trap()}, checkpoint_id=tmp_path, no_dist=True)
    described = pickle.loads((tmp_path / ".metadata").read_bytes())
    described.storage_meta = Trap()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(described))
    state = loadstone.load(tmp_path)
    assert_same(state["w"], GRID)
    assert state["trap"]._type_name.endswith(".mkdir")
    assert not (tmp_path / "ran").exists()
