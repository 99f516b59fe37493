"""Paddle optimizers, whose state is named after their parameters."""

from __future__ import annotations

import re
from typing import Any

from loadstone._frameworks import framework_of, get_framework
from loadstone._tensors.tensor import node_of
from loadstone._training.restoring.findings import Later, call_all
from loadstone._training.restoring.saved import ABSENT
from loadstone._training.restoring.walk import Walk
from loadstone._trees.naming import join

_PADDLE_NAME = re.compile(r".+?_\d+\.[a-z]_\d+")


def plan(walk: Walk, optimizer: Any, template: dict[str, Any], path: str | None) -> Later:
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
        if walk.leaves_out(name):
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
    walk.findings.missing += [
        join(path, key) for key in absent if not walk.leaves_out(join(path, key))
    ]
    if "LR_Scheduler" in template:
        state["LR_Scheduler"] = walk.state(template["LR_Scheduler"], join(path, "LR_Scheduler"))
    if path is not None and walk.saved.at(path) is ABSENT and not template:
        walk.findings.missing.append(path)

    def finish() -> None:
        loaded = {**template, **call_all(state)}
        if masters:
            loaded["master_weights"] = {**template.get("master_weights", {}), **call_all(masters)}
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
