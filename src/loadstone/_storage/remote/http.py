"""HTTP requests. urllib3 keeps the connections; redirects and errors are handled here.

Its exceptions quote whole URLs, so ours are raised outside the `except` block that caught one.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from http.client import responses
from urllib.parse import SplitResult, urljoin, urlsplit

import urllib3
from urllib3 import exceptions

from loadstone._errors import MissingFileError, SourceError, UsageError
from loadstone._storage.remote.base import Chunks
from loadstone._storage.remote.link import Link
from loadstone._storage.remote.pools import basic_login, new_manager
from loadstone._storage.remote.retries import TransientError, UnreachableError
from loadstone._storage.remote.secrets import scrub

_MOST_REDIRECTS = 10
_PASSING = (408, 425, 429, 500, 502, 503, 504, *range(507, 600))

Pools = dict[str, urllib3.PoolManager]
"""By scheme and host."""


class RefusedError(SourceError):
    """The server said no, and will say it again."""

    status = 0


class Reply:
    """A response whose body has yet to be read."""

    def __init__(self, response: urllib3.BaseHTTPResponse, url: str) -> None:
        self._response, self.url = response, url
        self.status, self.headers = response.status, response.headers

    @property
    def length(self) -> int | None:
        text = self.headers.get("Content-Length", "")
        return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None

    def chunks(self, step: int) -> Chunks:
        try:
            while chunk := self._response.read(step, decode_content=False):
                yield chunk
            return
        except (exceptions.HTTPError, OSError) as error:
            fault = _passing(error)
        raise fault

    def body(self, most: int) -> bytes | None:
        """All of it, or None if there is more than `most`."""
        data = bytearray()
        for chunk in self.chunks(1 << 16):
            data += chunk
            if len(data) > most:
                return None
        return bytes(data)

    def close(self) -> None:
        """Keep the connection if little or nothing is left to read on it."""
        response = self._response
        left = response.length_remaining
        if left == 0 or (self.status >= 300 and (left or 0) < 1 << 16):
            with contextlib.suppress(TransientError):
                self.body(1 << 16)
        response.close()  # a connection that was read to its end is back in the pool already
        response.release_conn()


class Client(Link[Pools]):
    """Talks to one site, and to wherever that redirects. Only the site gets the credentials."""

    def __init__(self, site: str) -> None:
        super().__init__()
        parts = urlsplit(site)
        self._origin, self._login = _origin(parts), basic_login(parts)
        self.timeout = _timeout()
        self.warned = False

    def connect(self) -> Pools:
        return {}

    def disconnect(self, client: Pools) -> None:
        for manager in list(client.values()):
            for key in manager.pools.keys():  # noqa: SIM118 (it refuses plain iteration)
                manager.pools[key].close()

    def credentials(self) -> Mapping[str, str]:
        return {"Authorization": self._login} if self._login else {}

    def refusal(self, label: str, reply: Reply) -> SourceError:
        said = _said(reply)
        if reply.status in (404, 410):
            return MissingFileError(label, f"there is no such file ({said}). Check the URL.")
        remedy = {
            401: "Check the user name and password.",
            403: "Check that you may read it, and that a signed link has not expired.",
            407: "Check the user name and password of the proxy.",
        }.get(reply.status, "Check the URL.")
        error = RefusedError(label, f"{said}. {remedy}")
        error.status = reply.status
        return error

    @contextlib.contextmanager
    def send(
        self, label: str, url: str, span: str = "", method: str = "GET", *, leave: bool = True
    ) -> Iterator[Reply]:
        """One try, through any redirects; without `leave`, only those within the site.

        Faults that may pass raise TransientError. Any other status is the caller's to judge.
        """
        for _ in range(_MOST_REDIRECTS):
            with contextlib.closing(self._hop(label, method, url, span)) as reply:
                if reply.status in _PASSING:
                    raise TransientError(_said(reply), pause=_retry_after(reply))
                if reply.status not in (301, 302, 303, 307, 308) or "Location" not in reply.headers:
                    yield reply
                    return
                url = _follow(label, url, reply.headers["Location"])
                if not leave and _origin(urlsplit(url)) != self._origin:
                    yield reply
                    return
        raise SourceError(label, "the server redirects without end. Check the URL.")

    def _hop(self, label: str, method: str, url: str, span: str) -> Reply:
        parts = urlsplit(url)
        headers = {"Accept-Encoding": "identity", "User-Agent": "loadstone"}
        if span:
            headers["Range"] = f"bytes={span}"
        scheme, host, port = origin = _origin(parts)
        upgraded = (scheme, port) == ("https", 443) and self._origin == ("http", host, 80)
        if origin == self._origin or upgraded:
            headers |= self.credentials()
        bare = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="")
        _ours.active = True
        try:
            response = self._manager(label, bare).urlopen(
                method,
                bare.geturl(),
                headers=headers,
                redirect=False,
                retries=False,
                preload_content=False,
                decode_content=False,
                timeout=self.timeout,
            )
            return Reply(response, url)
        except SourceError:
            raise
        except (exceptions.HTTPError, OSError, ValueError) as error:
            fault = _lasting(label, error) or _passing(error)
        finally:
            _ours.active = False
        raise fault

    def _manager(self, label: str, url: SplitResult) -> urllib3.PoolManager:
        pools, key = self.client, f"{url.scheme}://{url.netloc}"
        return pools.get(key) or pools.setdefault(key, new_manager(label, url))


def _timeout() -> float:
    text = os.environ.get("LOADSTONE_TIMEOUT") or "20"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise UsageError(f"LOADSTONE_TIMEOUT is a number of seconds, not {text!r}.")


def is_valid(url: str) -> bool:
    try:
        scheme, host, _ = _origin(urlsplit(url))
    except ValueError:
        return False
    return scheme in ("http", "https") and bool(host)


def _origin(url: SplitResult) -> tuple[str, str | None, int]:
    return url.scheme, url.hostname, url.port or (443 if url.scheme == "https" else 80)


def _follow(label: str, url: str, location: str) -> str:
    target = ""
    with contextlib.suppress(ValueError):
        target = urljoin(url, location)
    if not is_valid(target):
        raise SourceError(
            label, "the server redirects to what is not a web address. Check the URL."
        )
    if (urlsplit(url).scheme, urlsplit(target).scheme) == ("https", "http"):
        raise SourceError(
            label,
            "the server redirects from https to plain http. Ask for it by http to allow that.",
        )
    return target


def _said(reply: Reply) -> str:
    """In our words: the server's own may repeat the request."""
    return f"the server answered {reply.status} {responses.get(reply.status, '')}".rstrip()


