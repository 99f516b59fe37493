"""What torch wraps around a tensor: parameters, subclasses, nested tensors and fx modules."""

from __future__ import annotations

from typing import Any

from loadstone._dtypes import DTYPES, UINT8
from loadstone._engine.node import Unreadable
from loadstone._errors import FormatError
from loadstone._formats.torch.storages import CLASSIC
from loadstone._formats.torch.tensors import dtype_name, first_tensor, malformed
from loadstone._pickles.objects import Builder, Vocabulary, made_name
from loadstone._tensors.tensor import Tensor, node_of, set_attributes
from loadstone._text import quoted
from loadstone._trees.naming import SCALARS, holds_tensors
from loadstone._trees.opaque import Opaque, attributes, is_reference


def _with_state(builder: Builder, value: Any, state: Any) -> Any:
    """Python attributes on a tensor matter only where they hold further tensors."""
    if type(value) is Opaque:  # a wrapper subclass, whose data is all in its state
        value._state = state
    elif type(value) is Tensor:
        holder = Opaque("", ())
        holder._state = state
        found = attributes(holder)
        builder.charge(8 + 2 * len(found or ()))
        held = {
            str(name): part
            for name, part in ({"state": state} if found is None else found).items()
            if type(part) not in SCALARS and holds_tensors(part, builder.charge)
        }
        if held:
            value = Tensor(node_of(value), value.encoding)
            set_attributes(value, held)
    return value


def _parameter(builder: Builder, args: tuple[Any, ...]) -> Any:
    if not args or type(args[0]) not in (Tensor, Opaque):
        return NotImplemented
    if type(args[0]) is Tensor:
        builder.usage.gradients[node_of(args[0])] = True, len(args) < 2 or args[1] is True
    return _with_state(builder, args[0], args[3]) if len(args) > 3 else args[0]


def _subclass(builder: Builder, args: tuple[Any, ...]) -> Any:
    if len(args) != 4 or is_reference(args[0], *_SUBCLASS_CALLS):
        raise malformed(builder)
    value = builder.call(args[0], args[2])
    if is_reference(args[0], _WRAPPER):
        kind = _class_name(args[1])
        # A rank may rightly hold no shard of a ShardedTensor.
        if kind.endswith(".ShardedTensor") or holds_tensors(args[3], builder.charge):
            value = Opaque(kind, ())
    return _with_state(builder, value, args[3])


def _class_name(kind: Any) -> str:
    return made_name(kind) if type(kind) is Opaque else "?"


def _wrapper(builder: Builder, args: tuple[Any, ...]) -> Tensor:
    """A subclass such as DTensor. It stays this only if its state turns out to hold no tensor."""
    if len(args) < 3:
        raise malformed(builder)
    error = FormatError(
        builder.file,
        f"it is a {quoted(_class_name(args[0]))}, saved with a shape and no tensor of values. "
        "Leave it out.",
    )
    shape = builder.usage.shape(args[2], builder.file)
    return Tensor(Unreadable(shape, DTYPES.get(dtype_name(args[1]), UINT8), error), "wrapper")


def _nested(builder: Builder, args: tuple[Any, ...]) -> Any:
    """A ragged tensor has no one shape, so its parts are listed, under torch's names for them."""
    record = Opaque("torch.nested.nested_tensor", ())
    if len(args) == 4:
        record._state = dict(zip(("buffer", "sizes", "strides", "offsets"), args, strict=True))
    elif len(args) == 1 and type(args[0]) is dict:
        record._state = args[0]
    else:
        return NotImplemented
    return record


def _graph_module(builder: Builder, args: tuple[Any, ...]) -> Any:
    """A module from torch.fx is a call on its attributes, and is named like any other module."""
    if not args or type(args[0]) is not dict:
        return NotImplemented
    module = Opaque("torch.fx.GraphModule", ())
    module._state = args[0]
    return module


def _finish_old(builder: Builder, target: Any, state: Any) -> Any:
    """The oldest tensors, Variables and Parameters get their data from their state."""
    if type(state) is tuple and len(state) == 4:
        return first_tensor(builder, state)
    if type(state) is tuple and len(state) == 5 and type(state[0]) is Tensor:
        return state[0]
    return _with_state(builder, target, state) if type(target) is Tensor else NotImplemented


_WRAPPER = "torch._utils._rebuild_wrapper_subclass"
_SUBCLASS_CALLS = [
    f"{module}._rebuild_from_type{version}"
    for module in ("torch._tensor", "torch.tensor")
    for version in ("", "_v2")
]
_VARIABLES = (
    "torch.nn.parameter.Parameter",
    "torch.autograd.variable.Variable",
    "torch.autograd.Variable",
)
_OLD_TENSORS = [f"{m}.{kind}Tensor" for m in ("torch", "torch.cuda") for kind in ("", *CLASSIC)]

WRAPPERS = Vocabulary(
    calls={
        "torch._utils._rebuild_parameter": _parameter,
        "torch._utils._rebuild_parameter_with_state": _parameter,
        "torch._utils._rebuild_nested_tensor": _nested,
        "torch.nested._internal.nested_tensor._rebuild_njt": _nested,
        _WRAPPER: _wrapper,
        "torch.fx.graph_module.reduce_graph_module": _graph_module,
        **dict.fromkeys(_SUBCLASS_CALLS, _subclass),
        **dict.fromkeys(_VARIABLES, _parameter),
    },
    finishes=dict.fromkeys(("", "torch.tensor.Tensor", *_VARIABLES, *_OLD_TENSORS), _finish_old),
)
