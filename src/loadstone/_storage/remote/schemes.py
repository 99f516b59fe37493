"""Which kind of folder a URL leads to."""

from __future__ import annotations

import importlib

from loadstone._errors import missing_extra
from loadstone._storage.folders import Folder
from loadstone._storage.remote.secrets import public


def locate_url(url: str) -> tuple[Folder, str]:
    """The folder, and the name in it ('' for the folder itself)."""
    scheme, _, rest = url.partition("://")
    if scheme.lower() in ("http", "https"):
        from loadstone._storage.remote.web import locate_web

        return locate_web(url.strip())
    if scheme.lower() == "hf" and not rest.startswith("buckets/"):
        _require(url, "huggingface_hub")
        from loadstone._storage.remote.hub import locate_hub

        return locate_hub(url.strip())
    _require(url, "fsspec")
    from loadstone._storage.remote.stores import locate_store

    return locate_store(url)


def _require(url: str, package: str) -> None:
    try:
        importlib.import_module(package)
    except ImportError as error:
        raise missing_extra(public(url), "this kind of URL", package) from error
