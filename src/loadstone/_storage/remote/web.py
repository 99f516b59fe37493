"""Folders on a web server."""

from __future__ import annotations

import contextlib
import functools
import html
import re
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from loadstone._errors import MissingFileError, SourceError, UsageError
from loadstone._secrets import public
from loadstone._storage.base import Root
from loadstone._storage.remote.base import RemoteFile, RemoteFolder
from loadstone._storage.remote.cache import CacheEntry, copy_for_reading
from loadstone._storage.remote.http import Client, RefusedError, follow, is_valid
from loadstone._storage.remote.retries import RetryPolicy
from loadstone._storage.remote.web_files import WebFile

# HTTP cannot say what is a folder or a prefix, so these are asked for.
FOLDER_MARKS = (
    *("model.safetensors.index.json", "model.safetensors"),
    *("pytorch_model.bin.index.json", "pytorch_model.bin"),
    *("diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors"),
    *("adapter_model.safetensors", "adapter_model.bin", "model_index.json"),
    *(".metadata", "checkpoint", "variables/variables.index"),
    *("latest", "mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt"),
    *("latest_checkpointed_iteration.txt", "consolidated.00.pth"),
    *("mp_rank_00/model_optim_rng.pt", "mp_rank_00_000/model_optim_rng.pt"),
    *(f"{kind}zero_pp_rank_0_mp_rank_00_optim_states.pt" for kind in ("", "bf16_")),
    *("_METADATA", "_CHECKPOINT_METADATA"),
)
# Those of a model's subfolders that have no weights.
_ASSET_MARKS = (
    *("config.json", "tokenizer_config.json", "scheduler_config.json"),
    *("preprocessor_config.json", "params.json"),
)
_PREFIX_MARKS = (".index", ".index.json", "-00000-of-00001")
_MOST_PAGE = 32 << 20
_LINK = re.compile(r"""href\s*=\s*(?:"([^"<>]{1,2000})"|'([^'<>]{1,2000})')""", re.IGNORECASE)


def pages(
    client: Client, label: str, url: str, most: int, *, html_only: bool = False
) -> list[bytes] | None:
    """Each page of a listing, by its `Link` headers. None if the server offers no listing."""
    found: list[bytes] = []
    visited: set[str] = set()

    def read_page(address: str) -> str | None:
        with client.send(label, address) as reply:
            if reply.status != 200 or (html_only and not reply.is_page):
                if found:
                    raise SourceError(
                        label, f"its listing breaks off: {reply.summary}. Try again later."
                    )
                return None
            found.append(reply.listing(most - sum(map(len, found))))
            following = reply.next_page()
            return follow(label, reply.url, following) if following else None

    address: str | None = url
    while address:
        if address in visited:
            raise SourceError(label, "the pages of its listing go round. Name the file to open.")
        visited.add(address)
        address = RetryPolicy(label).run(functools.partial(read_page, address))
    return found or None


