"""CRCs of pieces add up to the CRC of the whole."""

import itertools
import random
import zlib

import crc32c
import pytest

from loadstone._storage.checksums import CRC32, CRC32C, Runs


@pytest.mark.parametrize(("crc", "reference"), [(CRC32, zlib.crc32), (CRC32C, crc32c.crc32c)])
def test_pieces_of_any_size_in_any_order(crc, reference):
    rng = random.Random(0)
    data = memoryview(rng.randbytes(9_000_001))
    pieces = list(itertools.pairwise([0, 1, 4, 1000, 3_000_003, 8_999_999, len(data)]))
    runs, running = Runs(crc), 0
    for start, end in rng.sample(pieces, len(pieces)):
        assert runs.value(0, len(data)) is None
        runs.add(start, end, crc.update(data[start:end], 0))
    for start, end in pieces:
        running = crc.update(data[start:end], running)
    assert runs.value(0, len(data)) == running == reference(data)
