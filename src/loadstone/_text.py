"""Text for people: escaping, counts and sizes."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable

_MOST_CANDIDATES, _LONGEST_NAME = 20_000, 300  # so that a suggestion stays quick


def printable(text: str) -> str:
    """Escape whatever a terminal would obey instead of showing."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(name: str, width: int = 200) -> str:
    """A name from a file, quoted and cut to a length that fits in a message."""
    return f"'{name}'" if len(name) <= width else f"'{name[:width]}...'"


def shortened(text: str, width: int) -> str:
    """Cut in the middle, as both ends of a path or a name tell the most."""
    half = (width - 3) // 2
    return text if len(text) <= width else f"{text[:half]}...{text[-half:]}"


def some(names: Collection[str], most: int = 8) -> str:
    """The first few names, and how many are left."""
    shown = ", ".join(map(quoted, itertools.islice(names, most)))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def human_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.0f} {unit}" if unit == "B" or count >= 99.95 else f"{count:.1f} {unit}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """'Did you mean ...?' with a leading space, or nothing if no name is near."""
    import difflib

    # Matching is quadratic in the length of a name, so both lists and names are capped.
    names = [
        other for other in itertools.islice(known, _MOST_CANDIDATES) if len(other) < _LONGEST_NAME
    ]
    near = [other for other in names if other.endswith(f".{name}")][:3]
    near = near or difflib.get_close_matches(name[:300], names, n=3)
    return f" Did you mean {' or '.join(map(quoted, near))}?" if near else ""
