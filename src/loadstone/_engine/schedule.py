"""Running the passes that tensors wait for, each once and after those that it depends on."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from loadstone._engine.boxes import Box, cut
from loadstone._engine.computed import Computed, broadcast_box
from loadstone._engine.evaluation import Request, plan
from loadstone._engine.node import PIECE, Constant, Node, walk
from loadstone._engine.passes import Pass, Scan
from loadstone._engine.reader import ChecksumTracker, Reader, blame
from loadstone._engine.threads import run_all
from loadstone._errors import DamagedError
from loadstone._numpy import np

_AT_ONCE = 32  # passes: enough to keep the threads busy, while each may hold a histogram
_MEASURING = 8  # bytes for each element that a measure is taken to use
_RUN = 4096  # bytes: the shortest read of a transposed operand


def awaited(nodes: Iterable[Node]) -> list[Pass]:
    """The nearest passes, among these nodes or under them, that have no lasting result."""

    def below(node: Node) -> list[Node]:
        return [] if isinstance(node, Pass) else [n for n in node.inputs() if n.waits]

    found = walk((node for node in nodes if node.waits), below)
    return [node for node in found if isinstance(node, Pass) and node.result is None]


def run_passes(
    tensors: Iterable[tuple[str | None, Node]], tracker: ChecksumTracker, threads: int
) -> None:
    """Make the tensors ready to be read, and drop the kept values that they have no use for."""
    results = tracker.results
    names: dict[Pass, str | None] = {}
    for name, node in tensors:
        for wanted in awaited([node]):
            names.setdefault(wanted, name)
    uses = Counter(list(names))
    needs: dict[Pass, list[Pass]] = {}

    def below(node: Pass) -> list[Pass]:
        needs[node] = [] if node in results else awaited(node.operands)
        for needed in needs[node]:
            uses[needed] += 1
            names.setdefault(needed, names[node])
        return needs[node]

    levels: dict[Pass, int] = {}
    rounds: dict[int, list[Pass]] = {}
    for node in walk(list(names), below):
        levels[node] = 1 + max((levels[needed] for needed in needs[node]), default=0)
        if node not in results:
            rounds.setdefault(levels[node], []).append(node)
    for node in [node for node in results if not node.lasting and not uses[node]]:
        del results[node]
    for _, ready in sorted(rounds.items()):
        for start in range(0, len(ready), _AT_ONCE):
            group = ready[start : start + _AT_ONCE]
            _run_together([_RunningPass(node, names[node], tracker) for node in group], threads)
            for needed in (needed for node in group for needed in needs[node]):
                uses[needed] -= 1
                if not uses[needed] and not needed.lasting:
                    del results[needed]


def keep_results(tracker: ChecksumTracker) -> None:
    """Once the checksums have held, let later jobs use what this one worked out."""
    if tracker.unchecked:
        return
    changing: set[Node] = set()
    lasting = [node for node in tracker.results if node.lasting]
    for node in walk(lasting, lambda node: () if _is_known(node) else node.inputs()):
        if node.may_change() or not changing.isdisjoint(node.inputs()):
            changing.add(node)
    for node in lasting:
        if node not in changing:
            node.result = tracker.results.pop(node)


def _is_known(node: Node) -> bool:
    return isinstance(node, Pass) and node.result is not None


def _run_together(group: Sequence[_RunningPass], threads: int) -> None:
    while group := [running for running in group if running.advance()]:
        pieces = (piece for running in group for piece in running.pieces())
        run_all(lambda piece: piece[0].measure(piece[1], piece[2]), pieces, threads)


class _RunningPass:
    """A pass, and the scan that it has come to."""

    def __init__(self, node: Pass, name: str | None, tracker: ChecksumTracker) -> None:
        self._node, self._name, self._tracker = node, name, tracker
        self._scans = node.run()
        self._lock = threading.Lock()

    def advance(self) -> bool:
        """Go on to the next scan. If there is none, store the result."""
        node = self._node
        try:
            with np.errstate(all="ignore"):
                self._scan: Scan = next(self._scans)
        except StopIteration as end:
            result = end.value
            if not isinstance(result, Node):
                with np.errstate(all="ignore"):
                    array = np.asarray(result).astype(node.dtype.carrier)
                result = Constant(array.reshape(node.shape), node.dtype)
            self._tracker.results[node] = result
            return False
        self._together = _JointGraph(self._scan.nodes)
        self._early: dict[int, tuple[Box, Any]] = {}
        self._folded = 0
        return True

    def pieces(self) -> Iterator[tuple[_RunningPass, int, Box]]:
        together = self._together
        if 0 in together.shape:
            return
        room = max(1, PIECE // (together.weight() + _MEASURING))
        run = min(room, _RUN // together.dtype.itemsize) if self._scan.writing else room
        order = max(together.operands, key=lambda node: node.nbytes).order()
        for number, box in enumerate(
            cut(together.shape, room, order, run, aligned=together.nesting > 0)
        ):
            yield self, number, box

    def measure(self, number: int, box: Box) -> None:
        scan, reader = self._scan, Reader(self._tracker, self._name)
        try:
            values = [part.take() for part in plan(self._together, box, reader)]
        except DamagedError as error:
            raise blame(error, self._name) from None
        with np.errstate(all="ignore"):
            measured = scan.measure(box, *values)
            if scan.fold is None:
                return
            with self._lock:
                self._early[number] = box, measured
                while self._folded in self._early:
                    scan.fold(*self._early.pop(self._folded))
                    self._folded += 1


class _JointGraph(Computed):
    """Several nodes as one graph, so that what they share is computed once."""

    __slots__ = ()

    def __init__(self, nodes: Sequence[Node]) -> None:
        shape = np.broadcast_shapes(*(node.shape for node in nodes))
        super().__init__(shape, nodes[0].dtype, *nodes)

    def needs(self, box: Box) -> Sequence[Request]:
        return [(node, broadcast_box(box, node.shape)) for node in self.operands]
