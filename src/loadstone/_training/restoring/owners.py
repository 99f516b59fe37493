"""Objects that give and take their own state: generators, and those with `state_dict()`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from loadstone._frameworks import framework_of
from loadstone._tensors.tensor import Tensor
from loadstone._training.restoring import containers, paddle_optimizers, torch_optimizers
from loadstone._training.restoring.findings import Later, Place, constant, then
from loadstone._training.restoring.saved import ABSENT
from loadstone._training.restoring.values import stays
from loadstone._training.restoring.walk import Walk
from loadstone._trees import live
from loadstone._trees.naming import LONE_TENSOR, LONE_VALUE, children, join
from loadstone._trees.rebuild import rebuild
from loadstone._trees.values import is_instance


def generator(walk: Walk, node: Any, own: live.Generator, path: str | None, place: Place) -> Later:
    if path is None and LONE_TENSOR in walk.saved.tensors:
        path = LONE_TENSOR
    if walk.leaves_out(path):
        return constant(node)
    saved = walk.saved.at(path)
    if saved is ABSENT:
        if place is not Place.ATTRIBUTE:
            walk.findings.missing.append(path or LONE_VALUE)
        return constant(node)
    walk.saved.use_all(path)
    if walk.saved.is_another_ranks(path):  # two ranks must not draw the same numbers
        return constant(node)
    walk.findings.restored.append(path or LONE_VALUE)
    state = rebuild(saved, Tensor.read)
    try:
        own.rehearse(state)
    except (TypeError, ValueError, LookupError, RuntimeError, OverflowError) as error:
        walk.problem(path, f"the saved state does not fit this generator ({error}).")
    return then(node, lambda: own.set(state))


def stateful(walk: Walk, node: Any, path: str | None) -> Later:
    """It gets back what it gave, filled."""
    is_module = is_instance(node, "torch.nn", "Module")
    if not is_module and walk.leaves_out(path):
        return constant(node)
    template = node.state_dict()
    if path is not None and not walk.saved.has_tensors(path):
        walk.saved.use(path)  # an empty state is a leaf
    if is_module and isinstance(template, Mapping):
        from loadstone._training.restoring import modules  # it imports torch

        return then(node, modules.plan(walk, node, template, path))
    if is_instance(node, "torch.optim", "Optimizer"):
        if isinstance(template, dict) and {"state", "param_groups"} <= template.keys():
            # It needs to know what happens to its parameters, wherever in the state they are.
            return then(node, walk.last(lambda: torch_optimizers.plan(walk, node, template, path)))
    if is_instance(node, "paddle.optimizer", "Optimizer"):
        return then(node, paddle_optimizers.plan(walk, node, template, path))
    if is_instance(node, "paddle.nn", "Layer"):
        # It gives its very parameters, and would copy each onto itself.
        containers.mapping(walk, template, path, Place.STATE)
        return constant(node)
    filled = walk.state(template, path)
    if load := getattr(node, "load_state_dict", None) or getattr(node, "set_state_dict", None):
        return then(node, lambda: load(filled()))
    parts = children(template) or [(None, template)]
    if not all(framework_of(part) and stays(part) for _, part in parts):
        walk.problem(path, f"give {type(node).__name__} a load_state_dict() method.")
    return constant(node)


def state(walk: Walk, template: Any, path: str | None) -> Later:
    """A state dict that may have gained entries since the object was new."""
    if not isinstance(template, Mapping):
        return walk.visit(template, path, Place.STATE)
    known = containers.mapping(walk, template, path, Place.STATE)
    keys = {name for key in map(str, template) for name in (key, key.partition(".")[0])}
    has_tensors = not live.is_plain(template)
    gained = {
        key: walk.adopt(value, join(path, key))
        for key, value in children(walk.saved.at(path)) or ()
        if str(key) not in keys and not walk.leaves_out(join(path, key))
        if not (has_tensors and walk.saved.has_tensors(join(path, key)))
        # At the top lies all the rest of the checkpoint.
        if path is not None or not walk.saved.has_tensors(str(key)) or not template
    }

    def finish() -> Any:
        filled = known()
        for key, part in gained.items():
            filled[key] = part()
        return filled

    return finish
