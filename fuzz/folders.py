"""Targets for models that are folders: ranks, Orbax and quantised models."""

import io
import json
import shutil
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fuzz.files import LARGEST, LIMITS, ROOT

Job = Callable[[Path], object]


def open_whole(folder: Path) -> None:
    import loadstone

    limits = loadstone.Limits(**LIMITS)
    with loadstone.open(folder, verify=False, limits=limits, dequantize=True) as checkpoint:
        repr((dict(checkpoint.extras), checkpoint.tied, checkpoint.metadata, checkpoint.config))
        loadstone.load(checkpoint, verify=False)
        loadstone.convert(checkpoint, folder.with_name("out"), layout="transformers", dry_run=True)


def seeds_of(folder: Path, job: Job = open_whole) -> list:
    """Each file of a folder. Of a torch zip, its pickle, so that its length may change."""
    seeds = []
    for file in sorted(folder.rglob("*")):
        if file.is_file() and 0 < file.stat().st_size <= LARGEST:
            data, attempt = file.read_bytes(), partial(_with_file, file, partial(job, folder))
            if file.suffix in (".pt", ".pth", ".bin") and zipfile.is_zipfile(file):
                seeds.append(_pickle_seed(file, attempt))
            else:
                seeds.append((data, attempt))
    return seeds


def _with_file(file: Path, job: Callable[[], object], data: bytes) -> None:
    whole = file.read_bytes()
    file.write_bytes(data)
    try:
        job()
    finally:
        file.write_bytes(whole)


def _pickle_seed(file: Path, attempt: Callable[[bytes], None]) -> tuple:
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    record = next(name for name in members if name.endswith("data.pkl"))

    def zipped(data: bytes) -> None:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in (members | {record: data}).items():
                archive.writestr(name, content)
        attempt(buffer.getvalue())

    return members[record], zipped


def _copies(starts: tuple[str, ...], cases: list[Path], scratch: Path) -> list[Path]:
    found = sorted(path.parent for folder in cases for path in folder.rglob("case.json"))
    return [
        shutil.copytree(case / "input", scratch / str(number), copy_function=shutil.copyfile)
        for number, case in enumerate(found)
        if case.name.startswith(starts)
    ]


def case_seeds(starts: tuple[str, ...], cases: list[Path], scratch: Path) -> list:
    return [seed for folder in _copies(starts, cases, scratch) for seed in seeds_of(folder)]


def own_rank_seeds(cases: list[Path], scratch: Path) -> list:
    """Each file, and the JSON of each rank's entry."""
    stored = ROOT / "tests" / "data" / "stored-format" / "version-2-ranks"
    folder = shutil.copytree(stored, scratch / "ranks", copy_function=shutil.copyfile)
    entries = [_entry_seed(file, folder) for file in sorted(folder.glob("*.safetensors"))]
    return seeds_of(folder) + entries


def _entry_seed(file: Path, folder: Path) -> tuple:
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])

    def attempt(entry: bytes) -> None:
        metadata = {"loadstone": entry.decode(errors="replace")}
        text = json.dumps(header | {"__metadata__": metadata}).encode()
        changed = len(text).to_bytes(8, "little") + text + data[start:]
        _with_file(file, partial(open_whole, folder), changed)

    return header["__metadata__"]["loadstone"].encode(), attempt


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _framed(magic: str, body: bytes) -> bytes:
    """Version 0, not compressed, and with a checksum that is not checked."""
    return bytes.fromhex(magic) + (len(body) + 18).to_bytes(8, "little") + b"\0\0" + body + bytes(4)


def _with_root(folder: Path, body: bytes) -> None:
    node = _framed("0cdb20de", body)
    settings = bytes(16) + b"\0\x7f\x7f\x04\0"
    one_file = b"\x01\x04\x00root"
    one_version = b"\x01\x01" + (body[:1] or b"\0") + b"\0\0" + _varint(len(node))
    (folder / "root").write_bytes(node)
    (folder / "manifest.ocdbt").write_bytes(_framed("0cdb3a2a", settings + one_file + one_version))
    open_whole(folder)


def ocdbt_seeds(cases: list[Path], scratch: Path) -> list:
    from loadstone._storage.zstd import zstd

    seeds = []
    for folder in _copies(("orbax",), cases, scratch):
        for file in folder.glob("d/*"):
            data = file.read_bytes()
            root = data[data.rfind(bytes.fromhex("0cdb20de")) :]  # it is written last
            seeds.append((zstd.decompress(root[14:-4]), partial(_with_root, folder)))
    return seeds
