"""How the time to open a step grows with the number of ranks that saved it.

python -m benchmarks.many_ranks
"""

import tempfile
import timeit
from pathlib import Path

import numpy as np

import loadstone
from loadstone._dtypes import FLOAT32
from loadstone._filesets.sharded.index import Index
from loadstone._filesets.sharded.names import INDEX, rank_file
from loadstone._formats.writing import Document
from loadstone._frameworks import LocalShards, Shard, get_framework
from loadstone._saving.plan import plan_document
from loadstone._saving.sharded.parts import RankPart
from loadstone._saving.targets import parse_target
from loadstone._tensors.sharded import Sharded

TENSORS = 100
SAVE = "0" * 12


def simulate(folder: Path, ranks: int) -> None:
    """Write each rank's file in turn, with one row of every tensor."""
    leader, row = None, np.ones((1, 8), np.float32)
    for rank in range(ranks):
        tensors = {}
        for name in (f"layers.{number}.weight" for number in range(TENSORS)):
            local = LocalShards((ranks, 8), FLOAT32, [Shard((rank, 0), row, 0)], 1, name, True)
            tensors[name] = loadstone.Tensor(Sharded(local, get_framework("numpy"), name))
        part = RankPart(Document(tensors, tensors))
        document, _ = part.document(SAVE, rank, leader, {})
        plan_document(document, parse_target(folder / rank_file(rank, SAVE))).write()
        leader = leader or part.summary()
    (folder / INDEX).write_bytes(Index(SAVE, ranks).render())


def main() -> None:
    print("| Ranks | Time to open | For each rank |\n|---|---|---|")
    for ranks in (64, 256, 1024):
        with tempfile.TemporaryDirectory() as folder:
            simulate(Path(folder), ranks)
            seconds = min(timeit.repeat(lambda: loadstone.open(folder).close(), number=1, repeat=3))
        print(f"| {ranks:,} | {seconds:.2f} s | {1000 * seconds / ranks:.1f} ms |")


if __name__ == "__main__":
    main()
