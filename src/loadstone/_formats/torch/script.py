"""TorchScript archives. Their code is never read: the attributes alone give the names."""

from __future__ import annotations

import contextlib
import re
from typing import TYPE_CHECKING, Any

from loadstone._errors import FormatError
from loadstone._formats.torch.legacy import TORCH
from loadstone._formats.torch.quantized import PerTensor
from loadstone._formats.torch.storages import make_storage
from loadstone._formats.torch.tensors import strided
from loadstone._pickles.objects import Builder, Vocabulary
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted
from loadstone._trees.contents import Contents
from loadstone._trees.naming import holds_tensors, unique
from loadstone._trees.opaque import Opaque

if TYPE_CHECKING:
    from loadstone._formats.torch.records import Records

_EXTRA_BYTES = 1 << 20
_STORAGES = {
    **{"FLOAT": "Float", "DOUBLE": "Double", "FLOAT16": "Half", "BOOL": "Bool", "UINT8": "Byte"},
    **{"INT8": "Char", "INT16": "Short", "INT32": "Int", "INT64": "Long"},
}
_QUANTIZED = {"UINT8": "quint8", "INT8": "qint8", "INT32": "qint32"}


def _first(builder: Builder, args: tuple[Any, ...]) -> Any:
    return args[0] if args else NotImplemented


_TAGS = [f"build_{kind}list" for kind in ("int", "double", "bool", "tensor")]
_SCRIPT = TORCH | Vocabulary(
    {f"torch.jit._pickle.{name}": _first for name in (*_TAGS, "restore_type_tag")}
)


def read(records: Records) -> Contents:
    module = records.unpickle("data.pkl", "data/", _SCRIPT)
    constants = records.unpickle("constants.pkl", "constants/", _SCRIPT)
    if type(module) is not Opaque or type(constants) is not tuple:
        raise records.file.damaged("its pickles do not hold a TorchScript module")
    return _contents(records, module, dict(enumerate(constants)))


def _contents(records: Records, module: Opaque, constants: dict[int, Any]) -> Contents:
    """Tracing and freezing turn tensors into constants, named here as the code names them."""
    charge = Builder(records.file.label, records.file.usage, _SCRIPT).charge
    held = {f"c{at}": value for at, value in constants.items() if holds_tensors(value, charge)}
    if held and type(module._state) is dict:
        module._state[unique("CONSTANTS", {}, module._state)] = held
    elif held:  # the module has a __getstate__ of its own
        module._kwargs = {"CONSTANTS": held}
    contents = records.contents("torchscript", module)
    contents.metadata.update(_extra_files(records))
    return contents


def _extra_files(records: Records) -> dict[str, str]:
    """The short texts among those given to `torch.jit.save` as `_extra_files`."""
    texts, room, folder = {}, _EXTRA_BYTES, f"{records.root}extra/"
    for path in records.archive.entries:
        if path.startswith(folder) and not path.endswith("/"):
            source = records.source(path.removeprefix(records.root))
            if source.size <= room:
                room -= source.size
                with contextlib.suppress(UnicodeDecodeError):
                    texts[path.removeprefix(folder)] = source.read_all().decode()
    return texts


def read_early(records: Records) -> Contents | None:
    """PyTorch 1.0 to 1.2 described the module in model.json, and numbered its tensors."""
    file = records.file
    text = records.text("model.json")
    if '"mainModule"' not in text:
        return None
    return _EarlyScript(records, file.json(text, "its model.json")).contents()


