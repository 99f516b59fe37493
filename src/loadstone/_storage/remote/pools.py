"""Connection pools, with the proxy and the certificates that the environment names."""

from __future__ import annotations

import contextlib
import os
import ssl
import urllib.request
from base64 import b64encode
from urllib.parse import SplitResult, unquote, urlsplit

import urllib3

from loadstone._errors import SourceError

_MOST_CONNECTIONS = 32


def new_manager(label: str, url: SplitResult) -> urllib3.PoolManager:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if proxy and urllib.request.proxy_bypass(url.netloc):
        proxy = None
    context = _trust(label) if url.scheme == "https" else None
    if not proxy:
        return urllib3.PoolManager(maxsize=_MOST_CONNECTIONS, ssl_context=context)
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    if parts.scheme not in ("http", "https"):
        raise SourceError(label, f"a {parts.scheme} proxy is not supported. Use an HTTP proxy.")
    login = basic_login(parts)
    return urllib3.ProxyManager(
        f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}",
        proxy_headers={"Proxy-Authorization": login} if login else None,
        proxy_ssl_context=_trust(label) if parts.scheme == "https" else None,
        maxsize=_MOST_CONNECTIONS,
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
