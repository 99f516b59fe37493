"""Every kernel, at every width that the machine has, gives the bits of its NumPy form."""

import functools
import inspect
import itertools
import sys
import threading
import time

import numpy as np
import pytest

from loadstone import _kernels
from loadstone._codecs import bits, ggml, merging, scaled, sums
from loadstone._codecs.floats import BFLOAT16, FLOAT16, Typed, cast_into
from loadstone._codecs.patterns import PatternCounts
from loadstone._dtypes import DTYPES, FLOAT32
from loadstone._kernels import native

pytestmark = pytest.mark.skipif(native is None, reason="the C extension is not built")

FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
LENGTHS = (0, 1, 7, 16, 33, 511, 512, 513, 1500)
EDGES = [
    0.0,
    np.inf,
    np.nan,
    1e-45,
    1e-39,
    2.0**-134,
    2.0**-25,
    6e-8,
    65504,
    65519.9,
    65520,
    3.4e38,
]


def at_every_width(seeds):
    """Run a test with each seed at each width, and compare all that it yields with NumPy's."""

    def decorate(test):
        def results(width, seed, **arguments):
            _kernels.use(width)
            found = test(np.random.default_rng(seed), **arguments)
            return [np.asarray(result).tobytes() for result in found]

        def run(**arguments):
            before = _kernels.in_use()
            try:
                for seed in range(seeds):
                    expected = results(_kernels.NUMPY, seed, **arguments)
                    assert expected
                    for width in native.widths():
                        assert results(width, seed, **arguments) == expected, (width, seed)
            finally:
                _kernels.use(before)

        _, *others = inspect.signature(test).parameters.values()
        run.__signature__ = inspect.Signature(others)  # from which pytest takes the parameters
        return run

    return decorate


def unaligned(rng, array):
    """A copy at any address. It ends where its allocation does, for AddressSanitizer's sake."""
    skip = rng.integers(4)
    copy = np.empty(skip + array.nbytes, np.uint8)[skip:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def typed(rng, values, dtype=None):
    dtype = dtype or FLOATS[rng.integers(3)]
    with np.errstate(all="ignore"):
        return Typed(unaligned(rng, values.astype(dtype.numpy).view(dtype.carrier)), dtype)


def floats(rng, count, dtype=None):
    """Weights, weights with edge cases among them, a few distinct values, or any bit patterns."""
    style = rng.integers(4)
    values = rng.standard_normal(count) if style < 3 else rng.integers(-2, 3, count) / 2
    if style == 1:
        edges = rng.choice(EDGES, count) * rng.choice([-1, 1], count)
        values = np.where(rng.random(count) < 0.2, edges, values)
    found = typed(rng, values, dtype)
    if style == 2:
        found.array.view(np.uint8)[...] = rng.integers(256, size=found.array.nbytes)
    return found


def output(rng, shape):
    return typed(rng, np.ones(shape))


def random_bytes(rng, *shape):
    return unaligned(rng, rng.integers(256, size=shape, dtype=np.uint8))


def any_nan(results):
    """Sums are Python floats, whose NaN has no bits to keep."""
    return np.where(np.isnan(results), np.nan, results)


@at_every_width(seeds=6)
def test_cast(rng):
    for count, (old, new) in itertools.product(LENGTHS, itertools.permutations(FLOATS, 2)):
        out = typed(rng, np.ones(count), new)
        yield cast_into(out, floats(rng, count, old))
        yield out.array


@at_every_width(seeds=1)
def test_cast_of_every_16_bit_value_and_every_tie(rng):
    patterns = np.arange(1 << 16, dtype=np.uint16)
    tails = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xF000])
    wide = (patterns.astype(np.uint32)[:, None] << 16 | tails.astype(np.uint32)).reshape(-1)
    ordinary = np.tile(patterns[:0x4000], 8)  # NumPy looks these up in a table
    for old, new in itertools.permutations(FLOATS, 2):
        values = wide if old is FLOAT32 else np.concatenate([patterns, ordinary])
        out = Typed.empty(values.size, new)
        yield cast_into(out, Typed(values.view(old.carrier), old))
        yield out.array


@at_every_width(seeds=15)
def test_weighted_sum(rng):
    for count in LENGTHS:
        terms = [floats(rng, count) for _ in range(rng.integers(1, 5))]
        if rng.random() < 0.2:
            terms.append(typed(rng, rng.standard_normal(count), DTYPES["float64"]))
        out = terms[0] if rng.random() < 0.2 else output(rng, count)
        weights = rng.choice([1, -1, 0, 0.3, 1e30, 1e-30], len(terms)).tolist()
        yield merging.weighted_sum(out, terms, weights, rng.choice([1, 3, 0.7, 0]))
        yield out.array


