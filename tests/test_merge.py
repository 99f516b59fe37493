"""Merges, held to mergekit's answers."""

import copy
import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
import yaml
from merge_models import MERGES, WORDS, weights, write_model, write_models
from support import assert_same, run_cli
from test_cluster import cluster

import loadstone

__all__ = ["cluster"]
DATA = Path(__file__).parent / "data"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    write_models(tmp_path)
    monkeypatch.chdir(tmp_path)


def merged(config, **options):
    with loadstone.merge(config, **options) as checkpoint:
        return loadstone.load(checkpoint)


def of(method, *models, base=None, **parameters):
    entries = [{"model": model} for model in models]
    return {"merge_method": method, "models": entries, "base_model": base, "parameters": parameters}


@pytest.mark.parametrize("name", MERGES)
def test_a_merge_gives_mergekits_answer(name):
    Path("merge.yml").write_text(yaml.dump(MERGES[name]))
    assert run_cli("merge", "merge.yml", "out").exit_code == 0
    ours = safetensors.torch.load_file("out/model.safetensors")
    theirs = safetensors.torch.load_file(DATA / "merges" / f"{name}.safetensors")
    torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=2e-6)
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        "out", output_loading_info=True
    )
    assert not any(found.values())
    assert model.dtype == ours["lm_head.weight"].dtype
    assert model(torch.tensor([[1, 4, 5]])).logits.isfinite().all()
    assert len(transformers.AutoTokenizer.from_pretrained("out")) == model.config.vocab_size


@pytest.mark.parametrize("name", ["slerp", "nuslerp-rows", "ties-rescaled", "model-stock-rows"])
def test_pieces_and_slices_do_not_change_a_merge(name, request):
    whole = merged(MERGES[name])
    request.getfixturevalue("tiny_pieces")
    with loadstone.merge(MERGES[name]) as checkpoint:
        for key in ("lm_head.weight", "model.layers.2.mlp.up_proj.weight"):
            np.testing.assert_allclose(checkpoint[key].read(), whole[key], rtol=1e-6)
            np.testing.assert_allclose(
                checkpoint[key][::-3, 1::2], whole[key][::-3, 1::2], rtol=1e-6
            )


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_ties_keeps_exactly_the_largest_and_the_first_of_equals(any_pieces, dtype):
    rng = np.random.default_rng(0)
    for _ in range(12):
        shape, density = tuple(rng.integers(1, 20, 2)), rng.random()
        base = rng.integers(-3, 3, shape).astype(dtype)
        change = rng.integers(-4, 5, shape) + rng.choice([0, 2**-20]) * rng.integers(0, 3, shape)
        tuned = np.asfortranarray((base + change).astype(dtype))
        sizes = np.abs(tuned.astype("f4") - base.astype("f4")).ravel()
        kept = np.argsort(-sizes, kind="stable")[: max(1, int(density * sizes.size))]
        expected = base.copy()
        expected.flat[kept] = tuned.flat[kept]
        config = of("ties", {"w": tuned}, base={"w": base}, weight=1, density=density)
        np.testing.assert_array_equal(merged(config)["w"], expected)


@pytest.mark.parametrize("method", ["dare_ties", "dare_linear"])
def test_dare_drops_at_random_by_its_seed(method, request):
    base, tuned = {"w": np.zeros((300, 200), "f4")}, {"w": np.ones((300, 200), "f4")}
    base["v"], tuned["v"] = base["w"].copy(), tuned["w"].copy()
    base["tied"], tuned["tied"] = base["w"], tuned["w"]
    config = of(method, tuned, base=base, weight=1, density=0.3)
    first, other = merged(config), merged(config, seed=1)
    kept = first["w"] != 0
    assert abs(kept.mean() - 0.3) < 0.01 and abs(first["w"].mean() - 1) < 1e-4
    for unrelated in (other["w"], first["v"], np.roll(first["w"], 1), np.roll(first["w"], 1, 0)):
        assert abs((kept & (unrelated != 0)).mean() - 0.09) < 0.01
    assert first["tied"] is first["w"]
    assert_same(merged({**config, "seed": 1})["w"], other["w"])
    assert_same(loadstone.merge(config)["w"][5::7, ::-3].read(), first["w"][5::7, ::-3])
    two = merged(of(method, tuned, dict(tuned), base=base, weight=1, density=0.5, rescale=False))
    assert abs((two["w"] == 1).mean() - 0.5) < 0.01


def test_tied_models_stay_tied_unless_their_ends_are_merged_apart():
    write_model(Path("tied2"), 6, tied=True)
    report = loadstone.convert(loadstone.merge(of("linear", "tied", "tied2", weight=1)), "out")
    assert "lm_head.weight" not in report.written
    assert transformers.AutoConfig.from_pretrained("out").tie_word_embeddings
    loadstone.convert(loadstone.merge(of("linear", "tied", "a", weight=1)), "apart")
    assert not transformers.AutoConfig.from_pretrained("apart").tie_word_embeddings


