"""HTTP requests. urllib3 keeps the connections; redirects and errors are handled here."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping
from urllib.parse import SplitResult, urljoin, urlsplit

import urllib3

from loadstone._errors import MissingFileError, SourceError
from loadstone._secrets import scrub
from loadstone._storage.remote.http_faults import lasting_fault, passing_fault
from loadstone._storage.remote.pools import basic_login, new_manager
from loadstone._storage.remote.proxies import port_of
from loadstone._storage.remote.replies import Reply
from loadstone._storage.remote.retries import PASSING_STATUSES, TransientError, seconds_from
from loadstone._storage.remote.session import Session

_MOST_REDIRECTS = 20  # as in browsers
_REDIRECTS = (301, 302, 303, 307, 308)
_TIMEOUT_SECONDS = 20

Pools = dict[str, urllib3.PoolManager]
"""By scheme and host."""


class RefusedError(SourceError):
    """The server said no, and will say it again."""

    status = 0


class Client(Session[Pools]):
    """Talks to one site, and to wherever that redirects. Only the site gets the credentials."""

    def __init__(self, site: str) -> None:
        super().__init__()
        parts = urlsplit(site)
        self._origin, self._login = _origin(parts), basic_login(parts)
        self.timeout = seconds_from("LOADSTONE_TIMEOUT", _TIMEOUT_SECONDS)
        self._answered = False

    def connect(self) -> Pools:
        return {}

    def disconnect(self, client: Pools) -> None:
        for manager in list(client.values()):
            for key in manager.pools.keys():  # noqa: SIM118 (it refuses plain iteration)
                manager.pools[key].close()

    def credentials(self) -> Mapping[str, str]:
        return {"Authorization": self._login} if self._login else {}

    def refusal(self, label: str, reply: Reply) -> SourceError:
        said = reply.summary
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
        self,
        label: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        method: str = "GET",
        *,
        leave: bool = True,
    ) -> Iterator[Reply]:
        """One try, through any redirects; without `leave`, only those within the site.

        Faults that may pass raise TransientError. Any other status is the caller's to judge.
        """
        for _ in range(_MOST_REDIRECTS):
            with contextlib.closing(self._hop(label, method, url, headers or {})) as reply:
                throttled = reply.status == 403 and reply.stated_wait()  # GitHub's way to say 429
                if reply.status in PASSING_STATUSES or throttled:
                    raise TransientError(reply.summary, wait=reply.stated_wait())
                if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                    yield reply
                    return
                url = follow(label, url, reply.headers["Location"])
                if not leave and _origin(urlsplit(url)) != self._origin:
                    yield reply
                    return
        raise SourceError(label, "the server redirects without end. Check the URL.")

    def _hop(self, label: str, method: str, url: str, extra: Mapping[str, str]) -> Reply:
        parts = urlsplit(url)
        headers = {"Accept-Encoding": "identity", "User-Agent": "loadstone", **extra}
        scheme, host, port = origin = _origin(parts)
        upgraded = (scheme, port) == ("https", 443) and self._origin == ("http", host, 80)
        if origin == self._origin or upgraded:
            headers |= self.credentials()
        bare = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="")
        _log_cleaner.active = True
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
            self._answered = True
            return Reply(response, url, label)
        except SourceError:
            raise
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            fault = lasting_fault(label, error, known_host=self._answered) or passing_fault(error)
        finally:
            _log_cleaner.active = False
        raise fault

    def _manager(self, label: str, url: SplitResult) -> urllib3.PoolManager:
        pools, key = self.client, f"{url.scheme}://{url.netloc}"
        return pools.get(key) or pools.setdefault(key, new_manager(label, url))


def is_valid(url: str) -> bool:
    try:
        scheme, host, _ = _origin(urlsplit(url))
    except ValueError:
        return False
    return scheme in ("http", "https") and bool(host)


def _origin(url: SplitResult) -> tuple[str, str | None, int]:
    return url.scheme, url.hostname, port_of(url)


def follow(label: str, url: str, location: str) -> str:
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


class _LogCleaner(threading.local, logging.Filter):
    """urllib3 logs whole URLs. This cleans the records of our requests, and no others."""

    active = False

    def filter(self, record: logging.LogRecord) -> bool:
        if self.active:
            record.msg, record.args = scrub(record.getMessage()), ()
        return True


_log_cleaner = _LogCleaner()
for _name in ("connection", "connectionpool"):
    logging.getLogger(f"urllib3.{_name}").addFilter(_log_cleaner)
