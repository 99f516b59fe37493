"""The records of the zip that torch.save and torch.jit.save write."""

from __future__ import annotations

from functools import partial
from typing import Any

from loadstone._engine.node import Unreadable
from loadstone._errors import DamagedError, FormatError
from loadstone._formats.reading import Input
from loadstone._formats.torch.legacy import TORCH
from loadstone._formats.torch.runs import EntryRuns
from loadstone._formats.torch.storages import make_storage, storage_kind
from loadstone._pickles import embedded
from loadstone._pickles.machine import unpickle
from loadstone._pickles.objects import Vocabulary
from loadstone._storage.base import Source
from loadstone._storage.zip import Archive
from loadstone._tensors.tensor import Tensor, dtype_of
from loadstone._trees.contents import Contents
from loadstone._trees.opaque import Opaque

_NEWEST = 10
_LONG_PICKLE = 16 << 10  # for a shorter one, a shortcut takes longer to set up than it saves
_SAMPLE = 4096


class Records:
    """The records under an archive's root folder."""

    def __init__(self, file: Input, archive: Archive, root: str) -> None:
        self.file, self.archive, self.root = file, archive, root
        self._check_version()
        if "byteorder" in self:
            self.byteorder = self.text("byteorder")
        else:
            self.byteorder = "little"
            self._check_byteorder_is_absent()
        if self.byteorder not in ("little", "big"):
            raise file.damaged("its byteorder record says neither little nor big")

    def __contains__(self, name: str) -> bool:
        return self.root + name in self.archive

    def source(self, name: str) -> Source:
        return self.archive.member(self.root + name, zero_is_none=True)

    def text(self, name: str) -> str:
        source = self.source(name)
        self.file.limits._check("header_bytes", source.size, source.name, f"the size of {name}")
        return source.read_all().decode(errors="replace").strip()

    def _check_byteorder_is_absent(self) -> None:
        """Damage to its name in the directory would make big-endian values pass for little."""
        for name, (_, _, _, _, _, size, _) in self.archive.entries.items():
            if size == len("big"):
                self.archive.member(name).read(0, 1)  # which holds the name against its own header

    def _check_version(self) -> None:
        name = next((name for name in (".data/version", "version") if name in self), None)
        version = self.text(name)[:9] if name else "1"
        if version.isdecimal() and int(version) > _NEWEST:
            raise FormatError(
                self.file.label,
                f"it has version {version} of PyTorch's format, and loadstone knows those up to "
                f"{_NEWEST}. Upgrade loadstone.",
            )

    def unpickle(self, name: str, folder: str, vocabulary: Vocabulary = TORCH) -> Any:
        """The value of a pickle whose storages are the records in `folder`."""
        pickle = self.source(name)
        if pickle.checksum and pickle.root.verify:
            pickle.compare(pickle.sum(pickle.checksum.crc, 0, pickle.size))

        storages: dict[tuple[str, Any], Tensor] = {}  # each is named once for each of its views

        hollow = pickle.checksum is not None and self._is_hollow(folder)

        def persistent(key: Any) -> Any:
            if type(key) is not tuple or len(key) < 5 or type(key[0]) is not str:
                return Opaque("persistent_id", (key,))
            if key[0] != "storage" or type(key[2]) is not str or type(key[4]) is not int:
                raise self.file.damaged("a storage is not described as torch describes one")
            which = key[2], storage_kind(key[1])
            if which not in storages:
                source = self.source(folder + key[2])
                storages[which] = make_storage(source, key[1], self.byteorder)
                if hollow and source.size and not source.checksum:
                    storages[which] = _never_written(self.file.label, storages[which])
                self.file.usage.earn(source.size)
                self.file.usage.note_device(source, key[3])
            return storages[which]

        def sources(keys: list[str]) -> list[Source]:
            start = self.root + folder
            found = self.archive.several([start + key for key in keys])
            self.file.usage.earn(sum([source.size for source in found]), len(found))
            return found

        is_long = pickle.size > _LONG_PICKLE and self.byteorder == "little" and not hollow
        shortcut = EntryRuns(sources, persistent) if is_long else None
        # Where loadstone wrote the file, bytes are what its caller saved, and come back as such.
        token = embedded.reader.set(None if self._is_ours() else embedded.reader.get())
        try:
            return unpickle(pickle, 0, self.file.usage, vocabulary, persistent, shortcut)[0]
        finally:
            embedded.reader.reset(token)

    def _is_ours(self) -> bool:
        """Torch has written an id since it has written the byte order."""
        has_id = ".data/serialization_id" in self
        return self.root == "archive/" and "byteorder" in self and not has_id

    def _is_hollow(self, folder: str) -> bool:
        """Whether skip_data() left the storages unwritten, and nobody has filled them in since.

        It gives them a CRC of zero, in a file whose other records have their real ones.
        """
        start = self.root + folder
        skipped = [
            self.archive.member(name, zero_is_none=True)
            for name, (_, _, _, crc, _, size, _) in self.archive.entries.items()
            if not crc and size and name.startswith(start)
        ]
        return bool(skipped) and not any(map(_has_values, skipped))

    def contents(self, format_name: str, tree: Any) -> Contents:
        members = partial(self.archive.members, zero_is_none=True)
        return Contents(format_name, tree, records=[members])


def _has_values(storage: Source) -> bool:
    """Whether its start, middle or end is other than zeros."""
    size = min(_SAMPLE, storage.size)
    places = {0, (storage.size - size) // 2, storage.size - size}
    return any(storage.read(place, size) != bytes(size) for place in places)


def _never_written(label: str, storage: Tensor) -> Tensor:
    error = DamagedError(
        label,
        "its values were never written: the file was saved under torch.serialization.skip_data(). "
        "Save it again without that.",
    )
    return Tensor(Unreadable(storage.shape, dtype_of(storage), error), storage.encoding)
