"""The zip container, which torch.save has written since PyTorch 1.6."""

from __future__ import annotations

from loadstone._formats.reading import WEIGHTS_SUFFIX, Input
from loadstone._formats.torch import script
from loadstone._formats.torch.records import Records
from loadstone._storage.zip import Archive
from loadstone._trees.contents import Contents

_OWN = ("data.pkl", "constants.pkl")


def find_root(archive: Archive, record: str) -> str | None:
    """The shallowest folder that holds this record, with its slash."""
    first = next(iter(archive.entries), "").partition("/")[0] + "/"
    if first + record in archive:
        return first
    paths = [name for name in archive.entries if name.rpartition("/")[2] == record]
    return min(paths, key=len).removesuffix(record) if paths else None


def read(file: Input) -> Contents | None:
    archive = file.archive
    if archive is None:
        return None
    root = find_root(archive, "data.pkl")
    if root is None:
        root = find_root(archive, "model.json")
        if root is None or f"{root}version" not in archive:
            return None
        return script.read_early(Records(file, archive, root))
    if f"{root.partition('/')[0]}/.data/extern_modules" in archive:  # a torch.package
        return None
    records = Records(file, archive, root)
    if "version" not in records and ".data/version" not in records:
        if any(WEIGHTS_SUFFIX.search(name) and not name.endswith(_OWN) for name in archive.entries):
            return None  # an archive of checkpoints, one of which is called data.pkl
    if "constants.pkl" in records:
        return script.read(records)
    old_folder = f"{root}tensors/"  # PyTorch 1.4's
    early = f"{root}data/0" not in archive and any(
        name.startswith(old_folder) for name in archive.entries
    )
    tree = records.unpickle("data.pkl", "tensors/" if early else "data/")
    return records.contents("torch-zip", tree)
