"""Finding every pickle in a file.

This follows the loaders, not our own readers: they run pickles in places and in files that we
ignore or refuse.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from loadstone._errors import DamagedError, FormatError, LimitError, LoadstoneError
from loadstone._filesets import hub_index
from loadstone._filesets.assembly import assemble_file
from loadstone._filesets.listing import Listing
from loadstone._formats.reading import Input
from loadstone._formats.torch import tar
from loadstone._formats.torch.legacy import is_legacy
from loadstone._inspecting.scanning import places
from loadstone._inspecting.scanning.known import KNOWN
from loadstone._inspecting.scanning.members import distributed_items, tar_members
from loadstone._limits import Limits, LimitUsage
from loadstone._pickles.embedded import HEAD, PICKLE, SURE
from loadstone._pickles.imports import COMPUTED, FROM_BYTES, Walk
from loadstone._storage.archives import ArchiveFolder, tar_folder, zip_folder
from loadstone._storage.base import Source, Window
from loadstone._storage.zip import LOCAL
from loadstone._text import quoted

_WITHOUT_PICKLES = re.compile(r"safetensors|gguf|npy|npz|tf-.*|keras|flax|onnx|archive")
_DOTTED = re.compile(r"[\w-]+(\.\w+)+")
_NPY = b"\x93NUMPY"
_DISTRIBUTED = re.compile(r"torch\.distributed\.(_shard\.)?checkpoint\.metadata\.Metadata")
_STORAGE = re.compile(r"(^|/)(data|tensors|constants)/\d+$")
_LEGACY_PICKLES = 5
_LONGEST_PADDING = 4096
_DEEPEST = 8  # files inside files; torch itself goes one deep
# In opcodes, by the time that each takes.
_ONE_TENSOR, _FILE_COST, _PICKLE_COST = 600, 100, 50
_BYTES_PER_OPCODE = 4096


def _bare(error: LoadstoneError) -> LoadstoneError:
    """Without the traceback, which holds all that was built before it."""
    return type(error)(error._file, error._cause)


def _head(source: Source, at: int) -> bytes:
    return source.read(at, min(HEAD, source.size - at))


class Scanner:
    def __init__(self, limits: Limits) -> None:
        self.limits, self.usage = limits, LimitUsage(limits)
        self._reading = LimitUsage(limits)  # for the readers, where it takes one to find a pickle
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
        self.usage, self._reading = LimitUsage(self.limits), LimitUsage(self.limits)
        self.usage.most_opcodes = file.usage.most_opcodes
        if file.usage.opcodes > file.usage.most_opcodes:  # the time that it stands for is spent
            self.usage.opcodes = self.usage.most_opcodes - self.limits.opcodes // 4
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
        self.items(file)

    def items(self, file: Input) -> None:
        """What a distributed checkpoint's metadata points to, if that is what was just scanned."""
        is_metadata, self._distributed = self._distributed, False
        for item in distributed_items(file) if is_metadata else ():
            self.files[item.name] = None
            self.usage.opcodes -= _ONE_TENSOR  # the limits have already capped their number
            raw = item.size < 9 or item.read(4, 5) == b"\0\0\0\0{"  # the safetensors option
            self.inner(file.inner(item), pickled=not raw)

    def content(self, file: Input, *, pickled: bool, once: bool = False) -> None:
        """Each save in the file, or with `once` the first.

        `pickled` is False for a file in a format without pickles, which may yet be one too.
        """
        whole = range(file.source.size)
        pending = [whole]
        while pending:
            span = pending.pop()
            part = file
            if span is not whole:
                self.usage.charge(_FILE_COST, file.label, "it holds too many saves")
                part = file.inner(Window(file.source, span.start, len(span)))
                pickled = bool(PICKLE.match(part.head))
            taken = self.save(part, pickled=pickled, once=once)
            pending += filter(None, (span[: taken.start], span[taken.stop :]))

    def save(self, file: Input, *, pickled: bool, once: bool) -> range:
        """One save, and the bytes that it takes."""
        source, end = file.source, file.source.size
        if file.head.startswith(LOCAL) and not file.is_tar:
            return self.zip(file, pickled=pickled)
        with self.noting():
            if self.tar(file):
                pickled = False
        if file.is_packed and not file.is_tar:
            self.by_chance(file, source, 0)
            assert file.unpacked
            self.inner(file.unpacked, pickled=pickled)
        elif file.head.startswith(_NPY):
            self.npy(file, source)
            end = places.end_of_save(file, self._reading)
        elif is_legacy(file.head):
            at = 0
            for _ in range(_LEGACY_PICKLES):
                at = self.walk(file, source, at)
            end = end if once else places.end_of_save(file, self._reading)
        elif pickled:
            end = self.series(file, source, 0)
        else:
            end = self.by_chance(file, source, 0)
        return range(end)

    def inner(self, file: Input, *, pickled: bool = True, once: bool = False) -> None:
        """A file inside another."""
        if self._depth == _DEEPEST:
            raise FormatError(file.label, "it holds files inside files, too deeply to follow.")
        self.usage.charge(_FILE_COST, file.label, "it holds too many files")
        self._depth += 1
        try:
            with self.noting():
                self.content(file, pickled=pickled, once=once)
        finally:
            self._depth -= 1

    def held(self, file: Input) -> None:
        """Bytes in a pickle that start as a file does. If that is chance, they are not damaged."""
        before = set(self.problems) if not SURE.match(file.head) else None
        self.inner(file, pickled=False)
        for text in self.problems.keys() - before if before is not None else ():
            if type(self.problems[text]) is DamagedError:
                del self.problems[text]

    def walk(self, file: Input, source: Source, at: int, *, by_chance: bool = False) -> int:
        def nested(data: Source, is_loaded: bool) -> None:
            self.usage.opcodes += data.size // _BYTES_PER_OPCODE  # the memo can repeat them
            if is_loaded:
                self.known.add(FROM_BYTES)
                self.inner(file.inner(data), once=True)
            else:
                self.held(file.inner(data))

        def raw_arrays(wrapper: str) -> dict[int, int]:
            gaps = places.joblib_gaps(source, at, self._reading)
            is_known = gaps and all(gap.is_plain for gap in gaps.values())
            (self.known if is_known else self.unknown).add(wrapper)
            for start, gap in gaps.items():
                if gap.is_pickle:
                    self.inner(file.inner(Window(source, start, gap.end - start)))
            with contextlib.suppress(DamagedError):  # pickle.load would not step over the arrays
                Walk(source, at, self.usage, self.found_by_chance, nested, lambda _: {}).run()
            return {start: gap.end for start, gap in gaps.items()}

        found = self.found_by_chance if by_chance else self.found
        end = Walk(source, at, self.usage, found, nested, raw_arrays).run()
        self.pickles += not by_chance or bool(PICKLE.match(_head(source, at)))
        return end

    def by_chance(self, file: Input, source: Source, start: int) -> int:
        """Returns the offset of a save of another kind that follows, or else the size."""
        with contextlib.suppress(DamagedError):  # an unpickler would stop there too
            at = self.walk(file, source, start, by_chance=True)
            while not SURE.match(_head(source, at)):
                self.usage.opcodes += _PICKLE_COST
                at = self.walk(file, source, at, by_chance=True)
            return at
        return source.size

    def series(self, file: Input, source: Source, at: int) -> int:
        """Pickles one after another, as repeated calls of pickle.load would take them.

        Returns the offset of a save of another kind that follows, or else the size.
        """
        at = self.walk(file, source, at)
        while source.size - at > _LONGEST_PADDING or source.read(at, source.size - at).strip(
            b"\0\r\n "
        ):
            if SURE.match(_head(source, at)):
                return at
            self.usage.opcodes += _PICKLE_COST
            at = self.walk(file, source, at)
        return source.size

    def member(self, file: Input, folder: ArchiveFolder, path: str) -> None:
        """A file of an archive, taken for a pickle if its name or its start says so."""
        with self.noting():
            member = file.member(folder, path)
            self.files[member.label] = None
            if path.rpartition("/")[2] == "data" and member.head.lstrip().startswith(b"{"):
                for pickle in places.baselines_pickles(member):
                    self.inner(member.inner(pickle))
            is_named = places.MAY_BE_PICKLE.search(path) and not path.endswith(".json")
            is_other = SURE.match(member.head) and not member.head.startswith(LOCAL)
            self.inner(
                member, pickled=bool(PICKLE.match(member.head) or (is_named and not is_other))
            )
            self.items(member)

    def archive(self, file: Input, folder: ArchiveFolder, skipped: set[str]) -> None:
        for path in folder.paths():
            if path not in skipped:
                self.member(file, folder, path)
        for path, opener in folder.hidden:
            with self.noting():
                file.roots.append(opener(folder.describe(path)))
                self.inner(file.inner(file.roots[-1]), pickled=False)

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

    def zip(self, file: Input, *, pickled: bool) -> range:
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
        is_torch = any(name.lower().rpartition("/")[2] == "data.pkl" for name in names)
        seen, before = set[str](), self.pickles
        for name in archive.entries:
            if is_torch and _STORAGE.search(name):
                seen.add(name)
            elif (is_torch and name in names) or name.endswith(".npy"):
                seen.add(name)
                with self.noting():
                    self.record(file, name, archive.member(name, zero_is_none=True))
        if is_torch:  # its other records have no checksum to check, and nothing unpickles them
            seen.update(name for name in archive.entries if not places.is_suspect(name))
        if len(seen) < len(archive.entries):
            with self.noting():
                self.archive(file, zip_folder(archive, self.usage), seen)
        if pickled and not names and self.pickles == before:
            self.note(FormatError(file.label, "the zip holds neither a pickle nor plain arrays."))
        return range(archive.start, archive.end)

    def record(self, file: Input, name: str, member: Source) -> None:
        try:
            if name.endswith(".npy"):
                if _head(member, 0).startswith(_NPY):
                    self.npy(file, member)
                return
            self.content(file.inner(member), pickled=True)
            if member.checksum:
                member.compare(member.sum(member.checksum.crc, 0, member.size))
        except DamagedError as error:
            raise error._about(f"the record {quoted(name)}") from None

    def tar(self, file: Input) -> bool:
        """Whether the file is a tar, which torch tries before anything else."""
        folder = None
        with self.noting():
            folder = tar_folder(file.source, self.usage) if file.is_tar else None
        if folder and "storages" not in folder.names():
            self.archive(file, folder, set())
            return True
        members = tar_members(file)
        if not any(name == "storages" for name, _ in members):
            for _, member in members:  # those before the damage
                self.inner(file.inner(member), pickled=False)
            return False
        if folder:
            self.archive(file, folder, {"storages", "tensors", "pickle", "sys_info"})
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
