import json
import math
import random
import tracemalloc
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from support import TORCH_DTYPES, random_tensor, run_cli, torch_bytes

import loadstone
from loadstone._engine import sweep as engine

INF, NAN, MAX = math.inf, math.nan, np.finfo(np.float64).max


def one(a, b, **options):
    report = loadstone.diff({"w": np.asarray(a)}, {"w": np.asarray(b)}, **options)
    assert report.equal == report.tensors["w"].equal
    return report.tensors["w"]


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_any_bits_equal_themselves_across_formats(dtype):
    tensor = random_tensor(random.Random(0), (9, 7), dtype)
    report = loadstone.diff(torch_bytes({"w": tensor}), {"w": tensor})
    assert report.equal
    assert (report.tensors["w"].max_abs, report.tensors["w"].cosine) == (0, 1)


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_one_changed_value_is_found(any_pieces, dtype):
    a = torch.ones(5, 40)
    b = a.clone()
    b[4, 39] = 0 if dtype == "bool" else 2
    a, b = ({"w": t.to(getattr(torch, dtype))} for t in (a, b))
    found = loadstone.diff(torch_bytes(a), torch_bytes(b)).tensors["w"]
    assert (found.equal, found.mismatched, found.max_abs) == (False, 1, 1)


def test_numbers_match_numpy_whatever_the_layouts(any_pieces):
    a, b = np.random.default_rng(0).normal(size=(2, 30, 20)).astype(np.float32)
    b[:10] = a[:10]
    transposed = torch_bytes({"w": torch.from_numpy(b.T.copy()).T})
    found = loadstone.diff({"w": a}, transposed, rtol=0.5, atol=0.1).tensors["w"]
    a, b = a.astype(float), b.astype(float)
    assert found.mismatched == (~np.isclose(a, b, rtol=0.5, atol=0.1)).sum()
    assert (found.max_abs, found.max_rel) == (abs(a - b).max(), (abs(a - b) / abs(b)).max())
    assert found.cosine == pytest.approx(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))


def test_the_order_of_pieces_does_not_show(tiny_pieces, monkeypatch):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 400)) * 10.0 ** rng.integers(-3, 3, (2, 400))
    first = one(a, b)
    monkeypatch.setattr(engine, "run_all", lambda work, items, _: [*map(work, [*items][::-1])])
    assert one(a, b) == first


def test_integers_are_compared_exactly():
    edges = [0, 1, -1, 2**53, 2**53 + 1, -(2**53) - 1, 2**63 - 1, -(2**63), 2**63, 2**64 - 1]
    values = [np.int64(n) for n in edges if n < 2**63] + [np.uint64(n) for n in edges if n >= 0]
    values += [np.float64(n) for n in (*edges, -1 + 2**-53)]
    for a in values:
        for b in values:
            gap = abs(Fraction(a.item()) - Fraction(b.item()))
            found = one(a, b, atol=1e-300)
            assert found.equal == (gap == 0), (a, b)
            assert found.max_abs == pytest.approx(float(gap), rel=1e-15, abs=0), (a, b)


@pytest.mark.parametrize(
    ("a", "b", "equal"),
    [
        ([NAN, 1.0], [-NAN, 1.0], True),
        ([INF, -INF, 0.0], [INF, -INF, -0.0], True),
        ([NAN, 1.0], [1.0, NAN], False),
        ([1.0], [INF], False),
        ([INF], [-INF], False),
        ([NAN], [INF], False),
        ([NAN, 9.0], [NAN, 1.0], False),
        ([complex(NAN, 1)], [complex(-NAN, 1)], True),
        ([complex(NAN, 1)], [complex(NAN, 2)], False),
        ([1 + 9j], [1.0], False),
        ([MAX], [-MAX], False),
        ([MAX], [-MAX / 4], False),
        ([MAX / 4], [-MAX], True),
        ([complex(-MAX, -MAX)], [complex(MAX, MAX)], False),
    ],
)
def test_extremes_under_a_wide_tolerance(a, b, equal):
    assert one(a, b, rtol=1.5).equal is equal


@pytest.mark.parametrize("scale", [1e-320, 1e-200, 1.0, 1e200, 1e307])
def test_cosine_neither_overflows_nor_underflows(scale):
    found = one(np.array([3.0, 4.0]) * scale, np.array([-4.0, -3.0]) * scale)
    assert not found.equal
    assert found.cosine == pytest.approx(-24 / 25)


def test_zeros_have_no_cosine():
    found = one([1.0, 0.0], [0.0, 0.0])
    assert (found.cosine, found.max_rel) == (None, INF)


