"""A folder of ranks opens as one whole model."""

import json
import pickle
import shutil

import pytest
import torch
from ranks_support import (
    CASES,
    MEGATRON_ARGS,
    READABLE,
    assert_model,
    copy_case,
    expected,
    megatron_state,
    meta_state,
    save,
    write_megatron,
    write_meta,
    write_zero3,
)
from remote_support import server  # noqa: F401
from support import assert_same

import loadstone
from loadstone import DamagedError, FormatError

PARAMS = {"dim": 16, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 12}
each_case = pytest.mark.parametrize("case", READABLE)


@each_case
def test_a_case_gives_what_its_writer_read(case, any_pieces):
    state = expected(case)
    assert_model(CASES / case / "input", state)
    with loadstone.open(CASES / case / "input") as checkpoint:
        loadstone.verify(checkpoint)
        for name, values in state.items():
            for index in (-1, (..., slice(1, None, 3))) if values.ndim else ():
                assert_same(checkpoint[name][index].read(), values[index])


@each_case
def test_a_case_converts_and_goes_to_another_process(case, tmp_path):
    state = expected(case)
    loadstone.convert(CASES / case / "input", tmp_path / "whole.safetensors")
    assert_model(tmp_path / "whole.safetensors", state)
    with loadstone.open(CASES / case / "input") as checkpoint:
        for name, tensor in pickle.loads(pickle.dumps(dict(checkpoint))).items():
            assert_same(tensor.read(), state[name])


@each_case
def test_a_case_opens_in_an_object_store(case):
    assert_model(f"local://{CASES / case / 'input'}", expected(case))


@pytest.mark.parametrize("case", ["meta-llama3", "orbax-zarr3", "zero3", "megatron-dist"])
def test_a_case_opens_on_a_server_that_lists_nothing(case, server):  # noqa: F811
    copy_case(case, server.root)
    assert_model(f"{server.url}/{case}/", expected(case))


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("zero1", "*rank_1_*"),
        ("zero2", "*rank_0_mp*"),
        ("zero2", "*model_states.pt"),
        ("zero3", "*rank_1_*optim*"),
        ("zero3", "*rank_1_*model*"),
        ("zero3", "*optim*"),
        ("fsdp1-sharded", "*rank_1.pt"),
        ("fsdp2-mesh", "*rank_3.pt"),
        ("fsdp1-dcp", "__1_0.distcp"),
        ("meta-llama3", "*.01.pth"),
        ("meta-llama3", "*.00.pth"),
        ("meta-llama3", "params.json"),
        ("megatron-mprank", "mp_rank_01"),
        ("megatron-mprank", "mp_rank_00"),
        ("megatron-dist", "__1_1.distcp"),
        ("megatron-dist", ".metadata"),
        ("orbax-deep-tree", "ocdbt.process_1"),
        ("orbax-zarr3", "manifest.ocdbt"),
        ("orbax-plain", "1.1"),
        ("orbax-plain", ".zarray"),
        ("orbax-manager", "default"),
    ],
)
def test_a_missing_part_is_damage(case, pattern, tmp_path):
    folder = copy_case(case, tmp_path)
    for path in list(folder.rglob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(DamagedError, match="missing"):
        loadstone.convert(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("zero2", "*optim_states.pt"),
        ("zero3", "*model_states.pt"),
        ("fsdp1-sharded", "*.pt"),
        ("fsdp2-dtensor", "*.pt"),
        ("fsdp1-local", "*.bin"),
        ("meta-llama3", "*.pth"),
        ("megatron-mprank", "*.pt"),
    ],
)
def test_a_part_opens_but_is_no_model(case, pattern, tmp_path):
    for path in (CASES / case / "input").rglob(pattern):
        assert loadstone.load(path)
        with pytest.raises(loadstone.LoadstoneError, match="checkpoint in"):
            loadstone.convert(path, tmp_path / "out")


@pytest.mark.parametrize("ranks", [1, 3, 130])
def test_zero3_over_any_number_of_ranks(ranks, tmp_path):
    shapes = [(13, 7), (), (0, 3), (131,), (2, 3, 5)]
    state = {f"p{at}": torch.randn(shape) for at, shape in enumerate(shapes)}
    write_zero3(tmp_path, state, ranks)
    # Each rank has the whole of a limit that all together would pass.
    limits = loadstone.Limits(opcodes=5000)
    assert_model(loadstone.open(tmp_path, limits=limits), state)


def test_zero_keeps_ties():
    for case in ("zero1", "zero2", "zero3"):
        assert loadstone.open(CASES / case / "input").tied == [["embed.weight", "head.weight"]]


