"""A tar or a zip as a folder. Nothing is unpacked: a member is a range of the archive."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from loadstone._errors import FormatError, MissingFileError
from loadstone._limits import LimitUsage
from loadstone._storage.base import Root, Source, Window
from loadstone._storage.decoded import Inflated
from loadstone._storage.folders import Folder
from loadstone._storage.inflating import RAW, BlockCache, Inflating
from loadstone._storage.zip import Archive
from loadstone._text import quoted

Opener = Callable[[str], Root]
"""Opens a member, under the label that it is given."""

_MOST_LINKS = 8  # in a row
_CHECKED_AT_ONCE = 1 << 20  # a member this small is read by parsers, which check no checksum
_PATH_PART_COST = 4  # in opcodes


class Member(Root):
    """A member that is stored as it is."""

    def __init__(self, stored: Source, label: str) -> None:
        super().__init__(label, stored.size)
        self.stored, outer = stored, stored.root
        self.gap, self.run, self.threads = outer.gap, outer.run, outer.threads
        if stored.checksum:  # no job reads the headers of the file inside, so most stands for all
            self.checksum = stored.checksum._replace(lead=stored.size // 2)

    def fetch(self, offset: int, buffer: memoryview) -> None:
        self.stored.read_into(offset, buffer)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "checksum": self.checksum}


class ArchiveFolder(Folder):
    """One folder of an archive."""

    def __init__(self, label: str) -> None:
        super().__init__(label)
        self._files: dict[str, Opener] = {}
        self._folders: dict[str, ArchiveFolder] = {}
        self.hidden: list[tuple[str, Opener]] = []
        """The members that a later one of the same name replaces, or that no loader reads."""

    def describe(self, name: str) -> str:
        return f"{self.label}/{name}"

    def names(self) -> list[str]:
        return sorted({*self._files, *self._folders})

    def has(self, name: str) -> bool:
        return self._opener(name) is not None

    def child(self, name: str) -> ArchiveFolder | None:
        folder: ArchiveFolder | None = self
        for part in _parts(name):
            folder = folder and folder._folders.get(part)
        return folder

    def open(self, name: str) -> Root:
        opener = self._opener(name)
        if opener is None:
            raise MissingFileError(
                self.describe(name), "the archive has no such file. Pack the whole folder again."
            )
        return opener(self.describe(name))

    def paths(self) -> list[str]:
        """Every file, in subfolders too."""
        below = [f"{name}/{path}" for name, sub in self._folders.items() for path in sub.paths()]
        return sorted([*self._files, *below])

    def innermost(self) -> ArchiveFolder:
        """Past the folders that only wrap another, as `tar cf model.tar runs/model` makes them."""
        folder = self
        while not folder._files and len(folder._folders) == 1:
            (folder,) = folder._folders.values()
        return folder

    def _opener(self, name: str) -> Opener | None:
        above, _, last = name.rpartition("/")
        folder = self.child(above)
        return folder._files.get(last) if folder else None

    def _add(self, path: str, opener: Opener, usage: LimitUsage) -> None:
        parts = _parts(path)
        if ".." in parts or not parts:
            raise FormatError(
                self.label,
                f"the archive has the member {quoted(path)}, whose name leads outside it. Pack "
                "the model's folder again.",
            )
        usage.limits._check("depth", len(parts), self.label, "the nesting of its folders")
        usage.charge(_PATH_PART_COST * len(parts) + len(path) // 16, self.label, "it is too full")
        if "__MACOSX" in parts or parts[-1].startswith(("._", ".DS_Store")):
            self.hidden.append((path, opener))
            return
        folder = self
        for part in parts[:-1]:
            if part not in folder._folders:
                usage.opcodes += len(path)
                folder._folders[part] = ArchiveFolder(folder.describe(part))
            folder = folder._folders[part]
        if parts[-1] in folder._files:
            self.hidden.append((path, folder._files[parts[-1]]))
        folder._files[parts[-1]] = opener


def _parts(path: str) -> list[str]:
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]


def _folder_of(
    source: Source, members: Iterable[tuple[str, Opener]], usage: LimitUsage
) -> ArchiveFolder:
    folder = ArchiveFolder(source.name)
    for path, opener in members:
        folder._add(path, opener, usage)
    return folder


def zip_folder(archive: Archive, usage: LimitUsage) -> ArchiveFolder:
    members = _ZipMembers(archive)
    paths = [path for path in archive.entries if not path.endswith(("/", "\\"))]
    return _folder_of(archive.source, ((p, partial(members.open, p)) for p in paths), usage)


class _ZipMembers:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._cache: BlockCache = {}

    def open(self, path: str, label: str) -> Root:
        member = self._archive.member(path)
        assert member.checksum
        if isinstance(member, Inflated):
            crc = member.checksum.value
            return Inflating(member.stored, RAW, label, member.size, crc, self._cache)
        if member.size <= _CHECKED_AT_ONCE:
            member.read_all()
        return Member(member, label)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ZipMembers, (self._archive,)


def tar_folder(source: Source, usage: LimitUsage) -> ArchiveFolder:
    from loadstone._storage.tar import list_members

    members = [member for member in list_members(source, usage) if not member.isdir()]
    by_path = {"/".join(_parts(member.name)): member for member in members}

    def opener(member: Any) -> Opener:
        for _ in range(_MOST_LINKS):
            if not member.islnk() and not member.issym():
                break
            target = member.linkname
            if member.issym():
                target = posixpath.join(*_parts(member.name)[:-1], target)
            member = by_path.get(posixpath.normpath(target), member)
        if member.isreg() and not member.issparse():
            return partial(Member, Window(source, member.offset_data, member.size))
        return _refuse_special

    return _folder_of(source, ((member.name, opener(member)) for member in members), usage)


def _refuse_special(label: str) -> Root:
    raise FormatError(
        label,
        "it is a link to no file in the archive, or a sparse or special file. Pack the folder "
        "again with `tar --dereference`, and without --sparse.",
    )
