"""The layouts of training runs, cut short or with a byte changed, never crash or hang."""

import random

import pytest
from ranks_support import READABLE, assert_model, copy_case, expected

import loadstone

# Every byte that is read of these is under a checksum.
CHECKSUMMED = ("zero", "fsdp1-sharded", "fsdp2", "megatron-mprank")


def damaged(data, rng):
    at = rng.randrange(len(data))
    kind = rng.randrange(4)
    if kind == 0:
        return data[:at]
    new = data[at] ^ 1 << rng.randrange(8) if kind == 1 else rng.choice(b"\0\xff\x7f019-KN)]")
    return data[:at] + bytes([new]) + data[at + 1 :]


@pytest.mark.parametrize("trials", [24, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", READABLE)
@pytest.mark.filterwarnings("ignore")
def test_damage_gives_an_error_or_values(case, trials, tmp_path):
    folder, rng, state = copy_case(case, tmp_path), random.Random(case), expected(case)
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.stat().st_size]
    for trial in range(trials):
        file = rng.choice(files)
        whole = file.read_bytes()
        file.write_bytes(damaged(whole, rng))
        verify = trial % 2 == 0  # without checksums, the damage reaches the parsers
        try:
            with loadstone.open(folder, verify=verify) as checkpoint:
                loadstone.load(checkpoint, verify=verify)
                if verify and case.startswith(CHECKSUMMED):
                    loadstone.verify(checkpoint)
                    assert_model(checkpoint, state)
                if case.startswith("me"):
                    loadstone.convert(
                        checkpoint, tmp_path / "out", layout="transformers", dry_run=True
                    )
        except loadstone.LoadstoneError:
            pass
        file.write_bytes(whole)
