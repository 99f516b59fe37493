"""Dequantising, against the answers of the libraries that wrote the files."""

import json
import pickle
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import CountingFile, assert_same, run_cli

import loadstone

DATA = Path(__file__).parent / "data" / "quantized"
CASES = sorted(path.parent.name for path in DATA.glob("*/expected.safetensors"))
LAYER = "model.layers.0.self_attn.k_proj"
FP8 = ml_dtypes.float8_e4m3fn


def expected(case):
    return loadstone.load(DATA / case / "expected.safetensors")


def edited(tmp_path, case, *, tensors=None, settings=None, config=None):
    """A copy of a case. `tensors` changes the arrays; the others are laid over the config."""
    folder = Path(shutil.copytree(DATA / case / "input", tmp_path / "edited"))
    if tensors:
        state = loadstone.load(folder)
        tensors(state)
        loadstone.save(state, folder / "model.safetensors")
    values = json.loads((folder / "config.json").read_text()) | (config or {})
    for key in {"quantization", "quantization_config"} & values.keys():
        values[key] |= settings or {}
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def written(tmp_path, tensors, config):
    loadstone.save(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def assert_equal_values(ours, theirs):
    """FP4's table and its kernel disagree on the sign of zero, so bits are not compared."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert np.array_equal(ours.astype(np.float32), theirs.astype(np.float32))


@pytest.mark.parametrize("case", CASES)
def test_weights_and_their_slices_are_the_writers(case):
    want = expected(case)
    with loadstone.open(DATA / case / "input", dequantize=True) as model:
        assert model.keys() == want.keys()
        for name, values in want.items():
            tensor = model[name]
            assert_equal_values(tensor.read(), values)
            assert_equal_values(tensor.T.read(), values.T)
            for index in -1, np.s_[::-2], np.s_[..., 1::3], np.s_[..., 17:43], np.s_[1:, ..., -1]:
                if values.ndim > 1:
                    assert_equal_values(tensor[index].read(), values[index])


@pytest.mark.parametrize("case", ["made-bnb", "made-compressed-tensors", "gptq-int4", "awq-gemm"])
def test_small_pieces_give_the_same(case, tiny_pieces):
    for name, values in loadstone.load(DATA / case / "input", dequantize=True).items():
        assert_equal_values(values, expected(case)[name])


@pytest.mark.parametrize("case", ["bnb-nf4", "mlx-oddbits", "ct-nvfp4"])
def test_a_converted_folder_no_longer_says_that_it_is_quantised(case, tmp_path):
    loadstone.convert(DATA / case / "input", tmp_path / "plain/", dequantize=True, dtype="float32")
    assert "quantiz" not in (tmp_path / "plain/config.json").read_text()
    for name, values in loadstone.load(tmp_path / "plain").items():
        assert_same(values, expected(case)[name].astype(np.float32))


def test_a_tensor_goes_to_another_process():
    with loadstone.open(DATA / "ct-nvfp4/input", dequantize=True) as model:
        tensor = pickle.loads(pickle.dumps(model[f"{LAYER}.weight"]))
        assert_same(tensor.read(), expected("ct-nvfp4")[f"{LAYER}.weight"])


def test_a_row_reads_little(tmp_path):
    weight, scales = np.ones((1024, 1024), FP8), np.full((1024, 1), 3, np.float32)
    loadstone.save({"a.weight": weight, "a.weight_scale": scales}, tmp_path / "a.safetensors")
    with CountingFile(tmp_path / "a.safetensors") as file:
        assert (loadstone.open(file, dequantize=True)["a.weight"][900].read() == 3).all()
        assert file.bytes_read < weight.nbytes // 4


def test_a_plain_model_is_left_as_it_is():
    state = {"a.weight": np.ones((2, 2), FP8), "norm.scale": np.ones(2), "ids": np.arange(3)}
    for name, values in loadstone.load(state, dequantize=True).items():
        assert_same(values, state[name])


def test_nesting_and_plain_values_are_kept():
    state = {"model": loadstone.load(DATA / "bnb-nf4/input"), "epoch": 3}
    loaded = loadstone.load(state, dequantize=True)
    assert (loaded["epoch"], loaded["model"].keys()) == (3, expected("bnb-nf4").keys())


@pytest.mark.parametrize(
    ("case", "file", "values"),
    [
        ("gptq-bits", "quantize_config.json", {"bits": 8, "group_size": -1}),
        ("awq-gemm", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_a_side_file_is_read_and_not_passed_on(case, file, values, tmp_path):
    folder = edited(tmp_path, case)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / file).write_text(json.dumps(values))
    loadstone.convert(folder, tmp_path / "plain/", dequantize=True)
    assert not (tmp_path / "plain" / file).exists()
    name = f"{LAYER}.weight"
    assert_equal_values(loadstone.load(tmp_path / "plain")[name], expected(case)[name])


def test_settings_inside_text_config(tmp_path):
    folder = edited(tmp_path, "fp8-block")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"text_config": config}))
    with loadstone.open(folder, dequantize=True) as model:
        assert "quantization_config" not in model.config["text_config"]
        assert_same(model[f"{LAYER}.weight"].read(), expected("fp8-block")[f"{LAYER}.weight"])


def test_a_linear_layer_of_gpt2_is_turned_back(tmp_path):
    def rename(state):
        for name in list(state):
            state[name.replace("k_proj", "c_attn")] = state.pop(name)

    folder = edited(tmp_path, "bnb-nf4", tensors=rename, config={"model_type": "gpt2"})
    weight = loadstone.load(folder, dequantize=True)["model.layers.0.self_attn.c_attn.weight"]
    assert_same(weight, expected("bnb-nf4")[f"{LAYER}.weight"].T)


def pack(codes, bits):
    """Rows as little-endian streams of bits, by way of Python's integers."""
    streams = [sum(int(code) << bits * place for place, code in enumerate(row)) for row in codes]
    size = codes.shape[1] * bits // 8
    return np.array([np.frombuffer(n.to_bytes(size, "little"), "<i4") for n in streams])


@pytest.mark.parametrize(
    ("bits", "version", "tool"),
    [(2, "gptq", ""), (3, "gptq", ""), (3, "gptq_v2", ""), (4, "gptq", "gptqmodel:4.0")],
)
def test_gptq_widths_and_versions(bits, version, tool, tmp_path):
    rng = np.random.default_rng(bits)
    codes, zeros = rng.integers(1 << bits, size=(32, 96)), rng.integers(1 << bits, size=(2, 32))
    scales, groups = rng.random((2, 32)).astype(np.float16), rng.permutation(96) // 64
    tensors = {
        "a.qweight": pack(codes, bits).T,
        "a.qzeros": pack((zeros - (version == "gptq")) % (1 << bits), bits),
        "a.scales": scales,
        "a.g_idx": groups.astype(np.int32),
    }
    if tool:
        tensors["a.qzeros"] = pack(zeros, bits) - 0x11111111
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 64, "format": version}
    settings["meta"] = {"quantizer": [tool]}
    folder = written(tmp_path, tensors, {"quantization_config": settings})
    want = (codes - zeros[groups].T).astype(np.float16) * scales[groups].T
    assert_equal_values(loadstone.load(folder, dequantize=True)["a.weight"], want)


