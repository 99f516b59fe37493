"""Finding the recipe of a port."""

import random
import tomllib
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import transformers
from hub_support import snapshot
from support import run_cli

import loadstone

BERT = Path(__file__).parent / "data" / "recipes" / "bert-google-tf1"
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype("f4")


def ported(source, reference, most_rules=None, **expected):
    """Matches, and holds what the recipe's file makes to the reference."""
    report = loadstone.match(source, reference)
    assert (report.unmatched, report.ambiguous) == (expected.get("unmatched", ()), {})
    recipe = loadstone.Recipe(
        [loadstone.Rule(**keys) for keys in tomllib.loads(report.toml())["rule"]]
    )
    assert recipe.rules == report.recipe.rules
    found = loadstone.diff(source, reference, recipe=recipe)
    assert not found.only_a and set(found.only_b) == set(report.missing)
    assert all(entry.equal for entry in found.tensors.values())
    assert len(recipe.rules) <= (most_rules or len(recipe.rules))
    return report


def test_a_tensorflow_bert(tmp_path):
    loadstone.convert(BERT, tmp_path / "reference.safetensors", recipe="bert-google-tf1")
    report = ported(BERT, tmp_path / "reference.safetensors", 30)
    assert "global_step" in report.dropped and "bert/pooler/dense/kernel/adam_m" in report.dropped
    command = (
        "match",
        BERT,
        "--like",
        tmp_path / "reference.safetensors",
        "-o",
        tmp_path / "port.toml",
    )
    assert [run_cli(*command).exit_code for _ in range(2)] == [0, 2]
    assert loadstone.Recipe.load(tmp_path / "port.toml").rules == report.recipe.rules


def test_a_bert_of_tensorflow_2(tmp_path):
    source = BERT.with_name("bert-mlperf-tf2")
    loadstone.convert(source, tmp_path / "reference.safetensors", recipe="bert-mlperf-tf2")
    ported(source, tmp_path / "reference.safetensors", 39)


def test_a_fresh_reference_is_paired_by_shape_and_name(tmp_path):
    fresh = transformers.BertForPreTraining(transformers.BertConfig.from_pretrained(BERT))
    report = loadstone.match(BERT, fresh)
    assert not report.unmatched
    ours, theirs = (
        r(loadstone.open(BERT)) for r in (report.recipe, loadstone.Recipe.load("bert-google-tf1"))
    )
    found = loadstone.diff(ours, theirs)
    assert not found.only_b and all(entry.equal for entry in found.tensors.values())
    assert set(found.only_a) == {"cls.predictions.decoder.weight", "cls.predictions.decoder.bias"}
    square = {name for name, t in ours.items() if t.shape == (12, 12)}
    assert square <= report.ambiguous.keys()
    assert all("may be transposed" in report.ambiguous[name] for name in square)
    loadstone.save(fresh, tmp_path / "fresh.safetensors")
    result = run_cli("match", BERT, "--like", tmp_path / "fresh.safetensors")
    assert result.exit_code == 1 and "# Check bert.pooler.dense.weight" in result.stdout


def test_names_that_say_nothing_are_paired_in_order_and_listed():
    source = {"first": normal(3, 5), "second": normal(3, 5), "odd": normal(7)}
    report = loadstone.match(source, {"a": normal(5, 3), "b": normal(5, 3), "c": normal(9)})
    assert report.sources == {"a": ("first",), "b": ("second",)}
    assert report.ambiguous.keys() == {"a", "b"} and report.unmatched == ("c", "odd")
    with pytest.raises(loadstone.MismatchError, match="none of its tensors fits"):
        loadstone.match(source, {"a": normal(2)})


