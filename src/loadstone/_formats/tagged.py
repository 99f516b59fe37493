"""Plain trees as JSON that comes back exactly. docs/stored-format.md describes the tags."""

from __future__ import annotations

import base64
import json
import math
import struct
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

from loadstone._dtypes import DTYPES
from loadstone._errors import MismatchError
from loadstone._frameworks import RANDOM_KEY
from loadstone._numpy import np
from loadstone._tensors.tensor import Tensor, stays_numpy
from loadstone._text import quoted
from loadstone._trees.naming import LONE_TENSOR, SCALARS, join, unique
from loadstone._trees.plain import is_versions
from loadstone._trees.standard import make_path
from loadstone._trees.values import TIME_TYPES, FieldTuple, is_instance, is_path, is_time

_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_TAGS = {kind: tag for tag, kind in (_MAPPINGS | _COLLECTIONS).items()}
_CONTAINERS = (*_TAGS.values(), "fields")
_MOST_COLLISIONS = 64
_LONGEST_ALGORITHM = 100

TensorMaker = Callable[[str, bool, str | None], Tensor]
"""Takes a name, whether the tensor stays NumPy, and an encoding that the tree gives it."""
_EXACT_IN_JSON = 1 << 53  # other readers take numbers as doubles


class Encoder:
    """Also learns which version of the format the tree needs."""

    def __init__(self) -> None:
        self.version = 1
        self._names: dict[str, None] = {}
        self._repeats: dict[str, int] = {}

    def encode(self, node: Any, path: str | None = None) -> Any:
        kind = type(node)
        if kind in SCALARS:
            return _encode_value(node)
        if isinstance(node, Tensor):
            return self._tensor(node, path)
        if isinstance(node, dict):
            versions = getattr(node, "_metadata", None)
            tagged = {_TAGS[kind]: self._pairs(node, path)}
            return tagged | {"versions": self.encode(versions)} if versions else tagged
        if kind is FieldTuple:
            self.version = 2
            return {"fields": self._pairs(node._asdict(), path)}
        if kind in (list, tuple, deque):
            items = []
            for index, value in enumerate(node):
                items.append(self.encode(value, join(path, index)))
            if kind is deque:
                return {"deque": items, "maxlen": node.maxlen}
            return items if kind is list else {"tuple": items}
        if kind in (set, frozenset):  # sorted, so that equal input gives equal bytes
            _require_readable_keys(list(node), path)
            return {_TAGS[kind]: sorted(map(self.encode, node), key=json.dumps)}
        if is_path(node) or is_time(node):
            self.version = 2
            return _encode_path(node) if is_path(node) else _encode_time(node)
        return _encode_value(node)

    def _pairs(self, mapping: dict[Any, Any], path: str | None) -> list[Any]:
        _require_readable_keys(list(mapping), path)
        flat = []
        for key, value in mapping.items():
            flat += [self.encode(key), self.encode(value, join(path, key))]
        return flat

    def _tensor(self, tensor: Tensor, path: str | None) -> dict[str, str]:
        name = unique(LONE_TENSOR if path is None else path, self._repeats, self._names)
        self._names[name] = None
        if is_random_key(tensor):
            self.version = 2
            return {"key": name, "algorithm": str(tensor.encoding).removeprefix(RANDOM_KEY)}
        return {"array" if stays_numpy(tensor) else "tensor": name}


def is_random_key(tensor: Tensor) -> bool:
    return tensor.encoding is not None and tensor.encoding.startswith(RANDOM_KEY)


def _encode_path(path: Any) -> dict[str, str]:
    is_windows = is_instance(path, "pathlib", "PureWindowsPath")
    return {"windows_path" if is_windows else "posix_path": str(path)}


def _encode_time(value: Any) -> dict[str, Any]:
    tag = type(value).__name__
    if tag == "timedelta":
        return {tag: [value.days, value.seconds, value.microseconds]}
    return {tag: value.isoformat()}


def _encode_value(value: Any) -> Any:
    kind = type(value)
    if kind is int and abs(value) >= _EXACT_IN_JSON:
        return {"int": hex(value)}
    if kind is float and not math.isfinite(value):
        return {"float": struct.pack(">d", value).hex()}
    if kind in (type(None), bool, int, float, str):
        return value
    if kind is complex:
        return {"complex": [_encode_value(value.real), _encode_value(value.imag)]}
    if kind is range:
        return {"range": [_encode_value(n) for n in (value.start, value.stop, value.step)]}
    if kind in (bytes, bytearray):
        return {kind.__name__: base64.b64encode(value).decode()}
    carrier = DTYPES[value.dtype.name].carrier
    little = np.asarray(value).view(carrier).astype(carrier.newbyteorder("<"))
    return {"numpy": [value.dtype.name, little.tobytes().hex()]}


