"""torch optimizers, which have no state before a first step: the saved one says what to make."""

from __future__ import annotations

import sys
from typing import Any

from loadstone._frameworks import framework_of, get_framework, torch_distributed
from loadstone._tensors.tensor import Tensor, dtype_of
from loadstone._training.restoring.findings import Later, call_all, constant
from loadstone._training.restoring.parameters import pair_parameters
from loadstone._training.restoring.saved import ABSENT
from loadstone._training.restoring.walk import Walk
from loadstone._trees.naming import join

# What the optimizers of torch.optim keep for each element of a parameter.
_ELEMENTWISE = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"),
    *("grad_avg", "acc_delta", "sum", "ax", "prev", "step_size", "variance"),
}


def plan(walk: Walk, optimizer: Any, template: dict[str, Any], path: str | None) -> Later:
    with walk.inside(get_framework("torch")):
        return _plan(walk, optimizer, template, path)


def _plan(walk: Walk, optimizer: Any, template: dict[str, Any], path: str | None) -> Later:
    saved = walk.saved
    groups_at, state_at = join(path, "param_groups"), join(path, "state")
    has_groups = saved.at(groups_at) is not ABSENT
    if not has_groups and not walk.leaves_out(groups_at):
        walk.findings.missing.append(groups_at)
        if saved.at(state_at) is ABSENT:
            return constant(None)
    pairing = pair_parameters(walk, optimizer, template, path)
    if pairing is None:
        saved.use_all(path)
        return constant(None)
    groups: list[Later] = []
    states: dict[Any, tuple[Any, dict[Any, Later]]] = {}
    for group, packed, (number, keys) in zip(
        optimizer.param_groups, template["param_groups"], pairing, strict=True
    ):
        at = join(groups_at, number)
        groups.append(_group(walk, optimizer, packed, at) if has_groups else constant(packed))
        for parameter, index, key in zip(group["params"], packed["params"], keys, strict=True):
            if index not in states:
                if slots := _slots(walk, optimizer, parameter, join(state_at, key)):
                    states[index] = parameter, slots
    # What an optimizer or its wrapper keeps besides.
    owned = {str(key).partition(".")[0] for _, keys in pairing for key in keys}
    shared = {
        key: walk.adopt(value, join(state_at, key))
        for key, value in saved.entries(state_at).items()
        if type(key) is str and key.partition(".")[0] not in owned and not key.isdigit()
        if not walk.leaves_out(join(state_at, key))
    }
    others = {
        key: walk.adopt(value, join(path, key))
        for key, value in saved.entries(path).items()
        if key in template and key not in ("state", "param_groups")
        if not walk.leaves_out(join(path, key))
    }
    saved.use(state_at)

    def finish() -> None:
        state = {index: call_all(slots) for index, (_, slots) in states.items()}
        given = {index: dict(values) for index, values in state.items()}
        optimizer.load_state_dict(
            {
                **template,
                **call_all(others),
                "state": {**call_all(shared), **given},
                "param_groups": [group() for group in groups],
            }
        )
        for index, (parameter, _) in states.items():
            loaded = optimizer.state[parameter]
            for name, value in state[index].items():
                if name != "step" and name in loaded:
                    loaded[name] = _uncast(loaded[name], value, parameter)

    return finish


def _uncast(loaded: Any, given: Any, parameter: Any) -> Any:
    """torch casts all state to its parameter's dtype, which would round float32 moments."""
    if isinstance(given, str):  # which torch takes for a sequence
        return given
    if framework_of(given) and framework_of(loaded) is framework_of(given):
        is_cast = loaded.dtype == parameter.dtype != given.dtype
        return given.to(loaded.device) if is_cast else loaded
    if type(given) is not type(loaded):
        return loaded
    if type(given) is dict and given.keys() == loaded.keys():
        return {key: _uncast(loaded[key], given[key], parameter) for key in given}
    if type(given) in (list, tuple) and len(given) == len(loaded):
        return type(given)(_uncast(*pair, parameter) for pair in zip(loaded, given, strict=True))
    return loaded


