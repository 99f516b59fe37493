"""Partial downloads. Each has one writer, whose name it bears, so none needs a lock."""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from loadstone._errors import DamagedError
from loadstone._progress import progress_bar
from loadstone._storage.remote.base import RemoteFile
from loadstone._storage.remote.cache_paths import digest

_STEP = 256 << 10
_PARKED = "parked"
_ABANDONED_SECONDS = 600  # longer than a living writer waits for its server
_STALLED_SECONDS = 15


def sha256_of(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_sha256(label: str, found: str, wanted: str) -> None:
    if found != wanted:
        raise DamagedError(
            label, f"its SHA-256 is {found}, but should be {wanted}. Check the source and the sum."
        )


@contextlib.contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """Wait while another holder of the folder's lock makes headway.

    One that makes none may be stopped, or be the very call that a signal handler has interrupted.
    """
    import filelock

    lock = filelock.FileLock(folder / "lock")
    sizes, since = None, time.monotonic()
    while not lock.is_locked and time.monotonic() - since < _STALLED_SECONDS:
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            with contextlib.suppress(FileNotFoundError):
                now = {part.name: part.stat().st_size for part in folder.glob("*.part")}
                if now != sizes:
                    sizes, since = now, time.monotonic()
        except (OSError, NotImplementedError):  # this disk has no locks
            break
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def partial_file(folder: Path, version: str | None) -> Iterator[Path]:
    """A path of our own, holding what an earlier writer left of that version, if anything.

    If the block fails, what it wrote is left for the next, unless there is no version to go by.
    """
    token = os.urandom(8).hex()
    own = folder / f"{version}.{_machine()}-{os.getpid()}.{token}.part"
    for other in folder.glob("*.part"):
        with contextlib.suppress(OSError, ValueError):  # another has just taken it
            its_version, writer, _, _ = other.name.split(".")
            if _is_abandoned(other, writer):
                if its_version == version and not own.exists():
                    other.rename(own)
                    os.utime(own)
                else:
                    other.unlink()
    try:
        yield own
    except BaseException:
        if version:
            with contextlib.suppress(OSError):
                own.rename(folder / f"{version}.{_PARKED}.{token}.part")
        raise
    finally:
        own.unlink(missing_ok=True)


def _machine() -> str:
    """Tells apart the places in which a process id has one meaning, containers included."""
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return digest(f"{socket.gethostname()} {namespace}")[:16]


def _is_abandoned(part: Path, writer: str) -> bool:
    if writer == _PARKED or time.time() - part.stat().st_mtime > _ABANDONED_SECONDS:
        return True
    machine, _, pid = writer.partition("-")
    if machine == _machine() and sys.platform != "win32":  # there, any signal kills
        try:
            os.kill(int(pid), 0)
        except ProcessLookupError:
            return True
    return False


def download(part: Path, file: RemoteFile, *, summed: bool, progress: bool) -> str:
    """Write what the part lacks of the file, and return its SHA-256 if that is wanted."""
    size = file.size if file.sized else None
    # Shards open on several threads, whose bars would overwrite one another.
    shown = progress and threading.current_thread() is threading.main_thread()
    buffer = memoryview(bytearray(_STEP))
    part.touch()
    # Not appended: should a writer that was given up for dead wake, it writes the same bytes.
    with (
        open(part, "r+b") as out,
        progress_bar(shown, file.label.rpartition("/")[2], size) as advance,
    ):
        if size is None or out.seek(0, os.SEEK_END) > size:
            out.truncate(0)
        out.seek(0)
        sha256 = hashlib.file_digest(out, "sha256") if summed else hashlib.sha256()
        have = out.seek(0, os.SEEK_END)
        if advance:
            advance(have)
        with contextlib.closing(file.transfer(have, size, lambda _: buffer)) as chunks:
            for chunk in chunks:
                out.write(chunk)
                out.flush()
                if summed:
                    sha256.update(chunk)
                if advance:
                    advance(len(chunk))
        os.fsync(out.fileno())
    try:
        file.confirm()
    except BaseException:
        part.unlink()  # it may hold bytes of another version
        raise
    return sha256.hexdigest()
