"""Optimizers, which have no state until their first step, so the saved one says what to make."""

from __future__ import annotations

import re
import sys
from typing import Any, Protocol

from loadstone._frameworks import Framework, framework_of, get_framework, torch_distributed
from loadstone._tensors.tensor import Tensor, dtype_of, node_of
from loadstone._training.restoring.findings import Findings, Later, constant
from loadstone._training.restoring.saved import ABSENT, Saved
from loadstone._training.restoring.tensors import Tensors
from loadstone._trees import live
from loadstone._trees.naming import children, join

# What the optimizers of torch.optim keep for each element of a parameter.
_ELEMENTWISE = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"),
    *("grad_avg", "acc_delta", "sum", "ax", "prev", "step_size", "variance"),
}
_PADDLE_NAME = re.compile(r".+?_\d+\.[a-z]_\d+")


class Walk(Protocol):
    """What planning an optimizer needs of the walk through the whole state."""

    saved: Saved
    findings: Findings
    tensors: Tensors
    frameworks: dict[Framework, None]

    def problem(self, path: str | None, what: str) -> None: ...
    def tensor(self, array: Any, framework: Framework, path: str) -> Later: ...
    def adopt(self, saved: Any, path: str | None) -> Later: ...
    def state(self, template: Any, path: str | None) -> Later: ...


def plan(walk: Walk, node: Any, template: Any, path: str | None) -> Later | None:
    """None for any other object."""
    if live.is_instance(node, "torch.optim", "Optimizer"):
        if isinstance(template, dict) and {"state", "param_groups"} <= template.keys():
            return _torch(walk, node, template, path)
    if live.is_instance(node, "paddle.optimizer", "Optimizer"):
        return _paddle(walk, node, template, path)
    return None


def _entries(walk: Walk, path: str | None) -> dict[Any, Any]:
    return dict(children(walk.saved.at(path)) or ())


def _torch(walk: Walk, optimizer: Any, template: dict[str, Any], path: str | None) -> Later:
    groups_at, state_at = join(path, "param_groups"), join(path, "state")
    has_groups = walk.saved.at(groups_at) is not ABSENT
    if not has_groups:
        walk.findings.missing.append(groups_at)
        if walk.saved.at(state_at) is ABSENT:
            return constant(None)
    # Parameters are matched by position, as torch does. The keys may be numbers or names.
    keys = [
        list(_entries(walk, f"{groups_at}.{number}.params").values())
        for number in _entries(walk, groups_at)
    ] or [packed["params"] for packed in template["param_groups"]]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != list(map(len, keys)):
        walk.saved.use_all(path)
        walk.problem(
            path,
            f"its groups have {sizes} parameters here, but {list(map(len, keys))} in the "
            "checkpoint.",
        )
        return constant(None)
    groups, states = [], {}
    for number, (group, packed) in enumerate(
        zip(optimizer.param_groups, template["param_groups"], strict=True)
    ):
        at = join(groups_at, number)
        groups.append(_group(walk, optimizer, packed, at) if has_groups else constant(packed))
        for parameter, index, key in zip(
            group["params"], packed["params"], keys[number], strict=True
        ):
            if index not in states and (entries := _entries(walk, join(state_at, key))):
                states[index] = (
                    parameter,
                    {
                        name: _slot(
                            walk, optimizer, parameter, name, saved, f"{state_at}.{key}.{name}"
                        )
                        for name, saved in entries.items()
                    },
                )
    # What an optimizer or its wrapper keeps besides.
    owned = {str(key).partition(".")[0] for group in keys for key in group}
    shared = {
        key: walk.adopt(value, join(state_at, key))
        for key, value in _entries(walk, state_at).items()
        if type(key) is str and key.partition(".")[0] not in owned and not key.isdigit()
    }
    others = {
        key: walk.adopt(value, join(path, key))
        for key, value in _entries(walk, path).items()
        if key in template and key not in ("state", "param_groups")
    }
    walk.saved.use(state_at)

    def finish() -> None:
        state = {index: _call(parts) for index, (_, parts) in states.items()}
        optimizer.load_state_dict(
            {
                **template,
                **_call(others),
                "state": {**_call(shared), **state},
                "param_groups": [group() for group in groups],
            }
        )
        # torch casts all state to its parameter's dtype, which would round float32 moments.
        for index, (parameter, _) in states.items():
            loaded = optimizer.state[parameter]
            for name, value in state[index].items():
                if isinstance(value, str):
                    loaded[name] = value
                elif name != "step" and hasattr(loaded.get(name), "device"):
                    if hasattr(value, "device") and loaded[name].dtype != value.dtype:
                        loaded[name] = value.to(loaded[name].device)

    return finish


def _call(parts: dict[Any, Later]) -> dict[Any, Any]:
    return {key: part() for key, part in parts.items()}


