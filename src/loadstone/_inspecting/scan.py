"""Listing what a file would import if a framework loaded it.

This follows the loaders, not our own readers: they run pickles in places and in files that we
ignore or refuse.
"""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from loadstone._errors import DamagedError, FormatError, LimitError, LoadstoneError
from loadstone._filesets import hub_index, search
from loadstone._filesets.assembly import assemble_file
from loadstone._filesets.listing import Listing
from loadstone._formats.reading import Input
from loadstone._formats.torch import tar
from loadstone._formats.torch.legacy import _is_legacy
from loadstone._inspecting.scanning.known import KNOWN
from loadstone._inspecting.scanning.members import distributed_items, tar_members
from loadstone._limits import DEFAULT_LIMITS, Limits, LimitUsage
from loadstone._models.opening import SourceLike, no_collections
from loadstone._pickles.imports import COMPUTED, FROM_BYTES, Walk
from loadstone._storage.base import Root, Source
from loadstone._storage.folders import Folder
from loadstone._storage.locate import locate
from loadstone._storage.zip import LOCAL
from loadstone._text import quoted

_MAY_HOLD_PICKLES = re.compile(
    r"(?i)\.(bin|ckpt|dill|joblib|metadata|np[yz]|pd(params|opt)|pickle|pkl|pt[hl]?|tar)(\.index\.json)?$"
)
_USUAL_PICKLES = [
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "training_args.bin",
    "optimizer.pt",
    "scheduler.pt",
]
_WITHOUT_PICKLES = re.compile(r"safetensors|gguf|npy|npz|tf-.*|keras|flax|onnx")
_DOTTED = re.compile(r"[\w-]+(\.\w+)+")
_NPY = b"\x93NUMPY"
_DISTRIBUTED = re.compile(r"torch\.distributed\.(_shard\.)?checkpoint\.metadata\.Metadata")
_LEGACY_PICKLES = 5
_ONE_TENSOR = 600  # opcodes, for a file of its own
_DEEPEST = 8  # files inside files; torch itself goes one deep


@dataclass(frozen=True, kw_only=True)
class ScanReport:
    clean: bool
    """Whether every pickle was followed to its end, and imports only what is known."""
    unknown: tuple[str, ...]
    known: tuple[str, ...]
    problems: tuple[str, ...]
    """Why there may be more to find."""
    files: tuple[str, ...]
    pickles: int


def scan(source: SourceLike, limits: Limits = DEFAULT_LIMITS) -> ScanReport:
    """In a folder, every file that may hold a pickle is scanned, whichever `open` would take."""
    folder, given, root = locate(source)
    scanner = _Scanner(limits)
    with contextlib.closing(folder), warnings.catch_warnings(), no_collections():
        warnings.simplefilter("ignore")  # the readers' own, which are about loading
        for name in [given] if root else _names(folder, given):
            if folder.describe(name) in scanner.files:
                continue
            roots: list[Root] = []
            with scanner.noting():
                roots.append(root or folder.open(name))
                scanner.file(Input(roots[0], name, folder, LimitUsage(limits), roots))
                for opened in roots:
                    opened.end_read_ahead()
            for opened in roots:
                opened.close()
    return ScanReport(
        clean=not scanner.unknown and not scanner.problems,
        unknown=tuple(sorted(scanner.unknown)),
        known=tuple(sorted(scanner.known - scanner.unknown)),
        problems=tuple(scanner.problems),
        files=tuple(scanner.files),
        pickles=scanner.pickles,
    )


def _names(folder: Folder, given: str) -> list[str]:
    if given and not (given.endswith((".distcp", ".metadata")) and folder.has(given)):
        return [*filter(folder.has, [given]), search.find(folder, given)]
    if given:  # one file of a distributed checkpoint stands for them all
        return [name for name in folder.names() if name.endswith(".metadata")] or [given]
    listed = folder.names() or _USUAL_PICKLES  # a web server may not list its folders
    names = [name for name in listed if _MAY_HOLD_PICKLES.search(name) and folder.has(name)]
    try:
        return [search.find(folder, ""), *names]
    except FormatError:
        if not names:
            raise
        return names


