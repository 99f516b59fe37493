import contextlib
import pickle
import random
import struct

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from gguf.scripts.gguf_convert_endian import byteswap_tensors
from support import CountingFile, assert_same

import loadstone

DECODED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
DECODED += ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"]
DECODED += ["TQ1_0", "TQ2_0", "MXFP4", "NVFP4"]


def write(path, tensors, fill=lambda writer: None, **options):
    """A tensor is an array, or (bytes of blocks, type)."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    fill(writer)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def blocks(name, shape):
    """Random bytes, so that infinite and NaN scales occur too."""
    size = gguf.quant_shape_to_byte_shape(shape, Kind[name])
    return np.random.default_rng(0).integers(0, 256, size, np.uint8), Kind[name]


def dequantize(data, kind):
    with np.errstate(all="ignore"):
        return gguf.dequantize(data, kind)


def text(value):
    return struct.pack("<Q", len(value)) + value


def built(pairs=(), records=(), data=b"", version=3):
    """Pairs are (key, type, bytes), and records (name, sizes, type, offset)."""
    head = b"GGUF" + struct.pack("<IQQ", version, len(records), len(pairs))
    for key, kind, value in pairs:
        head += text(key) + struct.pack("<I", kind) + value
    for name, sizes, kind, offset in records:
        head += text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)
    return head + bytes(-len(head) % 32) + data


@pytest.mark.parametrize("name", DECODED)
def test_blocks_equal_the_gguf_package(tmp_path, name):
    tensors = {"large": blocks(name, (150, 2048)), "row": blocks(name, (256,))}
    with loadstone.open(write(tmp_path / "m.gguf", tensors)) as checkpoint:
        for key, tensor in tensors.items():
            assert checkpoint[key].encoding == name
            assert_same(checkpoint[key].read(), dequantize(*tensor))


@pytest.mark.parametrize("name", ["Q5_1", "Q3_K"])
def test_views_of_blocks(tmp_path, any_pieces, name):
    tensor = blocks(name, (2, 3, 512))
    with loadstone.open(write(tmp_path / "m.gguf", {"w": tensor})) as checkpoint:
        lazy, whole = pickle.loads(pickle.dumps(checkpoint))["w"], dequantize(*tensor)
        for view in (
            lambda t: t,
            lambda t: t[1, ::2, 250:300],
            lambda t: t[..., ::-37],
            lambda t: t[:, 1, 250:260].T,
            lambda t: t[:0],
        ):
            assert_same(view(lazy).read(), view(whole))


def test_q8_k_is_its_scale_times_its_integers():
    quants = np.arange(-128, 128, dtype=np.int8)
    data = struct.pack("<f", 0.1) + quants.tobytes() + bytes(32)
    loaded = loadstone.load(built(records=[(b"w", [256], 15, 0)], data=data))
    assert_same(loaded["w"], np.float32(0.1) * quants)


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_plain_types_and_metadata(tmp_path, order):
    dtypes = ["float16", "float32", "float64", "int8", "int16", "int32", "int64"]
    tensors = {name: np.arange(-3, 3).reshape(2, 3).astype(name) for name in dtypes}
    tensors["empty"] = np.zeros((0, 3), np.float32)
    halves = np.array([1.5, -2], ml_dtypes.bfloat16)

    def fill(writer):
        writer.add_uint64("big", 2**64 - 1)
        writer.add_int16("small", -2)
        writer.add_float32("half", 0.5)
        writer.add_bool("yes", True)
        writer.add_array("words", ["é", "", "b"])
        writer.add_array("nested", [[1, 2], [3]])

    given = tensors | {"bfloat16": (halves.view(np.uint16), Kind.BF16)}
    with loadstone.open(write(tmp_path / "m", given, fill, endianess=order)) as checkpoint:
        assert (checkpoint.format, list(checkpoint)) == ("gguf", list(given))
        assert repr(checkpoint.metadata) == repr(
            {"general.architecture": "llama", "big": 2**64 - 1, "small": -2, "half": 0.5}
            | {"yes": True, "words": ["é", "", "b"], "nested": [[1, 2], [3]]}
        )
        for name, array in (tensors | {"bfloat16": halves}).items():
            assert_same(checkpoint[name].read(), array)


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "Q4_K", "Q6_K"])
def test_big_endian_blocks_as_the_converter_swaps_them(tmp_path, name):
    data, kind = blocks(name, (2, 512))
    swapped = type("Tensor", (), {"data": data.reshape(-1).copy()})
    for at in range(0, data.size, gguf.GGML_QUANT_SIZES[kind][1]):
        byteswap_tensors[kind](swapped, at)
    tensors = {"w": (swapped.data.reshape(data.shape), kind)}
    path = write(tmp_path / "m.gguf", tensors, endianess=gguf.GGUFEndian.BIG)
    assert_same(loadstone.load(path)["w"], dequantize(data, kind))


def test_other_block_types_are_listed_and_say_so(tmp_path):
    others = [k.name for k in Kind if gguf.GGML_QUANT_SIZES[k][0] > 1]
    others = [name for name in others if name not in (*DECODED, "Q8_K")]
    tensors = {name: blocks(name, (2, 256)) for name in others} | {"w": np.ones(2, np.float32)}
    with loadstone.open(write(tmp_path / "m.gguf", tensors)) as checkpoint:
        assert checkpoint["w"].read().tolist() == [1, 1]
        for name in others:
            assert (checkpoint[name].shape, checkpoint[name].encoding) == ((2, 256), name)
            with pytest.raises(loadstone.FormatError, match=f"'{name}'.*dequantize {name}"):
                checkpoint[name].read()


@pytest.mark.parametrize("number", [41, 200])
def test_a_type_of_unknown_size_is_listed_by_number(number):
    checkpoint = loadstone.open(built(records=[(b"w", [128], number, 0)], data=bytes(96)))
    assert checkpoint["w"].encoding == f"ggml-type-{number}"


def test_a_large_vocabulary_takes_few_reads(tmp_path):
    tokens = [f"Ġtoken{n}" for n in range(150_000)]
    value = struct.pack("<IQ", 8, len(tokens)) + b"".join(text(t.encode()) for t in tokens)
    (tmp_path / "m.gguf").write_bytes(built([(b"tokens", 9, value)]))
    with CountingFile(tmp_path / "m.gguf") as file:
        assert loadstone.open(file).metadata["tokens"] == tokens
        assert file.reads <= 5


def test_listing_leaves_the_data(tmp_path):
    path = write(tmp_path / "m.gguf", {"w": blocks("Q8_0", (512, 4096))})
    with CountingFile(path) as file:
        tensor = loadstone.open(file)["w"]
        tensor[7].read()
        assert file.bytes_read < 10_000


def test_text_that_is_not_utf8(tmp_path):
    pairs = [
        (b"tokens", 9, struct.pack("<IQ", 8, 1) + text(b"\xe2\x96")),
        (b"by", 8, text(b"\xe9")),
    ]
    metadata = loadstone.open(built(pairs)).metadata
    assert metadata["tokens"][0].encode(errors="surrogateescape") == b"\xe2\x96"
    loadstone.convert(built(pairs), tmp_path / "m.safetensors")
    assert loadstone.open(tmp_path / "m.safetensors").metadata["by"] == r"\xe9"


def split(folder, count=5, **options):
    tensors = {f"t{n}": np.full(3 + n, n, np.float32) for n in range(count)}
    write(folder / "m.gguf", tensors, split_max_tensors=2, **options)
    return tensors, sorted(folder.iterdir())


@pytest.mark.parametrize(
    "options",
    [{}, {"small_first_shard": True}, {"fill": lambda writer: writer.add_custom_alignment(256)}],
)
def test_any_part_opens_the_whole(tmp_path, options):
    tensors, parts = split(tmp_path, **options)
    for source in (*parts, tmp_path):
        with loadstone.open(source) as checkpoint:
            assert list(checkpoint) == list(tensors)
            assert checkpoint.metadata["general.architecture"] == "llama"
            for name, array in tensors.items():
                assert_same(checkpoint[name].read(), array)


def test_parts_that_do_not_belong(tmp_path):
    _, (first, second, third) = split(tmp_path)
    with pytest.raises(loadstone.FormatError, match=r"part 2 of 3.*-00002-of-00003\.gguf"):
        loadstone.open(second.read_bytes())
    (tmp_path / "other").mkdir()
    third.write_bytes(split(tmp_path / "other", 6)[1][2].read_bytes())
    with pytest.raises(loadstone.DamagedError, match="hold 6 tensors"):
        loadstone.open(first)
    third.write_bytes(second.read_bytes())
    with pytest.raises(loadstone.DamagedError, match="not part 3 of 3"):
        loadstone.open(first)
    third.unlink()
    with pytest.raises(FileNotFoundError, match=third.name):
        loadstone.open(first)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (built(version=1), "version 1"),
        (b"tjgg" + bytes(40), "GGJT"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**40, 0), "list of tensors"),
        (built([(b"k", 9, struct.pack("<IQ", 8, 2**40))]), "an array"),
        (built([(b"k", 8, struct.pack("<Q", 2**64 - 1))]), "impossible"),
        (built([(b"k", 13, b"x")]), "unknown type 13"),
        (built([(b"k", 0, b"x"), (b"k", 0, b"y")]), "'k' twice, with different values"),
        (built([(b"k", 9, struct.pack("<IQ", 9, 1) * 5000)]), "limit depth"),
        (built([(b"general.alignment", 4, bytes(4))]), "power of two"),
        (built([(b"split.count", 8, text(b"2"))]), "no sense"),
        (built(records=[(b"w", [1] * 33, 0, 0)], data=bytes(4)), "limit rank"),
        (built(records=[(b"w", [2**40, 2**40], 0, 0)]), "impossible shape"),
        (built(records=[(b"w", [33], 2, 0)], data=bytes(64)), "whole Q4_0 blocks"),
        (built(records=[(b"w", [], 2, 0)], data=bytes(64)), "whole Q4_0 blocks"),
        (built(records=[(b"w", [1], 0, 4)], data=bytes(64)), "not aligned"),
        (built(records=[(b"w", [256], 16, 0)], data=bytes(64)), "cut short"),
        (built(records=[(b"a", [9], 0, 0), (b"b", [1], 0, 32)], data=bytes(64)), "overlaps"),
        (built(records=[(b"a", [1], 0, 0), (b"a", [1], 0, 32)], data=bytes(64)), "two tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_headers(data, message):
    with pytest.raises(loadstone.LoadstoneError, match=message):
        loadstone.open(data)


@pytest.mark.parametrize("limit", ["names", "header_bytes", "opcodes"])
def test_limits(limit):
    data = built([(b"k", 9, struct.pack("<IQ", 9, 600) + bytes(12 * 600))])
    assert loadstone.open(data).metadata["k"] == [[]] * 600
    with pytest.raises(loadstone.LimitError, match=limit):
        loadstone.open(data, limits=loadstone.Limits(**{limit: 500}))


def test_a_cut_is_refused_and_a_garbled_header_raises_only_our_errors(tmp_path):
    tensors = {"a": np.ones((2, 2), np.float32), "b": blocks("Q4_1", (1, 256))}
    data = write(tmp_path / "m", tensors, lambda w: w.add_array("k", [["a"], ["b"]])).read_bytes()
    for size in range(len(data)):
        with pytest.raises(loadstone.LoadstoneError):
            loadstone.open(data[:size])
    rng = random.Random(0)
    for _ in range(1500):
        garbled = bytearray(data)
        garbled[rng.randrange(4, 230)] = rng.choice([0, 1, 2, 8, 9, 12, 41, 255])
        with contextlib.suppress(loadstone.LoadstoneError):
            loadstone.load(garbled)
