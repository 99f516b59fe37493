"""Python's own containers and values, as pickles spell them."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from loadstone._pickles.objects import Builder, Call, Vocabulary
from loadstone._pickles.tape import Blob, FileBlob
from loadstone._trees.opaque import Opaque, is_reference

_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (list, dict, set, int, float, str)}
_LATIN1 = ("latin1", "latin-1")


def _mapping(kind: Callable[[], dict[Any, Any]]) -> Call:
    def build(builder: Builder, args: tuple[Any, ...]) -> Any:
        if not args:
            return kind()
        if len(args) > 1 or not isinstance(args[0], dict | list | tuple):
            return NotImplemented
        builder.charge(len(args[0]))
        pairs = args[0].items() if isinstance(args[0], dict) else args[0]
        if not all(type(pair) in (list, tuple) and len(pair) == 2 for pair in pairs):
            return NotImplemented
        mapping = kind()
        builder.set_items(mapping, pairs)
        return mapping

    return build


def _collection(kind: Callable[[Any], Any]) -> Call:
    def build(builder: Builder, args: tuple[Any, ...]) -> Any:
        if len(args) > 1 or (args and type(args[0]) not in (list, tuple)):
            return NotImplemented
        values = args[0] if args else ()
        builder.charge(len(values))
        return kind(map(builder.key, values) if kind in (set, frozenset) else values)

    return build


def _defaultdict(builder: Builder, args: tuple[Any, ...]) -> Any:
    if len(args) > 1:
        return NotImplemented
    known = args and is_reference(args[0], *_FACTORIES)
    return defaultdict(_FACTORIES[args[0]._type_name] if known else None)


def _deque(builder: Builder, args: tuple[Any, ...]) -> Any:
    values, most = (*args, None, None)[:2]
    if type(values or ()) not in (list, tuple) or not (most is None or _is_size(most)):
        return NotImplemented
    builder.charge(16 + len(values or ()))
    return deque(values or (), most)


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def _bytes(builder: Builder, args: tuple[Any, ...]) -> Any:
    match args:
        case ():
            return b""
        case (bytes() as data,):
            return data
        case (FileBlob() as blob, str() as encoding) if encoding in _LATIN1:
            builder.charge(blob.stored.size // 256)  # the memo can give it again and again
            return builder.file_or_bytes(blob.source())
        case (Blob() as blob, str() as encoding) if encoding in _LATIN1:
            return blob
        case (str() as text, str() as encoding) if encoding in _LATIN1:
            builder.charge(len(text) // 32)
            return text.encode("latin-1")
    return NotImplemented


def _bytearray(builder: Builder, args: tuple[Any, ...]) -> Any:
    data = _bytes(builder, args)
    if type(data) is not bytes:
        return data
    builder.charge(len(data) // 32)
    return bytearray(data)


def _complex(builder: Builder, args: tuple[Any, ...]) -> Any:
    return (
        complex(*args) if len(args) == 2 and all(type(a) is float for a in args) else NotImplemented
    )


def _range(builder: Builder, args: tuple[Any, ...]) -> Any:
    small = len(args) == 3 and all(type(arg) is int and _is_size(abs(arg)) for arg in args)
    return range(*args) if small and args[2] else NotImplemented


def _reconstructor(builder: Builder, args: tuple[Any, ...]) -> Any:
    """How protocols 0 and 1 make an instance: its class, its built-in base, the base's value."""
    if len(args) != 3 or type(args[0]) is not Opaque:
        return NotImplemented
    record, value = Opaque(args[0]._type_name, ()), args[2]
    if type(value) is dict:
        record._items = value
    elif type(value) is list:
        record._elements = value
    elif value is not None:
        record._args = value if type(value) is tuple else (value,)
    return record


def _new_object(builder: Builder, args: tuple[Any, ...]) -> Any:
    if not args or type(args[0]) is not Opaque:
        return NotImplemented
    builder.charge(len(args))
    return Opaque(args[0]._type_name, args[1:])


def _dill_type(builder: Builder, args: tuple[Any, ...]) -> Any:
    if len(args) != 1 or type(args[0]) is not str or len(args[0]) > 100:
        return NotImplemented
    return Opaque(f"builtins.{args[0]}")


def _dill_setattr(builder: Builder, args: tuple[Any, ...]) -> Any:
    """Dill reaches setattr as getattr(dill._dill, "_setattr", setattr)."""
    spelled = len(args) == 3 and is_reference(args[0], "dill._dill")
    return args[2] if spelled and is_reference(args[2], "builtins.setattr") else NotImplemented


def _set_cell(builder: Builder, args: tuple[Any, ...]) -> Any:
    """Dill fills a closure with a call whose result it throws away."""
    match args:
        case (Opaque(_type_name="dill._dill._create_cell", _called=True) as cell, str(name), value):
            cell._state = {name: value}
            return None
    return NotImplemented


CONTAINERS = Vocabulary(
    {
        "builtins.dict": _mapping(dict),
        "collections.OrderedDict": _mapping(OrderedDict),
        "collections.Counter": _mapping(Counter),
        "collections.defaultdict": _defaultdict,
        "collections.deque": _deque,
        "builtins.list": _collection(list),
        "builtins.tuple": _collection(tuple),
        "builtins.set": _collection(set),
        "builtins.frozenset": _collection(frozenset),
        "builtins.bytes": _bytes,
        "_codecs.encode": _bytes,
        "builtins.bytearray": _bytearray,
        "builtins.complex": _complex,
        "builtins.range": _range,
        "builtins.xrange": _range,
        "copyreg._reconstructor": _reconstructor,
        "copyreg.__newobj__": _new_object,
        "builtins.getattr": _dill_setattr,
        "builtins.setattr": _set_cell,
        "dill._dill._load_type": _dill_type,
    }
)
