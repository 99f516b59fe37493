"""Restoring torch modules and optimizers as their own `load_state_dict` would, or more exactly."""

import copy
import threading
import warnings

import pytest
import torch
from support import assert_same, torch_bytes
from torch import nn

import loadstone
from loadstone import MismatchError

pytestmark = pytest.mark.filterwarnings("error:.*(meta device|No tensor was|exclusions)")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def assert_same_state(ours, theirs):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for one, other in zip(ours.state_dict().values(), theirs.state_dict().values(), strict=True):
        assert_same(one, other)


def old_batchnorm():
    def build():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    return build, {k: v + 1 for k, v in build().state_dict().items() if "tracked" not in k}


def halved_counter():
    return lambda: nn.BatchNorm1d(2), {
        k: v.half() + 3 for k, v in nn.BatchNorm1d(2).state_dict().items()
    }


def old_weight_norm():
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2)))
    new = nn.utils.parametrizations.weight_norm
    return lambda: nn.Sequential(new(nn.Linear(3, 2))), old.state_dict()


def observers():
    from torch.ao import quantization

    def build():
        model = nn.Sequential(nn.Linear(4, 3))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model.train())

    trained = build()
    trained(torch.randn(2, 4))
    return build, trained.state_dict()


def lazy():
    return lambda: nn.Sequential(nn.LazyLinear(2)), nn.Sequential(nn.Linear(3, 2)).state_dict()


class Shifted(nn.Module):
    """Its `a` and `b` were once `b` and `c`. The hook needs values, so meta tensors will not do."""

    def __init__(self, lock=None):
        super().__init__()
        self.a, self.b, self.lock = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2)), lock

    def _load_from_state_dict(self, state, prefix, *rest):
        if prefix + "c" in state and state[prefix + "c"].sum().item():
            state[prefix + "a"], state[prefix + "b"] = state[prefix + "b"], state.pop(prefix + "c")
        super()._load_from_state_dict(state, prefix, *rest)


def shifted():
    return Shifted, {"b": torch.ones(2), "c": torch.full((2,), 2.0)}


def not_copyable():
    return lambda: Shifted(threading.Lock()), shifted()[1]


def older_version():
    class Doubled(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata["version"] < 2:
                state[prefix + "weight"] = state[prefix + "weight"] * 2
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    return lambda: nn.Sequential(Doubled(2, 2)), nn.Sequential(nn.Linear(2, 2)).state_dict()


def extra_state():
    class Cached(nn.Module):
        cache = torch.zeros(1)

        def get_extra_state(self):
            return self.cache

        def set_extra_state(self, state):
            self.cache = state

    return Cached, {"_extra_state": torch.arange(5)}


HOOKED = [old_batchnorm, halved_counter, old_weight_norm, observers, lazy, shifted, not_copyable]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("case", [*HOOKED, older_version, extra_state])
def test_what_load_state_dict_accepts(case):
    build, saved = case()
    ours, theirs = build(), build()
    theirs.load_state_dict(copy.deepcopy(saved))
    report = loadstone.restore({"model": ours}, torch_bytes({"model": saved}))
    assert_same_state(ours, theirs)
    assert report.missing == report.unexpected == ()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"1.extra": torch.ones(2)}, "Unexpected: '1.extra'"),
        ({"1.bias": torch.ones(3)}, r"'1.bias': its shape is \(2,\) here"),
        ({"1.bias": None}, "Missing: '1.bias'\\."),
    ],
)
def test_what_the_hooks_refuse_changes_nothing(change, message):
    build, saved = old_batchnorm()
    model = build()
    before = copy.deepcopy(model)
    with pytest.raises(MismatchError, match=message):
        loadstone.restore(model, {k: v for k, v in (saved | change).items() if v is not None})
    assert_same_state(model, before)


def compiled(model):
    return torch.compile(model, backend="eager")


WRAPPERS = {
    "none": lambda model: model,
    "compile": compiled,
    "parallel": nn.DataParallel,
    "both": lambda model: compiled(nn.DataParallel(model)),
    "a layer": lambda model: nn.Sequential(compiled(model[0]), model[1]),
}