def test_a_change_of_dtype_counts_unless_there_is_a_tolerance():
    a = np.array([1.0, 2.0], np.float32)
    found = one(a, a.astype(ml_dtypes.bfloat16))
    assert (found.equal, found.mismatched, found.dtype_b) == (False, 0, "bfloat16")
    assert one(a, a.astype(ml_dtypes.bfloat16), rtol=0.01).equal
    assert not one(a, a.view(np.int32), rtol=0.01).equal
    assert not one(a[:0], a[:0].astype(np.int8)).equal


def test_shapes_are_not_broadcast():
    assert one(np.zeros((0, 3)), np.zeros((0, 3))).equal
    for a, b in [((0, 3), (3, 0)), ((), (1,)), ((2, 1), (2, 2))]:
        found = one(np.zeros(a), np.zeros(b), atol=1)
        assert (found.equal, found.shape_a, found.shape_b, found.max_abs) == (False, a, b, None)


@pytest.mark.parametrize("tolerance", [-1, NAN, INF])
def test_senseless_tolerances(tolerance):
    with pytest.raises(loadstone.LoadstoneError, match="atol"):
        one(1, 1, atol=tolerance)


def test_damage_raises_and_names_the_tensor(any_pieces):
    data = torch_bytes({"w": torch.full((100,), 7, dtype=torch.uint8)})
    damaged = data.replace(b"\7" * 100, b"\6" + b"\7" * 99)
    for a in (data, damaged):
        with pytest.raises(loadstone.DamagedError, match="'w'"):
            loadstone.diff(a, damaged)


def test_memory_is_fixed(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "local_threads", lambda: 1)
    values = np.zeros(12 << 20, np.float32)
    np.save(tmp_path / "a.npy", values)
    values[-1] = 1
    np.save(tmp_path / "b.npy", values)
    tracemalloc.start()
    try:
        assert loadstone.diff(tmp_path / "a.npy", tmp_path / "b.npy").tensors["tensor"].max_abs == 1
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.fixture
def files(tmp_path):
    ones = torch.ones(2, 3)
    common = {"same": ones, "near": ones, "far": ones, "turned": ones, "cast": ones}
    torch.save(common | {"old\x1b[2J": ones}, tmp_path / "a.pt")
    changed = {"near": ones + 0.25, "far": ones * 3, "turned": ones.T, "cast": ones.half()}
    loadstone.save(common | changed | {"[red]new": ones}, tmp_path / "b.safetensors")
    return tmp_path / "a.pt", tmp_path / "b.safetensors"


def test_command_lists_the_worst_first(files):
    result = run_cli("diff", *files, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["equal"], report["only_b"]) == (1, False, ["[red]new"])
    assert list(report["tensors"]) == ["turned", "far", "near", "cast", "same"]
    text = run_cli("diff", *files).stdout
    for part in (r"old\x1b[2J", "[red]new", "[2, 3] -> [3, 2]", "float32 -> float16"):
        assert part in text
    assert text.index("far") < text.index("near")
    assert "same" not in text.replace(str(files[0].parent), "")
    assert "same  " in run_cli("diff", *files, "--all").stdout


def test_command_statuses(files, tmp_path):
    a, b = files
    assert run_cli("diff", a, a).exit_code == 0
    assert run_cli("diff", a, b, "--select", "near").exit_code == 1
    assert run_cli("diff", a, b, "--select", "near", "--atol", "0.25").exit_code == 0
    assert run_cli("diff", a, b, "--select", "nowhere").exit_code == 2
    assert run_cli("diff", a, tmp_path / "missing").exit_code == 2


def test_tensors_without_values_are_never_equal(tmp_path):
    torch.save({"w": torch.empty(2, device="meta")}, path := tmp_path / "meta.pt")
    assert not loadstone.diff(path, path).equal
    result = run_cli("diff", path, path)
    assert (result.exit_code, "meta tensor" in result.stdout) == (2, True)


def test_select_and_a_recipe_apply_to_a(tmp_path):
    weight = torch.arange(6.0).reshape(2, 3)
    torch.save({"state_dict": {"kernel": weight}, "step": weight}, a := tmp_path / "a.pt")
    torch.save({"weight": weight.T}, b := tmp_path / "b.pt")
    (recipe := tmp_path / "r.toml").write_text(
        '[[rule]]\nsource = "kernel"\ntarget = "weight"\ntranspose = true\n'
    )
    assert run_cli("diff", a, b, "--select", "state_dict").exit_code == 1
    assert run_cli("diff", a, b, "--select", "state_dict", "--recipe", recipe).exit_code == 0
    assert loadstone.diff({"kernel": weight}, b, recipe=recipe).equal
