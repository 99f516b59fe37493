"""Files and folders on a web server."""

from __future__ import annotations

import contextlib
import html
import re
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from loadstone._errors import MissingFileError, SourceError, UsageError, warn
from loadstone._storage.base import Root
from loadstone._storage.folders import Folder
from loadstone._storage.remote.base import Chunks, RemoteFile, RemoteFolder
from loadstone._storage.remote.blocks import EDGE
from loadstone._storage.remote.http import Client, RefusedError, Reply, is_valid
from loadstone._storage.remote.retries import Patience, TransientError
from loadstone._storage.remote.secrets import public

# HTTP cannot say what is a folder or a prefix, so these are asked for.
FOLDER_MARKS = (
    *("model.safetensors.index.json", "model.safetensors"),
    *("pytorch_model.bin.index.json", "pytorch_model.bin"),
    *(".metadata", "checkpoint", "variables/variables.index"),
)
_PREFIX_MARKS = (".index", ".index.json", "-00000-of-00001")
_MOST_PAGE = 8 << 20


class _Stamp(NamedTuple):
    """What a reply says of the file's version. Any part may be missing."""

    size: int | None
    tag: str | None
    date: str | None


def _stamp(reply: Reply) -> _Stamp:
    total = re.search(r"/([0-9]{1,18})\s*$", reply.headers.get("Content-Range", ""))
    size = reply.length if reply.status == 200 else int(total[1]) if total else None
    tag = reply.headers.get("ETag", "").removeprefix("W/")
    return _Stamp(size, tag or None, reply.headers.get("Last-Modified"))


def _span(reply: Reply) -> tuple[int, int]:
    """The range that a 206 holds."""
    found = re.match(r"bytes[ =]*(\d{1,18})-(\d{1,18})/", reply.headers.get("Content-Range", ""))
    if not found or reply.length not in (None, int(found[2]) + 1 - int(found[1])):
        raise TransientError("the reply does not hold the range that it claims")
    return int(found[1]), int(found[2]) + 1


class WebFile(RemoteFile):
    """Opening it reads its head. A `pinned` URL can never come to mean other bytes."""

    def __init__(self, client: Client, url: str, label: str, *, pinned: bool = False) -> None:
        self.label, self._client, self._url, self._pinned = label, client, url, pinned
        self._stamp, head = Patience(label).run(self._first)
        if not pinned and not self._stamp.tag and self.ranged:
            # Some servers leave the ETag out of partial replies.
            if tag := Patience(label).run(self._head):  # the head may be older, so it is dropped
                self._stamp, head = self._stamp._replace(tag=tag), b""
        size, tag, date = self._stamp
        version = "pinned" if pinned else tag or date
        super().__init__(label, size or 0, client, version and f"{size} {version}")
        self.sized = size is not None
        if head and self._blocks:
            self._blocks.add(0, memoryview(head))

    def _first(self) -> tuple[_Stamp, bytes]:
        with self._client.send(self.label, self._url, f"0-{EDGE - 1}") as reply:
            self._location, stamp = reply.url, _stamp(reply)
            page = reply.headers.get("Content-Type", "").startswith("text/html")
            self.is_folder = page and urlsplit(reply.url).path == urlsplit(self._url).path + "/"
            self.ranged = True
            if reply.status == 416:  # not even a first byte
                return stamp._replace(size=0), b""
            if reply.status not in (200, 206):
                raise self._client.refusal(self.label, reply)
            if reply.status == 206 and _span(reply)[0]:
                raise TransientError("the server sent another range than was asked for")
            # A range that covers the whole file may be answered as if there were none.
            covered = (stamp.size or 0) <= EDGE and reply.headers.get("Accept-Ranges") == "bytes"
            self.ranged = stamp.size is not None and (reply.status == 206 or covered)
            return stamp, (reply.body(EDGE) if self.ranged else None) or b""

    def _head(self) -> str | None:
        """The ETag that the whole file has now, if the server will tell."""
        with self._client.send(self.label, self._url, method="HEAD") as reply:
            if reply.status in (404, 410) and self._stamp.tag:
                raise self.changed()
            return _stamp(reply).tag if reply.status == 200 else None

    def _same(self, other: _Stamp) -> bool:
        size, tag, date = self._stamp
        if None not in (size, other.size) and size != other.size:
            return False
        if tag and other.tag:
            return tag == other.tag
        return self._pinned or not date or not other.date or date == other.date

    def unchanged(self) -> bool:
        return self._head() in (None, self._stamp.tag)

    def request(self, start: int, end: int | None, step: int) -> Chunks:
        span = f"{start}-{end - 1}" if self.ranged and end else ""
        # Straight to where the last redirect led, until that link expires.
        for url in dict.fromkeys((self._location, self._url)):
            with self._client.send(self.label, url, span) as reply:
                if reply.status in (200, 206):
                    self._location = reply.url
                    yield from self._body(reply, start, end, step)
                    return
        if reply.status in (404, 410, 412, 416):
            raise self.changed()
        raise self._client.refusal(self.label, reply)

    def _body(self, reply: Reply, start: int, end: int | None, step: int) -> Chunks:
        stamp = _stamp(reply)
        if not self._same(stamp):
            raise self.changed()
        if self._stamp.tag and not stamp.tag and not self._pinned:
            self._unconfirmed = True
        at, last = _span(reply) if reply.status == 206 else (0, self._stamp.size)
        if at > start or (self.ranged and start - at > self.run):
            raise TransientError("the server sent another range than was asked for")
        for chunk in reply.chunks(step):
            if last is not None and at + len(chunk) > last:
                raise SourceError(self.label, "the server sent more than it announced. Try again.")
            if part := chunk[max(0, start - at) : None if end is None else end - at]:
                yield part
            at += len(chunk)
            if end is not None and end <= at != last:
                return
        if at < (start if last is None else last):
            raise TransientError("the reply from the server broke off")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_location": self._url}


