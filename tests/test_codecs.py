"""The codecs against answers worked out in other ways. test_kernels.py compares their two forms."""

import os
import subprocess
import sys

import numpy as np
import pytest

from loadstone import _kernels
from loadstone._codecs import bits, merging, scaled, sums
from loadstone._codecs.floats import BFLOAT16, Typed, to_float32
from loadstone._dtypes import DTYPES, FLOAT32


def floats(*values):
    return Typed(np.array(values, np.float32), FLOAT32)


@pytest.mark.parametrize("width", range(1, 9))
def test_a_row_is_one_little_endian_number(width):
    words = np.random.default_rng(width).integers(1 << 32, size=(2, 5), dtype=np.uint32)
    for row, codes in zip(words, bits.unpack(words, width, 19), strict=True):
        number = sum(int(word) << 32 * place for place, word in enumerate(row))
        assert codes.tolist() == [(number >> width * at) % 2**width for at in range(19)]


def test_high_nibbles_first_and_packing():
    packed = np.array([0x12, 0xF0], np.uint8)
    assert bits.unpack(packed, 4, 3, high_first=True).tolist() == [1, 2, 15]
    assert bits.pack(bits.unpack(packed, 2), 2).tolist() == packed.tolist()


def test_dequantize_with_a_short_last_group():
    out, packed = Typed.empty((1, 3), FLOAT32), np.array([[0x21, 0x0F]], np.uint8)
    table = scaled.table_of(DTYPES["float4_e2m1fn"])
    scaled.dequantize(out, packed, 4, np.array([[2, 10]]), 2, table=table)
    assert out.array.tolist() == [[1, 2, -60]]
    scaled.dequantize(out, packed, 4, np.array([2, 10]), np.array([1, 0, 1]), zeros=np.array(8))
    assert out.array.tolist() == [[-70, -12, 70]]


def test_a_weighted_sum_is_rounded_once():
    out = Typed.empty(1, BFLOAT16)
    merging.weighted_sum(out, [floats(256), floats(1), floats(1)], [1, 1, 1], divisor=2)
    assert to_float32(out).tolist() == [129]  # in bfloat16, 256 + 1 is 256


def test_two_histograms_find_the_kth_largest_magnitude():
    tuned, base = np.random.default_rng(0).standard_normal((2, 5000), np.float32)
    pattern, rank = None, 1234
    for _ in range(2):
        counts = np.zeros(merging.MAGNITUDE_BINS, np.int64)
        merging.count_magnitudes(counts, Typed(tuned, FLOAT32), Typed(base, FLOAT32), pattern)
        found = int(np.flatnonzero(counts[::-1].cumsum()[::-1] >= rank)[-1])
        rank -= counts[found + 1 :].sum()
        pattern = (pattern or 0) << 16 | found
    assert np.uint32(pattern).view(np.float32) == np.sort(np.abs(tuned - base))[-1234]


def test_tasks_are_trimmed_and_elect_a_sign():
    first = merging.Task(floats(14, 11, 12, 12), weight=1, threshold=2, ties_end=3)
    second = merging.Task(floats(9, 10, 14, 7), weight=3)
    out = Typed.empty(4, FLOAT32)
    merging.add_tasks(out, floats(10, 10, 10, 10), [first, second], elect=True, normalize=True)
    assert out.array.tolist() == [14, 10, 13.5, 7]


def test_sums_leave_out_what_is_not_finite():
    a, b = floats(1, -0.0, 3, np.nan, np.inf, 5), floats(1, 0, 4, np.nan, -np.inf, 10)
    assert sums.summarize(a, centre=1) == (1, 1, 1, 0, 5, 5, 21)
    assert sums.compare(a, b, rtol=0.25) == (1, 2, 1, 5, 0.5, 35, 63, 117, 26)
    assert sums.products(floats(2, 3), floats(4, 0), base=floats(1, 1)) == (5, 1, 10)
    counts = np.zeros(2, np.int64)
    sums.count_bins(counts, a, 0, 5)
    assert counts.tolist() == [2, 2]


@pytest.mark.parametrize("width", dict.fromkeys([_kernels.available()[0], "numpy"]))
def test_the_version_names_the_kernels(width):
    command = [sys.executable, "-m", "loadstone", "--version"]
    printed = subprocess.check_output(command, env=os.environ | {"LOADSTONE_KERNELS": width})
    assert width in printed.decode().lower().partition("kernels: ")[2]
