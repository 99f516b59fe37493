"""An HTTP response, and what its headers mean."""

from __future__ import annotations

import contextlib
import http.client
import math
import re
import time
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple

import urllib3

from loadstone._errors import SourceError
from loadstone._storage.remote.bodies import Receive, codings_of, decoded, receive_all
from loadstone._storage.remote.http_faults import passing_fault
from loadstone._storage.remote.retries import TransientError

_NUMBER = "[0-9]{1,18}"
_WORTH_DRAINING = 64 << 10  # reading this much costs less than a new connection
_YEAR_2001 = 1e9  # a larger "reset" is a time, and a smaller one a count of seconds


class ContentRange(NamedTuple):
    start: int
    end: int
    total: int | None


class Reply:
    """A response whose body has yet to be read."""

    def __init__(self, response: urllib3.BaseHTTPResponse, url: str, label: str) -> None:
        self._response, self.url, self._label = response, url, label
        self.status, self.headers = response.status, response.headers
        self.codings = codings_of(self.headers.get("Content-Encoding"))
        self.length = response.length_remaining
        """That of the body as it is sent, if it was announced."""

    @property
    def summary(self) -> str:
        """In our words: the server's own may repeat the request."""
        phrase = http.client.responses.get(self.status, "")
        return f"the server answered {self.status} {phrase}".rstrip()

    @property
    def is_page(self) -> bool:
        return "html" in self.headers.get("Content-Type", "").lower()

    def content_range(self) -> ContentRange | None:
        """The part that the body is; None if it is the whole. Some proxies send a part as 200."""
        header = self.headers.get("Content-Range", "").strip()
        found = re.fullmatch(
            rf"(?:bytes)?[ =]*({_NUMBER})-({_NUMBER})/({_NUMBER}|\*)", header, re.I
        )
        if found:
            total = None if found[3] == "*" else int(found[3])
            part = ContentRange(int(found[1]), int(found[2]) + 1, total)
            if self.length in (None, part.end - part.start) and part.start < part.end:
                return part
            if self.status == 200 and self.length == total:
                return None
        if self.status == 200 and not header:
            return None
        raise TransientError("the reply does not hold the range that it claims")

    def date(self, header: str) -> float | None:
        with contextlib.suppress(ValueError, OverflowError):
            if parsed := parsedate_tz(self.headers.get(header, "")):
                return mktime_tz(parsed)
        return None

    def stated_wait(self) -> float:
        """The seconds until the server wants to be asked again, or 0 if it does not say."""
        now = self.date("Date") or time.time()  # by its own clock, which may differ from ours
        if until := self.date("Retry-After"):
            return max(0, until - now)
        if seconds := _number(self.headers.get("Retry-After")):
            return seconds
        # The IETF's drafts: `"api";r=0;t=8` for each quota, or `remaining=0, reset=8`.
        spent = r"\b(?:r|remaining)\s*=\s*0\s*[;,]\s*(?:t|reset)\s*=\s*([0-9]{1,9})"
        header = self.headers.get("RateLimit", "")
        resets = re.findall(spent, header)
        if not resets and self.status == 429:
            resets = re.findall(r"\b(?:t|reset)\s*=\s*([0-9]{1,9})", header)[:1]
        if resets:
            return max(map(int, resets))
        for prefix in ("RateLimit", "X-RateLimit", "X-Rate-Limit"):
            reset = _number(self.headers.get(f"{prefix}-Reset"))
            if reset and (self.status == 429 or self.headers.get(f"{prefix}-Remaining") == "0"):
                return max(0, reset - now) if reset > _YEAR_2001 else reset
        return 0

    def next_page(self) -> str | None:
        """The address in `Link: <...>; rel="next"`, which may be relative."""
        for address, parameters in re.findall(r"<([^<>]*)>([^<]*)", self.headers.get("Link", "")):
            if re.search(r'rel\s*=\s*"?(?:[\w-]+ )*next\b', parameters, re.I):
                return str(address)
        return None

    def receive(self, buffer: memoryview) -> int:
        """The next bytes of the body as it is sent."""
        response = self._response
        # urllib3's `readinto` makes new bytes and copies them, which costs as much as receiving.
        direct = getattr(response, "_fp", None)
        try:
            if not response.length_remaining or not isinstance(direct, http.client.HTTPResponse):
                return response.readinto(buffer)
            if count := direct.readinto(buffer):
                response.length_remaining -= count
                return count
            fault = TransientError("the reply from the server broke off")
        except (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError) as error:
            fault = passing_fault(error)
        raise fault

    def content(self) -> Receive:
        """The body with any Content-Encoding undone."""
        return decoded(self.receive, self.codings, self._label) if self.codings else self.receive

    def listing(self, most: int) -> bytes:
        """The whole of a body that lists files."""
        data = receive_all(self.content(), most)
        if data is None:
            raise SourceError(
                self._label, f"its listing is longer than {most:,} bytes. Name the file to open."
            )
        return data

    def close(self) -> None:
        """Keep the connection if little or nothing is left to read on it."""
        response = self._response
        left = response.length_remaining
        if left == 0 or (self.status >= 300 and (left or 0) < _WORTH_DRAINING):
            with contextlib.suppress(TransientError):
                receive_all(self.receive, _WORTH_DRAINING)
        response.close()  # a connection that was read to its end is back in the pool already
        response.release_conn()


def _number(text: str | None) -> float:
    with contextlib.suppress(ValueError):
        value = float(text or 0)
        if math.isfinite(value):
            return max(0, value)
    return 0
