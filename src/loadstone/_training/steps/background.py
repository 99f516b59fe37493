"""Work that goes on behind the training, and that any thread or signal handler may wait for.

A handler runs between any two instructions of the main thread, which cannot go on until it returns.
So nothing here waits for the main thread, or takes a lock that is not reentrant for long.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from loadstone._errors import warn

_POLL_SECONDS = 0.05


def _is_exiting() -> bool:
    # Before Python 3.13, Ctrl-C inside `is_alive` marks the main thread as ended, and then nothing
    # waits for the other threads at exit. So that is only the fallback.
    exiting: bool | None = getattr(threading, "_SHUTTING_DOWN", None)
    return not threading.main_thread().is_alive() if exiting is None else exiting


class _Job:
    def __init__(self, work: Callable[[], None]) -> None:
        self.unclaimed = [work]  # whoever pops it does it
        self.has_thread = self.finished = False
        self.running = threading.Lock()
        self.running.acquire()


class Background:
    """Runs jobs one at a time, and keeps their errors for the next caller."""

    def __init__(self) -> None:
        self._failures: list[BaseException] = []
        self._abandoned = False
        self.forget()

    def forget(self) -> None:
        """For a forked child, which has neither the parent's threads nor its duties."""
        self._callers, self._workers = threading.RLock(), threading.RLock()
        self._jobs: list[_Job] = []
        self._depth = 0
        self._failures.clear()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Keep other threads out. A signal handler gets in, nested in the call it interrupts."""
        with self._callers:
            depth = self._depth
            try:
                self._depth = depth + 1
                yield
            finally:
                self._depth = depth

    def start(self, work: Callable[[], None]) -> None:
        """Call it during a turn. Where a thread might not be waited for, the work is done now."""
        job = _Job(work)
        self._jobs.append(job)
        if self._depth == 1 and not _is_exiting():
            # Python waits for a thread that is not a daemon, so the work is finished at exit.
            thread = threading.Thread(
                target=self._run_behind, args=(job,), name="loadstone-save", daemon=False
            )
            with contextlib.suppress(RuntimeError):  # no more threads
                thread.start()
                job.has_thread = True
                return
        self.wait()

    def wait(self) -> None:
        """Call it during a turn. Raises the error of a job that failed, once."""
        for job in self._jobs.copy():
            if not job.has_thread:
                # Its thread may depend on a call that was interrupted. If that call is doing the
                # work itself, there is nothing here that can be waited for.
                self._run(job)
            # The timeout is for when an interrupted wait holds the lock.
            while job.has_thread and not job.finished:
                if job.running.acquire(timeout=_POLL_SECONDS):
                    job.running.release()
            with contextlib.suppress(ValueError):  # a nested wait has removed it
                self._jobs.remove(job)
        if (failure := self._next_failure()) is not None:
            raise failure

    def abandon(self) -> None:
        """No caller will come again, so errors become warnings, that of a running job too."""
        self._abandoned = True
        self._tell_unseen()

    def _next_failure(self) -> BaseException | None:
        try:
            return self._failures.pop(0)
        except IndexError:
            return None

    def _tell_unseen(self) -> None:
        while (failure := self._next_failure()) is not None:
            warn(f"The last step was not saved, and nothing waited for it. {failure}")

    def _run_behind(self, job: _Job) -> None:
        self._run(job)
        if self._abandoned:
            self._tell_unseen()

    def _run(self, job: _Job) -> None:
        with self._workers:
            try:
                work = job.unclaimed.pop()
            except IndexError:
                return
            try:
                work()
            except BaseException as error:  # raised again on the caller's thread
                self._failures.append(error)
            finally:
                job.finished = True
                job.running.release()