def test_fp8_with_exponent_scales_fp4_experts_and_activation_scales(tmp_path):
    tensors = {
        "a.weight": np.ones((3, 3), FP8),
        "a.weight_scale_inv": np.array([[127, 128], [126, 130]], np.uint8),
        "a.input_scale": np.ones(1, np.float32),
        "b.weight": np.full((1, 16), 0x71, np.int8),
        "b.scale": np.full((1, 1), 4, ml_dtypes.float8_e8m0fnu),
    }
    settings = {"quant_method": "fp8", "weight_block_size": [2, 2]}
    folder = written(tmp_path, tensors, {"dtype": "float16", "quantization_config": settings})
    loaded = loadstone.load(folder, dequantize=True)
    assert list(loaded) == ["a.weight", "b.weight"]
    assert_same(loaded["a.weight"], np.array([[1, 1, 2], [1, 1, 2], [0.5, 0.5, 8]], np.float16))
    assert_same(loaded["b.weight"], np.array([[2, 24] * 16], np.float16))


def test_modelopt_multiplies_by_its_overall_scale(tmp_path):
    tensors = {
        "a.weight": np.full((1, 8), 0xA2, np.uint8),
        "a.weight_scale": np.full((1, 1), 3, FP8),
        "a.weight_scale_2": np.array(0.5, np.float32),
    }
    folder = written(tmp_path, tensors, {"dtype": "float32"})
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert loadstone.load(folder, dequantize=True)["a.weight"].tolist() == [[1.5, -1.5] * 8]


def members_of(case):
    with loadstone.open(DATA / case / "input") as model:
        return [name for name in model if "norm" not in name and not name.endswith("bias")]


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("made")])
def test_a_missing_or_misshapen_member_is_refused_by_name(case, tmp_path):
    optional = ("weight_format", "g_idx") if case in ("bnb-int8", "gptq-bits") else ()
    for number, member in enumerate(members_of(case)):
        if member.endswith(optional):
            continue
        edits = {
            "missing": lambda state, name=member: state.pop(name),
            "longer": lambda state, name=member: state.update(
                {name: np.concatenate([state[name]] * 3)}
            ),
        }
        for kind, edit in edits.items():
            folder = edited(tmp_path / f"{kind}{number}", case, tensors=edit)
            with pytest.raises(loadstone.LoadstoneError, match=r"_proj|embed_tokens"):
                loadstone.open(folder, dequantize=True)


