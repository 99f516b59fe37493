"""ONNX initializers, written and read back by the onnx package."""

import pickle
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import CountingFile, assert_same
from tensorflow_tables import field, varint

import loadstone
from loadstone import DamagedError, FormatError, LimitError, Limits, LoadstoneError

CODES = {n: c for n, c in TensorProto.DataType.items() if n not in ("UNDEFINED", "STRING")}
WEIGHT = np.arange(600, dtype=np.float32).reshape(20, 30)


def random_array(code, shape):
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(code))
    narrow = {"bool": 1, "int2": 2, "int4": 4, "float4": 4, "float6": 6}
    bits = narrow.get(dtype.name.removeprefix("u").partition("_")[0], 8)
    size = int(np.prod(shape, dtype=int)) * dtype.itemsize
    raw = np.random.default_rng(code).integers(0, 1 << bits, size, np.uint8)
    return raw.view(dtype).reshape(shape)


def graph(tensors=(), nodes=(), **options):
    return helper.make_graph(nodes, "g", [], [], tensors, **options)


def model(*arguments, **options):
    return helper.make_model(graph(*arguments, **options))


def by_hand(*fields):
    """A model of one initializer, called w."""
    return field(1, 8) + field(7, field(5, b"".join(fields) + field(8, b"w")))


def assert_matches(source, theirs):
    with loadstone.open(source) as opened:
        checkpoint = pickle.loads(pickle.dumps(opened))
    with checkpoint:
        assert checkpoint.format == "onnx"
        assert list(checkpoint) == [tensor.name for tensor in theirs.graph.initializer]
        for tensor in theirs.graph.initializer:
            array = numpy_helper.to_array(tensor)
            assert_same(checkpoint[tensor.name].read(), array)
            if array.ndim:
                assert_same(checkpoint[tensor.name][::-2, ...].T.read(), array[::-2].T)
                assert_same(checkpoint[tensor.name][..., 1::3].read(), array[..., 1::3])


@pytest.mark.parametrize("layout", ["raw", "typed", "external"])
def test_every_dtype(tmp_path, layout, any_pieces):
    tensors = []
    for name, code in CODES.items():
        for shape in [(), (0, 2), (7, 11), (6,)]:
            array = random_array(code, shape)
            if layout == "typed":
                with np.errstate(invalid="ignore"):
                    values = np.where(array == array, array, np.ones_like(array))
                tensors.append(helper.make_tensor(f"{name}{shape}", code, shape, values.ravel()))
            else:
                tensors.append(numpy_helper.from_array(array, f"{name}{shape}"))
    path = tmp_path / "model"
    onnx.save(model(tensors), path, save_as_external_data=layout == "external", size_threshold=0)
    assert_matches(path, onnx.load(path))


@pytest.mark.parametrize("code", [TensorProto.INT64, TensorProto.INT8, TensorProto.UINT32])
def test_long_runs_of_varints(code):
    array = random_array(code, (300, 1000))
    array >>= np.random.default_rng(0).integers(0, 8 * array.itemsize, array.shape, array.dtype)
    theirs = model([helper.make_tensor("w", code, array.shape, array.ravel())])
    assert_matches(theirs.SerializeToString(), theirs)


@pytest.mark.parametrize(
    "fields",
    [
        [field(1, varint(3)), field(2, 7), field(7, -1), field(7, varint(300) + varint(0))],
        [field(1, 2), field(2, 1), b"\x25\0\0\x80\x3f", field(4, b"\0\0\0\x80")],
    ],
)
def test_repeated_fields_packed_or_not(fields):
    assert_matches(by_hand(*fields), onnx.load_from_string(by_hand(*fields)))


def test_strings_and_metadata():
    theirs = model([helper.make_tensor("labels", TensorProto.STRING, [2, 1], ["cat", "café"])])
    helper.set_model_props(theirs, {"stride": "32"})
    with loadstone.open(theirs.SerializeToString()) as checkpoint:
        assert checkpoint.tree == {"labels": [["cat"], ["café"]]}
        assert (len(checkpoint), checkpoint.metadata) == (0, {"stride": "32"})


