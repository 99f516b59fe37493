"""Calling fsspec's drivers, and telling their errors."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from loadstone._errors import (
    FormatError,
    LoadstoneError,
    MissingFileError,
    SourceError,
    UsageError,
    missing_extra,
)
from loadstone._secrets import scrub
from loadstone._storage.remote.endpoints import endpoint_settings
from loadstone._storage.remote.retries import (
    PASSING_STATUSES,
    RetryPolicy,
    TransientError,
    causes_of,
    seconds_from,
)
from loadstone._storage.remote.session import Session

try:
    import fsspec
    from fsspec.asyn import sync
except ImportError as error:
    raise missing_extra(None, "an object store", "fsspec") from error

T = TypeVar("T")

_MOST_QUOTED = 300
_S3_TIMEOUT_SECONDS = 60  # botocore's own
# By name, since each belongs to a library that may be absent: botocore, aiohttp, requests, Azure.
_CONNECTION_ERRORS = {
    *("ConnectionError", "TimeoutError", "HTTPClientError", "IncompleteReadError"),
    *("ClientConnectionError", "ClientPayloadError", "ServiceRequestError", "ServiceResponseError"),
}
_LASTING_ERRORS = {"SSLError", "ClientSSLError"}
# S3 sends these under a status that says nothing of trying again.
_PASSING_CODES = {"RequestTimeout", "InternalError", "SlowDown", "ConditionalRequestConflict"}


class DriverError(SourceError):
    """A store's refusal."""

    status: int | None = None
    forbidden = False


class _Client(NamedTuple):
    system: Any
    path: str
    turn: contextlib.AbstractContextManager[Any]


class Store(Session[_Client]):
    """The file system that a URL leads to. `verb` is what messages say could not be done."""

    def __init__(self, url: str, verb: str = "read") -> None:
        super().__init__()
        self._url, self._verb = url, verb
        self.is_s3 = url.lower().startswith(("s3://", "s3a://"))
        self.fresh_listings: dict[str, dict[str, dict[str, Any]]] = {}
        """By path, those that were made since a file was last opened."""
        self.endpoints = endpoint_settings(url)

    def connect(self) -> _Client:
        options = _s3_options() if self.is_s3 else {}
        # An instance of our own, so that it can be closed and has no stale listings.
        system, path = fsspec.core.url_to_fs(self._url, skip_instance_cache=True, **options)
        if self.is_s3:
            system.retries = 1
            system.session = system.session or _aws_session(system.kwargs)
        # Only the asynchronous ones are known to be safe between threads.
        turn = contextlib.nullcontext() if system.async_impl else threading.RLock()
        return _Client(system, path, turn)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "fresh_listings": {}}

    def disconnect(self, client: _Client) -> None:
        # fsspec has no `close`: the others hang up when they are collected.
        if (s3 := getattr(client.system, "_s3", None)) is not None:
            with contextlib.suppress(OSError, RuntimeError, fsspec.FSTimeoutError):
                sync(client.system.loop, s3.close, timeout=5)

    def attempt(self, label: str, action: Callable[[Any], T]) -> T:
        """One try. The driver's error may quote secrets, so ours is not chained to it."""
        try:
            client = self.client
            with client.turn:
                return action(client.system)
        except (MemoryError, LoadstoneError):
            raise
        except Exception as error:  # each driver raises its own SDK's types
            fault = self._translate(label, error)
        raise fault

    def call(self, label: str, action: Callable[[Any], T]) -> T:
        """As many tries as it takes."""
        return RetryPolicy(label).run(lambda: self.attempt(label, action))

    def info(self, label: str, path: str) -> dict[str, Any] | None:
        """One try at the present state of an entry; None if there is none."""

        def ask(system: Any) -> dict[str, Any]:
            system.invalidate_cache(path)
            return dict(system.info(path))

        with contextlib.suppress(MissingFileError):
            return self.attempt(label, ask)
        return None

    def entries(self, label: str, path: str) -> dict[str, dict[str, Any]]:
        """What is directly inside a folder now. A folder's name ends with a slash."""

        def ask(system: Any) -> list[dict[str, Any]]:
            system.invalidate_cache()
            try:
                return list(system.ls(path, detail=True))
            except NotImplementedError:  # the driver can only read
                return []

        found = {}
        with contextlib.suppress(MissingFileError):
            for entry in self.call(label, ask):
                inner = entry["name"].strip("/")
                name = inner.rpartition("/")[2]
                if inner != path.strip("/") and name not in ("", ".", ".."):
                    found[f"{name}/" if entry.get("type") == "directory" else name] = entry
        return found

    def _translate(self, label: str, error: Exception) -> Exception:
        said = scrub(str(error), self._url).strip().rstrip(".")[:_MOST_QUOTED]
        said = said or type(error).__name__
        status, code = _status_of(error)
        kinds = {kind.__name__ for cause in causes_of(error) for kind in type(cause).__mro__}
        if status in PASSING_STATUSES or code in _PASSING_CODES:
            return TransientError(f"the server answered {status} ({said})")
        if code == "NoSuchBucket":
            return MissingFileError(label, "there is no such bucket. Check the URL.")
        if isinstance(error, FileNotFoundError | NotADirectoryError) or status == 404:
            return MissingFileError(label, "there is no such file or folder. Check the URL.")
        if isinstance(error, ImportError):
            return FormatError(label, f"its driver is not installed: {said}.")
        if isinstance(error, ValueError) and said.startswith("Protocol not known"):
            return UsageError(label, "fsspec knows no such kind of URL. Check its spelling.")
        if not status and kinds & _CONNECTION_ERRORS and not kinds & _LASTING_ERRORS:
            return TransientError(f"the connection failed ({said})", answered=False)
        remedy = "Check the URL and your credentials."
        if "NoCredentialsError" in kinds:
            remedy = "Set your AWS credentials, or FSSPEC_S3_ANON=true for a public bucket."
        refusal = DriverError(label, f"cannot {self._verb} it: {said}. {remedy}")
        refusal.status = status
        refusal.forbidden = status == 403 or isinstance(error, PermissionError)
        return refusal


def _status_of(error: Exception) -> tuple[int | None, str | None]:
    """The HTTP status and the service's own code, wherever the SDK keeps them."""
    for cause in causes_of(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            return status, response.get("Error", {}).get("Code")
        for name in ("status_code", "status", "code"):
            if type(status := getattr(cause, name, None)) is int and 400 <= status < 600:
                return status, None
    return None, None


def _s3_options() -> dict[str, Any]:
    """The tries are ours, since nothing can interrupt botocore's. The user's settings win."""
    config = {
        "retries": {"total_max_attempts": 1},
        "max_pool_connections": 32,
        "read_timeout": seconds_from("LOADSTONE_TIMEOUT", _S3_TIMEOUT_SECONDS),
    }
    for protocol in ("s3", "s3a"):
        config |= fsspec.config.conf.get(protocol, {}).get("config_kwargs", {})
    return {"config_kwargs": config, "use_listings_cache": False}


def _aws_session(options: dict[str, Any]) -> Any:
    """A new one, for the credentials of the moment. Only its descriptions of the API are shared,
    since reading those takes longer than opening a checkpoint."""
    from aiobotocore.session import AioSession

    session = AioSession(**options)
    session.register_component("data_loader", _aws_descriptions())
    return session


@functools.cache
def _aws_descriptions() -> Any:
    import botocore.session

    return botocore.session.Session().get_component("data_loader")
