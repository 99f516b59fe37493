"""The last few steps of a training run, written in the background."""

from __future__ import annotations

import contextlib
import operator
import os
import re
import threading
import weakref
from typing import Any

from loadstone._errors import (
    DamagedError,
    FormatError,
    LimitError,
    LoadstoneError,
    MissingFileError,
    UsageError,
    io_error,
    warn,
)
from loadstone._loading.open import open
from loadstone._loading.verify import verify
from loadstone._models.checkpoint import Checkpoint
from loadstone._models.model import Model
from loadstone._saving.documents import make_document
from loadstone._saving.publish import Plan
from loadstone._saving.targets import PathLike, parse_target
from loadstone._tensors.snapshots import Snapshot
from loadstone._training.restore import restore
from loadstone._trees.collect import collect
from loadstone._trees.live import Stateless
from loadstone._trees.plain import Notes

_NAME = re.compile(r"step-([0-9]+)\.safetensors")


class Checkpointer(Stateless):
    """Keeps the last `keep` steps in a folder, one safetensors file each. None keeps them all.

    One process saves to a folder at a time. From its first `save` on, a Checkpointer holds memory
    for one copy of the state.
    """

    def __init__(self, folder: PathLike, keep: int | None = 3) -> None:
        if keep is not None and (isinstance(keep, bool) or operator.index(keep) < 1):
            raise UsageError(f"keep is at least 1, or None to keep every step, not {keep!r}.")
        self._folder = os.path.abspath(
            parse_target(os.path.join(folder, "step.safetensors")).folder
        )
        self._keep = keep
        self._snapshot: Snapshot | None = None
        self._pending: threading.Event | None = None
        self._failures: list[BaseException] = []
        self._damaged: set[int] = set()
        self._warned = False
        weakref.finalize(self, _tell_unseen, self._failures)

    def save(self, step: int, state: Any) -> None:
        """Copy the state and return, while the copy is written. Waits for the previous write."""
        if isinstance(step, bool) or (step := operator.index(step)) < 0:
            raise UsageError(f"a step is a whole number from 0 up, not {step!r}.")
        self.wait()
        target = parse_target(os.path.join(self._folder, f"step-{step:08}.safetensors"))
        snapshot, notes = Snapshot(self._snapshot), Notes()
        model = Model.in_memory(collect(state))
        document = make_document(model, target.writer, notes, change=snapshot.add, checksums=True)
        plan = Plan(document, target, None, notes)
        snapshot.take()
        self._snapshot = snapshot
        self._warn_of_later(step)
        done = threading.Event()
        # Python waits for a thread that is not a daemon, so the write is finished at exit.
        writer = threading.Thread(
            target=self._write, args=(step, plan, done), name="loadstone-save", daemon=False
        )
        if threading.main_thread().is_alive():
            with contextlib.suppress(RuntimeError):  # no more threads
                writer.start()
                self._pending = done
                return
        writer.run()  # the interpreter is exiting, and would not wait
        self.wait()

    def wait(self) -> None:
        """Return once the last step saved is durable, or raise the reason why it is not."""
        # Not Thread.join: before Python 3.13, interrupting that marks the thread as finished.
        if self._pending:
            self._pending.wait()
            self._pending = None
        if self._failures:
            raise self._failures.pop()

    def restore(self, state: Any, *, strict: bool = True) -> int | None:
        """Fill the state from the highest intact step and return it, or None if there is none.

        A step is checked in full before the state changes. A damaged one draws a warning.
        """
        self.wait()
        for step, path in sorted(self._steps().items(), reverse=True):
            with contextlib.ExitStack() as stack:
                try:
                    checkpoint = stack.enter_context(open(path))
                    _require_intact(checkpoint, path)
                except (DamagedError, FormatError, LimitError, MissingFileError) as error:
                    self._damaged.add(step)
                    warn(f"Step {step} is damaged or unreadable, and was passed over. {error}")
                    continue
                restore(state, checkpoint, strict=strict)
                return step
        return None

    def _steps(self) -> dict[int, str]:
        try:
            names = os.listdir(self._folder)
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise io_error(self._folder, "list it", error) from error
        matches = filter(None, map(_NAME.fullmatch, sorted(names)))
        return {int(match[1]): os.path.join(self._folder, match[0]) for match in matches}

    def _warn_of_later(self, step: int) -> None:
        with contextlib.suppress(LoadstoneError):  # the write will tell what is wrong
            last = max(self._steps().keys() - self._damaged, default=step)
            if last > step and not self._warned:
                self._warned = True
                warn(
                    f"{self._folder} already has step {last}, which restore will take before step "
                    f"{step}. If the later steps are from an abandoned run, remove them."
                )

    def _write(self, step: int, plan: Plan, done: threading.Event) -> None:
        try:
            plan.write()
            self._damaged.discard(step)
            self._prune(step)
        except BaseException as error:  # raised again on the caller's thread
            self._failures.append(error)
        finally:
            done.set()

    def _prune(self, newest: int) -> None:
        """Count back from the step just written. Later steps and damaged ones take no place."""
        steps = self._steps()
        good = sorted(step for step in steps.keys() - self._damaged if step <= newest)
        if self._keep is None or len(good) < self._keep:
            return
        for step, path in steps.items():
            if step < good[-self._keep]:
                try:
                    os.unlink(path)
                except FileNotFoundError:
                    pass
                except OSError as error:
                    raise io_error(path, "remove this old step", error) from error

    def __repr__(self) -> str:
        return f"Checkpointer({self._folder!r}, keep={self._keep})"


def _require_intact(checkpoint: Checkpoint, path: str) -> None:
    report = verify(checkpoint)
    # If the name of the entry is hit, the file opens as bare tensors with foreign metadata.
    if report.unchecked or report.unreadable or (checkpoint.metadata and not report.checked):
        raise DamagedError(path, "its checksums are gone. Read it with loadstone.restore if sure.")


def _tell_unseen(failures: list[BaseException]) -> None:
    for error in failures:
        warn(f"The last step was not saved, and nothing waited for it. {error}")