def differences(a: Any, b: Any, path: str | None = None) -> Iterator[str]:
    """The paths at which two encoded trees both have a value, and not the same one."""
    ours, theirs = _entries(a), _entries(b)
    if ours is None or theirs is None:
        if a != b and path is not None:
            yield path
        return
    for key, value in ours.items():
        if key in theirs and value != theirs[key]:
            yield from differences(value, theirs[key], join(path, key))


def _entries(data: Any) -> dict[Any, Any] | None:
    """The items of an encoded mapping whose keys are text or numbers."""
    tag = next(iter(data), None) if type(data) is dict else None
    if tag not in (*_MAPPINGS, "fields") or any(type(key) is dict for key in data[tag][::2]):
        return None
    return dict(zip(data[tag][::2], data[tag][1::2], strict=True))


def decode(data: Any, tensor: TensorMaker) -> Any:
    """Bad data raises ValueError, TypeError or OverflowError."""
    if type(data) is list:
        items = []
        for item in data:
            items.append(decode(item, tensor) if type(item) in (list, dict) else item)
        return items
    if type(data) is not dict:
        return data
    tag = next(iter(data), None)
    if tag in _CONTAINERS and type(data[tag]) is list:  # most of a long log, so it comes first
        return _decode_container(tag, data, tensor)
    match data:
        case {"tensor": str(name)}:
            return tensor(name, False, None)
        case {"array": str(name)}:
            return tensor(name, True, None)
        case {"key": str(name), "algorithm": str(algorithm)} if len(algorithm) < _LONGEST_ALGORITHM:
            return tensor(name, False, RANDOM_KEY + algorithm)
        case {"deque": list(items), "maxlen": None | int() as most}:
            return deque(decode(items, tensor), most)
        case {"int": str(digits)}:
            return int(digits, 16)
        case {"float": str(bits)} if len(bits) == 16:
            return struct.unpack(">d", int(bits, 16).to_bytes(8))[0]
        case {"complex": [_, _] as parts}:
            return complex(*decode(parts, tensor))
        case {"range": [_, _, _] as parts}:
            return range(*decode(parts, tensor))
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"bytearray": str(text)}:
            return bytearray(base64.b64decode(text, validate=True))
        case {"numpy": [str(name), str(digits)]} if name in DTYPES:
            dtype = DTYPES[name]
            little = np.frombuffer(bytes.fromhex(digits), dtype.carrier.newbyteorder("<"))
            return little.astype(dtype.carrier).view(dtype.numpy).reshape(())[()]
        case {"posix_path": str(text)}:
            return make_path((text,), is_windows=False)
        case {"windows_path": str(text)}:
            return make_path((text,), is_windows=True)
    for tag in TIME_TYPES:
        if tag in data:
            return _decode_time(tag, data[tag])
    for tag in _CONTAINERS:
        if type(data.get(tag)) is list:
            return _decode_container(tag, data, tensor)
    raise ValueError("a value has no known tag")


def _decode_time(tag: str, data: Any) -> Any:
    import datetime

    if tag == "timedelta":
        days, seconds, microseconds = data
        return datetime.timedelta(days, seconds, microseconds)
    return getattr(datetime, tag).fromisoformat(data)


def _decode_container(tag: str, data: dict[str, Any], tensor: TensorMaker) -> Any:
    items = decode(data[tag], tensor)
    if tag == "fields":
        fields = dict(zip(items[::2], items[1::2], strict=True)) if _are_text(items[::2]) else None
        if not fields:
            raise ValueError("a named tuple has no names for its fields")
        return FieldTuple(fields.values(), fields)
    if tag != "tuple":
        _check_keys(items[::2] if tag in _MAPPINGS else items)
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](items)
    mapping = _MAPPINGS[tag](dict(zip(items[::2], items[1::2], strict=True)))
    if tag == "ordered" and is_versions(versions := decode(data.get("versions"), tensor)):
        mapping._metadata = versions
    return mapping


def _are_text(keys: list[Any]) -> bool:
    return set(map(type, keys)) <= {str}


def _check_keys(keys: list[Any]) -> None:
    """Keys become names, and numbers can be chosen so that a table of them takes quadratic time."""
    if _are_text(keys):
        return
    others = [key for key in keys if type(key) is not str]
    for key in others:
        str(key)  # Python refuses an integer of more than 4,300 digits
    if len(others) > _MOST_COLLISIONS:
        if max(Counter(map(hash, others)).values()) > _MOST_COLLISIONS:
            raise ValueError("too many keys have one hash")


def _require_readable_keys(keys: list[Any], path: str | None) -> None:
    try:
        _check_keys(keys)
    except ValueError as error:
        raise MismatchError(
            f"the keys of {quoted(path) if path else 'the tree'} could not be read back "
            f"({error}). Turn them into text."
        ) from error
