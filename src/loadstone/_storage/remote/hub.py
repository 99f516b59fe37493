"""Repositories on the Hugging Face Hub, as folders."""

from __future__ import annotations

import contextlib
import re
from urllib.parse import quote, unquote

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from loadstone._errors import MissingFileError, UsageError, warn
from loadstone._lazy import cached_property
from loadstone._secrets import public
from loadstone._storage.base import Root
from loadstone._storage.file import File
from loadstone._storage.remote.base import RemoteFolder
from loadstone._storage.remote.http import Client
from loadstone._storage.remote.hub_api import HubClient, Repo, find_commit, list_tree
from loadstone._storage.remote.hub_cache import Snapshot, find_snapshot
from loadstone._storage.remote.hub_urls import REVISION
from loadstone._storage.remote.retries import (
    NoAccessError,
    OfflineError,
    RetryPolicy,
    UnreachableError,
    giving_up_early,
)
from loadstone._storage.remote.web import FOLDER_MARKS, WebFolder

_URL = re.compile(
    r"(?:(?P<kind>model|dataset|space)s/)?(?P<id>[^/@]+(?:/[^/@]+)?)"
    rf"(?:@(?P<revision>{REVISION}))?(?:/(?P<path>.*))?"
)
_NOT_CACHED = (
    "it is not in the Hugging Face cache, and the Hub is offline or does not serve it. Check the "
    "network, HF_HUB_OFFLINE and HF_TOKEN."
)


class _Commit:
    """The files of a repository at one commit. With `offline`, nothing is asked of the Hub."""

    def __init__(
        self, client: Client, repo: Repo, label: str, known: frozenset[str], *, offline: bool
    ) -> None:
        self.client, self.repo, self.label = client, repo, label
        self.known, self.offline = known, offline

    @cached_property
    def files(self) -> dict[str, str | None] | None:
        """All of them, with the ids of their content. None if they cannot be listed.

        Those that come with the commit are not enough: the Hub cuts that list short.
        """
        tree = None if self.offline else list_tree(self.client, self.repo, self.label)
        return {**dict.fromkeys(self.known), **(tree or {})} or None

    @cached_property
    def folders(self) -> dict[str, set[str]]:
        """The names directly inside each folder, by its path with a slash at the end."""
        folders: dict[str, set[str]] = {}
        for file in self.files or ():
            parts = file.split("/")
            if not {"", ".", ".."} & set(parts) and "\\" not in file:
                parent = ""
                for part in parts:
                    folders.setdefault(parent, set()).add(part)
                    parent += f"{part}/"
        return folders


class HubFolder(WebFolder):
    """A folder at one commit."""

    pinned = True

    def __init__(self, commit: _Commit, label: str, path: str = "") -> None:
        super().__init__(commit.client, commit.repo.url(f"{path}_").removesuffix("_"), "", label)
        self._commit, self._path = commit, path

    def has(self, name: str) -> bool:
        if self._path + name in self._commit.known:
            return True
        files = self._commit.files
        return super().has(name) if files is None else self._path + name in files

    def names(self) -> list[str]:
        return sorted(self._commit.folders.get(self._path, ()))

    def inside(self, name: str) -> HubFolder:
        return HubFolder(self._commit, self.describe(name), f"{self._path}{name}/")

    def exists(self) -> bool:
        return super().exists() if self._commit.files is None else bool(self.names())

    def cached(self, name: str) -> str | None:
        kind, repo, commit = self._commit.repo
        with contextlib.suppress(ValueError):  # a name that its cache could not hold
            path = try_to_load_from_cache(repo, self._path + name, revision=commit, repo_type=kind)
            return path if isinstance(path, str) else None
        return None

    def content_id(self, name: str) -> str | None:
        blob = (self._commit.files or {}).get(self._path + name)
        return blob and f"{constants.ENDPOINT} {self._commit.repo.id} {self._path}{name} {blob}"

    def stream(self, name: str) -> Root:
        if not self.has(name):
            raise MissingFileError(self.describe(name), "there is no such file. Check its name.")
        cached = self.cached(name)
        if cached is None and self._commit.offline:
            # Not a MissingFileError, which a reader may take to mean that there is no such file.
            raise UnreachableError(self.describe(name), _NOT_CACHED)
        if cached is None:
            return super().stream(name)
        self.close()  # a local file will not hang up for us
        file = File(cached)
        file.label = self.describe(name)
        return file


def locate_hub(url: str, *, use_cache: bool = True) -> tuple[RemoteFolder, str]:
    """With `use_cache`, the cache of huggingface_hub stands in for a Hub that cannot be asked."""
    label = public(url)
    repo, path = _parse(label)
    label = label.rstrip("/").removesuffix(path).rstrip("/")
    client = HubClient()
    try:
        commit = _open(client, repo, path, label, use_cache)
        parent, _, name = path.rpartition("/")
        folder = HubFolder(commit, label)
        folder = folder.inside(parent) if parent else folder
        if path in commit.known:
            return folder, name
        if commit.files is None:
            return folder.resolve(quote(name))
        if name and not folder.has(name) and (child := folder.child(name)):
            return child, ""
        return folder, name
    except BaseException:
        client.release()
        raise


def _parse(url: str) -> tuple[Repo, str]:
    found = _URL.fullmatch(url.partition("://")[2].rstrip("/"))
    with contextlib.suppress(HFValidationError):
        if found:
            validate_repo_id(found["id"])
            revision, path = unquote(found["revision"] or "main"), found["path"] or ""
            if not {".", ".."} & {*re.split(r"[/\\]", f"{revision}/{path}")}:
                return Repo(found["kind"] or "model", found["id"], revision), path
    raise UsageError(url, "this names no repository. Write hf://org/repo[@revision][/file].")


def _open(client: Client, repo: Repo, path: str, label: str, use_cache: bool) -> _Commit:
    """The commit that the revision names now, or failing that the one in the cache."""
    snapshot = find_snapshot(*repo) if use_cache else None
    if snapshot and not _serves(snapshot, path):
        snapshot = None
    if not constants.HF_HUB_OFFLINE:
        try:
            with giving_up_early((lambda fault: not fault.wait) if snapshot else None):
                sha, known = RetryPolicy(label).run(lambda: find_commit(client, repo, path, label))
            return _Commit(client, repo._replace(revision=sha), label, known, offline=False)
        except (UnreachableError, NoAccessError) as error:
            if snapshot is None:
                raise
            if snapshot.commit != repo.revision:
                state = "refuses access" if isinstance(error, NoAccessError) else "is out of reach"
                warn(f"{label}: the Hub {state}, so the copy in its cache is used.")
    if snapshot is None:
        raise OfflineError(f"{label}/{path}" if path else label, _NOT_CACHED)
    files = snapshot.listed or snapshot.present
    return _Commit(client, repo._replace(revision=snapshot.commit), label, files, offline=True)


def _serves(snapshot: Snapshot, path: str) -> bool:
    """Whether the cache can tell what the path means. It may hold any part of a repository."""
    present = snapshot.present
    if path in present or (path and any(name.startswith(f"{path}.") for name in present)):
        return True
    folder = f"{path}/" if path else ""
    if snapshot.listed:  # so a file that is wanted but absent will be an error
        return any(name.startswith(folder) for name in present)
    # With no listing, a side file could pass for the model, so only the usual names count.
    return any(folder + mark in present for mark in FOLDER_MARKS)
