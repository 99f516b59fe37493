"""A local folder as a sink. Files are written out of sight, and appear whole and durable."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import TracebackType
from typing import Self

from loadstone._errors import LoadstoneError, SourceError, io_error
from loadstone._storage.durable import link_or_copy, sync_folder
from loadstone._storage.folders import Folder, LocalFolder
from loadstone._storage.sinks import owners, switch
from loadstone._storage.sinks.base import Chunks, Sink, Superseded

_LOCK = ".loadstone-lock"
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


class LocalSink(Sink):
    """Stages its files in a hidden folder inside the destination, where they can be written in
    any order, by any process.

    `replaces` is the file whose permissions the new ones get, unless they replace a namesake.
    """

    def __init__(self, folder: str, label: str, replaces: Sequence[str] = ()) -> None:
        self.path, self.label = Path(os.path.realpath(folder)), label
        self._replaces = replaces
        self._made: list[Path] = []
        self._staging: Path | None = None

    def folder(self) -> Folder:
        return LocalFolder(str(self.path))

    def __enter__(self) -> Self:
        try:
            missing = self.path
            while not os.path.lexists(missing):
                self._made.append(missing)
                missing = missing.parent
            if not missing.is_dir():
                raise SourceError(self.label, f"{missing} is not a folder. Choose another path.")
            self._staging = self.path / owners.new_name()
            (self._staging / switch.NEW).mkdir(parents=True)
            self._keep_private(self._staging)
            _remove_leftovers(self.path)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def _keep_private(self, staging: Path) -> None:
        """What replaces a private file is private while it is written, too."""
        old = self._old_status(self._replaces)
        if old and not old.st_mode & _OTHERS:
            with contextlib.suppress(OSError):
                staging.chmod(staging.stat().st_mode & ~_OTHERS)

    def staged(self, name: str) -> str:
        """Where to write the file that is to get this name. Its writer syncs it."""
        assert self._staging
        path = self._staging / switch.NEW / name
        if "/" in name:
            path.parent.mkdir(parents=True, exist_ok=True)
        return str(path)

    def scratch(self, name: str) -> str:
        """A path for anything else, which goes when the transaction ends."""
        assert self._staging
        return str(self._staging / name)

    def put(self, name: str, size: int, chunks: Chunks) -> None:
        with open(self.staged(name), "wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())

    def commit(self, names: Sequence[str], superseded: Callable[[Folder], Superseded]) -> None:
        for name in names:
            self._require_replaceable(name)
            self._inherit_permissions(name)
        if len(names) == 1 and "/" not in names[0] and not (self.path / _LOCK).exists():
            old = superseded(self.folder())
            if not old.removed and not old.set_aside:
                os.replace(self.staged(names[0]), self.path / names[0])
                sync_folder(str(self.path))
                self._sync_made()
                return
        _exclusively(self.path, lambda: self._switch(names, superseded(self.folder())))
        self._sync_made()

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            try:
                (shutil.rmtree if name.endswith("/") else os.unlink)(self.path / name)
            except FileNotFoundError:
                pass
            except OSError as error:
                raise io_error(str(self.path / name), "remove it", error) from error

    def _switch(self, names: Sequence[str], old: Superseded) -> None:
        assert self._staging
        for name, new_name in old.set_aside.items():
            link_or_copy(str(self.path / name), self.staged(new_name))
        changing = [*old.set_aside.values(), *old.set_aside, *reversed(old.removed), *names]
        switch.switch(self._staging, list(dict.fromkeys(changing)))

    def _sync_made(self) -> None:
        for folder in self._made:
            sync_folder(str(folder.parent))

    def _require_replaceable(self, name: str) -> None:
        path = self.path / name
        if path.is_dir() and not path.is_symlink():
            raise SourceError(str(path), "a folder is in the way of this file. Move it away.")
        if path.parent != Path(os.path.realpath(path.parent)):
            raise SourceError(
                str(path.parent),
                "this is a link to another folder, which writing here would change. Remove the "
                "link, or choose another target.",
            )

    def _inherit_permissions(self, name: str) -> None:
        if old := self._old_status([name, *self._replaces]):
            with contextlib.suppress(OSError, AttributeError):  # not a group of this user's
                os.chown(self.staged(name), -1, old.st_gid)
            with contextlib.suppress(OSError):  # a file system without permissions
                os.chmod(self.staged(name), old.st_mode & 0o777)

    def _old_status(self, names: Sequence[str]) -> os.stat_result | None:
        for name in names:
            with contextlib.suppress(OSError):
                status = os.stat(self.path / name)
                if stat.S_ISREG(status.st_mode):
                    return status
        return None

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._staging:
            if not switch.is_under_way(self._staging):  # or else the next writer finishes it
                shutil.rmtree(self._staging, ignore_errors=True)
            owners.give_up(self._staging.name)
        if error is not None:
            for folder in self._made:
                with contextlib.suppress(OSError):
                    folder.rmdir()
        if isinstance(error, OSError) and not isinstance(error, LoadstoneError):
            raise io_error(self.label, "write it", error) from error


def write_file(path: str, data: bytes) -> None:
    """One small file, which appears whole."""
    folder, name = os.path.split(os.path.realpath(path))
    with LocalSink(folder, path) as sink:
        sink.put(name, len(data), [data])
        sink.commit([name], lambda _: Superseded())


def close_gaps(folder: str) -> None:
    """For a reader, where a commit has no links: wait for it, or finish it if its writer died."""
    path = Path(os.path.realpath(folder))
    try:
        if any(map(switch.has_gap, _stagings(path))):
            _exclusively(path, lambda: None)
    except OSError as error:
        raise io_error(folder, "finish the save that was cut off there", error) from error


def _stagings(folder: Path) -> list[Path]:
    paths = (folder / name for name in os.listdir(folder) if name.startswith(owners.PREFIX))
    return [path for path in paths if not path.is_symlink()]


def _remove_leftovers(folder: Path) -> None:
    if (folder / _LOCK).exists() or any(map(switch.is_under_way, _stagings(folder))):
        _exclusively(folder, lambda: None)
    for staging in _stagings(folder):
        with contextlib.suppress(OSError):  # another user's, or just finished
            if owners.is_abandoned(str(staging)) and not switch.is_under_way(staging):
                shutil.rmtree(staging)


def _exclusively(folder: Path, action: Callable[[], None]) -> None:
    """Run the action while no other writer commits to the folder."""
    # A lease is a file made with O_EXCL, which holds between nodes where flock may not.
    from filelock import SoftFileLease

    def locked() -> None:
        with SoftFileLease(folder / _LOCK, poll_interval=0.005):
            for staging in _stagings(folder):
                if switch.is_under_way(staging):  # with the lock free, its writer is dead
                    switch.finish(staging)
            action()

    _apart_from_signals(locked)


def _apart_from_signals(action: Callable[[], None]) -> None:
    """Run an action to its end on a thread where no signal handler can run.

    A handler that saved to the same folder would otherwise wait for the lock that it interrupted.
    """
    if threading.current_thread() is not threading.main_thread():
        action()
        return
    errors: list[BaseException] = []
    done = threading.Lock()

    def run() -> None:
        try:
            action()
        except BaseException as error:  # raised again on the caller's thread
            errors.append(error)
        finally:
            finished.append(True)
            done.release()

    finished: list[bool] = []
    pid, thread = os.getpid(), threading.Thread(target=run, name="loadstone-commit")
    done.acquire()
    interruption: BaseException | None = None
    try:
        thread.start()
    except RuntimeError:  # no more threads
        run()
    except BaseException as error:
        if thread not in threading.enumerate():
            raise
        interruption = error
    while not finished and os.getpid() == pid:
        try:
            done.acquire(timeout=1)
        except BaseException as error:  # Ctrl-C takes effect when the folder is whole
            interruption = error
    if interruption or errors:
        raise interruption or errors[0]