@at_every_width(seeds=25)
def test_add_tasks(rng):
    for count in LENGTHS:
        tasks = [
            merging.Task(
                floats(rng, count),
                weight=rng.choice([1, -1, 0.3, 0]),
                threshold=rng.choice([0, 0.5, 1]),
                ties_end=rng.choice([None, -1, count // 3, count + 9]),
                keep=unaligned(rng, rng.random(count) < 0.5) if rng.integers(2) else None,
                rescale=rng.choice([1, 1.7]),
            )
            for _ in range(rng.integers(1, 4))
        ]
        out, (elect, normalize) = output(rng, count), rng.random(2) < 0.6
        base = floats(rng, count)
        yield merging.add_tasks(out, base, tasks, elect=elect, normalize=normalize, scale=0.9)
        yield out.array


@at_every_width(seeds=4)
def test_histograms(rng):
    magnitudes, bins = np.zeros(1 << 16, np.int64), np.zeros(12, np.int64)
    for count in LENGTHS:
        values, base = floats(rng, count), floats(rng, count) if rng.integers(2) else None
        for prefix in (None, 0, 0x3F00, 0x3F41, 0x7FC0):
            merging.count_magnitudes(magnitudes, values, base, prefix)
        sums.count_bins(bins, values, -1.0, rng.choice([1.0, 0.3, 3e38]))
        run = sums.FloatBytes(bytearray(values.array), values.dtype)
        yield run.summarize(0.1)
        yield run.histogram(12, -1.0, 0.3)
    yield from (magnitudes, bins)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e5m2"])
@at_every_width(seeds=4)
def test_pattern_counts(rng, name):
    dtype = DTYPES[name]
    for count in (*LENGTHS, 70_001):
        counts, more = PatternCounts(dtype), PatternCounts(dtype)
        for table in (counts, counts, more):
            table.add(floats(rng, count, dtype).array.view(np.uint8).data)
        counts.merge(more)
        values, occurrences = counts.distinct()
        assert counts.size == occurrences.sum() == 3 * count
        yield from (values.array, occurrences)
        if dtype in FLOATS:
            yield counts.summarize(rng.choice([0, 0.1]))
            yield counts.histogram(12, -1.0, rng.choice([1.0, 0.3, 3e38]))


@at_every_width(seeds=8)
def test_sums(rng):
    for count in (*LENGTHS, 70_001):
        a, b, base = (floats(rng, count) for _ in range(3))
        yield any_nan(sums.products(a))
        yield any_nan(sums.products(a, b, base))
        yield sums.summarize(a, rng.choice([0, 0.1]))
        yield sums.compare(a, b, rng.choice([0, 0.5]), rng.choice([0, 0.5]))
        yield sums.compare(a, a)


def packings(rng):
    for width, count in itertools.product(range(1, 9), LENGTHS):
        packed = random_bytes(rng, rng.integers(1, 4), -(-count * width // 8) + rng.integers(2))
        yield packed, width, count, 8 % width == 0 and rng.random() < 0.5


@at_every_width(seeds=4)
def test_unpack(rng):
    for packed, width, count, high_first in packings(rng):
        yield bits.unpack(packed, width, count, high_first=high_first)


@at_every_width(seeds=6)
def test_dequantize(rng):
    def maybe(value):
        return value if rng.integers(2) else None

    def field(*shape):
        return floats(rng, np.prod(shape), FLOAT32).array.reshape(shape)

    for packed, width, count, high_first in packings(rng):
        size = int(rng.choice([1, 3, 16, 64, 100, 4096]))
        shape = rng.choice([1, len(packed)]), -(-count // size)
        groups = rng.permutation(count) // size if rng.random() < 0.3 else size
        out = output(rng, (len(packed), count))
        yield scaled.dequantize(
            *(out, packed, width, field(*shape), groups),
            table=maybe(field(1 << width)),
            zeros=maybe(field(*shape)),
            biases=maybe(field(*shape)),
            factor=rng.choice([1, 1 / 127]),
            product_dtype=maybe(FLOATS[rng.integers(3)]),
            high_first=high_first,
        )
        yield out.array


@pytest.mark.parametrize("name", sorted(ggml.DECODABLE - ggml.NEED_TABLES))
@at_every_width(seeds=2)
def test_decode(rng, name):
    kind = ggml.BLOCK_TYPES[name]
    for count in (0, 1, 3, 17, 200):
        out = output(rng, count * kind.values)
        ggml.decode(out, random_bytes(rng, count, kind.nbytes), name)
        yield out.array


def awkward_weights(rng, count):
    """Groups of 16 or more that are plain, skewed, constant, zero, tied, tiny or huge."""
    size = rng.choice([16, 32, 256])
    x = rng.standard_t(4, (-(-count // size), size))
    styles = [x, x, np.abs(x) + 1, -np.abs(x), x[:, :1] + 0 * x, 0 * x, np.round(x) / 2]
    x = np.choose(rng.integers(len(styles), size=(len(x), 1)), styles)
    sizes = rng.choice([0.02, 1, 300, 1e-6, 1e-14, 1e-20, 1e-38, 1e-44], (len(x), 1))
    return (x * (sizes if rng.integers(2) else 0.02)).reshape(-1)[:count]


@pytest.mark.parametrize("name", sorted(ggml.ENCODABLE))
@at_every_width(seeds=6)
def test_encode(rng, name):
    size = ggml.BLOCK_TYPES[name].values
    for count in (0, 1, 3, 33):
        yield ggml.encode(typed(rng, awkward_weights(rng, count * size)), name)
    for unfit in (np.nan, -np.inf, 1e9, 1e20):
        values = rng.standard_normal(3 * size)
        values[rng.integers(values.size)] = unfit
        assert ggml.encode(typed(rng, values), name) is None


def run_of(count):
    return np.zeros(count, np.float32), 0


def dequantize_with(**changes):
    arguments = {
        **{"out": run_of(16), "packed": bytes(8), "rows": 2, "bits": 4, "high_first": False},
        **{"table": None, "zeros": None, "scales": np.zeros(4, np.float32), "biases": None},
        **{"group_of": None, "group_size": 4, "factor": 1.0, "product_type": 0},
    }
    return "dequantize", *(arguments | changes).values()


COUNTS = np.zeros(1 << 16, np.int64)
BAD_CALLS = [
    ("cast", run_of(4), run_of(5)),
    ("cast", (bytearray(7), 1), run_of(3)),
    ("cast", run_of(4), (bytes(16), 2)),
    ("cast", (bytes(16), 0), run_of(4)),
    ("cast", (np.zeros(8, np.float32)[::2], 0), run_of(4)),
    ("cast", run_of(4), None),
    ("weighted_sum", run_of(4), (), 1.0),
    ("weighted_sum", run_of(4), ((run_of(4), 1.0), (run_of(3), 1.0)), 1.0),
    ("add_tasks", run_of(4), run_of(3), ((run_of(4), 1.0),), True, True, 1.0),
    ("add_tasks", run_of(4), run_of(4), ((run_of(4), 1, 0, 0, bytes(3), 1),), True, True, 1.0),
    ("count_magnitudes", COUNTS[1:], run_of(4), None, -1),
    ("count_magnitudes", COUNTS, run_of(4), run_of(3), -1),
    ("count_patterns", COUNTS[:256], bytes(4), True),
    ("add_counts", COUNTS, COUNTS[1:]),
    ("summarize_counts", COUNTS[1:], 1, 0.0),
    ("summarize_counts", COUNTS, 0, 0.0),
    ("bin_counts", COUNTS[:0], COUNTS, 1, 0.0, 1.0),
    ("bin_counts", COUNTS[:12], COUNTS[1:], 1, 0.0, 1.0),
    ("bin_counts", COUNTS[:12], COUNTS, 1, 1.0, 1.0),
    ("count_bins", COUNTS[:0], run_of(4), 0.0, 1.0),
    ("count_bins", COUNTS.view(np.uint8)[1:9], run_of(4), 0.0, 1.0),
    ("count_bins", COUNTS, run_of(4), 0.0, np.nan),
    ("products", run_of(4), run_of(4), run_of(5)),
    ("summarize", (bytes(3), 30), 0.0),
    ("compare", run_of(4), run_of(3), 0.0, 0.0),
    ("unpack", bytearray(9), bytes(3), 1, 3, False),
    ("unpack", bytearray(8), bytes(8), 0, 4, False),
    ("unpack", bytearray(8), bytes(9), 1, 9, False),
    ("decode", run_of(64), bytes(34), 8),
    ("decode", run_of(33), bytes(34), 8),
    ("decode", run_of(32), bytes(18), 20),
    ("encode", bytearray(143), run_of(256), 12),
    ("encode", bytearray(84), run_of(256), 10),
    dequantize_with(packed=bytes(6)),
    dequantize_with(rows=3),
    dequantize_with(table=np.zeros(15, np.float32)),
    dequantize_with(zeros=np.zeros(3, np.float32)),
    dequantize_with(group_size=3),
    dequantize_with(group_size=0),
    dequantize_with(group_of=np.full(8, 2, np.int32)),
    dequantize_with(group_of=np.full(8, -1, np.int32)),
    dequantize_with(group_of=np.zeros(7, np.int32)),
]


def test_buffers_that_do_not_fit_are_refused():
    assert native.dequantize(*dequantize_with()[1:]) == (0, 0, 0)
    for name, *arguments in BAD_CALLS:
        with pytest.raises((ValueError, BufferError)):
            getattr(native, name)(*arguments)


def test_buffers_are_let_go_after_a_refusal():
    out = bytearray(16)
    with pytest.raises(ValueError, match="wrong length"):
        native.cast((out, 0), run_of(5))
    out.append(0)  # a buffer that is still held cannot grow


def test_other_threads_run_during_a_kernel():
    values, ticks, stop = Typed(np.ones(1 << 18, np.float32), FLOAT32), [], threading.Event()
    encode = functools.partial(native.encode, bytearray(144 << 10), values.for_kernel(), 12)

    def tick():
        while not stop.is_set():
            ticks.append(None)
            time.sleep(0)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    sys.setswitchinterval(100)  # so that only letting go of the GIL gives the thread a turn
    try:
        thread.start()
        before = len(ticks)
        assert any(encode() and len(ticks) > before for _ in range(500))
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