class _EarlyScript:
    def __init__(self, records: Records, model: Any) -> None:
        self._records, self._model = records, model
        self._builder = Builder(records.file.label, records.file.usage, _SCRIPT)
        self._tensors = [self._tensor(entry) for entry in self._field(model, "tensors", list)]
        self._unused = dict(enumerate(self._tensors))
        self._attributes = self._read_attributes() if "attributes.pkl" in records else ()

    def contents(self) -> Contents:
        module = self._module(self._field(self._model, "mainModule", dict), 1)
        return _contents(self._records, module, self._unused)

    def _garbled(self) -> Exception:
        return self._builder.damaged("its model.json does not describe a module")

    def _field(self, message: Any, name: str, kind: type) -> Any:
        """Protobuf's JSON leaves out what is empty."""
        value = message.get(name, kind()) if type(message) is dict else None
        if type(value) is not kind:
            raise self._garbled()
        return value

    def _number(self, value: Any) -> int:
        """Protobuf's JSON gives 64-bit integers as text."""
        if type(value) not in (int, str) or not re.fullmatch(r"-?[0-9]{1,18}", str(value)):
            raise self._garbled()
        return int(value)

    def _pick(self, values: Any, number: Any) -> Any:
        if not 0 <= self._number(number) < len(values):
            raise self._garbled()
        return values[self._number(number)]

    def _use(self, number: Any) -> Any:
        self._unused.pop(self._number(number), None)
        return self._pick(self._tensors, number)

    def _tensor(self, entry: Any) -> Tensor:
        self._builder.charge(35)
        kind = self._field(entry, "dataType", str) or "FLOAT"
        if kind not in _STORAGES:
            raise FormatError(
                self._builder.file,
                f"loadstone does not know the tensor type {quoted(kind)}. Upgrade loadstone.",
            )
        source = self._records.source(self._field(self._field(entry, "data", dict), "key", str))
        storage = make_storage(source, Opaque(f"torch.{_STORAGES[kind]}Storage"))
        sizes, steps = (
            [self._number(number) for number in self._field(entry, name, list)]
            for name in ("dims", "strides")
        )
        node = strided(self._builder, (storage, self._number(entry.get("offset", 0)), sizes, steps))
        if not self._field(entry, "isQuantized", bool):
            return Tensor(node)
        scale, zero = entry.get("scale"), self._number(entry.get("zeroPoint", 0))
        if type(scale) not in (int, float) or not abs(scale) < 1e300:
            raise self._garbled()
        if kind not in _QUANTIZED or not -(1 << 31) <= zero < 1 << 31:
            raise self._garbled()
        return Tensor(PerTensor(node, float(scale), zero), _QUANTIZED[kind])

    def _read_attributes(self) -> Any:
        numbered = Vocabulary(
            calls={
                "torch.jit._pickle.build_tensor_from_id": lambda _, args: self._use(
                    args[0] if args else None
                )
            },
            finishes={
                "__main__.TensorID": lambda _, __, state: self._use(state),
                "__main__.IntList": lambda _, __, state: state,
            },
        )
        values = self._records.unpickle("attributes.pkl", "tensors/", _SCRIPT | numbered)
        if type(values) not in (tuple, list):
            raise self._builder.damaged("its attributes.pkl does not hold a list")
        return values

    def _module(self, message: Any, depth: int) -> Opaque:
        file = self._records.file
        file.limits._check("depth", depth, file.label, "the nesting of its modules")
        self._builder.charge(16)
        module, state = Opaque("torch.jit.ScriptModule", ()), dict[str, Any]()
        repeats: dict[str, int] = {}

        def add(part: Any, value: Any) -> None:
            state[unique(self._field(part, "name", str), repeats, state)] = value

        for part in self._field(message, "parameters", list):
            add(part, self._use(self._field(part, "tensorId", str) or 0))
        for part in self._field(message, "attributes", list):
            number = self._field(part, "id", str) or 0
            if number != "-1":  # which marks one that __setstate__ makes
                add(part, self._pick(self._attributes, number))
        if message.get("getStateAttributeId", "-1") != "-1":
            add({"name": "state"}, self._pick(self._attributes, message["getStateAttributeId"]))
        for part in self._field(message, "submodules", list):
            add(part, self._module(part, depth + 1))
        module._state = state
        return module
