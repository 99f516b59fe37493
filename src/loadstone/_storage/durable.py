"""File operations that survive a crash."""

from __future__ import annotations

import errno
import os
import shutil

_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)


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
