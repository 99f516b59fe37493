"""The errors and the warning that loadstone raises."""

from __future__ import annotations

import errno
import os
import sys
import warnings
from contextvars import ContextVar
from typing import Any

from loadstone._secrets import hide_secrets
from loadstone._text import printable

GET_AGAIN = "The file is damaged; download or copy it again."
CUT_SHORT = "It was probably cut short in transfer; download or copy it again."


class LoadstoneError(Exception):
    """The base of every error that a file, a disk or a network causes."""

    def __init__(self, file: str | None, cause: str | None = None) -> None:
        if cause is None:
            file, cause = None, file or ""
        # Any argument may be a URL by mistake, so every message is cleaned.
        file, cause = file and hide_secrets(str(file)), hide_secrets(cause)
        self._file, self._cause = file, cause
        Exception.__init__(self, printable(f"{file}: {cause}" if file else cause))

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._file, self._cause)

    def _about(self, subject: str) -> LoadstoneError:
        """The same error, told of one part of the file."""
        return type(self)(self._file, f"{subject}: {self._cause}")


class FormatError(LoadstoneError):
    """The file is not a checkpoint, or uses something that is not supported."""


class DamagedError(LoadstoneError):
    """The file is cut short, fails a checksum or contradicts itself."""


class LimitError(LoadstoneError):
    """The file asks for more than the `Limits` allow."""


class MismatchError(LoadstoneError):
    """Names, shapes or dtypes do not fit."""


class SourceError(LoadstoneError):
    """Reading or writing failed."""


class MissingFileError(SourceError, FileNotFoundError):
    """A file is not there."""

    def __init__(self, file: str | None, cause: str | None = None) -> None:
        SourceError.__init__(self, file, cause)
        self.errno, self.filename = errno.ENOENT, self._file


class MissingPartError(MissingFileError, DamagedError):
    """A set of files has a hole in it."""


class MissingNameError(MismatchError, KeyError):
    """A name, prefix or pattern matches nothing."""


class UsageError(LoadstoneError, ValueError):
    """An argument makes no sense, whatever the file holds."""


_REMEDIES = {
    errno.ENOSPC: "Free some space or write to another disk.",
    errno.EDQUOT: "Free some space or write to another disk.",
    errno.EFBIG: "Write smaller shards or use another disk.",
    errno.EACCES: "Check its permissions.",
    errno.EPERM: "Check its permissions.",
    errno.EROFS: "Write to another disk.",
    errno.EMFILE: "Close some files or raise the limit on open files.",
}


def io_error(file: str, action: str, error: OSError) -> SourceError:
    """Tell an operating system error with the file and a remedy."""
    if isinstance(error, SourceError):
        return error
    kind = MissingFileError if isinstance(error, FileNotFoundError) else SourceError
    remedy = _REMEDIES.get(error.errno or 0, "Check the path and the disk.")
    return kind(file, f"cannot {action}: {(error.strerror or str(error)).lower()}. {remedy}")


def missing_extra(file: str | None, what: str, package: str) -> FormatError:
    return FormatError(file, f"{what} needs the {package} package. Run: pip install {package}")


diverted: ContextVar[list[str] | None] = ContextVar("diverted", default=None)
"""Where a task on a worker keeps its warnings, for the caller to issue."""


def warn(message: str) -> None:
    """Issue a warning that points at the caller's line, not at ours."""
    if (kept := diverted.get()) is not None:
        kept.append(message)
        return
    package, frame, level = os.path.dirname(__file__), sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(hide_secrets(message)), UserWarning, stacklevel=level)
