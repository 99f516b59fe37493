"""Asking the Hugging Face Hub about a repository.

huggingface_hub supplies the endpoint, the token and the URLs. The requests are ours, because its
client outlives a checkpoint and its errors quote signed links.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote

from huggingface_hub import constants, get_token, hf_hub_url

from loadstone._errors import MissingFileError, SourceError, UsageError
from loadstone._storage.remote.http import Client, is_valid
from loadstone._storage.remote.replies import Reply
from loadstone._storage.remote.retries import NoAccessError
from loadstone._storage.remote.web import FOLDER_MARKS, pages

_COMMIT = re.compile(r"[0-9a-f]{40}")
_MOST_LISTING = 256 << 20
_SIGN_IN = "set HF_TOKEN or run `hf auth login`"
_NOT_JSON = (ValueError, RecursionError, TypeError, KeyError, AttributeError)


class Repo(NamedTuple):
    kind: str
    id: str
    revision: str

    def url(self, path: str) -> str:
        return hf_hub_url(self.id, path, repo_type=self.kind, revision=self.revision)

    def api(self, call: str) -> str:
        revision = quote(self.revision, safe="")
        return f"{constants.ENDPOINT}/api/{self.kind}s/{self.id}/{call}/{revision}"


class HubClient(Client):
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
            return NoAccessError(
                label, f"the repository is gated. Ask for access on its page, and {_SIGN_IN}."
            )
        if code == "RepoNotFound" or reply.status == 401:
            return _NoRepositoryError(
                label,
                "there is no such repository, or it is private or the token is not valid. Check "
                f"its name, and {_SIGN_IN}.",
            )
        return super().refusal(label, reply)


class _NoRepositoryError(NoAccessError, MissingFileError):
    """The Hub gives the same answer for a private repository as for none."""


def find_commit(client: Client, repo: Repo, path: str, label: str) -> tuple[str, frozenset[str]]:
    """One try at the commit that the revision names now, and some or all of its files."""
    with client.send(label, repo.api("revision")) as reply:
        if reply.status == 200:
            with contextlib.suppress(*_NOT_JSON):
                info = json.loads(reply.listing(_MOST_LISTING))
                if _COMMIT.fullmatch(info["sha"]):
                    siblings = info.get("siblings") or ()
                    return info["sha"], frozenset(str(file["rfilename"]) for file in siblings)
        elif reply.status == 401 or reply.headers.get("X-Error-Code") not in (
            None,
            "EntryNotFound",
        ):
            raise client.refusal(label, reply)
    return _commit_of_any_file(client, repo, path, label), frozenset()


def _commit_of_any_file(client: Client, repo: Repo, path: str, label: str) -> str:
    """For a mirror that serves only files."""
    marks = [f"{path}/{mark}".lstrip("/") for mark in FOLDER_MARKS]
    for name in [path, f"{path}.index", *marks] if path else marks:
        with client.send(label, repo.url(name), method="HEAD", leave=False) as reply:
            if _COMMIT.fullmatch(commit := reply.headers.get("X-Repo-Commit", "")):
                return commit
        if reply.status != 404:
            break
    if reply.status == 403:
        raise NoAccessError(label, f"{reply.summary}. Check that your token may read it.")
    if reply.status >= 400:
        raise client.refusal(label, reply)
    raise SourceError(label, "the server names no commit, so it is not a Hub. Check HF_ENDPOINT.")


def list_tree(client: Client, repo: Repo, label: str) -> dict[str, str | None] | None:
    """Every file of a commit, with the id of its content. None from a mirror that does not list."""
    found = pages(client, label, repo.api("tree") + "?recursive=true", _MOST_LISTING)
    files: dict[str, str | None] = {}
    for number, page in enumerate(found or ()):
        try:
            for entry in json.loads(page):
                if entry["type"] == "file":
                    blob = entry.get("oid")
                    files[str(entry["path"])] = blob and f"{blob} {entry.get('size')}"
        except _NOT_JSON:
            if not number and not page.lstrip().startswith(b"["):
                return None
            raise SourceError(label, "its listing is damaged. Try again later.") from None
    return files or None
