"""Timing contenders in turn, each run in a fresh process."""

import gc
import importlib
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

OURS = "loadstone"

InProcess = Callable[[Path, Path], Callable[[], object]]
"""Takes the workload and an empty folder, does its imports, and returns the call to time."""


@dataclass(frozen=True)
class Command:
    """A whole process, timed with its imports. {source} and {out} are filled in."""

    arguments: Sequence[str]


@dataclass(frozen=True)
class Row:
    key: str
    title: str
    workload: Callable[[Path], Path]
    """Makes its files in the data folder if they are not there, and returns the one to open."""
    contenders: dict[str, InProcess | Command]
    peers: Sequence[str]
    """The ratio is the time of the fastest of these over that of OURS."""
    required: float | None = None
    most_mib: float | None = None
    cold: bool = False
    lacks: Callable[[], str | None] = lambda: None
    """What the row needs that this machine does not have."""


@dataclass
class Result:
    row: Row
    seconds: dict[str, list[float]] = field(default_factory=dict)
    mib: dict[str, float] = field(default_factory=dict)

    def median(self, label: str) -> float:
        return statistics.median(self.seconds[label])

    @property
    def peer(self) -> str:
        return min(self.row.peers, key=self.median)

    @property
    def ratio(self) -> float:
        return self.median(self.peer) / self.median(OURS)

    @property
    def holds(self) -> bool:
        row = self.row
        return self.ratio >= (row.required or 0) and (
            row.most_mib is None or self.mib[OURS] < row.most_mib
        )


def measure(row: Row, data: Path, runs: int) -> Result:
    # Made in a child: a process starts from its parent's peak memory, so this one stays small.
    source = Path(_child("make", row.workload, data).splitlines()[-1])
    result, out = Result(row), data / "out"
    for _ in range(runs):
        for label, contender in row.contenders.items():
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
            os.sync()
            set_cache(source, cold=row.cold)
            if isinstance(contender, Command):
                _child("touch", touch_memory)
                arguments = [a.format(source=source, out=out) for a in contender.arguments]
                seconds, mib = time_process(arguments)
                result.mib[label] = max(mib, result.mib.get(label, 0))
            else:
                seconds = float(_child("time", contender, source, out).splitlines()[-1])
            result.seconds.setdefault(label, []).append(seconds)
    shutil.rmtree(out)
    return result


def touch_memory() -> None:
    """On a virtual machine, the first use of a page can cost more than the read that fills it."""
    import numpy as np

    np.ones(6 << 30, np.uint8)


def set_cache(source: Path, *, cold: bool) -> None:
    files = source.rglob("*") if source.is_dir() else source.parent.glob(f"{source.name}*")
    buffer = bytearray(1 << 22)
    for path in filter(Path.is_file, files):
        with open(path, "rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.readinto(buffer):
                pass


def time_process(arguments: list[str]) -> tuple[float, float]:
    started = time.perf_counter()
    process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    return seconds, usage.ru_maxrss / 1024


def _child(action: str, function: Callable[..., object], *paths: Path) -> str:
    command = [sys.executable, "-m", __spec__.name, action, function.__module__, function.__name__]
    return subprocess.run([*command, *paths], check=True, stdout=subprocess.PIPE, text=True).stdout


def _run_as_child(action: str, module: str, name: str, *paths: str) -> None:
    outcome = getattr(importlib.import_module(module), name)(*map(Path, paths))
    if action == "time":
        gc.collect()  # or the collection that the imports have made due lands on whoever is next
        touch_memory()
        started = time.perf_counter()
        _kept = outcome()  # freeing it is not part of the work
        outcome = time.perf_counter() - started
    print(outcome, flush=True)


if __name__ == "__main__":
    _run_as_child(*sys.argv[1:])
