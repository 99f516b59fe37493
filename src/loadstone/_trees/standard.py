"""Pickled values of the standard library that are safe to make again: paths and dates.

Each is built from a fixed class and checked arguments. No name from a file is ever imported.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any

from loadstone._trees.opaque import Opaque

_POSIX_PATHS = ("PosixPath", "PurePosixPath")
_WINDOWS_PATHS = ("WindowsPath", "PureWindowsPath")
_PACKED_SIZES = {"date": 4, "time": 6, "datetime": 10}  # each pickles as one string of bytes


def standard_value(record: Opaque) -> Any | None:
    """The path, date, time or duration that a record stands for, or None."""
    module, _, name = record._type_name.rpartition(".")
    if not record._called or record._state or record._kwargs:
        return None
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if module in ("pathlib", "pathlib._local") and name in (*_POSIX_PATHS, *_WINDOWS_PATHS):
            return _path(name, record._args)
        if module == "datetime":
            return _time(name, record._args)
    return None


def make_path(parts: tuple[str, ...], *, is_windows: bool) -> Any:
    """A usable path if it is of this system's kind, and else a pure one."""
    import pathlib

    if is_windows == (os.name == "nt"):
        return pathlib.Path(*parts)
    return pathlib.PureWindowsPath(*parts) if is_windows else pathlib.PurePosixPath(*parts)


def _path(name: str, parts: tuple[Any, ...]) -> Any:
    import pathlib

    if name.startswith("Pure"):
        return (pathlib.PureWindowsPath if "Windows" in name else pathlib.PurePosixPath)(*parts)
    return make_path(parts, is_windows=name in _WINDOWS_PATHS)


def _time(name: str, arguments: tuple[Any, ...]) -> Any | None:
    import datetime

    match name, arguments:
        case "timedelta", (int(days), int(seconds), int(microseconds)):
            return datetime.timedelta(days, seconds, microseconds)
        case "timezone", (Opaque(_type_name="datetime.timedelta") as offset, *label):
            duration: Any = standard_value(offset)
            return datetime.timezone(duration, *label)
        case _, (bytes(packed), *zones) if len(packed) == _PACKED_SIZES.get(name):
            known = [standard_value(zone) for zone in zones if _is_timezone(zone)]
            if len(known) == len(zones) and None not in known:
                value = getattr(datetime, name)(packed, *known)
                # The packed form is taken unchecked, so it may hold a 40th day.
                type(value).fromisoformat(value.isoformat())
                return value
    return None


def _is_timezone(value: Any) -> bool:
    return type(value) is Opaque and value._type_name == "datetime.timezone"
