"""Files that are written out of sight and appear, whole and durable, by a rename."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import sys
import time
from types import TracebackType
from typing import Self

from loadstone._errors import LoadstoneError, SourceError, io_error
from loadstone._storage.descriptors import Descriptor

_PREFIX = ".loadstone-partial-"
_LOCK = ".lock"
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)


class Staging:
    """A hidden folder inside the destination, which is gone when the `with` block ends.

    Its owner holds a lock in it. That lets the next writer tell a killed writer's leftovers,
    which it removes, from a running writer's work.
    """

    def __init__(self, folder: str, label: str) -> None:
        self.folder, self._label = os.path.realpath(folder), label
        self._path = os.path.join(self.folder, _PREFIX + os.urandom(8).hex())
        self._made: list[str] = []
        self._lock: Descriptor | None = None

    def __enter__(self) -> Self:
        try:
            missing = self.folder
            while not os.path.lexists(missing):
                self._made.append(missing)
                missing = os.path.dirname(missing)
            if not os.path.isdir(missing):
                raise SourceError(self._label, f"{missing} is not a folder. Choose another path.")
            os.makedirs(self.folder, exist_ok=True)
            remove_leftovers(self.folder)
            while not self._claim():
                self._path = os.path.join(self.folder, _PREFIX + os.urandom(8).hex())
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def _claim(self) -> bool:
        """False if another writer's sweep took the folder before it was locked."""
        os.mkdir(self._path)
        try:
            self._lock = Descriptor(self.path(_LOCK), "a")
        except FileNotFoundError:
            return False
        return try_lock(self._lock) is not False and os.path.exists(self.path(_LOCK))

    def path(self, name: str) -> str:
        """Where to write the file that is to get this name."""
        return os.path.join(self._path, name)

    def write(self, name: str, data: bytes) -> None:
        with open(self.path(name), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def publish(self, staged: str, name: str | None = None) -> None:
        """Move a finished, synced file into the destination. `sync` makes that durable."""
        os.replace(self.path(staged), os.path.join(self.folder, name or staged))

    def sync(self) -> None:
        for folder in (self.folder, *map(os.path.dirname, self._made)):
            sync_folder(folder)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._lock:
            self._lock.close()
        shutil.rmtree(self._path, ignore_errors=True)
        if error is not None:
            for folder in self._made:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
        if isinstance(error, OSError) and not isinstance(error, LoadstoneError):
            raise io_error(self._label, "write it", error) from error


def try_lock(descriptor: Descriptor) -> bool | None:
    """True if the lock was free, False if it is held, None where there are no locks."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor.number, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor.number, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except (OSError, ImportError):
        return None
    return True


def remove_leftovers(folder: str) -> None:
    """Remove the staging folders of writers that died."""
    for name in os.listdir(folder):
        if name.startswith(_PREFIX):
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError):  # another user's, or just finished
                status = os.lstat(path)
                if not stat.S_ISDIR(status.st_mode):
                    continue
                lock = Descriptor(os.path.join(path, _LOCK), "a")
                free = try_lock(lock)
                if sys.platform == "win32":  # an open file cannot be deleted there
                    lock.close()
                if free or (free is None and time.time() - status.st_mtime > 7 * 86400):
                    shutil.rmtree(path)
                lock.close()


def link_or_copy(source: str, target: str) -> None:
    """Give a finished file a second name, or failing that a synced copy."""
    try:
        os.link(os.path.realpath(source), target)
    except (OSError, AttributeError):  # another file system, or one without hard links
        shutil.copyfile(source, target)
        with open(target, "r+b") as copy:
            os.fsync(copy.fileno())


def sync_folder(folder: str) -> None:
    """Make the names in a folder durable, where the system can."""
    try:
        number = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows cannot open a folder
        return
    try:
        os.fsync(number)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(number)