def _group(walk: Walk, optimizer: Any, packed: dict[str, Any], path: str) -> Later:
    saved = walk.saved.entries(path)
    # Which parameters it has, and what they are called, is the live optimizer's to say.
    own = [
        "params",
        *["param_names"] * ("param_names" in packed or id(optimizer) in walk.reordered),
    ]
    for key in own:
        walk.saved.use_all(join(path, key))
    # Switches come and go with versions of torch. A missing number means another optimizer.
    walk.findings.missing += [
        join(path, key)
        for key, value in optimizer.defaults.items()
        if key not in saved and not isinstance(value, bool | None)
        if not walk.leaves_out(join(path, key))
    ]
    torch = get_framework("torch")
    parts = {
        key: walk.tensor(packed[key], torch, join(path, key))
        if isinstance(value, Tensor) and framework_of(packed.get(key)) is torch
        else walk.anew(packed.get(key), value, join(path, key))
        for key, value in saved.items()
        if key not in own and not walk.leaves_out(join(path, key))
    }
    return lambda: {**packed, **call_all(parts)}


def _slots(walk: Walk, optimizer: Any, parameter: Any, path: str) -> dict[Any, Later]:
    """A parameter that is left as it is keeps the state that it has."""
    current = optimizer.state.get(parameter, {})
    if walk.tensors.is_excluded(parameter, get_framework("torch")):
        walk.exclusions.add(path)
    if walk.leaves_out(path):
        return {name: constant(value) for name, value in current.items()}
    slots = {}
    for name, saved in walk.saved.entries(path).items():
        if not walk.leaves_out(join(path, name)):
            slots[name] = _slot(walk, optimizer, parameter, name, saved, join(path, name))
        elif name in current:
            slots[name] = constant(current[name])
    return slots


def _slot(walk: Walk, optimizer: Any, parameter: Any, name: Any, saved: Any, path: str) -> Later:
    """One entry of a parameter's state, filled where it is or made where it belongs."""
    adapter, torch = get_framework("torch"), sys.modules["torch"]
    array = optimizer.state.get(parameter, {}).get(name)
    is_there = framework_of(array) is adapter
    if not isinstance(saved, Tensor):
        if is_there and adapter.parts(array):
            return walk.tensor(array, adapter, path)
        return walk.adopt(saved, path)
    dtype = getattr(torch, dtype_of(saved).name, None)
    if is_there and (name == "step" or dtype is None):
        return walk.tensor(array, adapter, path)
    if name == "step" or dtype is None or torch.nn.parameter.is_lazy(parameter):
        return walk.adopt(saved, path)
    is_elementwise = name in _ELEMENTWISE and any(map(_is_torchs, type(optimizer).__mro__))
    if is_elementwise and _follows_parameter(walk, optimizer, parameter, saved):
        dtype = parameter.dtype
    if is_there:
        if array.dtype.itemsize < dtype.itemsize or (
            array.dtype.itemsize == 2 and array.dtype != dtype
        ):
            array = torch.empty_like(array, dtype=dtype)
    elif is_elementwise or saved.shape == tuple(parameter.shape):
        array = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    else:
        array = torch.empty(saved.shape, dtype=dtype, device=parameter.device)
        if saved.shape and torch_distributed.is_distributed(parameter):
            array = torch_distributed.replicated(parameter, array)
    return walk.tensor(array, adapter, path)


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.optim.") and kind.__name__ != "Optimizer"


def _follows_parameter(walk: Walk, optimizer: Any, parameter: Any, moment: Tensor) -> bool:
    """Whether a moment takes its parameter's dtype, as torch's own steps need, or keeps its own.

    It does if it had the dtype of its parameter. Where the checkpoint cannot tell, a subclass is
    trusted to know what it does with a wider one.
    """
    saved = walk.tensors.saved_for(parameter, get_framework("torch"))
    if saved is not None:
        return dtype_of(saved) is dtype_of(moment)
    return _is_torchs(type(optimizer)) or parameter.dtype.itemsize > dtype_of(moment).itemsize
