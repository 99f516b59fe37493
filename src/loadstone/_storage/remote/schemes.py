"""Which kind of folder a URL leads to, and the copy that stands in when it is out of reach."""

from __future__ import annotations

import importlib
from pathlib import Path

from loadstone._errors import missing_extra, warn
from loadstone._secrets import public
from loadstone._storage.remote.base import RemoteFolder
from loadstone._storage.remote.hub_urls import repository_of_page
from loadstone._storage.remote.retries import (
    NoAccessError,
    OfflineError,
    UnreachableError,
    giving_up_early,
)


def canonical(url: str) -> str:
    """The URL itself, or for a page on the Hub, that of what the page shows."""
    return repository_of_page(url.strip()) or url


def locate_or_copy(url: str, copy: Path | None) -> tuple[RemoteFolder, str] | Path:
    """The folder and the name in it; or `copy`, if there is one and the server cannot be asked."""
    if copy is None:
        return locate_url(url)
    try:
        # A server that answers, if only that it is busy, is waited for.
        with giving_up_early(lambda fault: not fault.answered):
            return locate_url(url, use_hub_cache=False)
    except (UnreachableError, NoAccessError) as error:
        if not isinstance(error, OfflineError):
            state = "refuses access" if isinstance(error, NoAccessError) else "is out of reach"
            warn(f"{public(url)}: the server {state}, so the copy that was fetched is used.")
        return copy


def locate_url(url: str, *, use_hub_cache: bool = True) -> tuple[RemoteFolder, str]:
    """The folder, and the name in it ('' for the folder itself)."""
    scheme, _, rest = url.partition("://")
    if scheme.lower() in ("http", "https"):
        from loadstone._storage.remote.web import locate_web

        return locate_web(url.strip())
    if scheme.lower() == "hf" and not rest.startswith("buckets/"):
        require(url, "huggingface_hub")
        from loadstone._storage.remote.hub import locate_hub

        return locate_hub(url.strip(), use_cache=use_hub_cache)
    require(url, "fsspec")
    from loadstone._storage.remote.stores import locate_store

    return locate_store(url)


def require(url: str, package: str) -> None:
    try:
        importlib.import_module(package)
    except ImportError as error:
        raise missing_extra(public(url), "this kind of URL", package) from error
