"""Modules that were pickled whole, as the state dicts that `load_state_dict` takes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from loadstone._limits import Limits
from loadstone._models.model import Model
from loadstone._tensors.tensor import Tensor, attributes_of, bare
from loadstone._trees.module_state import add_others, stored_parts
from loadstone._trees.naming import name_tensors
from loadstone._trees.opaque import (
    Opaque,
    attributes,
    module_parts,
)
from loadstone._trees.rebuild import rebuild

AS_STATE_DICT = "Modules were written as their state dicts"
NOT_STATE = (
    "These are not part of a module's state dict. load_state_dict passes over them in a PyTorch "
    "file; for another format, leave them out with --exclude"
)


def as_state_dicts(model: Model, *, keep_others: bool = False) -> Model:
    """With each module replaced by its parameters and persistent buffers, under the same names.

    With `keep_others`, its other tensors follow those, and are marked as no part of its state.
    """
    if model.format == "torchscript" and type(model.tree) is Opaque:
        return _holding(model, OrderedDict((n, bare(t)) for n, t in model.tensors.items()))
    is_flat = isinstance(model.tree, dict) and model.tree.keys() == model.tensors.keys()
    if is_flat or not any(module.startswith("torch") for module, _ in model.origin.imports):
        return model
    modules: list[Opaque] = []

    def state_dict(record: Opaque) -> Any:
        if _is_module(record):
            state = OrderedDict(_state(record, "", {id(record)}, model.limits))
        elif parts := stored_parts(record):
            state = OrderedDict(parts[0])
        else:
            return None
        modules.append(record)
        return state

    def with_others(record: Opaque) -> Any:
        if (state := state_dict(record)) is not None:
            held = name_tensors(record, model.limits).items()
            add_others(state, {name: bare(tensor) for name, tensor in held if name not in state})
        return state

    tree = rebuild(model.tree, lambda tensor: tensor, state_dict)
    if not modules:
        return model
    result = _holding(model, tree)
    others = [name for name in model.tensors if name not in result.tensors]
    if not others or not keep_others:
        return result
    tree = rebuild(model.tree, lambda tensor: tensor, with_others)
    return _holding(model, tree).noting(NOT_STATE, others)


def _holding(model: Model, tree: Any) -> Model:
    result = model.holding(tree)
    gone = [name for name in model.tensors if name not in result.tensors]
    gone += [name for name in model.extras if name not in result.extras]
    return model.holding(tree, model.history.dropping(gone)).noting(AS_STATE_DICT)


def _is_module(value: Any) -> bool:
    return type(value) is Opaque and bool(module_parts(attributes(value) or {}))


def _state(
    module: Opaque, prefix: str, above: set[int], limits: Limits
) -> Iterator[tuple[str, Tensor]]:
    state = attributes(module) or {}
    parameters, buffers, submodules = module_parts(state)
    transient = state.get("_non_persistent_buffers_set")
    if isinstance(transient, set):
        buffers = {name: value for name, value in buffers.items() if name not in transient}
    for part in (parameters, buffers, submodules):
        for name, value in part.items():
            if id(value) in above:
                continue
            if isinstance(value, Tensor):
                yield f"{prefix}{name}", bare(value) if attributes_of(value) else value
            elif _is_module(value):
                yield from _state(value, f"{prefix}{name}.", above | {id(value)}, limits)
            elif value is not None:  # a quantized module or a tensor subclass: keep all it holds
                yield from name_tensors({f"{prefix}{name}": value}, limits).items()