def test_subgraphs_follow_the_main_graph():
    def branch(value, nodes=()):
        return graph([numpy_helper.from_array(np.int32(value), "w")], nodes)

    inner = helper.make_node("Custom", [], [], bodies=[branch(3), branch(4)])
    node = helper.make_node("If", ["c"], [], else_branch=branch(1, [inner]), then_branch=branch(2))
    data = helper.make_model(branch(0, [node])).SerializeToString()
    assert loadstone.load(data) == {"w": 0, "w#2": 1, "w#3": 2, "w#4": 3, "w#5": 4}
    with pytest.raises(LimitError, match="depth"):
        loadstone.open(data, limits=Limits(depth=2))


def sparse_model(values, indices, shape):
    parts = numpy_helper.from_array(values, "w"), numpy_helper.from_array(np.array(indices))
    return model(sparse_initializer=[helper.make_sparse_tensor(*parts, shape)]).SerializeToString()


@pytest.mark.parametrize("indices", [[1, 7, 59], [[0, 1], [1, 1], [9, 5]]])
def test_sparse(indices, any_pieces):
    dense = np.zeros((10, 6), np.float32)
    dense.flat[[1, 7, 59]] = values = np.array([1.5, -0.0, np.nan], np.float32)
    with loadstone.open(sparse_model(values, indices, dense.shape)) as checkpoint:
        assert checkpoint["w"].encoding == "sparse-coo"
        assert_same(checkpoint["w"].read(), dense)
        assert_same(checkpoint["w"][1::2, 1:].read(), dense[1::2, 1:])


@pytest.mark.parametrize(
    ("indices", "shape", "error"),
    [([4], [4], DamagedError), ([0, 1], [4], DamagedError), ([0], [1 << 40], LimitError)],
)
def test_bad_sparse(indices, shape, error):
    with pytest.raises(error):
        loadstone.load(sparse_model(np.ones(1, np.float32), indices, shape))


def constant(name, **value):
    return helper.make_node("Constant", [], [name], **value)


def test_constants_are_listed_wherever_they_are():
    tensor = numpy_helper.from_array(WEIGHT)
    branch = helper.make_graph([constant("w", value=numpy_helper.from_array(-WEIGHT))], "", [], [])
    nodes = [
        constant("w", value=tensor),
        constant("floats", value_floats=[0.5, -0.0]),
        constant("int", value_int=-3),
        helper.make_node("If", ["flag"], ["y"], then_branch=branch),
        helper.make_node("Custom", [], ["z"], table=tensor, axes=[0]),
        helper.make_node("LinearRegressor", [], ["r"], domain="ai.onnx.ml", coefficients=[2.0]),
    ]
    proto = model(nodes=nodes)
    proto.functions.append(helper.make_function("", "f", [], ["w"], nodes[:1], []))
    expected = {
        **dict.fromkeys(("w", "z.table", "f.w"), WEIGHT),
        "w#2": -WEIGHT,
        "floats": np.array([0.5, -0.0], np.float32),
        "int": np.array(-3),
        "r.coefficients": np.array([2], np.float32),
    }
    loaded = loadstone.load(proto.SerializeToString())
    assert loaded.keys() == expected.keys()
    for name, array in expected.items():
        assert_same(loaded[name], array)


def write_external(path, *names, **place):
    tensors = [TensorProto(name=n, data_type=1, dims=WEIGHT.shape, data_location=1) for n in names]
    for tensor in tensors:
        for key, value in place.items():
            tensor.external_data.add(key=key, value=value)
    path.write_bytes(model(tensors).SerializeToString())
    return path


def test_external_data_in_a_subfolder_may_be_shared(tmp_path):
    (tmp_path / "sub").mkdir()
    WEIGHT.tofile(tmp_path / "sub" / "w")
    with loadstone.open(write_external(tmp_path / "m", "a", "b", location="./sub/w")) as checkpoint:
        assert checkpoint.tied == [["a", "b"]]
        assert_same(checkpoint["b"].read(), WEIGHT)