def test_repeated_layers_are_copies_with_their_own_settings():
    kinds = ["sliding_attention", "full_attention"]
    write_model(Path("mixed"), 7, sliding_window_pattern=2, mlp_only_layers=[3])
    ranges = [[0, 2], [1, 4]]
    slices = [{"sources": [{"model": "mixed", "layer_range": span}]} for span in ranges]
    with loadstone.merge({"merge_method": "passthrough", "slices": slices}) as checkpoint:
        assert not checkpoint.tied
        config = checkpoint.config
    assert (config["num_hidden_layers"], config["mlp_only_layers"]) == (5, [4])
    assert config["layer_types"] == [kinds[n] for n in (0, 1, 1, 0, 1)]


def test_the_tokenizer_comes_with_its_special_ids():
    loadstone.convert(loadstone.merge(MERGES["tokenizer-of-one"]), "out")
    assert Path("out/tokenizer.json").read_bytes() == Path("wordy/tokenizer.json").read_bytes()
    assert json.loads(Path("out/config.json").read_text())["eos_token_id"] == 3


def test_a_model_with_an_adapter():
    import peft

    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("a"), settings)
    tuned.save_pretrained("lora")
    name = "model.layers.1.self_attn.q_proj.weight"
    expected = (tuned.merge_and_unload().state_dict()[name].numpy() + weights(2)[name]) / 2
    for model in ("a+lora", {"model": {"path": "a"}, "lora": {"path": "lora"}}):
        np.testing.assert_allclose(
            merged(of("linear", model, "b", weight=1))[name], expected, atol=1e-6
        )
    with pytest.raises(loadstone.MismatchError, match=r"base\+adapter"):
        loadstone.merge(of("linear", "lora", "lora", weight=1))


def test_ranks_and_quantised_models_are_inputs():
    for source in (DATA / "ranks" / "zero3" / "input", DATA / "quantized" / "bnb-nf4" / "input"):
        plain = dict(loadstone.open(source, dequantize=True))
        floats = {name: t for name, t in plain.items() if t.dtype.kind not in "biu"}
        other = plain | {name: (t * 3).astype("float32").read() for name, t in floats.items()}
        result = loadstone.merge(of("linear", source, other, weight=1))
        assert "quantization_config" not in (result.config or {})
        for name, tensor in floats.items():
            expected = tensor.astype("float32").read() * 2
            np.testing.assert_allclose(result[name].read(), expected, rtol=1e-2, atol=1e-6)


def test_the_steps_of_a_run_are_averaged():
    checkpointer = loadstone.Checkpointer("run")
    for step in (1, 2, 3):
        model = {
            "w": np.full(2, step / 3),
            "num_batches_tracked": np.array(step),
            "ids": np.arange(2),
        }
        checkpointer.save(step, {"model": model, "step": step, "random": np.full(2, step, "u1")})
    checkpointer.wait()
    steps = sorted(Path("run").iterdir())
    assert (
        run_cli("merge", *steps, "mean.pt", "--select", "model", "--weights", "1,1,4").exit_code
        == 0
    )
    mean = torch.load("mean.pt")
    assert mean["w"].tolist() == pytest.approx([5 / 6] * 2, abs=1e-15)
    assert (mean["num_batches_tracked"], mean["ids"].tolist()) == (1, [0, 1])
    result = run_cli("merge", *steps, "all.pt")
    assert "'random' differs between the models" in result.stderr and not Path("all.pt").exists()


