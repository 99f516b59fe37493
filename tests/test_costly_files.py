"""Files that repeat, through the memo or otherwise, what is cheap to ask for and dear to make."""

import io
import json
import pickle
import struct

import numpy as np
import pytest
from hostile import START, safetensors, tensor, text, torch_zip, value
from tensorflow_tables import field

import loadstone

LIMITS = loadstone.Limits(opcodes=100_000, names=100_000)
NONES = b"N" * 5000
TABLE = b"}(" + b"".join(text(str(key)) + b"N" for key in range(2000)) + b"u"
ONE = tensor(0, (1,), (1,))


def named(name):
    module, _, last = name.rpartition(".")
    return f"c{module}\n{last}\n".encode()


def storage_id(kind):
    return b"(" + text("storage") + named(f"torch.{kind}Storage") + text("0") + b"NK\1t"


def calls(function, arguments, count):
    """A list of the results of one call, made again and again."""
    return function + b"q\0" + b"0(" + arguments + b"tq\1" + b"0(" + b"h\0h\1R" * count + b"l"


def rebuilds(name, arguments, count):
    return torch_zip(calls(named(f"torch._utils._rebuild_{name}"), arguments, count))


def table(keys):
    return START + b"}(" + b"".join(key + b"N" for key in keys) + b"u."


def npz(count):
    buffer = io.BytesIO()
    np.savez(buffer, *range(count))
    return buffer.getvalue()


SETS = {"version": 1, "tree": [{"set": []}] * 20_000}
SCALAR = storage_id("Float") + b"QK\0))"
QUANTIZED = storage_id("QInt8") + b"QK\0))(" + named("torch.new_scheme") + NONES + b"t"
ARRAY = b"NN(K\1)" + named("numpy.dtype") + text("u1") + b"\x85R\x89C\1a" + NONES + b"t"
PAST_A_LIMIT = {
    "integers of one hash": table(value(n * (2**61 - 1)) for n in range(1, 1000)),
    "tuples of one hash": table(
        value(tuple(-1 - (n >> bit & 1) for bit in range(9))) for n in range(512)
    ),
    "equal long keys": table([text("a" * 10**5), text("a" * 10**5) + b"q\0", *[b"h\0"] * 500]),
    "many arguments": START + calls(named("builtins.getattr") + b"N\x85R", NONES, 500) + b".",
    "a long array state": START + calls(named("dill._dill._create_array"), ARRAY, 500) + b".",
    "one tensor": rebuilds("tensor_v2", SCALAR, 5000),
    "many attributes": rebuilds("parameter_with_state", ONE + b"NN" + TABLE, 500),
    "many parameters": rebuilds("qtensor", QUANTIZED, 500),
    "flax strings": b"\x81\xa1a\xdc" + struct.pack(">H", 60_000) + b"\xa1a" * 60_000,
    "gguf escapes": b"GGUF" + struct.pack("<IQQQcIQ", 3, 0, 1, 1, b"a", 8, 10**5) + b"\xff" * 10**5,
    "onnx escapes": field(1, 7) + field(7, field(5, field(8, b"\xff" * 10**5))),
    "npz members": npz(2000),
    "tagged values": safetensors(
        json.dumps({"__metadata__": {"loadstone": json.dumps(SETS)}}).encode()
    ),
    "json keys": safetensors(
        b'{"__metadata__":{' + b",".join(b'"%d":""' % n for n in range(150_000)) + b"}}"
    ),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_repeated_work_counts_against_a_limit(name):
    limit = "names" if name in ("flax strings", "json keys") else "opcodes"
    with pytest.raises(loadstone.LimitError, match=f"limit {limit}="):
        loadstone.open(PAST_A_LIMIT[name], limits=LIMITS)


def test_equal_keys_of_many_dicts_do_not_collide():
    dicts = [{(n // n, -1): 0, (n // n, -2): 1, n / n: 2} for n in range(1, 500)]
    assert loadstone.open(pickle.dumps(dicts), limits=LIMITS).tree == dicts


def test_a_storage_is_made_once_however_often_it_is_named():
    first, second = loadstone.open(torch_zip((storage_id("Float") + b"Q") * 2 + b"\x86")).tree
    assert first is second


def test_a_long_dtype_name_is_not_copied_for_each_tensor():
    data = rebuilds("meta_tensor_no_storage", named("torch." + "x" * 10**5) + b")", 2)
    assert len(loadstone.open(data)["0"].encoding) <= 100


def test_a_chain_of_casts_is_damage():
    casts = b"".join(named(f"torch.{name}") + b"\x86R" for name in ("float64", "float32"))
    data = torch_zip(named("torch._utils._rebuild_xla_tensor") * 2000 + ONE + casts * 1000)
    with pytest.raises(loadstone.DamagedError):
        loadstone.load(data)
