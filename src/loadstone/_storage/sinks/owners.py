"""Naming a writer's hidden folder, so that others can tell when the writer has died.

A lock could not tell: on some network mounts, each node sees only its own.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
import zlib

PREFIX = ".loadstone-partial-"
_NAME = re.compile(rf"{re.escape(PREFIX)}([0-9a-f]{{8}})-([0-9]{{1,9}})-[0-9a-f]+")
IDLE_SECONDS = 24 * 3600  # after which a writer on another machine is taken for dead

_ours: set[str] = set()


def new_name() -> str:
    name = f"{PREFIX}{machine()}-{os.getpid()}-{os.urandom(8).hex()}"
    _ours.add(name)
    return name


def give_up(name: str) -> None:
    """From now on, this process takes the folder for a dead writer's."""
    _ours.discard(name)


def has_died(name: str) -> bool | None:
    """Whether the writer of that name is gone. None if it cannot be told from this machine."""
    owner = _NAME.fullmatch(name)
    if owner and owner[1] == machine() and sys.platform != "win32":
        pid = int(owner[2])
        return name not in _ours if pid == os.getpid() else not _is_running(pid)
    return None


def is_abandoned(path: str) -> bool:
    died = has_died(os.path.basename(path))
    return time.time() - _last_change(path) > IDLE_SECONDS if died is None else died


def machine() -> str:
    """The same for processes that can see one another."""
    host = os.uname().nodename if hasattr(os, "uname") else ""
    namespace = 0
    with contextlib.suppress(OSError):
        namespace = os.stat("/proc/self/ns/pid").st_ino
    return f"{zlib.crc32(f'{host} {namespace}'.encode()):08x}"


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # another user's
        pass
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
        return status.read().rpartition(b")")[2].split()[:1] != [b"Z"]  # dead, but not yet reaped
    return True


def _last_change(path: str) -> float:
    times = [os.lstat(path).st_mtime]
    for folder, _, files in os.walk(path):
        times += [os.lstat(os.path.join(folder, name)).st_mtime for name in files]
    return max(times)
