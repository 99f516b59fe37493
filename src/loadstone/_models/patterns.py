"""Regular expressions that come from files. RE2 runs them in linear time."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

from loadstone._errors import FormatError
from loadstone._text import quoted


@lru_cache(maxsize=4096)
def starts_like(pattern: str, file: str | None) -> Callable[[str], bool]:
    """Whether the pattern matches at the start of a name, as `re.match` asks."""
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        match = re2.compile(pattern.encode(errors="replace"), options).match
    except re2.error:
        raise FormatError(
            file,
            f"the pattern {quoted(pattern)} is malformed, or looks around or refers back, which "
            "a pattern from a file may not. Write it more simply, or list the names.",
        ) from None
    return lambda name: match(name.encode(errors="replace")) is not None