class WebFolder(RemoteFolder):
    """`base` ends with a slash. The query goes with every file, since it may grant access."""

    pinned = False

    def __init__(self, client: Client, base: str, query: str, label: str) -> None:
        super().__init__(label, base + query, client)
        self.client, self._base, self._query = client, base, query
        self._spellings: dict[str, str] = {}
        """Names as the caller escaped them, which a signature may depend on."""
        self._exists: dict[str, bool] = {}
        self._unopened: dict[str, WebFile] = {}
        self._links: list[str] | None = None

    def _url(self, name: str) -> str:
        spelling = self._spellings.get(name, quote(name, errors="surrogatepass"))
        return self._base + spelling + self._query

    def describe(self, name: str) -> str:
        return self.label if self._spellings.get(name) == "" else super().describe(name)

    def _find(self, name: str) -> WebFile:
        """The file, remembered so that opening it next costs no request."""
        file = self._unopened.get(name)
        if file is None:
            entry = CacheEntry.of(self.identity, name)
            url, label = self._url(name), self.describe(name)
            file = self._unopened[name] = WebFile(
                self.client, url, label, entry, pinned=self.pinned
            )
            self._exists[name] = not file.is_folder
        return file

    def has(self, name: str) -> bool:
        if name not in self._exists:
            try:
                self._find(name)
            except SourceError as error:
                if not _means_missing(error):
                    raise
                self._exists[name] = False
        return self._exists[name]

    def names(self) -> list[str]:
        """The links of the server's own index page; none if it makes no such page."""
        if self._links is None:
            self._links = self._list()
        # A page that leaves out a file that is there was written by hand, and is no listing.
        known = {name for name, exists in self._exists.copy().items() if exists}
        visible = {name for name in known if "/" not in name and not name.startswith(".")}
        return self._links if visible <= set(self._links) else []

    def _list(self) -> list[str]:
        folder = urlsplit(self._base)
        names = set()
        for page in pages(self.client, self.label, self._url(""), _MOST_PAGE, html_only=True) or ():
            for spellings in _LINK.findall(page.decode(errors="replace")):
                with contextlib.suppress(ValueError):
                    link = urlsplit(urljoin(self._base, html.unescape("".join(spellings))))
                    parent, _, name = link.path.removesuffix("/").rpartition("/")
                    if link.hostname == folder.hostname:
                        if unquote(f"{parent}/") == unquote(folder.path):
                            names.add(unquote(name))
        return sorted(name for name in names - {"", ".", ".."} if not re.search(r"[/\\\0]", name))

    def inside(self, name: str) -> WebFolder:
        base = self._url(name).removesuffix(self._query) + "/"
        return WebFolder(self.client, base, self._query, self.describe(name))

    def exists(self) -> bool:
        return bool(self.names()) or any(map(self.has, FOLDER_MARKS + _ASSET_MARKS))

    def child(self, name: str) -> WebFolder | None:
        if self._exists.get(name):
            return None
        if name in (self._links or ()) and self.has(name):  # one request, where guessing is many
            return None
        folder = self.inside(name)
        return folder if folder.exists() else None

    def stream(self, name: str) -> Root:
        file = self._find(name)
        self._unopened.pop(name, None)
        file.claim()
        return file

    def open(self, name: str) -> Root:
        file = self.stream(name)
        if not isinstance(file, RemoteFile) or file.ranged:
            return file
        with contextlib.closing(file):
            return copy_for_reading(CacheEntry.of(self.identity, name), file)

    def resolve(self, spelling: str) -> tuple[WebFolder, str]:
        """Find out whether a name is that of a file, a prefix or a folder."""
        name = unquote(spelling, errors="replace")
        if not name:
            if self.exists():
                return self, ""
            name = "download"  # an address that ends in a slash can still be that of a file
        self._spellings[name] = spelling
        try:
            return (self.inside(name), "") if self._find(name).is_folder else (self, name)
        except SourceError as error:
            if _means_missing(error):
                self._exists[name] = False
                if any(self.has(name + mark) for mark in _PREFIX_MARKS):
                    return self, name
                if spelling and (child := self.child(name)):
                    return child, ""
                if isinstance(error, MissingFileError) and self.names():
                    return self, name  # other prefixes, and near names, show in the listing
            raise

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_unopened": {}}


def _means_missing(error: SourceError) -> bool:
    # Object stores say 403 for a missing file, to those who may not list them.
    forbidden = isinstance(error, RefusedError) and error.status == 403
    return forbidden or isinstance(error, MissingFileError)


def locate_web(url: str) -> tuple[RemoteFolder, str]:
    if not is_valid(url):
        raise UsageError(
            "the URL has no valid host and port. Check it, and percent-encode any password in it."
        )
    parts = urlsplit(url)
    path, _, last = parts.path.rpartition("/")
    base = f"{parts.scheme}://{parts.netloc}{path}/"
    folder = WebFolder(Client(url), base, parts.query and f"?{parts.query}", public(base))
    try:
        return folder.resolve(last)
    except BaseException:
        folder.close()
        raise
