"""From GGUF to GGUF: copying, splitting, joining and requantising."""

import io
import os
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFValueType as Type
from gguf_models import read_gguf
from test_gguf import blocks, built, text, write

import loadstone


def describe(writer):
    for kind in set(Type) - {Type.STRING, Type.ARRAY}:
        writer.add_key_value(f"one.{kind.name}", 1, kind)
        writer.add_key_value(f"many.{kind.name}", [1, 0], Type.ARRAY, kind)
    writer.add_token_list([b"\xff", "é"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)


def tensors():
    values = np.random.default_rng(0).normal(size=(8, 256)).astype(np.float32)
    return {
        "blk.0.attn_q.weight": (gguf.quantize(values, Kind.Q8_0), Kind.Q8_0),
        "blk.0.attn_k.weight": (gguf.quantize(values, Kind.Q4_0), Kind.Q4_0),
        "blk.0.ffn_up.weight": values.astype(np.float16),
        "blk.0.attn_norm.weight": values[0, :3],
        "positions": np.arange(6, dtype=np.int32).reshape(2, 3),
    }


@pytest.mark.parametrize("alignment", [None, 128])
def test_a_copy_and_a_joined_split_are_the_same_bytes(tmp_path, alignment, any_pieces):
    def fill(writer):
        describe(writer)
        if alignment:
            writer.add_custom_alignment(alignment)

    others = {name: blocks(name, (2, 256)) for name in ("Q2_K", "IQ2_XS", "Q8_K")}
    source = write(tmp_path / "a.gguf", tensors() | others, fill)
    loadstone.convert(source, tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == source.read_bytes()

    files = loadstone.convert(source, tmp_path / "split.gguf", max_shard_size=4500).files
    count = len(files)
    assert count > 2 and max(map(os.path.getsize, files)) <= 4500
    for number, file in enumerate(files):
        assert file.endswith(f"split-{number + 1:05}-of-{count:05}.gguf")
        fields = gguf.GGUFReader(file).fields
        places = [fields[f"split.{key}"] for key in ("no", "count", "tensors.count")]
        assert [field.contents() for field in places] == [number, count, 8]
        assert [field.types[0] for field in places] == [Type.UINT16, Type.UINT16, Type.INT32]
    loadstone.convert(files[1], tmp_path / "split.gguf")
    assert (tmp_path / "split.gguf").read_bytes() == source.read_bytes()


def test_odd_metadata_survives():
    nested = struct.pack("<IQ", 9, 2) + struct.pack("<IQh", 3, 1, -5) + struct.pack("<IQ", 8, 0)
    pairs = [(b"a", 9, nested), (b"b", 9, struct.pack("<IQ", 12, 0)), (b"c", 8, text(b"\xff"))]
    copy = io.BytesIO()
    loadstone.convert(built(pairs), copy, format="gguf")
    assert copy.getvalue() == built(pairs)


def test_a_key_may_be_repeated_with_its_value():
    pairs = [(b"a", 8, text(b"x")), (b"b", 6, struct.pack("<f", np.nan))]
    copy = io.BytesIO()
    loadstone.convert(built(pairs * 2), copy, format="gguf")
    assert copy.getvalue() == built(pairs)


def test_a_big_endian_file_becomes_little_endian(tmp_path):
    values = {"w": np.arange(4, dtype=np.float32)}
    write(tmp_path / "big.gguf", values, describe, endianess=gguf.GGUFEndian.BIG)
    loadstone.convert(tmp_path / "big.gguf", tmp_path / "copy.gguf")
    expected = write(tmp_path / "little.gguf", values, describe)
    assert (tmp_path / "copy.gguf").read_bytes() == expected.read_bytes()


def small(tmp_path):
    return write(tmp_path / "a.gguf", tensors(), lambda writer: writer.add_file_type(7))


def test_requantising_copies_the_blocks_that_have_their_type(tmp_path):
    report = loadstone.convert(small(tmp_path), tmp_path / "b.gguf", quantize="Q4_0")
    (_, old), (metadata, new) = read_gguf(tmp_path / "a.gguf"), read_gguf(tmp_path / "b.gguf")
    assert metadata["general.file_type"] == ([Type.UINT32], gguf.LlamaFileType.MOSTLY_Q4_0)
    changed = [name for name in old if old[name] != new[name]]
    assert changed == list(report.operations) == ["blk.0.attn_q.weight", "blk.0.ffn_up.weight"]
    expected = gguf.quantize(gguf.dequantize(*tensors()[changed[0]]), Kind.Q4_0)
    assert new[changed[0]] == ("Q4_0", [256, 8], expected.tobytes())


def test_a_dtype_decodes_the_matrices_and_spares_the_rest(tmp_path):
    loadstone.convert(small(tmp_path), tmp_path / "b.gguf", dtype="bf16")
    metadata, new = read_gguf(tmp_path / "b.gguf")
    assert [kind for kind, *_ in new.values()] == ["BF16", "BF16", "BF16", "F32", "I32"]
    assert metadata["general.file_type"][1] == gguf.LlamaFileType.MOSTLY_BF16


def test_renamed_tensors_keep_their_blocks_and_true_shapes(tmp_path):
    def fill(writer):
        writer.add_array("comfy.gguf.orig_shape.conv", [64, 2, 2, 2])

    source = write(tmp_path / "a.gguf", {"conv": blocks("Q4_K", (2, 256))}, fill)
    loadstone.convert(source, tmp_path / "b.gguf", rename=[("conv", "new")])
    assert read_gguf(tmp_path / "b.gguf")[1]["new"] == read_gguf(source)[1]["conv"]
    with loadstone.open(tmp_path / "b.gguf") as checkpoint:
        assert checkpoint["new"].shape == (64, 2, 2, 2)
    with pytest.raises(loadstone.MismatchError, match="63 bytes"):
        loadstone.convert(source, tmp_path / "c.gguf", rename=[("conv", "x" * 64)])


def test_save_adds_text_to_the_metadata(tmp_path):
    with loadstone.open(small(tmp_path)) as checkpoint:
        loadstone.save(checkpoint, tmp_path / "b.gguf", metadata={"general.name": "Mine"})
        with pytest.raises(loadstone.MismatchError, match="file_type"):
            loadstone.save(checkpoint, tmp_path / "c.gguf", metadata={"general.file_type": "1"})
    metadata, _ = read_gguf(tmp_path / "b.gguf")
    assert (metadata["general.name"][1], metadata["general.file_type"][1]) == ("Mine", 7)
