"""The names that a restore is to leave as they are."""

from __future__ import annotations

from loadstone._transforms.select import Globs, as_globs, matcher


class Exclusions:
    def __init__(self, globs: Globs) -> None:
        self.globs = {glob: matcher([glob]) for glob in as_globs(globs)}
        self._names: set[str] = set()
        self._matched: set[str] = set()

    def add(self, name: str) -> None:
        self._names.add(name)

    def covers(self, path: str | None) -> bool:
        """Whether a glob matches the path, one above it, or everything below it."""
        if path is None or not self.globs:
            return False
        above = [path[:end] for end, letter in enumerate(path) if letter == "."]
        names = [path, f"{path}.", *above]
        found = {glob for glob, matches in self.globs.items() if any(map(matches, names))}
        self._matched |= found
        return bool(found) or not self._names.isdisjoint(names)

    def idle(self) -> list[str]:
        """The globs that have matched nothing."""
        return [glob for glob in self.globs if glob not in self._matched]
