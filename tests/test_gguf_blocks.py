"""Encoding ggml's blocks, copying them, and the shapes of diffusion models."""

from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from support import assert_same

import loadstone
from loadstone._codecs.ggml import BLOCK_TYPES, ENCODABLE
from loadstone._formats.gguf.blocks import encode_blocks, stored_blocks
from loadstone._tensors.tensor import Tensor, node_of

ANSWERS = Path(__file__).parent / "data" / "ggml_blocks" / "answers.npz"


def write(path, data, kind=None, original_shape=None):
    writer = gguf.GGUFWriter(path, "sd1")
    if original_shape is not None:
        writer.add_array("comfy.gguf.orig_shape.w", original_shape)
    writer.add_tensor("w", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_block_types_are_those_of_the_gguf_package():
    ours = {kind.type_id: (kind.values, kind.nbytes) for kind in BLOCK_TYPES.values()}
    theirs = {kind.value: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items() if kind in ours}
    # The package still has the size of Q8_1 from when its two factors were float32.
    assert ours == theirs | {Kind.Q8_1: (32, 36)}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("name", sorted(ENCODABLE))
def test_encoded_blocks_are_those_of_ggml(name, dtype):
    with loadstone.open(ANSWERS) as answers:
        blocks = Tensor(encode_blocks(node_of(answers["weights"].astype(dtype)), name))
        assert_same(blocks.read(), answers[name].read())
        assert_same(blocks[::3, 1:, 5:9].read(), answers[name][::3, 1:, 5:9].read())


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "not finite"), (-np.inf, "not finite"), (1e9, "too large")]
)
def test_values_that_blocks_cannot_hold_are_refused_by_name(tmp_path, value, message):
    weights = np.ones((2, 256), np.float32)
    weights[1, 77] = value
    with loadstone.open(write(tmp_path / "m.gguf", weights)) as checkpoint:
        blocks = Tensor(encode_blocks(node_of(checkpoint["w"]), "Q6_K"))
        with pytest.raises(loadstone.FormatError, match=f"'head'.*{message}"):
            loadstone.save({"head": blocks}, tmp_path / "out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()


def test_only_an_untouched_tensor_has_stored_blocks(tmp_path):
    data = gguf.quantize(np.arange(1024, dtype=np.float32).reshape(32, 32), Kind.Q8_0)
    with loadstone.open(write(tmp_path / "m.gguf", data, Kind.Q8_0)) as checkpoint:
        tensor = checkpoint["w"]
        encoding, blocks = stored_blocks(node_of(tensor))
        assert (encoding, Tensor(blocks).read().tobytes()) == ("Q8_0", data.tobytes())
        for changed in (tensor.T, tensor[::-1], tensor[:4], tensor.astype("float16")):
            assert stored_blocks(node_of(changed)) is None


@pytest.mark.parametrize("kind", [Kind.Q8_0, Kind.F16])
def test_a_diffusion_model_has_its_original_shapes(tmp_path, kind):
    data = gguf.quantize(np.linspace(-1, 1, 9 * 256, dtype=np.float32).reshape(9, 256), kind)
    with loadstone.open(write(tmp_path / "m.gguf", data, kind, [32, 8, 3, 3])) as checkpoint:
        expected = gguf.dequantize(data, kind).reshape(32, 8, 3, 3)
        assert_same(checkpoint["w"].astype("float32").read(), expected)
        assert_same(checkpoint["w"][5:9, :, 1].astype("float32").read(), expected[5:9, :, 1])


@pytest.mark.parametrize("shape", [[3, 3], [-2, -4], [2.0, 4.0], ["8"], [1] * 99 + [8]])
def test_an_original_shape_that_does_not_fit_is_damage(tmp_path, shape):
    path = write(tmp_path / "m.gguf", np.ones(8, np.float32), original_shape=shape)
    with pytest.raises(loadstone.DamagedError, match=r"orig_shape\.w"):
        loadstone.open(path)