@pytest.mark.parametrize("live", WRAPPERS)
@pytest.mark.parametrize("saved", WRAPPERS)
def test_wrappers_are_seen_through(path, saved, live):
    old, new = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2))
    old(torch.randn(3, 2))
    loadstone.save({"model": WRAPPERS[saved](old)}, path)
    loadstone.restore({"model": WRAPPERS[live](new)}, path)
    assert_same_state(new, old)


def test_strict_false_is_not_advised_for_weights():
    saved = {f"net.{key}": value for key, value in nn.Linear(2, 2).state_dict().items()}
    for source in (saved, {"gamma": torch.ones(2, 2)}, {"bias": torch.ones(2)}):
        with pytest.raises(MismatchError) as caught:
            loadstone.restore(nn.Linear(2, 2), source)
        assert "strict=False" not in str(caught.value)
    with pytest.warns(UserWarning, match="No tensor was restored"):
        loadstone.restore(nn.Linear(2, 2), saved, strict=False)


def test_list_state_comes_back_as_torch_tensors(path):
    class Metric(nn.Module):
        def __init__(self, *seen):
            super().__init__()
            self.seen = list(seen)

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[prefix + "seen"] = list(self.seen)

        def _load_from_state_dict(self, state, prefix, *rest):
            self.seen = state.pop(prefix + "seen")

    loadstone.save({"metric": Metric(torch.ones(2), torch.ones(3))}, path)
    for metric in (Metric(), Metric(torch.zeros(7))):
        loadstone.restore({"metric": metric}, path)
        assert torch.cat(metric.seen).tolist() == [1] * 5


def test_buffers_that_the_meta_device_left_empty_are_told():
    def build():
        model = nn.Linear(2, 2)
        model.register_buffer("table", torch.arange(4.0), persistent=False)
        return model

    saved = build().state_dict()
    for whole in (build(), build().half(), copy.deepcopy(build())):
        loadstone.restore(whole, saved)
    with torch.device("meta"):
        model = build()
    with pytest.warns(UserWarning, match="'table'.*uninitialised"):
        loadstone.restore(model.to_empty(device="cpu"), saved)
    model.table = model.table.to("meta")
    with pytest.raises(MismatchError, match="'table': this buffer is on the meta device"):
        loadstone.restore(model, saved)


def trained(
    order="ab", groups=None, named=True, kind=torch.optim.Adam, dtype=torch.float32, step=True
):
    model = nn.ModuleDict({name: nn.Linear(3, 3, bias=False, dtype=dtype) for name in order})
    parameters = [
        [(f"{name}.weight", model[name].weight) if named else model[name].weight for name in group]
        for group in groups or [order]
    ]
    optimizer = kind([{"params": group} for group in parameters])
    if step:
        sum(ord(name) * layer.weight.sum() for name, layer in model.items()).backward()
        optimizer.step()
    return {"optimizer": optimizer, "model": model}


def moments(state):
    found = state["optimizer"].state
    return {name: found[layer.weight]["exp_avg"] for name, layer in sorted(state["model"].items())}


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("groups", [["ba", "c"], ["c", "ab"], ["ca", "b"]])
def test_optimizer_state_follows_names(path, groups, named):
    old, new = trained("abc", ["ab", "c"]), trained("cba", groups, named, step=False)
    old["optimizer"].param_groups[1]["lr"] = 0.5
    names = [group.get("param_names") for group in new["optimizer"].param_groups]
    loadstone.save(old, path)
    loadstone.restore(new, path)
    assert repr(moments(new)) == repr(moments(old))
    assert [group.get("param_names") for group in new["optimizer"].param_groups] == names
    assert new["optimizer"].param_groups[0 if groups[0] == "c" else 1]["lr"] == 0.5


def test_optimizer_state_of_other_parameters_is_refused(path):
    loadstone.save({"optimizer": trained("ab")["optimizer"]}, path)
    with pytest.raises(MismatchError, match=r"'b\.weight' in another place"):
        loadstone.restore({"optimizer": trained("bc")["optimizer"]}, path)


