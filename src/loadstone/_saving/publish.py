"""One document to one file."""

from __future__ import annotations

from loadstone._formats.writing import Document
from loadstone._saving.plan import Plan as _Plan
from loadstone._saving.targets import Target
from loadstone._trees.plain import Notes


class Plan(_Plan):
    def __init__(self, document: Document, target: Target, size: int | None, notes: Notes) -> None:
        super().__init__(target, notes)
        self.add_document(target.name, document, size)
