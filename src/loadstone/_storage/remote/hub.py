"""Repositories on the Hugging Face Hub.

huggingface_hub supplies the endpoint, the token, the URLs and its cache. The requests are ours,
because its client outlives a checkpoint and its errors quote signed links.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote

from huggingface_hub import constants, get_token, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from loadstone._errors import MissingFileError, SourceError, UsageError, warn
from loadstone._storage.base import Root
from loadstone._storage.file import File
from loadstone._storage.folders import Folder
from loadstone._storage.remote.http import Client, Reply, is_valid
from loadstone._storage.remote.retries import TRIES, Patience, UnreachableError
from loadstone._storage.remote.secrets import public
from loadstone._storage.remote.web import FOLDER_MARKS, WebFolder, resolve

_URL = re.compile(
    r"(?:(?P<kind>model|dataset|space)s/)?(?P<id>[^/@]+(?:/[^/@]+)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_MOST_LISTING = 256 << 20
_SIGN_IN = "set HF_TOKEN or run `hf auth login`"


class _Repo(NamedTuple):
    kind: str
    id: str
    revision: str

    def url(self, path: str) -> str:
        return hf_hub_url(self.id, path, repo_type=self.kind, revision=self.revision)


class _HubClient(Client):
    def __init__(self) -> None:
        if not is_valid(constants.ENDPOINT):
            raise UsageError("HF_ENDPOINT is not a web address. Correct or unset it.")
        super().__init__(constants.ENDPOINT)
        self.timeout = max(self.timeout, constants.HF_HUB_DOWNLOAD_TIMEOUT)

    def credentials(self) -> Mapping[str, str]:
        # Asked for each time, so that the token is never in a pickle.
        # `build_hf_headers` would do, but for a telemetry request on that client.
        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
        return {"Authorization": f"Bearer {token}"} if token else super().credentials()

    def refusal(self, label: str, reply: Reply) -> SourceError:
        code = reply.headers.get("X-Error-Code")
        if code == "RevisionNotFound":
            return MissingFileError(
                label, "there is no such branch, tag or commit. Check its name."
            )
        if code == "GatedRepo":
            return SourceError(
                label, f"the repository is gated. Ask for access on its page, and {_SIGN_IN}."
            )
        if code == "RepoNotFound" or reply.status == 401:
            return MissingFileError(
                label,
                "there is no such repository, or it is private or the token is not valid. Check "
                f"its name, and {_SIGN_IN}.",
            )
        return super().refusal(label, reply)


class HubFolder(WebFolder):
    """A folder at one commit. `files` are all the repository's, or None if it cannot be listed."""

    pinned = True

    def __init__(
        self, client: Client, repo: _Repo, files: frozenset[str] | None, label: str, path: str = ""
    ) -> None:
        super().__init__(client, repo.url(f"{path}_").removesuffix("_"), "", label)
        self._repo, self._files, self._path = repo, files, path

    def has(self, name: str) -> bool:
        return super().has(name) if self._files is None else self._path + name in self._files

    def names(self) -> list[str]:
        inner = (file for file in self._files or () if file.startswith(self._path))
        names = {file[len(self._path) :].partition("/")[0] for file in inner}
        return sorted(name for name in names if name not in ("", ".", "..") and "\\" not in name)

    def inside(self, name: str) -> HubFolder:
        path = f"{self._path}{name}/"
        return HubFolder(self.client, self._repo, self._files, self.describe(name), path)

    def cached(self, name: str) -> str | None:
        kind, repo, commit = self._repo
        with contextlib.suppress(ValueError):  # a name that its cache could not hold
            path = try_to_load_from_cache(repo, self._path + name, revision=commit, repo_type=kind)
            return path if isinstance(path, str) else None
        return None

    def stream(self, name: str) -> Root:
        if self._files is not None and not self.has(name):
            raise MissingFileError(self.describe(name), "there is no such file. Check its name.")
        cached = self.cached(name)
        if cached is None:
            return super().stream(name)
        self.close()  # a local file will not hang up for us
        file = File(cached)
        file.label = self.describe(name)
        return file