@pytest.mark.parametrize("width", [8, 320], ids=["read whole", "sampled"])
@pytest.mark.parametrize("backwards", [False, True])
def test_fused_and_moved_tensors(width, backwards):
    source, reference = {}, {}
    for n in range(3):
        q, k, v = normal(width, width), normal(width // 2, width), normal(width // 2, width)
        heads, kernel = normal(width, 2, 4), normal(3, 3, 4, 5)
        by_head, rotary = normal(2, 3, 4, width), normal(16, width)
        source |= {
            f"h.{n}.c_attn.weight": np.concatenate([q, k, v]).T,
            f"h.{n}.c_attn.bias": np.zeros(2 * width, "f4"),
            f"h.{n}.heads": heads,
            f"h.{n}.conv": kernel,
            f"h.{n}.neox": by_head.reshape(24, width),
            f"h.{n}.wq": rotary,
            f"h.{n}.ln_1.weight": np.ones(width, "f4"),
        }
        own = {
            **{f"{name}.weight": w for name, w in zip("qkv", (q, k, v), strict=True)},
            **{
                f"{name}.bias": np.zeros(len(w), "f4")
                for name, w in zip("qkv", (q, k, v), strict=True)
            },
            "merged": heads.reshape(width, 8).T,
            "filter": kernel.transpose(3, 2, 0, 1),
            **{f"part_{name}": by_head[:, i].reshape(8, width) for i, name in enumerate("abc")},
            "halves": rotary.reshape(2, 4, 2, width).swapaxes(1, 2).reshape(16, width),
            "norm1.scale": np.ones(width, "f4"),
        }
        reference |= {f"blocks.{n + 1}.{name}": values for name, values in own.items()}
    ported(*((reference, source) if backwards else (source, reference)), most_rules=7)


@pytest.mark.filterwarnings("ignore:.*too small for float8")
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_casts(dtype):
    source = {f"w{n}": normal(6, 6) / 100 ** (n % 2) for n in range(200)}
    names = random.Random(0).sample(range(200), 200)
    ported(
        source,
        {f"v{new}": w.T.astype(dtype) for new, w in zip(names, source.values(), strict=True)},
    )


def test_the_weights_win_over_their_near_copies_and_ties_stay():
    weights = {f"layers.{n}.w": normal(4, 5) for n in range(3)} | {"embed": normal(9, 4)}
    source = {"ema": {k: w * np.float32(1.0001) for k, w in weights.items()}, "module": weights}
    source["optimizer"] = {"copy": weights["embed"].copy()}
    reference = {**weights, "head": weights["embed"], "decoder": weights["embed"].copy()}
    report = ported(source, reference, 3, unmatched=tuple(f"ema.{name}" for name in weights))
    assert report.dropped == ("optimizer.copy",)


def test_samples_do_not_decide_alone():
    sparse = np.zeros((400, 400), "f4")
    sparse[0, 0], sparse[3, 7], sparse[-1, -1] = 1, 2, 3
    ported({"a": sparse}, {"b": sparse.T})
    source = {"a": normal(400, 400), "c": normal(5)}
    changed = source["a"].copy()
    changed[17, 1] += 1
    assert "only some" in loadstone.match(source, {"b": changed, "d": source["c"]}).ambiguous["b"]


def test_random_renamings_fold_into_rules_that_do_the_same():
    for seed in range(40):
        choose = random.Random(seed).choice
        words = ["a", "b", "{c}", "0", "1", "2", "x_1", "x_2", "07"]
        source, reference = {}, {}
        for _ in range(25):
            name = ".".join(choose(words) for _ in range(choose([1, 2, 3])))
            new = choose([name, f"m.{name}", name.replace("a", "b"), name.replace("1", "3")])
            if name not in source and new not in reference:
                source[name] = normal(2, 3)
                reference[new] = choose([source[name], source[name], source[name].T])
        extra = [name for name in reference if choose(range(8)) == 0]
        report = loadstone.match(source, {n: w for n, w in reference.items() if n not in extra})
        assert loadstone.diff(report.recipe(source), reference).only_b == tuple(extra)
        assert all(np.array_equal(t.read(), reference[n]) for n, t in report.recipe(source).items())


def test_an_onnx_graph_gives_the_names_back(tmp_path):
    weights = {"onnx::MatMul_9": normal(4, 4), "onnx::MatMul_7": normal(4, 4), "up.bias": normal(4)}
    nodes = [
        onnx.helper.make_node("MatMul", ["x", "onnx::MatMul_9"], ["y"], "/block/down/MatMul"),
        onnx.helper.make_node("MatMul", ["y", "onnx::MatMul_7"], ["z"], "MatMul_2"),
        onnx.helper.make_node("Add", ["up.bias", "z"], ["out"]),
        onnx.helper.make_node("Constant", [], ["axis"], value_ints=[1, 2, 3, 4]),
    ]
    stored = [onnx.numpy_helper.from_array(values, name) for name, values in weights.items()]
    onnx.save(
        onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", [], [], stored)),
        tmp_path / "m.onnx",
    )
    fresh = {"up.weight": normal(4, 4), "up.bias": normal(4), "block.down.weight": normal(4, 4)}
    report = loadstone.match(tmp_path / "m.onnx", fresh)
    made = report.recipe(loadstone.open(tmp_path / "m.onnx"))
    assert np.array_equal(made["up.weight"], weights["onnx::MatMul_7"].T)
    assert np.array_equal(made["block.down.weight"], weights["onnx::MatMul_9"].T)
    assert (report.unmatched, report.dropped) == ((), ("axis",))


def test_the_onnx_minilm_of_the_hub():
    source = Path(snapshot("Xenova/all-MiniLM-L6-v2", ["onnx/model.onnx"]), "onnx/model.onnx")
    reference = Path(snapshot("sentence-transformers/all-MiniLM-L6-v2"), "model.safetensors")
    ported(source, reference, 39, unmatched=("pooler.dense.bias", "pooler.dense.weight"))
