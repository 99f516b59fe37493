"""Loading as `torch.load` does: on the saved devices, and with standard values as themselves."""

from __future__ import annotations

import argparse
import contextlib
import decimal
import fractions
import importlib
import types
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from loadstone._engine.stored import Stored
from loadstone._errors import FormatError, UsageError
from loadstone._formats.reading import Input
from loadstone._formats.torch import legacy
from loadstone._frameworks import get_framework
from loadstone._limits import DEFAULT_LIMITS, LimitUsage
from loadstone._loading.load import read_tensors, with_arrays
from loadstone._models.model import Model
from loadstone._models.opening import open_model
from loadstone._storage.folders import Folder
from loadstone._storage.memory import Memory
from loadstone._tensors.tensor import Tensor, dtype_of, node_of, stays_numpy
from loadstone._text import quoted
from loadstone._trees.opaque import Opaque, attributes
from loadstone._trees.rebuild import rebuild
from loadstone._trees.standard import standard_value

_NAMESPACES = {
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
}
_HEAD = 64
_LONGEST_NUMBER = 100  # characters


def load_as_torch(source: Any, map_location: Any, *, mmap: bool, plain_only: bool) -> Any:
    adapter = get_framework("torch")
    with contextlib.closing(open_model(_next_save(source), verify=not mmap)) as model:
        for name, tensor in model.tensors.items():
            if (
                tensor.encoding
                and dtype_of(tensor).name != "float4_e2m1fn"
                and model.format.startswith("torch")
            ):
                raise _cannot_make(model, f"{quoted(name)} as a {tensor.encoding} tensor")
        saved = {id(tensor): _saved_device(model, tensor) for tensor in model.tensors.values()}
        targets = {location: _target(location, map_location) for location in set(saved.values())}
        places = set(targets.values())
        if len(places) == 1:
            array = read_tensors(model, adapter, places.pop(), mmap=mmap)
        else:
            array = _moved(
                read_tensors(model, adapter, None), lambda t: targets[saved.get(id(t), "cpu")]
            )
        array = _with_gradients(array, model)
        reviver = _Reviver(model, array, plain_only)
        tree = with_arrays(model, array, reviver.revive, "torch")
    if type(tree) is Opaque:
        raise _cannot_make(model, f"a {tree._type_name}")
    return tree


def _cannot_make(model: Model, what: str) -> FormatError:
    return FormatError(
        model.label,
        f"torch_load cannot give {what}. loadstone.load reads the file all the same, with objects "
        "as inert records and tensors as dense ones.",
    )


def _next_save(source: Any) -> Any:
    """torch.load starts where a file object stands, and older saves may follow one another."""
    if not hasattr(source, "read") or not source.seekable():
        return source
    start, head = source.tell(), source.read(_HEAD)
    source.seek(start)
    if not isinstance(head, bytes) or not (start or legacy.is_legacy(head)):
        return source
    data = source.read()
    file = Input(Memory(data), "", Folder(""), LimitUsage(DEFAULT_LIMITS), [])
    legacy.read(file)
    source.seek(start + file.span.stop)
    return memoryview(data)[: file.span.stop]


def _saved_device(model: Model, tensor: Tensor) -> str:
    leaves = (leaf for leaf in node_of(tensor).leaves() if isinstance(leaf, Stored))
    return next((model.origin.devices.get(leaf.source, "cpu") for leaf in leaves), "cpu")


def _target(location: str, map_location: Any) -> Any:
    adapter, torch = get_framework("torch"), importlib.import_module("torch")
    if isinstance(map_location, Mapping):
        map_location = map_location.get(location)
    elif callable(map_location):  # it is asked once for each device, with an empty storage
        moved = map_location(torch.UntypedStorage(0), location)
        map_location = None if moved is None else moved.device
    elif not isinstance(map_location, str | torch.device | None):
        raise UsageError(f"map_location is a device, a dict or a function, not {map_location!r}.")
    try:
        adapter.check_device(location if map_location is None else map_location)
    except UsageError:
        if map_location is not None:
            raise
        return torch.device("cpu")
    return torch.device(location if map_location is None else map_location)


def _with_gradients(array: Callable[[Tensor], Any], model: Model) -> Callable[[Tensor], Any]:
    torch = importlib.import_module("torch")
    made: dict[int, Any] = {}

    def as_saved(tensor: Tensor) -> Any:
        if (node := node_of(tensor)) not in model.origin.gradients:
            return array(tensor)
        if id(node) not in made:
            is_parameter, wanted = model.origin.gradients[node]
            values = array(tensor).detach()
            values.requires_grad_(wanted and (values.is_floating_point() or values.is_complex()))
            made[id(node)] = (
                torch.nn.Parameter(values, values.requires_grad) if is_parameter else values
            )
        return made[id(node)]

    return as_saved


def _moved(
    array: Callable[[Tensor], Any], target: Callable[[Tensor], Any]
) -> Callable[[Tensor], Any]:
    made: dict[int, Any] = {}

    def moved(tensor: Tensor) -> Any:
        if id(own := array(tensor)) not in made:
            made[id(own)] = own if stays_numpy(tensor) else own.to(target(tensor))
        return made[id(own)]

    return moved


class _Reviver:
    def __init__(self, model: Model, array: Callable[[Tensor], Any], plain_only: bool) -> None:
        self._model, self._array, self._plain_only = model, array, plain_only
        self._namespaces: dict[int, Any] = {}

    def revive(self, record: Opaque) -> Any | None:
        name, state = record._type_name, attributes(record)
        if name in _NAMESPACES and record._called and state is not None:
            if id(record) not in self._namespaces:  # it may hold itself
                own = self._namespaces[id(record)] = _NAMESPACES[name]()
                vars(own).update(rebuild(state, self._array, self.revive))
            return self._namespaces[id(record)]
        for value in (
            standard_value(record),
            _number(record),
            get_framework("torch").revive(name, record._args),
        ):
            if value is not None:
                return value
        if self._plain_only:
            raise _cannot_make(self._model, f"a {name} with weights_only=True")
        return None


def _number(record: Opaque) -> Any | None:
    with contextlib.suppress(ValueError, ArithmeticError):
        match record._type_name, record._args, record._state:
            case "decimal.Decimal", (str(text),), None if len(text) < _LONGEST_NUMBER:
                return decimal.Decimal(text)
            case "fractions.Fraction", (int(above), int(below)), None:
                return fractions.Fraction(above, below)
            case "uuid.UUID", (), {"int": int(number)}:
                return uuid.UUID(int=number)
    return None