@pytest.mark.parametrize(
    ("place", "error", "words"),
    [
        ({"location": "../w"}, FormatError, "outside its folder"),
        ({"location": "sub\\..\\..\\w"}, FormatError, "outside its folder"),
        ({"location": "{folder}/w"}, FormatError, "outside its folder"),
        ({"location": "gone"}, FileNotFoundError, "'gone'"),
        ({"location": "w", "offset": "4"}, DamagedError, "cut short"),
        ({"location": "w", "offset": "-4"}, DamagedError, "makes no sense"),
        ({"location": "w", "length": "8"}, DamagedError, "does not fit"),
        ({}, DamagedError, "makes no sense"),
    ],
)
def test_bad_external_data(tmp_path, place, error, words):
    (tmp_path / "model").mkdir()
    WEIGHT.tofile(tmp_path / "w")
    WEIGHT.tofile(tmp_path / "model" / "w")
    place = {key: value.format(folder=tmp_path) for key, value in place.items()}
    with pytest.raises(error, match=words):
        loadstone.open(write_external(tmp_path / "model" / "m.onnx", "w", **place))


def test_a_model_and_its_data_are_one_candidate(tmp_path):
    WEIGHT.tofile(tmp_path / "weights.bin")
    write_external(tmp_path / "m.onnx", "w", location="weights.bin")
    assert_same(loadstone.load(tmp_path)["w"], WEIGHT)
    (tmp_path / "other.bin").touch()
    with pytest.raises(FormatError, match=r"several checkpoints: 'm.onnx', 'other.bin'\."):
        loadstone.open(tmp_path)


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ([field(1, 2), field(2, 1), field(9, bytes(4))], DamagedError, "does not fit"),
        ([field(1, 1 << 40), field(2, 7), field(7, b"\1")], DamagedError, "does not fit"),
        ([field(1, 2), field(2, 7), field(7, b"\x81\1")], DamagedError, "fewer than"),
        ([field(1, 1), field(2, 7), field(7, b"\1\1")], DamagedError, "more than"),
        ([field(1, 1), field(2, 7), field(7, b"\1\x81")], DamagedError, "garbled"),
        ([field(1, -1), field(2, 1)], DamagedError, "impossible shape"),
        ([field(2, b"text")], DamagedError, "garbled"),
        ([field(2, 99)], FormatError, "'w'.*dtype 99"),
        ([field(2, 1), field(3, b"")], FormatError, "segment"),
    ],
)
def test_bad_tensors(fields, error, words):
    with pytest.raises(error, match=words):
        loadstone.load(by_hand(*fields))


def test_damage_gives_only_loadstone_errors():
    tensors = [
        helper.make_tensor(name, code, [3], np.ones(3, helper.tensor_dtype_to_np_dtype(code)))
        for name, code in CODES.items()
    ]
    rng, whole, refused = random.Random(0), model(tensors).SerializeToString(), 0
    for _ in range(300):
        data = bytearray(whole)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            loadstone.load(data)
        except LoadstoneError:
            refused += 1
    assert 0 < refused < 300
    with pytest.raises(DamagedError, match="cut short"):
        loadstone.open(whole[:100])


def test_listing_reads_under_one_percent(tmp_path):
    array = np.zeros((256, 256), np.float32)
    tensors = [numpy_helper.from_array(array, f"raw{n}") for n in range(10)]
    tensors += [helper.make_tensor("typed", TensorProto.INT8, [1 << 18], [0] * (1 << 18))]
    onnx.save(model(tensors), tmp_path / "m.onnx")
    with CountingFile(tmp_path / "m.onnx") as file, loadstone.open(file) as checkpoint:
        assert len(checkpoint) == 11
        assert file.bytes_read < (tmp_path / "m.onnx").stat().st_size / 100
