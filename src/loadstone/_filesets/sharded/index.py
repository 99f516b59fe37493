"""The index, whose presence says that every rank's file is durable."""

from __future__ import annotations

import json
import zlib
from typing import Any, NamedTuple

from loadstone._errors import GET_AGAIN, DamagedError, MissingPartError
from loadstone._filesets.listing import Listing
from loadstone._filesets.rank_files import RankReader, whole_number
from loadstone._filesets.sharded.names import INDEX, KIND, RANK_FILE, UNFINISHED, rank_file
from loadstone._formats import entry

_VERSION = 2


class Index(NamedTuple):
    save: str
    """Tells the files of one save from those of another to the same folder."""
    ranks: int
    metric: float | None = None

    def render(self) -> bytes:
        fields: dict[str, Any] = {"version": _VERSION, "save": self.save, "ranks": self.ranks}
        if self.metric is not None:
            fields["metric"] = repr(self.metric)
        return json.dumps({**fields, "seal": _seal(fields)}, indent=2).encode() + b"\n"

    def require_files(self, listing: Listing) -> list[str]:
        names = (rank_file(rank, self.save) for rank in range(self.ranks))
        return RankReader(listing, KIND).require(names)


def _seal(fields: dict[str, Any]) -> str:
    text = json.dumps(fields, separators=(",", ":"), sort_keys=True)
    return f"{zlib.crc32(text.encode()):08x}"


def read_index(listing: Listing) -> Index:
    if not listing.has(INDEX):
        if UNFINISHED in listing.names:
            cause = "a save to it is under way, or was cut off. Open an earlier step."
        else:
            cause = f"it has the files of ranks, but no {INDEX}. Copy that file into it."
        raise MissingPartError(listing.label, cause)
    label, fields = listing.folder.describe(INDEX), listing.json(INDEX)
    if not isinstance(fields, dict) or type(fields.get("version")) is not int:
        raise DamagedError(label, f"it has no version. {GET_AGAIN}")
    entry.require_known(fields["version"], label)
    if fields.pop("seal", None) != _seal(fields) and listing.verify:
        raise DamagedError(label, f"it does not match its checksum. {GET_AGAIN}")
    save, ranks = fields.get("save"), whole_number(fields.get("ranks"), 1)
    if not isinstance(save, str) or not RANK_FILE.fullmatch(rank_file(0, save)) or not ranks:
        raise DamagedError(label, f"it does not name the files of its ranks. {GET_AGAIN}")
    return Index(save, ranks, entry.metric_of(fields))
