"""Hashes that a file's metadata holds of its own tensors, which any change makes stale."""

from __future__ import annotations

import re
from collections.abc import Iterable

# ModelSpec's, kohya's, and the plain names. Those such as ss_sd_model_hash are of other files.
_OWN_HASH = re.compile(
    r"sshs_\w*hash|(modelspec\.|model_|weights?_|tensors?_|data_|content_|file_)?"
    r"(hash(_\w+)?|checksum|(sha\d*|md5|blake\d\w?|crc32)(_?(hash|sum))?)",
    re.IGNORECASE,
)


def own_hashes(keys: Iterable[str]) -> list[str]:
    return list(filter(_OWN_HASH.fullmatch, keys))


def blanked(header: bytes, keys: Iterable[str]) -> bytes:
    """JSON with spaces in the place of those entries, so that nothing else moves."""
    for key in keys:
        pair = rb'"%s"\s*:\s*"[^"\\]*"' % re.escape(key.encode())
        pattern = rb"%s\s*,|,\s*%s(?=\s*\})|%s" % (pair, pair, pair)
        header = re.sub(pattern, lambda found: b" " * len(found[0]), header)
    return header
