"""Drives a Checkpointer through seeded saves, kills, damage, full disks and restores.

`python training_model.py DIR COUNT [FIRST_SEED]` holds each sequence to one rule: the newest good
step is never lost. It is a program of its own, because it forks a process for each kill.
"""

import contextlib
import errno
import json
import os
import random
import shutil
import signal
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import loadstone

WRITES = ("mkdir", "ftruncate", "pwrite", "fsync", "replace")
REMOVALS = ("unlink", "rmdir")
EVENTS = {"save": 8, "diverge": 4, "kill": 1, "full": 2, "damage": 2, "restore": 2, "restart": 1}
FOREIGN = b"notes that the user keeps here"


def state_at(step, finite=True):
    weights = np.full(16, step, np.float32)
    weights[step % 16] = step if finite else np.nan
    return {"weights": weights, "step": step}


@contextlib.contextmanager
def failing(names, calls, fault):
    """The fault strikes each of those calls to the system, after that many have gone through."""
    originals = {name: getattr(os, name) for name in names}
    left = [calls]

    def guarded(original):
        def call(*args, **options):
            left[0] -= 1
            return fault() if left[0] < 0 else original(*args, **options)

        return call

    vars(os).update({name: guarded(original) for name, original in originals.items()})
    try:
        yield
    finally:
        vars(os).update(originals)


def no_space():
    raise OSError(errno.ENOSPC, "No space left on device")


class Run:
    """A folder, and a model of it: which steps were committed, and what has happened to them."""

    def __init__(self, folder, rng):
        self.folder, self.rng = folder, rng
        self.options = {
            "keep": rng.choice([1, 1, 2, 3]),
            "keep_every": rng.choice([None, None, 4]),
            "keep_best": rng.choice([None, None, 1]),
        }
        self.step = 0
        self.finite = {}
        self.damaged = set()
        self.whole = set()
        """Committed, undamaged, and still there when last seen."""
        folder.mkdir()
        (folder / "step-1.safetensors").write_bytes(FOREIGN)
        self.restart()

    def path(self, step):
        return self.folder / f"step-{step:08}.safetensors"

    def restart(self):
        self.checkpointer = loadstone.Checkpointer(self.folder, **self.options)

    def write(self, finite):
        self.checkpointer.save(self.step, state_at(self.step, finite), self.rng.random())
        self.checkpointer.wait()

    def begin(self, finite):
        self.step += self.rng.randint(2, 3)
        self.finite[self.step] = finite
        return finite

    def end(self):
        """A save that was cut off may have committed. If so it must be whole, like any other."""
        if self.path(self.step).exists():
            self.whole.add(self.step)

    def save(self, finite=True):
        self.write(self.begin(finite))
        self.whole.add(self.step)

    def diverge(self):
        self.save(finite=False)

    def kill(self):
        finite, calls = self.begin(self.rng.random() < 0.7), self.rng.randrange(16)
        if not (child := os.fork()):
            try:
                with failing(
                    WRITES + REMOVALS, calls, lambda: os.kill(os.getpid(), signal.SIGKILL)
                ):
                    self.write(finite)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] in (0, signal.SIGKILL)
        self.end()
        self.restart()

    def full(self):
        finite = self.begin(self.rng.random() < 0.7)
        with failing(WRITES, self.rng.randrange(9), no_space):
            try:
                self.write(finite)
                self.whole.add(self.step)
            except loadstone.SourceError:
                self.end()

    def damage(self):
        if not self.whole:
            return
        step = self.rng.choice(sorted(self.whole)[-2:])
        data = bytearray(self.path(step).read_bytes())
        match self.rng.randrange(3):
            case 0:
                del data[self.rng.randrange(len(data)) :]
            case 1:
                data[-self.rng.randint(1, 64)] ^= 1 << self.rng.randrange(8)
            case 2:
                start = self.rng.randrange(data.index(b"weights"))
                data[start : start + 8] = b"\xff" * 8
        self.path(step).write_bytes(data)
        self.whole.remove(step)
        self.damaged.add(step)

    def restore(self):
        state = state_at(-1)
        try:
            step = self.checkpointer.restore(state)
        except loadstone.DamagedError:
            assert not self.whole and repr(state) == repr(state_at(-1))
            return
        assert self.whole and step == max(self.whole)
        assert repr(state) == repr(state_at(step, self.finite[step]))

    def check(self):
        finite = [step for step in self.whole if self.finite[step]]
        must_stay = {*sorted(self.whole)[-1:], *sorted(finite)[-1:]}
        if every := self.options["keep_every"]:
            must_stay |= {step for step in self.whole if step % every == 0}
        self.whole = {step for step in self.whole if self.path(step).exists()}
        assert must_stay <= self.whole, f"lost {must_stay - self.whole}"

    def finish(self):
        self.restore()
        assert (self.folder / "step-1.safetensors").read_bytes() == FOREIGN
        for step in sorted(step for step in self.whole if self.finite[step])[-1:]:
            state = state_at(-1)
            assert self.checkpointer.restore(state, step) == step
            assert repr(state) == repr(state_at(step))


def main(folder, count, first=0):
    warnings.simplefilter("ignore")
    os.fsync = lambda number: None  # a killed process loses nothing that it has written
    events = Counter()
    for seed in range(first, first + count):
        rng = random.Random(seed)
        run = Run(Path(folder, str(seed)), rng)
        sequence = ["save", *rng.choices(list(EVENTS), list(EVENTS.values()), k=rng.randint(2, 8))]
        try:
            for event in sequence:
                getattr(run, event)()
                run.check()
            run.finish()
        except BaseException as error:
            error.add_note(f"seed {seed}: {run.options} {sequence}")
            raise
        events.update(sequence)
        shutil.rmtree(run.folder)
    print(json.dumps({"sequences": count, **events}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
