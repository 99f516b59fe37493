"""The steps of a run, on a disk or in an object store: a file each, or a folder of ranks' files."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace

from loadstone._errors import (
    DamagedError,
    FormatError,
    LoadstoneError,
    MissingFileError,
    UsageError,
)
from loadstone._filesets.listing import Listing, looking_into
from loadstone._filesets.sharded.names import INDEX
from loadstone._loading.open import open
from loadstone._loading.verify import verify
from loadstone._models.checkpoint import Checkpoint
from loadstone._saving.sharded import folder as joint
from loadstone._saving.targets import PathLike, Target, parse_target
from loadstone._storage.folders import LocalFolder
from loadstone._training.steps.headers import (
    Header,
    Kind,
    file_header,
    folder_header,
    is_unfinished,
)

_SUFFIX = ".safetensors"
_NAME = re.compile(rf"step-([0-9]+)({re.escape(_SUFFIX)})?")


def _name_of(step: int, is_folder: bool) -> str:
    return f"step-{step:08}{'' if is_folder else _SUFFIX}"


class Steps:
    def __init__(self, folder: PathLike) -> None:
        run = parse_target(f"{os.fsdecode(folder).rstrip('/') or folder or os.curdir}/")
        # Absolute, so that a later change of directory cannot move the run.
        self._place = os.path.abspath(run.folder) if run.is_local else run.folder.rstrip("/")
        self._run = parse_target(f"{self._place}/")
        self.label = self._place if run.is_local else run.label.rstrip("/")
        self._known: dict[str, tuple[str | None, Header]] = {}
        """The headers of files that were found sealed, with the version that each file had."""

    def target(self, step: int, *, is_folder: bool) -> Target:
        return parse_target(f"{self._place}/{_name_of(step, is_folder)}{'/' * is_folder}")

    @contextlib.contextmanager
    def _listing(self) -> Iterator[Listing]:
        folder = self._run.sink().folder()
        with contextlib.closing(folder), looking_into(folder) as listing:
            yield listing

    def headers(self) -> dict[int, Header]:
        """Whatever has the name of a step, by its number."""
        return {step: header for step, (_, header) in self._list().items()}

    def _list(self) -> dict[int, tuple[str, Header]]:
        """A step that the user copied to a name such as `step-5` counts, but is never removed."""
        found: dict[int, tuple[str, Header]] = {}
        with self._listing() as listing:
            for match in filter(None, map(_NAME.fullmatch, listing.names)):
                name, step, is_folder = match[0], int(match[1]), not match[2]
                if (header := self._header(listing, name, is_folder)) is None:
                    continue
                is_own = name == _name_of(step, is_folder)
                if is_own or (step not in found and header.kind is not Kind.FOREIGN):
                    removable = is_own and not (is_folder and listing.folder.leads_outside(name))
                    found[step] = name, replace(header, removable=removable, is_folder=is_folder)
        return found

    def _header(self, listing: Listing, name: str, is_folder: bool) -> Header | None:
        """None if there is no step of that name, or no longer."""
        folder = listing.folder
        try:
            if is_folder:
                inner = listing.child(name)
                return folder_header(inner) if inner else None
            version = folder.version(name)
            if (known := self._known.get(name)) and known[0] == version:
                return known[1]
            header = file_header(listing.open(name, own_limits=True))
        except DamagedError as error:
            return Header(Kind.DAMAGED, error=error)
        except MissingFileError:
            if not isinstance(folder, LocalFolder) or not os.path.islink(folder.locate(name)):
                return None
            cause = "it links to a missing file. Put that back."
            return Header(Kind.UNREADABLE, error=MissingFileError(folder.describe(name), cause))
        except LoadstoneError as error:
            return Header(Kind.UNREADABLE, error=error)
        if header.kind is Kind.SEALED:
            self._known[name] = version, header
        return header

    def open(self, step: int, *, checked: bool = True) -> Checkpoint:
        """If `checked`, after reading all of it. Raises DamagedError if it is not whole."""
        name, header = self._list().get(step, (_name_of(step, False), None))
        if self._known.pop(name, None):  # damage need not change a file's version
            with self._listing() as listing:
                header = self._header(listing, name, False)
        if header and header.error:
            raise header.error
        with contextlib.ExitStack() as stack:
            checkpoint = stack.enter_context(open(f"{self._place}/{name}"))
            for tensor, reason in verify(checkpoint).unreadable.items() if checked else ():
                raise FormatError(self._run.path(name), f"tensor {tensor!r}: {reason}")
            stack.pop_all()
        return checkpoint

    def require_own_folder(self, step: int) -> None:
        """Refuse to save the ranks' files among those of another tool."""
        with self._listing() as listing:
            inner = listing.child(_name_of(step, True))
            if inner and not is_unfinished(inner) and not joint.is_ours(inner):
                raise UsageError(
                    inner.label,
                    f"no Checkpointer made this folder, so step {step} was not saved. Rename it.",
                )

    def remove(self, step: int, *, is_folder: bool) -> None:
        name = _name_of(step, is_folder)
        self._known.pop(name, None)
        if not is_folder:
            self._run.sink().remove([name])
        elif joint.remove(self.target(step, is_folder=True)):
            self._run.sink().remove([f"{name}/"])

    def remove_leftovers(self) -> None:
        """Remove the folders of saves that were cut off."""
        abandoned = []
        with self._listing() as listing:
            for match in filter(None, map(_NAME.fullmatch, listing.names)):
                step = int(match[1])
                inner = listing.child(match[0]) if match[0] == _name_of(step, True) else None
                if inner and joint.is_abandoned(inner) and not inner.has(INDEX):
                    abandoned.append(step)
        for step in abandoned:
            self.remove(step, is_folder=True)
