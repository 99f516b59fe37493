import json
import math
import random
import statistics
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from support import TORCH_DTYPES, CountingFile, random_tensor, run_cli, to_numpy, torch_bytes

import loadstone
from loadstone import _kernels
from loadstone._cli import output, values
from loadstone._cli import stats as stats_command
from loadstone._engine import sweep as engine
from loadstone._inspecting.stats.report import BINS


def one(array):
    return loadstone.stats({"w": array}).tensors["w"]


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
@pytest.mark.parametrize("transposed", [False, True])  # small floats in C order have a shortcut
def test_stats_of_random_bits_match_exact_arithmetic(any_pieces, dtype, transposed):
    tensor = random_tensor(random.Random(1), (20, 15), dtype)
    data = torch_bytes({"w": tensor.t() if transposed else tensor})
    found, array = loadstone.stats(data).tensors["w"], to_numpy(tensor).ravel()
    with np.errstate(all="ignore"):
        if tensor.is_complex():
            array = np.where(np.isnan(array), np.nan, abs(array.astype(complex)))
        numbers = array.astype(float).tolist() if tensor.is_floating_point() else array.tolist()
    finite = [n + 0 for n in numbers if math.isfinite(n)]
    assert (found.min, found.max, found.zeros) == (min(finite), max(finite), finite.count(0))
    assert (found.nan, found.inf) == tuple(sum(map(f, numbers)) for f in (math.isnan, math.isinf))
    assert found.std == pytest.approx(statistics.pstdev(finite), rel=1e-12)
    assert found.mean == pytest.approx(statistics.mean(finite), abs=found.std * 1e-12)
    assert sum(found.histogram) == len(finite)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8])
def test_histogram_matches_numpy(any_pieces, dtype):
    array = (np.random.default_rng(0).normal(size=700) * 20).astype(dtype)
    assert list(one(array).histogram) == np.histogram(array.astype(float), BINS)[0].tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_stats_of_large_16_bit_floats(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(engine, "PIECE", 100_000)
    weights = (3 + torch.randn(300, 700, generator=torch.Generator().manual_seed(0))).to(dtype)
    weights[0, :4] = torch.tensor([math.nan, -math.inf, 0.0, -0.0])
    state = {"whole": weights, "rows": weights[100:], "columns": weights[:, :600]}
    state |= {"same": torch.full_like(weights, 0.1), "nan": torch.full_like(weights, math.nan)}
    torch.save(state, tmp_path / "a.pt")
    found = loadstone.stats(tmp_path / "a.pt").tensors
    for name in ("whole", "rows", "columns"):
        entry, x = found[name], state[name].double().numpy()
        assert (entry.nan, entry.inf) == (np.isnan(x).sum(), np.isinf(x).sum())
        x = x[np.isfinite(x)]
        assert (entry.min, entry.max, entry.zeros) == (x.min(), x.max(), (x == 0).sum())
        expected = x.mean(), x.std(), np.linalg.norm(x)
        assert (entry.mean, entry.std, entry.norm) == pytest.approx(expected, rel=1e-12)
        assert list(entry.histogram) == np.histogram(x, BINS)[0].tolist()
    assert (found["same"].mean, found["same"].std) == (state["same"][0, 0].item(), 0)
    assert (found["nan"].nan, found["nan"].mean, found["nan"].histogram) == (210_000, None, ())


@pytest.mark.skipif(not _kernels.enabled(), reason="the C extension is not in use")
def test_stats_of_16_bit_weights_do_not_wait_for_numpy(tmp_path):
    state = {"weight": torch.ones(512, 512).bfloat16(), "norm": torch.ones(512)}
    loadstone.save(state, tmp_path / "a.safetensors")
    script = "import sys, loadstone; print(loadstone.stats(sys.argv[1]), 'numpy' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.safetensors"])
    assert printed.decode().strip() == "<StatsReport: 2 tensors, 0 NaN, 0 Inf> False"


def test_the_order_of_pieces_does_not_show_in_stats(tiny_pieces, monkeypatch):
    array = np.random.default_rng(0).normal(size=400) * np.logspace(-8, 8, 400)
    first = one(array)
    monkeypatch.setattr(engine, "run_all", lambda work, items, _: [*map(work, [*items][::-1])])
    assert one(array) == first


def test_stats_keep_every_digit(any_pieces):
    found = one(2**62 + np.arange(1, BINS + 1).repeat(3))
    assert (found.min, found.max, found.histogram) == (2**62 + 1, 2**62 + BINS, (3,) * BINS)
    assert found.std == pytest.approx(np.arange(BINS).std())
    for size in (np.finfo(float).max, 5e-324):
        found = one(np.array([-size, size] * 20))
        assert (found.mean, found.std, found.histogram[:: BINS - 1]) == (0, size, (20, 20))
    found = one(np.full(50, 0.1))
    assert (found.mean, found.std, max(found.histogram)) == (0.1, 0, 50)


@pytest.fixture
def path(tmp_path):
    tree = {
        "w": torch.arange(6.0).reshape(2, 3).bfloat16(),
        "odd\x1b[2J[red]": torch.tensor([math.nan, math.inf]),
        "empty": torch.zeros(0, 2),
        "scalar": torch.tensor(2**60 + 1),
        "meta": torch.empty(2, device="meta"),
        "config": {"lr": 0.5, "note": "two\nlines\x1b[0m", "raw": b"\xff" * 100},
    }
    torch.save(tree, tmp_path / "a.pt")
    return tmp_path / "a.pt"


