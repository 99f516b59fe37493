"""One save by all ranks. Each writes its file, and then rank 0 commits them with an index."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from loadstone._engine.sweep import Named
from loadstone._errors import UsageError
from loadstone._filesets.sharded.index import Index
from loadstone._filesets.sharded.names import FORMAT, INDEX, rank_file
from loadstone._formats.writing import Document
from loadstone._saving.plan import plan_document
from loadstone._saving.report import WriteReport
from loadstone._saving.sharded import folder
from loadstone._saving.sharded.exchange import Exchange
from loadstone._saving.sharded.parts import RankPart
from loadstone._saving.sharded.processors import own_pool, share_out
from loadstone._saving.sharded.replicas import Verdict, judge
from loadstone._saving.targets import Target

_SAVE_ID_BYTES = 6


class JointSave:
    """A subclass can look at the tensors, and take part in the commit."""

    def __init__(
        self, exchange: Exchange, document: Document, target: Target, metric: float | None = None
    ) -> None:
        self.exchange, self.document, self.target = exchange, document, target
        self._metric = metric
        self._name = os.path.basename(os.path.normpath(target.folder))

    def begin(self) -> None:
        """On rank 0, before anything is written."""

    def inspect(self, tensors: list[Named]) -> Any:
        """On every rank: what to tell rank 0 of the tensors that this one wrote, as JSON."""

    def finish(self, findings: list[Any], commit: Callable[[], None]) -> None:
        """On rank 0, once every rank's file is durable."""
        commit()

    def run(self) -> WriteReport:
        """Returns on every rank once the save is visible, or raises on every rank."""
        exchange = self.exchange
        with exchange.telling_failure():
            part = RankPart(self.document, exchange.advance)
            save = self._lead(part) if exchange.is_leader else self._follow(part)
            exchange.broadcast()
        exchange.close()
        files = [rank_file(rank, save) for rank in range(exchange.job.size)]
        stored = self.document.stored
        return WriteReport(
            target=self.target.label,
            format=FORMAT,
            files=tuple(map(self.target.path, [*files, INDEX])),
            nbytes=sum(tensor.nbytes for tensor in stored.values()),
            written=tuple(stored),
            tied=self.document.ties,
            expanded={},
            notes=(),
        )

    def _lead(self, part: RankPart) -> str:
        exchange, target = self.exchange, self.target
        index = Index(os.urandom(_SAVE_ID_BYTES).hex(), exchange.job.size, self._metric)
        may_be_visible = False

        def commit() -> None:
            nonlocal may_be_visible
            may_be_visible = True
            folder.commit(target, index)

        claims, pools = zip(*exchange.gather((part.claim(), own_pool())), strict=True)
        orders = list(zip(judge(list(claims), target.label), share_out(list(pools)), strict=True))
        self.begin()
        with folder.unfinished(target):
            try:
                exchange.broadcast({"name": self._name, "save": index.save, **part.summary()})
                findings = exchange.gather(self._write(part, index.save, None, orders))
                folder.require_whole(target, index)
                exchange.advance()
                self.finish(findings, commit)
            except BaseException:
                if not may_be_visible:
                    folder.discard(target, index.save)
                raise
        return index.save

    def _follow(self, part: RankPart) -> str:
        self.exchange.gather((part.claim(), own_pool()))
        leader = self.exchange.broadcast()
        if leader["name"] != self._name:
            raise UsageError(
                self.target.label,
                f"rank 0 is saving to {leader['name']!r} instead. Make the same call on "
                "every rank.",
            )
        self.exchange.gather(self._write(part, leader["save"], leader, []))
        return str(leader["save"])

    def _write(
        self,
        part: RankPart,
        save: str,
        leader: dict[str, Any] | None,
        orders: list[tuple[dict[str, Verdict], int | None]],
    ) -> Any:
        """Only rank 0 has `orders`: for each rank, the verdicts on its shards and its threads."""
        rank = self.exchange.rank
        verdicts, most_threads = self.exchange.scatter(orders)
        document, tensors = part.document(save, rank, leader, verdicts)
        file = replace(self.target, name=rank_file(rank, save), is_folder=False)
        plan = plan_document(document, file)
        plan.write(progress=self.exchange.advance, most_threads=most_threads)
        return self.inspect(tensors)
