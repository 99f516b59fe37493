"""Listing what a file would import if a framework loaded it."""

from __future__ import annotations

import contextlib
import warnings
from dataclasses import dataclass

from loadstone._collector import no_collections
from loadstone._formats.reading import Input
from loadstone._inspecting.scanning.places import files_to_scan
from loadstone._inspecting.scanning.scanner import Scanner
from loadstone._limits import DEFAULT_LIMITS, Limits, LimitUsage
from loadstone._models.opening import SourceLike
from loadstone._storage.base import Root
from loadstone._storage.locate import locate


@dataclass(frozen=True, kw_only=True)
class ScanReport:
    clean: bool
    """Whether every pickle was followed to its end, and imports only what is known."""
    unknown: tuple[str, ...]
    known: tuple[str, ...]
    problems: tuple[str, ...]
    """Why there may be more to find."""
    files: tuple[str, ...]
    pickles: int


def scan(source: SourceLike, limits: Limits = DEFAULT_LIMITS) -> ScanReport:
    """In a folder, every file that may hold a pickle is scanned, whichever `open` would take."""
    folder, given, root = locate(source)
    scanner = Scanner(limits)
    with contextlib.closing(folder), warnings.catch_warnings(), no_collections():
        warnings.simplefilter("ignore")  # the readers' own, which are about loading
        for name in [given] if root else files_to_scan(folder, given, limits):
            if folder.describe(name) in scanner.files:
                continue
            roots: list[Root] = []
            with scanner.noting():
                roots.append(root or folder.open(name))
                scanner.file(Input(roots[0], name, folder, LimitUsage(limits), roots))
                for opened in roots:
                    opened.end_read_ahead()
            for opened in roots:
                opened.close()
    return ScanReport(
        clean=not scanner.unknown and not scanner.problems,
        unknown=tuple(sorted(scanner.unknown)),
        known=tuple(sorted(scanner.known - scanner.unknown)),
        problems=tuple(scanner.problems),
        files=tuple(scanner.files),
        pickles=scanner.pickles,
    )
