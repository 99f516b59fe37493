"""Connection pools, with the proxy and the certificates that the environment names."""

from __future__ import annotations

import contextlib
import os
import queue
import ssl
from base64 import b64encode
from collections import deque
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import urllib3

from loadstone._errors import SourceError
from loadstone._storage.remote.proxies import proxy_for

_MOST_CONNECTIONS = 32


class _IdleConnections:
    """A stack with no lock: a signal handler that reads may have interrupted a read."""

    def __init__(self, _most: int) -> None:
        self._idle: deque[Any] = deque()

    def put(self, connection: Any, block: bool = False) -> None:
        if len(self._idle) >= _MOST_CONNECTIONS and connection is not None:
            connection.close()
        elif connection is not None:
            self._idle.append(connection)

    def get(self, block: bool = False, timeout: float | None = None) -> Any:
        try:
            return self._idle.pop()
        except IndexError:
            raise queue.Empty from None

    def qsize(self) -> int:
        return len(self._idle)


class _PlainPool(urllib3.HTTPConnectionPool):
    QueueCls = _IdleConnections  # type: ignore[assignment]


class _SecurePool(urllib3.HTTPSConnectionPool):
    QueueCls = _IdleConnections  # type: ignore[assignment]


def new_manager(label: str, url: SplitResult) -> urllib3.PoolManager:
    context = _trust(label) if url.scheme == "https" else None
    if proxy := proxy_for(url):
        manager = _proxy_manager(label, proxy, context)
    else:
        manager = urllib3.PoolManager(ssl_context=context)
    manager.pool_classes_by_scheme = {"http": _PlainPool, "https": _SecurePool}
    return manager


def _proxy_manager(label: str, proxy: str, context: ssl.SSLContext | None) -> urllib3.PoolManager:
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    if parts.scheme not in ("http", "https"):
        raise SourceError(label, f"a {parts.scheme} proxy is not supported. Use an HTTP proxy.")
    login = basic_login(parts)
    return urllib3.ProxyManager(
        f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}",
        proxy_headers={"Proxy-Authorization": login} if login else None,
        proxy_ssl_context=_trust(label) if parts.scheme == "https" else None,
        ssl_context=context,
    )


def _trust(label: str) -> ssl.SSLContext:
    """OpenSSL reads SSL_CERT_FILE and SSL_CERT_DIR itself; these two are other tools' names."""
    context = ssl.create_default_context()
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        if path := os.environ.get(name):
            try:
                context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
            except OSError as error:
                raise SourceError(
                    label, f"there are no certificates in {path}. Correct or unset {name}."
                ) from error
    if not context.cert_store_stats()["x509"] and not ssl.get_default_verify_paths().capath:
        with contextlib.suppress(ImportError):  # python.org's macOS build trusts nobody
            import certifi

            context.load_verify_locations(certifi.where())
    return context


def basic_login(url: SplitResult) -> str | None:
    if url.username is None:
        return None
    pair = f"{unquote(url.username)}:{unquote(url.password or '')}"
    return f"Basic {b64encode(pair.encode(errors='replace')).decode()}"