@pytest.mark.parametrize(
    ("case", "settings", "named"),
    [
        ("awq-gemm", {"version": "gemv"}, "gemv"),
        ("awq-gemm", {"quant_method": "hqq"}, "hqq"),
        ("awq-gemm", {"quant_method": "bitsandbytes"}, "laid out as gptq"),
        ("gptq-int4", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq-int4", {"checkpoint_format": "gptq_v2"}, "those of gptq,"),
        ("gptq-int4", {"bits": 5}, "bits is '5'"),
        ("gptq-int4", {"group_size": 16}, "scales"),
        ("mlx-affine", {"mode": "mxfp4"}, "mxfp4"),
        ("mlx-affine", {"bits": "4"}, "bits"),
        ("ct-int4", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("ct-int4", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparsity_config"),
        ("ct-int4", {"format": "marlin-24"}, "marlin-24"),
        ("ct-int4", {"config_groups": [1]}, "config_groups"),
        ("fp8-block", {"weight_block_size": [128, 128]}, "weight_scale_inv"),
        ("fp8-block", {"weight_block_size": None}, "weight_block_size"),
    ],
)
def test_a_variant_that_is_not_known_is_refused_by_name(case, settings, named, tmp_path):
    with pytest.raises(loadstone.LoadstoneError, match=named):
        loadstone.convert(
            edited(tmp_path, case, settings=settings), tmp_path / "out/", dequantize=True
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("case", ["fp8-block", "gptq-int4", "mlx-affine", "ct-int4", "made-bnb"])
def test_without_a_config_nothing_is_guessed(case):
    state = loadstone.load(DATA / case / "input")
    if case == "made-bnb":
        assert loadstone.load(state, dequantize=True).keys() == expected(case).keys()
    else:
        with pytest.raises(loadstone.FormatError, match=r"config\.json"):
            loadstone.load(state, dequantize=True)


@pytest.mark.parametrize("case", ["ct-fp8", "fp8-block", "gptq-bits", "mlx-affine"])
def test_a_member_alone_in_a_shard_is_refused(case, tmp_path):
    shard, stored = (
        tmp_path / "model-00001-of-00002.safetensors",
        loadstone.load(DATA / case / "input"),
    )
    for name in members_of(case):
        loadstone.save({name: stored[name]}, shard)
        with pytest.raises(loadstone.LoadstoneError, match="k_proj"):
            loadstone.open(shard, dequantize=True)


def test_another_tools_group_is_refused():
    state = {"a.weight._data": np.ones((2, 2), np.int8), "a.weight._scale": np.ones((2, 1))}
    with pytest.raises(loadstone.FormatError, match="quanto"):
        loadstone.open(state, dequantize=True)


def test_a_group_index_out_of_range_is_damage(tmp_path):
    def spoil(state):
        state["model.layers.0.mlp.down_proj.g_idx"][5] = 3

    with pytest.raises(loadstone.DamagedError, match=r"down_proj.*g_idx"):
        loadstone.load(edited(tmp_path, "gptq-int4", tensors=spoil), dequantize=True)


def test_a_target_that_would_backtrack_for_ever_does_not(tmp_path):
    case = "made-compressed-tensors"
    groups = loadstone.open(DATA / case / "input").config["quantization_config"]["config_groups"]
    groups["five"]["targets"].append("re:" + "(.*)*" * 30 + "!")
    folder = edited(tmp_path, case, settings={"config_groups": groups})
    assert loadstone.load(folder, dequantize=True).keys() == expected(case).keys()


def test_ls_names_the_scheme_and_counts_parameters():
    folder, count = DATA / "bnb-nf4/input", 32 * 64 + 64
    text = run_cli("ls", folder).stdout
    assert "bitsandbytes-nf4 [32, 64]" in text
    assert f"{count:,} parameters" in text
    for flags in [], ["--dequantize"]:
        listing = json.loads(run_cli("ls", folder, "--json", *flags).stdout)
        assert listing["quantization"]["parameters"] == count
        assert listing["quantization"]["weights"][f"{LAYER}.weight"]["shape"] == [32, 64]
        assert listing["tensors"][f"{LAYER}.weight"]["shape"] == ([32, 64] if flags else [1024, 1])


def test_ls_lists_what_it_cannot_dequantise(tmp_path):
    result = run_cli("ls", edited(tmp_path, "awq-gemm", settings={"version": "gemv"}))
    assert result.exit_code == 0
    assert "qweight" in result.stdout
    assert "gemv" in result.stdout