@pytest.mark.parametrize("warm", [False, True])
def test_moments_keep_their_precision_unless_their_parameters_change_theirs(path, warm):
    old = trained(dtype=torch.bfloat16)
    for slots in old["optimizer"].state.values():
        slots["exp_avg"] = torch.rand(3, 3)
    loadstone.save(old, path)
    new = trained(dtype=torch.bfloat16, step=warm)
    loadstone.restore(new, path)
    assert_same(moments(new)["a"], moments(old)["a"])
    loadstone.save(trained(), path)
    new = trained(dtype=torch.bfloat16, step=warm)
    loadstone.restore(new, path)
    assert moments(new)["a"].dtype == torch.bfloat16


@pytest.mark.parametrize("exclude", ["model.b.*", "model.b", ["*.b.weight"]])
def test_a_new_head_is_left_as_it_is_with_its_optimizer_state(path, exclude):
    old, new = trained(), trained(step=False)
    new["model"].b = head = nn.Linear(3, 7, bias=False)
    new["optimizer"] = torch.optim.Adam(new["model"].named_parameters())
    new["model"], before = compiled(new["model"]), head.weight.clone()
    loadstone.save(old, path)
    report = loadstone.restore(new, path, exclude=exclude)
    assert_same(head.weight, before)
    assert_same(new["model"].a.weight, old["model"].a.weight)
    assert list(new["optimizer"].state) == [new["model"].a.weight]
    assert report.excluded == ("model.b.weight", "optimizer.state.1")


def test_settings_and_whole_parts_can_be_excluded(path):
    loadstone.save({**trained(), "config": {"lr": 1, "depth": 2}, "ema": torch.ones(1)}, path)
    new = {**trained(step=False), "config": {"lr": 5, "depth": 0}}
    new["optimizer"].param_groups[0]["lr"] = 5
    loadstone.restore(new, path, exclude=["*.lr", "ema"])
    assert new["config"] == {"lr": 5, "depth": 2} and new["optimizer"].param_groups[0]["lr"] == 5
    assert len(new["optimizer"].state) == 2
    new = trained(step=False)
    with pytest.warns(UserWarning, match="matched nothing: 'typo'"):
        loadstone.restore(new, path, exclude=["optimizer.*", "ema", "typo"])
    assert not new["optimizer"].state


def test_half_of_a_tie_cannot_be_excluded():
    tied, source = torch.zeros(2), {"embed": torch.ones(2), "head": torch.ones(2)}
    with pytest.raises(MismatchError, match="only the second is excluded"):
        loadstone.restore({"embed": tied, "head": tied}, source, exclude="head")


def test_ties_are_compared_in_full(any_pieces):
    source = {"a": torch.zeros(100, 50), "b": torch.zeros(100, 50)}
    tied = torch.ones(100, 50)
    loadstone.restore({"a": tied, "b": tied}, source)
    source["b"][37, 11] = 1
    with pytest.raises(MismatchError, match="are one tensor here, but differ"):
        loadstone.restore({"a": tied, "b": tied}, source)


def test_a_float_layer_gets_dequantised_values_and_a_packed_one_the_stored():
    codes, scale = torch.randn(4, 4).to(torch.float8_e4m3fn), torch.tensor(0.25)
    source = {
        f"{n}.{k}": v.clone() for n in "ab" for k, v in (("weight", codes), ("weight_scale", scale))
    }
    model = nn.ModuleDict({"a": nn.Linear(4, 4, bias=False), "b": nn.Module()})
    model.b.register_buffer("weight", torch.zeros_like(codes))
    model.b.register_buffer("weight_scale", torch.zeros(()))
    plain = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in "ab"})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loadstone.restore(model, source)
        loadstone.restore(plain, source, strict=False)
    for weight in (model.a.weight, plain.a.weight, plain.b.weight):
        assert_same(weight, codes.float() * scale)
    assert_same(model.b.weight, codes)
    assert model.b.weight_scale == scale