def test_a_parameter_that_zero3_did_not_save_does_not_vanish(tmp_path):
    module = {"w": torch.zeros(0), "idle": torch.zeros(0)}
    write_zero3(tmp_path / "in", {"w": torch.ones(4)}, 2, module=module)
    with pytest.raises(FormatError, match=r"'idle'.*saved no values"):
        loadstone.convert(tmp_path / "in", tmp_path / "out")
    loadstone.convert(tmp_path / "in", tmp_path / "out", exclude="idle")
    assert_model(tmp_path / "out", {"w": torch.ones(4)})


def test_zero_files_from_different_saves(tmp_path):
    write_zero3(tmp_path, {"w": torch.ones(12)}, 3)
    write_zero3(tmp_path, {"w": torch.ones(12)}, 2)
    with pytest.raises(DamagedError, match="left from another save"):
        loadstone.open(tmp_path)
    write_zero3(tmp_path / "other", {"w": torch.ones(12)}, 2, param_shapes=[{"w": (5, 2)}])
    with pytest.raises(DamagedError, match="calls for 5 values on each rank"):
        loadstone.open(tmp_path / "other")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("mp_rank_01_model_states.pt", "model-parallel"),
        ("layer_01-model_00-model_states.pt", "pipeline"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "experts"),
    ],
)
def test_zero_variants_are_refused_by_name(name, words, tmp_path):
    folder = copy_case("zero2", tmp_path)
    save({}, folder / "global_step2" / name)
    with pytest.raises(FormatError, match=words):
        loadstone.open(folder)


def test_fsdp_flat_parameters_are_refused():
    with pytest.raises(FormatError, match="FSDP local state dict"):
        loadstone.open(CASES / "fsdp1-local" / "input")


@pytest.mark.parametrize("case", ["fsdp1-sharded", "fsdp2-dtensor"])
def test_fsdp_files_of_any_name(case, tmp_path):
    for rank, path in enumerate(sorted((CASES / case / "input").iterdir())):
        shutil.copy(path, tmp_path / f"rank{rank}.pt")
    assert_model(tmp_path, expected(case))


def test_an_unknown_placement_is_refused_by_name(tmp_path):
    folder = copy_case("fsdp2-mesh", tmp_path)
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes().replace(b"\nReplicate\n", b"\n_Partial_\n"))
    with pytest.raises(FormatError, match="placement '_Partial_'"):
        loadstone.open(folder, verify=False)


def test_verl_keeps_its_config_in_a_subfolder(tmp_path):
    actor = shutil.copytree(CASES / "fsdp2-dtensor" / "input", tmp_path / "global_step_5" / "actor")
    (actor / "huggingface").mkdir()
    (actor / "huggingface" / "config.json").write_text('{"model_type": "tiny"}')
    save({}, actor / "optim_world_size_2_rank_0.pt")
    save({}, actor.parent / "data.pt")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("5")
    assert_model(tmp_path, expected("fsdp2-dtensor"))
    assert loadstone.open(tmp_path).config == {"model_type": "tiny"}


@pytest.mark.parametrize(("ranks", "embedding_axis"), [(1, 0), (2, 1), (4, 0)])
def test_meta_ranks(ranks, embedding_axis, tmp_path):
    state = meta_state(PARAMS)
    write_meta(tmp_path, state, PARAMS, ranks, embedding_axis=embedding_axis)
    assert_model(tmp_path, state)
    assert loadstone.open(tmp_path).config == json.loads((tmp_path / "params.json").read_text())


def test_a_meta_tensor_that_is_not_known_is_refused(tmp_path):
    state = meta_state(PARAMS) | {"layers.0.feed_forward.router_DE": torch.ones(4, 4)}
    write_meta(tmp_path, state, PARAMS, 2)
    with pytest.raises(FormatError, match="router_DE"):
        loadstone.open(tmp_path)


@pytest.mark.parametrize("untied", [True, False])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 2, 1), (1, 4, 1), (2, 2, 2)])
def test_megatron_ranks(sizes, untied, tmp_path):
    args = MEGATRON_ARGS | {"add_bias_linear": True, "qk_layernorm": True}
    args["untie_embeddings_and_output_weights"] = untied
    state = megatron_state(args)
    write_megatron(tmp_path, state, args, *sizes)
    assert_model(tmp_path, state)


def test_megatron_variants_are_refused_by_name(tmp_path):
    state = megatron_state(MEGATRON_ARGS)
    write_megatron(tmp_path, state, MEGATRON_ARGS | {"expert_model_parallel_size": 2}, 2)
    with pytest.raises(FormatError, match="expert parallelism"):
        loadstone.open(tmp_path)
    state["decoder.layers.0.mlp.experts.weight1"] = torch.ones(4, 4)
    write_megatron(tmp_path, state, MEGATRON_ARGS, 2)
    with pytest.raises(FormatError, match=r"experts\.weight1"):
        loadstone.open(tmp_path)


def test_restore_from_ranks():
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(13, 7)})
    loadstone.restore(model, CASES / "zero3" / "input", strict=False)
    assert_same(model["embed"].weight, expected("zero3")["embed.weight"])