def _bare(error: LoadstoneError) -> LoadstoneError:
    """Without the traceback, which holds all that was built before it."""
    return type(error)(error._file, error._cause)


class _Scanner:
    def __init__(self, limits: Limits) -> None:
        self.limits, self.usage = limits, LimitUsage(limits)
        self.known, self.unknown = set[str](), set[str]()
        self.problems: dict[str, LoadstoneError] = {}
        self.files: dict[str, None] = {}
        self.pickles = self._depth = self._met = 0
        self._distributed = False

    def note(self, error: LoadstoneError) -> None:
        self.problems[str(error)] = _bare(error)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """A fault in one place must not hide what is in the others."""
        try:
            yield
        except LoadstoneError as error:
            self.note(error)

    def found(self, name: str) -> None:
        (self.known if name in KNOWN else self.unknown).add(name)
        self._met += 1
        self._distributed |= bool(_DISTRIBUTED.fullmatch(name))

    def found_by_chance(self, name: str) -> None:
        """Other data can spell an import too, but hardly one of a name that could exist."""
        if name == COMPUTED or _DOTTED.fullmatch(name):
            self.found(name)

    def file(self, file: Input, *, shard: bool = False) -> None:
        self.files[file.label] = None
        index = None if shard else hub_index.parse_index(file)
        for name in sorted(set(index["weight_map"].values())) if index else ():
            with self.noting():
                part = file.companion(name)
                self.file(part, shard=True)
                part.source.root.end_read_ahead()
        if index:
            return
        self._distributed, kind, refusal = False, "", None
        try:
            kind = assemble_file(
                Listing(file.folder, file.usage, file.roots, True), file
            ).contents.format
        except LoadstoneError as error:
            refusal = _bare(error)
        self.usage = LimitUsage(self.limits)
        if file.usage.opcodes > self.limits.opcodes:  # the time that the limit stands for is spent
            self.usage.opcodes = self.limits.opcodes * 3 // 4
        before, met = dict(self.problems), self._met
        with self.noting():
            self.content(file, pickled=not _WITHOUT_PICKLES.fullmatch(kind))
        new = [error for text, error in self.problems.items() if text not in before]
        if refusal and new:
            if self._met == met and all(type(error) is DamagedError for error in new):
                self.problems = before  # it may be no pickle at all, and the readers say what it is
                self.note(refusal)
        elif refusal and not isinstance(refusal, FormatError | LimitError):
            self.note(refusal)  # of a part that holds no pickle
        for item in distributed_items(file) if self._distributed else ():
            self.files[item.name] = None
            self.usage.opcodes -= _ONE_TENSOR  # the limits have already capped their number
            raw = item.size < 9 or item.read(4, 5) == b"\0\0\0\0{"  # the safetensors option
            self.inner(file, item, pickled=not raw)

    def content(self, file: Input, *, pickled: bool) -> None:
        """`pickled` is False for a file in a format without pickles, which may yet be one too."""
        if file.head.startswith(LOCAL):
            self.zip(file, pickled=pickled)
            return
        with self.noting():
            if self.tar(file):
                pickled = False
        if file.head.startswith(_NPY):
            self.npy(file, file.source)
        elif not pickled:
            self.by_chance(file, file.source, 0)
        elif _is_legacy(file.head):
            at = 0
            for _ in range(_LEGACY_PICKLES):
                at = self.walk(file, file.source, at)
        else:
            self.series(file, file.source, 0)

    def inner(self, file: Input, source: Source, *, pickled: bool = True) -> None:
        """Bytes that would be handed to torch.load."""
        if self._depth == _DEEPEST:
            raise FormatError(file.label, "it holds files inside files, too deeply to follow.")
        self.usage.opcodes += 100
        self._depth += 1
        try:
            with self.noting():
                self.content(file.inner(source), pickled=pickled)
        finally:
            self._depth -= 1

    def walk(self, file: Input, source: Source, at: int, *, by_chance: bool = False) -> int:
        def nested(data: Source) -> None:
            self.known.add(FROM_BYTES)
            self.usage.opcodes += data.size // 4096  # the same bytes may be given many times
            self.inner(file, data)

        found = self.found_by_chance if by_chance else self.found
        end = Walk(source, at, self.usage, found, nested).run()
        self.pickles += not by_chance
        return end

    def by_chance(self, file: Input, source: Source, at: int) -> None:
        with contextlib.suppress(DamagedError):  # an unpickler would stop there too
            while True:
                at = self.walk(file, source, at, by_chance=True)

    def series(self, file: Input, source: Source, at: int) -> None:
        """Pickles one after another, as repeated calls of pickle.load would take them."""
        at = self.walk(file, source, at)
        while source.size - at > 4096 or source.read(at, source.size - at).strip(b"\0\r\n "):
            self.usage.opcodes += 50
            at = self.walk(file, source, at)

    def npy(self, file: Input, source: Source) -> None:
        """An array of objects is a pickle after the header."""
        start = source.read(0, 12, "an array's header")
        width = 2 if start[6] == 1 else 4
        size = int.from_bytes(start[8 : 8 + width], "little")
        self.limits._check("header_bytes", size, source.name, "the size of an array's header")
        header, at = source.read(8 + width, size, "an array's header"), 8 + width + size
        if re.search(rb"'\|O\d*'", header):
            self.walk(file, source, at)
        elif not re.fullmatch(
            rb"\{'descr': '[<>|][biufcV]\d+', 'fortran_order': \w+, 'shape': [(\d, )]+\}\s*", header
        ):
            self.by_chance(file, source, at)

    def zip(self, file: Input, *, pickled: bool) -> None:
        try:
            archive = file.archive
        except DamagedError:  # the directory is at the end, and the pickle at the start
            sizes = [int.from_bytes(file.head[at : at + 2], "little") for at in (26, 28)]
            if file.head[30 : 30 + sizes[0]].endswith(b".pkl") and file.head[8:10] == b"\0\0":
                self.by_chance(file, file.source, 30 + sum(sizes))
            raise
        assert archive is not None
        if archive.repeats:
            self.note(file.damaged("the zip has several records of the same name"))
        # torch finds its records whatever their case.
        names = {n for n in archive.entries if n.lower().endswith((".pkl", "_pkl", ".pickle"))}
        if pickled and not names:
            self.note(FormatError(file.label, "the zip holds neither a pickle nor plain arrays."))
        for name in archive.entries:
            if names and name not in names and not name.endswith(".npy"):
                continue  # a storage
            with self.noting():
                member = archive.member(name, zero_is_none=True)
                try:
                    if name in names:
                        self.series(file, member, 0)
                        if member.checksum:
                            member.compare(member.sum(member.checksum.crc, 0, member.size))
                    elif member.read(0, min(len(_NPY), member.size)) == _NPY:
                        self.npy(file, member)
                except DamagedError as error:
                    raise error._about(f"the record {quoted(name)}") from None

    def tar(self, file: Input) -> bool:
        """Whether torch would take the file for a tar, which it tries before anything else."""
        members = tar_members(file)
        if not any(name == "storages" for name, _ in members):
            return False
        for name, member in members:
            if name == "pickle":
                with self.noting():
                    self.walk(file, member, 0)
        # In the two tables pickles lie between raw data, so it takes the reader to find them.
        reading = Input(file.source, file.name, file.folder, LimitUsage(self.limits), file.roots)
        try:
            ours = tar._members(reading)
            if tar.read(reading) is None or any(
                name in ours and ours[name].position(0) != member.position(0)
                for name, member in members
            ):
                raise FormatError(file.label, "the tar is not laid out as torch writes one.")
        finally:
            for module, name in reading.usage.imports:
                self.found(f"{module}.{name}")
        return True
