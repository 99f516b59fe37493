"""NumPy's .npy, which holds one array, and .npz, a zip of those."""

from __future__ import annotations

from typing import Any

from loadstone._engine.threads import run_all
from loadstone._errors import warn
from loadstone._formats.numpy import header
from loadstone._formats.reading import WEIGHTS_SUFFIX, Input
from loadstone._storage.zip import Archive
from loadstone._tensors.tensor import Tensor
from loadstone._text import quoted, some
from loadstone._trees.contents import Contents
from loadstone._trees.naming import unique

SUFFIX = ".npy"
_SMALL_FILE = 1 << 20
_USUAL_HEADER = 128
_MEMBER_COST = 80  # in opcodes, by the time that one takes


def read(file: Input) -> Contents | None:
    if file.head.startswith(header.MAGIC):
        return _read_npy(file)
    archive = file.archive
    if archive is None:
        return None
    others = [name for name in archive.entries if not name.endswith(SUFFIX)]
    if len(others) < len(archive.entries):
        is_folder = any(map(WEIGHTS_SUFFIX.search, others)) and not file.name.endswith(".npz")
        return None if is_folder else _read_npz(file, archive)
    is_empty = not archive.entries and not file.name.lower().endswith(".zip")
    return Contents("npz", {}) if is_empty else None


def _read_npy(file: Input) -> Contents:
    from loadstone._formats.numpy.arrays import describe

    source, what = file.source, "the array"
    value, end = describe(file, source, header.parse(file, source, file.head, what), what)
    file.span = range(end)
    return Contents("npy", value)


def _read_npz(file: Input, archive: Archive) -> Contents:
    from loadstone._formats.numpy.arrays import describe, hold

    for *_, stored_size, _, _ in archive.entries.values():
        file.usage.earn(stored_size - _USUAL_HEADER)
    header.charge(file, _MEMBER_COST * len(archive.entries))
    tree: dict[str, Any] = {}
    repeats: dict[str, int] = {}
    unread = []
    for path, head in _heads(archive).items():
        name = unique(path.removesuffix(SUFFIX), repeats, tree)
        member, what = archive.member(path), f"array {quoted(name)}"
        if head.startswith(header.MAGIC):
            parsed = header.parse(file, member, head, what)
            tree[name], _ = describe(file, member, parsed, what)
            assert member.checksum
            if type(tree[name]) is Tensor and 0 < tree[name].nbytes == member.size - parsed.size:
                member.checksum = member.checksum._replace(lead=parsed.size)
            elif member.root.verify:  # no later read would cover it
                member.compare(member.sum(member.checksum.crc, 0, member.size))
        elif path.endswith(SUFFIX) and not path.startswith("__MACOSX/"):
            raise file.damaged(f"{what} does not start as an array does")
        elif member.size > _SMALL_FILE:
            unread.append(path)
        elif not path.endswith("/") and not path.startswith("__MACOSX/"):
            hold(file, member.size, quoted(path))
            tree[name] = member.read_all()
    if unread:
        warn(f"{file.label}: {some(unread)} in the archive are not arrays, and were not read.")
    return Contents("npz", tree, records=[archive.members])


def _heads(archive: Archive) -> dict[str, bytes]:
    """The start of each member. Over a network, several are asked for at once."""
    members = {path: archive.member(path) for path in archive.entries}
    heads = dict.fromkeys(members, b"")

    def fetch(path: str) -> None:
        heads[path] = members[path].read(0, min(header.FIRST_READ, members[path].size))

    run_all(fetch, members, archive.source.root.threads or 1)
    return heads