def test_names_that_differ_only_by_a_wrapper_or_a_computed_buffer():
    bare = {name.removeprefix("model."): value for name, value in weights(2).items()}
    bare["layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(2, "f4")
    ours, expected = (
        merged(of("linear", bare, "a", weight=1)),
        merged(of("linear", "b", "a", weight=1)),
    )
    assert ours.keys() == expected.keys()
    assert_same(ours["model.norm.weight"], expected["model.norm.weight"])


def test_a_cast_rounds_the_merge_once():
    for name in ("linear", "slerp", "ties"):
        with loadstone.merge({**MERGES[name], "out_dtype": "bfloat16"}) as checkpoint:
            wide = loadstone.load(checkpoint, dtype="float32")["lm_head.weight"]
        assert_same(wide, merged(MERGES[name])["lm_head.weight"])


def test_models_that_do_not_fit_are_refused():
    write_model(Path("shuffled"), 1, [*WORDS[:3], *reversed(WORDS[3:])])
    write_model(Path("spare"), 1, [*WORDS[:-1], "<|reserved_special_token_0|>"])
    assert merged(of("linear", "a", "spare", weight=1))
    short = {name: value for name, value in weights(2).items() if "layers.3" not in name}
    narrow = weights(2) | {"model.norm.weight": np.ones(4, "f4")}
    for other, message in [
        ("wordy", r"\(16, 8\) in a, but \(17, 8\) in wordy\. Set tokenizer_source"),
        ("shuffled", "token 3 is 'm' here, but 'a' in a"),
        (short, r"models\[1\]\.model has no 'model\.layers\.3\..* 5 other tensors"),
        (narrow, r"'model\.norm\.weight' has shape \(8,\) in a, but \(4,\)"),
    ]:
        with pytest.raises(loadstone.MismatchError, match=message):
            loadstone.merge(of("linear", "a", other, weight=1))
    config = copy.deepcopy(MERGES["passthrough"])
    config["slices"][0]["sources"][0]["layer_range"] = [0, 5]
    with pytest.raises(loadstone.MismatchError, match="4 layers, so no layer 4"):
        loadstone.merge(config)


TIES = """merge_method: ties
base_model: base
models:
  - model: a
    parameters: {weight: 0.5, density: 0.5}
"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TIES.replace("ties", "dare-ties"), "no method 'dare-ties'. Did you mean 'dare_ties'"),
        (TIES.replace("ties", "della"), "no method 'della'"),
        (TIES + "chat_template: auto", "'chat_template'"),
        (TIES + "d_type: float16", "Did you mean 'dtype'"),
        (TIES + "dtype: int8", "dtype: int8 would destroy"),
        (TIES + "tokenizer_source: union", "'union'"),
        (TIES + "tokenizer: {source: a, tokens: {}}", "'tokens'"),
        (TIES + "parameters: {t: 0.5}", "ties does not use 't'"),
        (TIES + "parameters: {normalize: maybe}", "neither true nor false"),
        (TIES + "base_model: b", "line 6 repeats the key 'base_model'"),
        (TIES + "\tdtype: float16", "line 6 is not valid YAML"),
        (TIES + "slices: []", "either 'models' or 'slices'"),
        (TIES.replace("density", "densty"), r"models\[0\]\.parameters: .*mean 'density'"),
        (TIES.replace("density: 0.5", "density: 50"), "not between 0 and 1"),
        (TIES.replace("density", "lambda"), "'lambda' is of the whole merge"),
        (TIES.replace("weight: 0.5", "weight: '0,5'"), "'0,5' is not a number"),
        (TIES.replace("weight: 0.5", "weight: [{filter: mlp, value: 1}]"), "no 'weight' is given"),
        (TIES.replace("base_model: base", ""), "ties needs a 'base_model'"),
        ("merge_method: model_stock\nbase_model: a\nmodels: [b]", "at least 2 models besides"),
        ("merge_method: linear\nmodels: [a, b]\nparameters: {weight: 0}", "add up to 0"),
        ("!!python/object/apply:os.getcwd []", "not valid YAML"),
        ("", "expected 'key: value' lines"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(text, message):
    Path("merge.yml").write_text(text)
    with pytest.raises(loadstone.LoadstoneError, match=f"^merge.yml: .*{message}"):
        loadstone.merge("merge.yml")


def test_a_file_as_people_type_it(tmp_path, monkeypatch):
    expected = merged(yaml.safe_load(TIES))
    typed = TIES.replace("ties", "TIES").replace("0.5,", "5e-1,").replace(": a", ': "./a/"')
    Path("merge.yml").write_bytes(f"---\n{typed}dtype:\n".replace("\n", "\r\n").encode("utf-16"))
    monkeypatch.chdir("b")
    assert_same(merged(tmp_path / "merge.yml")["lm_head.weight"], expected["lm_head.weight"])
    with pytest.warns(UserWarning, match="do nothing: 'atention'"):
        merged(
            of("linear", tmp_path / "a", weight=[{"filter": "atention", "value": 2}, {"value": 1}])
        )


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("a b --weights 1,3", "linear"),
        ("a b --method nuslerp --weights 1,3 --base base", "nuslerp-base"),
        ("a b c --method model_stock --base base", "model-stock"),
    ],
)
def test_the_command_needs_no_file(flags, name):
    assert run_cli("merge", *flags.split(), "out.safetensors").exit_code == 0
    assert loadstone.diff(
        "out.safetensors", DATA / "merges" / f"{name}.safetensors", atol=2e-6
    ).equal


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("a b --weights 1", "2 models, but --weights gives 1"),
        ("a b --method ties", "Pass --base"),
        ("a/model.safetensors", "two models or more"),
        ("a", "two models or more"),
    ],
)
def test_the_command_says_what_is_missing(flags, message):
    result = run_cli("merge", *flags.split(), "out")
    assert result.exit_code == 2 and message in result.stderr


def test_a_merge_on_a_cluster(cluster):
    import distributed

    for name in ("ties-rescaled", "model-stock-rows", "passthrough", "tokenizer-of-one"):
        checkpoint = loadstone.merge(MERGES[name])
        assert_same(
            pickle.loads(pickle.dumps(checkpoint["lm_head.weight"])), checkpoint["lm_head.weight"]
        )
        with distributed.Client(cluster) as client:
            loadstone.convert(checkpoint, name, executor=client.get_executor(), max_shard_size=4000)
        assert loadstone.diff(name, checkpoint).equal