class WebFolder(RemoteFolder):
    """`base` ends with a slash. The query goes with every file, since it may grant access."""

    pinned = False

    def __init__(self, client: Client, base: str, query: str, label: str) -> None:
        super().__init__(label, base + query, client)
        self.client, self._base, self._query = client, base, query
        self.spellings: dict[str, str] = {}
        """Names as the caller escaped them, which a signature may depend on."""
        self._found: dict[str, WebFile | None] = {}

    def _url(self, name: str) -> str:
        spelling = self.spellings.get(name, quote(name, errors="surrogatepass"))
        return self._base + spelling + self._query

    def describe(self, name: str) -> str:
        return self.label if self.spellings.get(name) == "" else super().describe(name)

    def find(self, name: str) -> WebFile:
        """The file, remembered so that opening it next costs no request."""
        file = self._found.get(name)
        if file is None:
            file = WebFile(self.client, self._url(name), self.describe(name), pinned=self.pinned)
            self._found[name] = file
        return file

    def has(self, name: str) -> bool:
        if self._found.get(name, True) is not None:
            try:
                return not self.find(name).is_folder
            except (MissingFileError, RefusedError) as error:
                # Object stores say 403 for a missing file, to those who may not list them.
                if isinstance(error, RefusedError) and error.status != 403:
                    raise
                self._found[name] = None
        return False

    @cached_property
    def _listing(self) -> list[str]:
        return Patience(self.label).run(self._list)

    def _list(self) -> list[str]:
        """The links of the server's own index page, if it makes one."""
        with self.client.send(self.label, self._url("")) as reply:
            page = reply.status == 200 and "html" in reply.headers.get("Content-Type", "")
            text = ((reply.body(_MOST_PAGE) if page else None) or b"").decode(errors="replace")
        links = re.findall(r"""href=["'](?:\./)?([^"'/?#:<>]{1,1000})/?["']""", text, re.I)
        names = {unquote(html.unescape(link)) for link in links} - {".", ".."}
        return sorted(name for name in names if not re.search(r"[/\\\0]", name))

    def names(self) -> list[str]:
        return self._listing

    def inside(self, name: str) -> WebFolder:
        base = self._url(name).removesuffix(self._query) + "/"
        return WebFolder(self.client, base, self._query, self.describe(name))

    def exists(self) -> bool:
        return bool(self.names()) or any(map(self.has, FOLDER_MARKS))

    def child(self, name: str) -> Folder | None:
        folder = self.inside(name)
        return folder if folder.exists() else None

    def stream(self, name: str) -> Root:
        file = self.find(name)
        self._found.pop(name, None)
        file.claim()
        return file

    def open(self, name: str) -> Root:
        file = self.stream(name)
        if not isinstance(file, WebFile) or file.ranged:
            return file
        from loadstone._storage.remote.cache import Cache

        with contextlib.closing(file):
            if not self.client.warned:
                self.client.warned = True
                warn(
                    f"{file.label}: the server does not serve byte ranges, so whole files are "
                    "fetched into the cache."
                )
            return Cache(self, progress=True).keep(name, file)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_found": {}}


def locate_web(url: str) -> tuple[Folder, str]:
    if not is_valid(url):
        raise UsageError(
            "the URL has no valid host and port. Check it, and percent-encode any password in it."
        )
    parts = urlsplit(url)
    path, _, last = parts.path.rpartition("/")
    base = f"{parts.scheme}://{parts.netloc}{path}/"
    folder = WebFolder(Client(url), base, parts.query and f"?{parts.query}", public(base))
    try:
        return resolve(folder, last)
    except BaseException:
        folder.close()
        raise


def resolve(folder: WebFolder, spelling: str) -> tuple[Folder, str]:
    """Find out whether a name is that of a file, a prefix or a folder."""
    name = unquote(spelling, errors="replace")
    if not name:
        if folder.exists():
            return folder, ""
        name = "download"  # an address that ends in a slash can still be that of a file
    folder.spellings[name] = spelling
    try:
        return (folder.inside(name), "") if folder.find(name).is_folder else (folder, name)
    except (MissingFileError, RefusedError) as error:
        if isinstance(error, MissingFileError) or error.status == 403:
            folder._found[name] = None
            if any(folder.has(name + mark) for mark in _PREFIX_MARKS):
                return folder, name
            if spelling and (child := folder.child(name)):
                return child, ""
            if isinstance(error, MissingFileError) and folder.names():
                return folder, name  # other prefixes, and near names, show in the listing
        raise