def test_stats_command(path):
    found = json.loads(run_cli("stats", path, "--json").stdout)["tensors"]
    assert (found["w"]["mean"], found["w"]["zeros"], found["empty"]["min"]) == (2.5, 1, None)
    assert (found["scalar"]["max"], found["odd\x1b[2J[red]"]["nan"]) == (2**60 + 1, 1)
    text = run_cli("stats", path).stdout
    for part in (r"odd\x1b[2J[red]", "1 NaN, 1 Inf", "Not read: 'meta'", "▇"):
        assert part in text
    assert list(json.loads(run_cli("stats", path, "s*", "--json").stdout)["tensors"]) == ["scalar"]
    assert [run_cli("stats", path, glob).exit_code for glob in ("x*", "config.*")] == [2, 2]


def test_long_names_fit_a_narrow_terminal(tmp_path, monkeypatch):
    names = [f"model.layers.{n}.self_attention.{p}_proj.weight" for n in (0, 1) for p in "qk"]
    loadstone.save({name: np.linspace(-1e-3, 2e-3, 9) for name in names}, tmp_path / "m.npz")
    assert all(name in run_cli("stats", tmp_path / "m.npz").stdout for name in names)
    for module in (output, stats_command):
        monkeypatch.setattr(module, "terminal_width", lambda: 80)
    lines = run_cli("stats", tmp_path / "m.npz").stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert [lines[n].split()[0] for n in (4, 6)] == [
        "model.layers.1.self_attention.",
        "k_proj.weight",
    ]


@pytest.mark.parametrize("index", ["1", "-1", "[:, ::-2]", "..., -1", "0, 1", "None, 1:,", "5:"])
def test_show_slices_as_numpy_does(path, index):
    expected = eval(f"array[{index.strip('[]')}]", {"array": np.arange(6.0).reshape(2, 3)})
    found = json.loads(run_cli("show", path, "w", index, "--json").stdout)
    assert (found["shape"], found["values"]) == (list(expected.shape), expected.tolist())
    assert str(np.array2string(np.asarray(expected))) in run_cli("show", path, "w", index).stdout


def test_show_plain_values(path):
    assert run_cli("show", path, "config.lr").stdout == "0.5\n"
    assert run_cli("show", path, "config.note").stdout == "two\nlines\\x1b[0m\n"
    assert run_cli("show", path, "config.raw").stdout == repr(b"\xff" * 100) + "\n"
    assert json.loads(run_cli("show", path, "config", "--json").stdout)["value"]["lr"] == 0.5
    assert str(2**60 + 1) in run_cli("show", path, "scalar").stdout


def test_show_metadata(tmp_path):
    loadstone.save({}, tmp_path / "m.safetensors", metadata={"by": "someone"})
    assert run_cli("show", tmp_path / "m.safetensors", "by", ":4").stdout == "some\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["scaler"], "Did you mean 'scalar'"),
        (["meta"], "meta tensor"),
        (["meta", "--json"], "meta tensor"),
        (["w", "2"], "outside axis 0"),
        (["w", "::0"], "cannot take"),
        (["w", "len('')"], "not a slice"),
        (["config.lr", "0"], "cannot take"),
    ],
)
def test_show_errors(path, arguments, message):
    result = run_cli("show", path, *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_large_tensor_is_shown_from_its_edges(tmp_path):
    array = np.arange(2 * 500 * 600).reshape(2, 500, 600)
    np.save(tmp_path / "a.npy", array)
    with CountingFile(tmp_path / "a.npy") as file:
        assert values.values_text(loadstone.open(file)["tensor"], 75) == (str(array), False)
        assert file.bytes_read < array.nbytes / 100
    many_axes = loadstone.open({"w": np.arange(4096).reshape([2] * 12)})["w"]
    assert values.values_text(many_axes, 75) == (str(np.arange(4096)), False)


def test_json_is_streamed_and_checked_first(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "_AT_ONCE", 8)
    tensor = torch.arange(60, dtype=torch.uint8).reshape(2, 10, 3)
    (path := tmp_path / "a.pt").write_bytes(data := torch_bytes({"w": tensor}))
    assert json.loads(run_cli("show", path, "w", "--json").stdout)["values"] == tensor.tolist()
    path.write_bytes(data.replace(bytes(range(60)), bytes(60)))
    result = run_cli("show", path, "w", "--json")
    assert (result.exit_code, result.stdout) == (2, "")


def test_an_empty_tensor_with_a_huge_axis(tmp_path):
    loadstone.save({"w": np.zeros((10**12, 0))}, path := tmp_path / "m.safetensors")
    assert json.loads(run_cli("show", path, "w", "--json").stdout)["values"] == []
    assert "[]" in run_cli("show", path, "w").stdout
    assert run_cli("stats", path).exit_code == run_cli("diff", path, path).exit_code == 0


def test_show_cuts_a_list_of_plain_values(tmp_path):
    torch.save({"losses": [3.0, 2.0, 1.5]}, tmp_path / "run.pt")
    assert run_cli("show", tmp_path / "run.pt", "losses", "-1").stdout == "1.5\n"
    shown = json.loads(run_cli("show", tmp_path / "run.pt", "losses", "--json").stdout)
    assert shown["value"] == [3.0, 2.0, 1.5]