def _group(walk: Walk, optimizer: Any, packed: dict[str, Any], path: str) -> Later:
    saved = _entries(walk, path)
    walk.saved.use_all(join(path, "params"))
    # Switches come and go with versions of torch. A missing number means another optimizer.
    walk.findings.missing += [
        join(path, key)
        for key, value in optimizer.defaults.items()
        if key not in saved and not isinstance(value, bool | None)
    ]
    torch = get_framework("torch")
    parts = {
        key: walk.tensor(packed[key], torch, join(path, key))
        if isinstance(value, Tensor) and framework_of(packed.get(key)) is torch
        else walk.adopt(value, join(path, key))
        for key, value in saved.items()
        if key != "params"
    }
    return lambda: {**packed, **_call(parts)}


def _slot(walk: Walk, optimizer: Any, parameter: Any, name: Any, saved: Any, path: str) -> Later:
    """One entry of a parameter's state, filled where it is or made where it belongs."""
    adapter, torch = get_framework("torch"), sys.modules["torch"]
    walk.frameworks[adapter] = None
    if not isinstance(saved, Tensor):
        return walk.adopt(saved, path)
    array = optimizer.state.get(parameter, {}).get(name)
    if framework_of(array) is not adapter:
        dtype = getattr(torch, dtype_of(saved).name, None)
        builtin = any(
            kind.__module__.startswith("torch.optim.") and kind is not torch.optim.Optimizer
            for kind in type(optimizer).__mro__
        )
        if builtin and name in _ELEMENTWISE:
            array = torch.empty_like(parameter, requires_grad=False)
        elif name == "step" or dtype is None:
            return walk.adopt(saved, path)
        elif saved.shape == tuple(parameter.shape):
            array = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        else:
            array = torch.empty(saved.shape, dtype=dtype, device=parameter.device)
            if saved.shape and torch_distributed.is_distributed(parameter):
                array = torch_distributed.replicated(parameter, array)
    return walk.tensor(array, adapter, path)


def _paddle(walk: Walk, optimizer: Any, template: dict[str, Any], path: str | None) -> Later:
    """Paddle names each accumulator after its parameter, as in `linear_0.w_0_moment1_0`."""
    adapter, start = get_framework("paddle"), 0 if path is None else len(path) + 1
    tensors = {n[start:]: n for n in walk.saved.under(path) if n in walk.saved.tensors}
    tensors = {key: name for key, name in tensors.items() if not key.startswith("LR_Scheduler.")}
    shapes = {
        parameter.name: tuple(parameter.shape)
        for group in optimizer._parameter_list or ()
        for parameter in (group["params"] if isinstance(group, dict) else [group])
        if not parameter.stop_gradient
    }
    renames = _paddle_renames([key.removeprefix("master_weights.") for key in tensors], shapes)
    state: dict[str, Later] = {}
    masters: dict[str, Later] = {}
    for saved_key, name in tensors.items():
        key = saved_key.removeprefix("master_weights.")
        parts, existing = (
            (state, template) if key == saved_key else (masters, template.get("master_weights", {}))
        )
        if match := _PADDLE_NAME.match(key):
            key = renames.get(match[0], match[0]) + key[match.end() :]
        if (owner := _paddle_owner(key, shapes)) is None:
            continue
        tensor = walk.saved.tensors[name]
        if tensor.shape not in (shapes[owner], (1,), ()):
            walk.problem(
                name, f"its shape is {shapes[owner]} here, but {tensor.shape} in the checkpoint."
            )
        if key in existing:
            parts[key] = walk.tensor(existing[key], adapter, name)
        else:
            walk.saved.use(name)
            parts[key] = walk.tensors.new(name, node_of(tensor), adapter)
    absent = [key for key, value in template.items() if framework_of(value) and key not in state]
    walk.findings.missing += [join(path, key) for key in absent]
    if "LR_Scheduler" in template:
        state["LR_Scheduler"] = walk.state(template["LR_Scheduler"], join(path, "LR_Scheduler"))
    if path is not None and walk.saved.at(path) is ABSENT and not template:
        walk.findings.missing.append(path)

    def finish() -> None:
        loaded = {**template, **_call(state)}
        if masters:
            loaded["master_weights"] = {**template.get("master_weights", {}), **_call(masters)}
            for key, master in loaded["master_weights"].items():
                if key not in template.get("master_weights", {}):
                    master.name = f"{key}_fp32_master_0"  # its accumulators are named after it
        optimizer.set_state_dict(loaded)

    return finish


def _paddle_owner(key: str, names: dict[str, Any]) -> str | None:
    ends = [len(key), *(at for at in reversed(range(len(key))) if key[at] == "_")]
    return next((key[:end] for end in ends if key[:end] in names), None)


def _paddle_renames(keys: list[str], names: dict[str, Any]) -> dict[str, str]:
    """Paddle numbers layers through the process, so a model built second has other numbers."""

    def ordered(found: Any) -> list[str]:
        return sorted(found, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(12), name))

    saved = ordered({match[0] for key in keys if (match := _PADDLE_NAME.match(key))})
    here = ordered(filter(_PADDLE_NAME.fullmatch, names))
    kinds = [[re.sub(r"_\d+\.", ".", name) for name in side] for side in (saved, here)]
    return dict(zip(saved, here, strict=True)) if kinds[0] == kinds[1] else {}
