"""Local files under limits, forks and closing."""

import io
import json
import os
import struct
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from remote_support import in_forked_child
from safetensors.numpy import save

import loadstone
from loadstone._storage.descriptors import Descriptor

posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@posix
def test_a_thousand_files_under_the_lowest_usual_limit(tmp_path):
    import resource

    places = {f"t{n}": f"part-{n}.safetensors" for n in range(1024)}
    for n, (name, file) in enumerate(places.items()):
        (tmp_path / file).write_bytes(save({name: np.full(1, n)}))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    def child():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        os.chdir(tmp_path)
        with loadstone.open(".") as checkpoint:
            os.chdir("/")
            loaded = loadstone.load(checkpoint)
        assert [loaded[name][0] for name in places] == list(range(1024))

    assert in_forked_child(child)


@posix
def test_a_fork_while_another_thread_opens(tmp_path):
    loadstone.save({"w": np.ones(4)}, tmp_path / "w.safetensors")
    reading, forked = threading.Event(), threading.Event()

    class Slow(io.BytesIO):
        def readinto(self, buffer):
            reading.set()
            forked.wait(60)
            return super().readinto(buffer)

    slow = Slow((tmp_path / "w.safetensors").read_bytes())
    thread = threading.Thread(target=loadstone.load, args=(slow,))
    thread.start()
    assert reading.wait(60)
    loaded = in_forked_child(lambda: loadstone.load(tmp_path / "w.safetensors"))
    forked.set()
    thread.join()
    assert loaded


@pytest.mark.skipif(not hasattr(os, "pwrite"), reason="needs pwrite")
def test_a_write_under_way_never_reaches_the_next_file(tmp_path, monkeypatch):
    descriptor, others, write = Descriptor(str(tmp_path / "ours"), "x"), [], os.pwrite

    def close_first(*arguments):
        descriptor.close()
        others.append(Descriptor(str(tmp_path / "other"), "x"))
        return write(*arguments)

    monkeypatch.setattr(os, "pwrite", close_first)
    descriptor.write(0, memoryview(b"data"))
    with pytest.raises(OSError, match="closed"):
        descriptor.write(0, memoryview(b"more"))
    assert [(tmp_path / name).read_bytes() for name in ("ours", "other")] == [b"data", b""]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_file_larger_than_memory_is_mapped(tmp_path):
    size = 3 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    path = tmp_path / "sparse.safetensors"
    path.write_bytes(struct.pack("<Q", 256) + header.ljust(256).encode())
    os.truncate(path, 8 + 256 + size)
    array = loadstone.load(path, mmap=True)["w"]
    array[-1] = 7
    assert (array[0], array[-1]) == (0, 7) and str(path) in Path("/proc/self/maps").read_text()
    path.unlink()
