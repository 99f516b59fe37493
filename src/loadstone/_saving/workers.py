"""Writing the files of a target on an executor, one task to a file.

An executor may run a task twice, at the same time, or after the job has ended. So each attempt
writes under a name of its own and renames the finished file, all inside one folder that only the
caller makes. Taking that folder away is what stops the attempts that are left.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import queue
from collections.abc import Iterator, Mapping
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, wait
from typing import Any, NamedTuple

from loadstone._engine.sweep import prepare_shared
from loadstone._errors import LoadstoneError, SourceError, UsageError, diverted, warn
from loadstone._formats.writing import Layout, Part
from loadstone._progress import Advance
from loadstone._saving.stream import write_file
from loadstone._storage.sinks.local import LocalSink

_POLL_SECONDS = 0.25
_STOP_SECONDS = 10  # for running tasks to notice the end; one that takes longer can do no harm


class _TaskResult(NamedTuple):
    warnings: list[str]


class _Task:
    """Holds one file's tensors, as references to where their bytes are."""

    def __init__(self, folder: str, number: int, work: Part | bytes | str):
        self._folder, self._number = folder, number
        self._work = work  # as it is, pickled, or the reason why it could not be

    def __reduce__(self) -> tuple[Any, ...]:
        # Some executors die or hang on what they cannot pickle or unpickle, so a task always can
        # be, and tells of its trouble when it runs.
        work = self._work
        if isinstance(work, tuple):
            try:
                work = _pickler().dumps(work)
            except (pickle.PickleError, TypeError, AttributeError) as error:
                work = str(error)
        return _Task, (self._folder, self._number, work)

    def _unpack(self) -> Part:
        if isinstance(self._work, str):
            raise UsageError(
                f"the tensors cannot be sent to another process: {self._work}. Open the source by "
                "its path, and give `apply` a function from a module, or install cloudpickle."
            )
        try:
            return pickle.loads(self._work) if isinstance(self._work, bytes) else self._work
        except (ImportError, AttributeError) as error:
            raise UsageError(
                f"a worker cannot rebuild its task: {error}. Install the same versions of "
                "loadstone and of your own modules on every worker."
            ) from error

    def write(self) -> _TaskResult | None:
        """None if the job's folder is not there: the job is over, or on another file system."""
        final = os.path.join(self._folder, str(self._number))
        attempt = f"{final}.{os.urandom(8).hex()}"
        done = _TaskResult([])
        token = diverted.set(done.warnings)
        try:
            os.stat(self._folder)
            writer, document = self._unpack()
            write_file(attempt, writer.plan(document), self._require_wanted, sparse=True)
            os.replace(attempt, final)
        except (OSError, LoadstoneError):
            if os.path.isdir(self._folder):
                raise
            return None
        finally:
            diverted.reset(token)
            with contextlib.suppress(OSError):
                os.unlink(attempt)
        return done

    def _require_wanted(self, _: int) -> None:
        os.stat(self._folder)


def write_shard(task: _Task) -> _TaskResult | None:
    """A function, so that a cluster's dashboard has a name to show."""
    return task.write()


def _pickler() -> Any:
    """cloudpickle, where it is installed, can also send a lambda or a notebook's function."""
    try:
        return importlib.import_module("cloudpickle")
    except ImportError:
        return pickle


def write_files(
    executor: Executor,
    sink: LocalSink,
    parts: Mapping[str, Part],
    layouts: Mapping[str, Layout],
    advance: Advance | None,
) -> None:
    """Have every part written and staged under its name. The first failure cancels the rest."""
    names, folder = list(parts), sink.scratch("tasks")
    meter = _Meter(folder, [sum(p.node.nbytes for p in layouts[n].placements) for n in names])
    running: dict[Future[_TaskResult | None], int] = {}
    finished: queue.SimpleQueue[Future[_TaskResult | None]] = queue.SimpleQueue()
    warnings: dict[int, list[str]] = {}
    prepare_shared([[(p.name, p.node) for p in layouts[name].placements] for name in names])
    os.mkdir(folder)
    try:
        for number, name in enumerate(names):
            with _executor_errors(name):
                future = executor.submit(write_shard, _Task(folder, number, parts[name]))
            running[future] = number
            future.add_done_callback(finished.put)
        while running:
            with contextlib.suppress(queue.Empty):
                future = finished.get(timeout=_POLL_SECONDS)
                number = running.pop(future)
                name = names[number]
                warnings[number] = _result(future, name, sink).warnings
                os.replace(os.path.join(folder, str(number)), sink.staged(name))
                _require_size(sink.staged(name), name, layouts[name].size)
                meter.finish(number)
            if advance:
                advance(meter.gain())
    finally:
        with contextlib.suppress(OSError):  # Windows cannot move a folder with an open file
            os.rename(folder, sink.scratch("ended"))
        wait([future for future in running if not future.cancel()], _STOP_SECONDS)
    for number in sorted(warnings):
        for message in warnings[number]:
            warn(message)


def _result(future: Future[_TaskResult | None], name: str, sink: LocalSink) -> _TaskResult:
    with _executor_errors(name):
        done = future.result()
    if done is None:
        raise SourceError(
            str(sink.path),
            "a worker cannot see this folder. Write to a file system that all the workers share, "
            "at the same path.",
        )
    return done


def _require_size(path: str, name: str, size: int) -> None:
    if (found := os.path.getsize(path)) != size:
        raise SourceError(
            name,
            f"a worker wrote {found:,} bytes where {size:,} were planned. Install the same "
            "version of loadstone on every worker.",
        )


@contextlib.contextmanager
def _executor_errors(name: str) -> Iterator[None]:
    """Tell the executor's own failures as ours. What a task raised passes as it is."""
    try:
        yield
    except Exception as error:
        from_dask = type(error).__module__.startswith("distributed.")
        if not from_dask and not isinstance(error, BrokenExecutor | CancelledError):
            raise
        reason = f"{type(error).__name__}: {error}".rstrip(":. ")
        raise SourceError(
            name,
            f"the workers could not finish it ({reason}). The target is as it was; check the "
            "workers and run it again.",
        ) from error


class _Meter:
    """Progress, from the space that the attempts take: an executor reports only their end."""

    def __init__(self, folder: str, sizes: list[int]) -> None:
        self._folder, self._sizes = folder, sizes
        self._reached, self._told = [0] * len(sizes), 0

    def finish(self, number: int) -> None:
        self._reached[number] = self._sizes[number]

    def gain(self) -> int:
        """The bytes written since the last call."""
        for name in os.listdir(self._folder):
            with contextlib.suppress(OSError, ValueError):  # just renamed, or the file system's
                number = int(name.partition(".")[0])
                blocks = getattr(os.stat(os.path.join(self._folder, name)), "st_blocks", 0)
                written = min(512 * blocks, self._sizes[number])
                self._reached[number] = max(self._reached[number], written)
        before, self._told = self._told, sum(self._reached)
        return self._told - before
