"""Opening a checkpoint."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from loadstone._errors import UsageError
from loadstone._filesets import search, table
from loadstone._formats.reading import Input
from loadstone._limits import DEFAULT_LIMITS, Limits, Tally
from loadstone._storage.base import Root
from loadstone._storage.folders import Folder
from loadstone._storage.locate import locate
from loadstone._trees.checkpoint import Checkpoint, Contents, Origin
from loadstone._trees.collect import collect

SourceLike = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Mapping[str, Any]


def open(
    source: SourceLike, mode: str = "r", *, verify: bool = True, limits: Limits | None = None
) -> Checkpoint:
    """Read a checkpoint's index, and none of its tensor data.

    The source is a file, a folder, a shard index, a seekable binary file object, bytes, or a
    mapping of tensors. With `verify`, reads check every checksum that they cover. Mode "r+" lets
    the tensors of local safetensors and npy files be assigned to, in place and not atomically.
    """
    if mode not in ("r", "r+"):
        raise UsageError(f"the mode is 'r' or 'r+', not {mode!r}. Use create for a new file.")
    limits = limits or DEFAULT_LIMITS
    if mode == "r+":
        from loadstone._loading import edit

        return open_located(*edit.locate_editable(source), verify, limits, edit.allow_edits)
    if isinstance(source, Checkpoint):
        return source._borrowed()
    if isinstance(source, Mapping):
        return Checkpoint(Contents("memory", collect(source)), Origin(limits=limits))
    return open_located(*locate(source), verify, limits)


def open_located(
    folder: Folder,
    given: str,
    root: Root | None,
    verify: bool,
    limits: Limits,
    prepare: Callable[[Checkpoint, Input], None] | None = None,
) -> Checkpoint:
    roots: list[Root] = []
    try:
        name = given if root else search.find(folder, given)
        roots.append(root or folder.open(name))
        roots[0].verify = verify
        file = Input(roots[0], name, folder, Tally(limits), roots)
        with no_collections():
            contents = table.read(file)
            for opened in roots:
                opened.settle()
            model = folder if not given or file.is_model_index else None
            origin = Origin(file.label, limits, roots, model, tuple(file.tally.imports))
            checkpoint = Checkpoint(contents, origin)
            if prepare:
                prepare(checkpoint, file)
            return checkpoint
    except BaseException:
        for opened in roots:
            opened.close()
        folder.close()
        raise


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """An index is many small objects and no garbage; searching them takes a third of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