def _retry_after(reply: Reply) -> float:
    text = reply.headers.get("Retry-After", "")
    with contextlib.suppress(ValueError, OverflowError):
        date = parsedate_tz(text)
        seconds = mktime_tz(date) - time.time() if date else float(text)
        return seconds if math.isfinite(seconds) else 0
    return 0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        inner = (arg for arg in error.args if isinstance(arg, BaseException))
        error = error.__cause__ or next(inner, None)


def _lasting(label: str, error: Exception) -> SourceError | None:
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return SourceError(
                label,
                f"the server's certificate is not trusted ({cause.verify_message}). If your "
                "network has its own authority, name its file in SSL_CERT_FILE.",
            )
        if isinstance(cause, socket.gaierror) and cause.errno != socket.EAI_AGAIN:
            return UnreachableError(label, "the host is not known. Check the URL and the network.")
    if isinstance(error, ValueError) and not isinstance(error, exceptions.ProtocolError):
        return SourceError(label, "the address, the token or the proxy is malformed. Check them.")
    return None


def _passing(error: Exception) -> TransientError:
    party = "the proxy" if isinstance(error, exceptions.ProxyError) else "the server"
    for cause in _causes(error):
        if isinstance(cause, TimeoutError | exceptions.ReadTimeoutError):
            return TransientError(f"{party} did not answer in time (LOADSTONE_TIMEOUT)", cost=2)
        if isinstance(cause, OSError) and cause.strerror:
            return TransientError(f"the connection to {party} failed ({cause.strerror.lower()})")
        if status := re.match(r"Tunnel connection failed: (\d+)", str(cause)):
            return TransientError(f"the proxy answered {status[1]}")
    return TransientError(f"the reply from {party} broke off")


class _Ours(threading.local, logging.Filter):
    """urllib3 logs whole URLs. This cleans the records of our requests, and no others."""

    active = False

    def filter(self, record: logging.LogRecord) -> bool:
        if self.active:
            record.msg, record.args = scrub(record.getMessage()), ()
        return True


_ours = _Ours()
for _name in ("connection", "connectionpool"):
    logging.getLogger(f"urllib3.{_name}").addFilter(_ours)
