"""The ways in which people write the name of a repository on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
from urllib.parse import unquote, urlsplit

_HOSTS = r"(?:www\.)?(?:huggingface\.co|hf\.co)"
REVISION = r"refs/(?:pr|convert)/[^/]+|[^/]+"
_PAGE = re.compile(
    r"(?P<repo>(?:(?:dataset|space)s/)?[\w.-]+(?:/[\w.-]+)??)"
    rf"(?:/(?:tree|blob|commit)/(?P<revision>{REVISION})(?P<path>/.*)?)?/?"
)


def repository_of_page(url: str) -> str | None:
    """The hf:// URL for the address of a page that shows a repository, a folder or a file."""
    address = re.split(r"[?#]", url)[0]
    endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    if on_hub := re.match(rf"https?://{_HOSTS}/", address, re.IGNORECASE):
        page = _PAGE.fullmatch(address[on_hub.end() :])
    elif endpoint and address.startswith(f"{endpoint}/"):
        page = _PAGE.fullmatch(address[len(endpoint) + 1 :])
        # A mirror may serve plain files as well, and those have a suffix.
        if page and not page["revision"] and re.search(r"\.[a-z]+$", urlsplit(address).path):
            return None
    else:
        return None
    if page is None:
        return None
    revision = f"@{page['revision']}" if page["revision"] else ""
    return f"hf://{page['repo']}{revision}{unquote(page['path'] or '')}"


def repository_of_name(name: str) -> str | None:
    """The hf:// URL that a path which does not exist may have been meant for."""
    if re.match(rf"{_HOSTS}/", name, re.IGNORECASE):
        return repository_of_page(f"https://{name}") or f"https://{name}"
    bare = re.sub(r"^(hf|huggingface):", "", name)
    word = r"[A-Za-z0-9][\w.-]*"
    if re.fullmatch(rf"{word}/{word}(@[^/]+)?(/.*)?", bare):
        return None if os.path.lexists(name.partition("/")[0]) else f"hf://{bare}"
    # Early models have no organisation. A suffix tells of a file.
    return f"hf://{bare}" if re.fullmatch(r"[A-Za-z0-9][\w-]*", bare) else None