def locate_hub(url: str) -> tuple[Folder, str]:
    label = public(url)
    repo, path = _parse(label)
    label = label.rstrip("/").removesuffix(path).rstrip("/")
    client = _HubClient()
    try:
        folder, offline = _open(client, repo, path, label)
        parent, _, name = path.rpartition("/")
        folder = folder.inside(parent) if parent else folder
        if folder._files is None:
            return resolve(folder, quote(name))
        if name and not folder.has(name) and (child := folder.child(name)):
            return child, ""
        if offline and not any(other.startswith(name) for other in folder.names()):
            raise _not_cached(folder.describe(name))
        return folder, name
    except BaseException:
        client.release()
        raise


def _parse(url: str) -> tuple[_Repo, str]:
    found = _URL.fullmatch(url.partition("://")[2].rstrip("/"))
    with contextlib.suppress(HFValidationError):
        if found:
            validate_repo_id(found["id"])
            revision, path = unquote(found["revision"] or "main"), found["path"] or ""
            if not {".", ".."} & {*re.split(r"[/\\]", f"{revision}/{path}")}:
                return _Repo(found["kind"] or "model", found["id"], revision), path
    raise UsageError(url, "this names no repository. Write hf://org/repo[@revision][/file].")


def _not_cached(label: str) -> SourceError:
    return MissingFileError(
        label,
        "it is not in the Hugging Face cache, and the Hub is offline or out of reach. Check the "
        "network and HF_HUB_OFFLINE.",
    )


def _open(client: Client, repo: _Repo, path: str, label: str) -> tuple[HubFolder, bool]:
    """The repository at the commit that its revision names now, and whether from the cache."""
    cached = _cached(repo)
    if not constants.HF_HUB_OFFLINE:
        try:
            commit, files = Patience(label, 3 if cached else TRIES).run(
                lambda: _list(client, repo, label) or _probe(client, repo, path, label)
            )
            return HubFolder(client, repo._replace(revision=commit), files, label), False
        except UnreachableError:
            if cached is None:
                raise
            if cached[0] != repo.revision:
                warn(f"{label}: the Hub is out of reach, so the copy in its cache is used.")
    if cached is None:
        raise _not_cached(label)
    return HubFolder(client, repo._replace(revision=cached[0]), cached[1], label), True


def _list(client: Client, repo: _Repo, label: str) -> tuple[str, frozenset[str] | None] | None:
    """What `HfApi.repo_info` asks. None from a mirror that serves only files."""
    revision = quote(repo.revision, safe="")
    url = f"{constants.ENDPOINT}/api/{repo.kind}s/{repo.id}/revision/{revision}"
    with client.send(label, url) as reply:
        if reply.status != 200:
            code = reply.headers.get("X-Error-Code")
            if reply.status == 401 or code not in (None, "EntryNotFound"):
                raise client.refusal(label, reply)
            return None
        body = reply.body(_MOST_LISTING) or b""
    with contextlib.suppress(ValueError, RecursionError, TypeError, KeyError):
        info = json.loads(body)
        if _COMMIT.fullmatch(info["sha"]):
            files = frozenset(str(file["rfilename"]) for file in info.get("siblings") or ())
            return info["sha"], files or None
    return None


def _probe(client: Client, repo: _Repo, path: str, label: str) -> tuple[str, None]:
    """The commit, from the reply about any file."""
    marks = [f"{path}/{mark}".lstrip("/") for mark in FOLDER_MARKS]
    for name in [path, f"{path}.index", *marks] if path else marks:
        with client.send(label, repo.url(name), method="HEAD", leave=False) as reply:
            if _COMMIT.fullmatch(commit := reply.headers.get("X-Repo-Commit", "")):
                return commit, None
        if reply.status != 404:
            break
    if reply.status >= 400:
        raise client.refusal(label, reply)
    raise SourceError(label, "the server names no commit, so it is not a Hub. Check HF_ENDPOINT.")


def _cached(repo: _Repo) -> tuple[str, frozenset[str]] | None:
    """The commit that the cache has for the revision, and the files that it has of it."""
    folder = os.path.join(constants.HF_HUB_CACHE, f"{repo.kind}s--{repo.id.replace('/', '--')}")
    commit = repo.revision
    with contextlib.suppress(OSError, ValueError), open(f"{folder}/refs/{commit}") as ref:
        commit = ref.read().strip()
    snapshot = os.path.join(folder, "snapshots", commit)
    files = frozenset(
        os.path.relpath(os.path.join(parent, name), snapshot).replace(os.sep, "/")
        for parent, _, names in os.walk(snapshot)
        for name in names
        if os.path.exists(os.path.join(parent, name))
    )
    return (commit, files) if files else None
