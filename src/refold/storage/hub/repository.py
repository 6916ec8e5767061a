"""A repository's revisions and lists of files, from the Hub or else from what the cache has kept of them."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from refold.errors import UsageError
from refold.storage.disk import OnDisk
from refold.storage.hub.address import Address
from refold.storage.hub.client import TIMEOUT_SECONDS, HubError, call, library
from refold.storage.location import FileInfo
from refold.utils.fingerprint import fingerprint

Files = dict[str, FileInfo]
"""By their paths in the repository."""

_COMMIT = re.compile("[0-9a-f]{40}")
_OWN_FOLDER = "refold-1"  # Its number changes with the layout of what it holds.


class Repository(NamedTuple):
    kind: str
    name: str

    @classmethod
    def at(cls, address: Address) -> Repository:
        try:
            library().utils.validate_repo_id(address.repository)
        except ValueError as error:
            raise UsageError(f"{address} has no valid name ({str(error).rstrip('.')}).") from None
        return cls(address.kind, address.repository)

    def __str__(self) -> str:
        return str(Address(self.kind, self.name))

    @property
    def _cache(self) -> Path:
        hub = library()
        folder: str = hub.file_download.repo_folder_name(repo_id=self.name, repo_type=self.kind)
        return Path(hub.constants.HF_HUB_CACHE).expanduser() / folder

    def snapshot_folder(self, commit: str) -> OnDisk:
        """Where the client keeps whole files."""
        return OnDisk(self._cache / "snapshots" / commit)

    def own_folder(self, commit: str) -> OnDisk:
        """For lists and for parts of files. It lies with the client's files, to be moved and deleted with them."""
        return OnDisk(self._cache / _OWN_FOLDER / commit)

    def ask(self, function: str, *arguments: Any, **options: Any) -> Any:
        return call(lambda: getattr(library(), function)(self.name, *arguments, repo_type=self.kind, **options), self)

    def revisions(self) -> set[str]:
        """The names of its branches and tags."""
        try:
            refs = self.ask("list_repo_refs")
        except HubError as error:
            if error.status == 404 and not error.code:  # A mirror that does not serve them.
                return set()
            raise
        return {ref.name for ref in (*refs.branches, *refs.tags)}

    def commit_of(self, revision: str) -> str:
        if _COMMIT.fullmatch(revision):
            return revision
        commit = self.ask("repo_info", revision=revision, expand=["sha"], timeout=TIMEOUT_SECONDS).sha
        if not _COMMIT.fullmatch(commit or ""):
            raise HubError(None, "the server names no commit for it. Check HF_ENDPOINT", str(self))
        return str(commit)

    def cached_commit_of(self, revision: str) -> str | None:
        with suppress(OSError):
            commit = revision if _COMMIT.fullmatch(revision) else (self._cache / "refs" / revision).read_text()
            return commit if _COMMIT.fullmatch(commit) else None
        return None

    def remember(self, revision: str, commit: str) -> None:
        """As the client does when it is given the revision's name."""
        if self.cached_commit_of(revision) != commit:
            with suppress(OSError):  # A cache that is shared may be only for reading.
                OnDisk(self._cache / "refs" / revision).write(commit.encode())

    def files(self, commit: str, path: str) -> Files:
        """At least those at or below `path`. A commit never changes, so it is listed only once."""
        lists, parts = self.own_folder(commit) / "lists", path.split("/")
        for above in ("/".join(parts[:count]) for count in range(len(parts) + 1)):
            with suppress(OSError, ValueError):
                return _parse_list((lists / fingerprint(above)).read())
        listed = self._list(commit, path, deep=True)
        if path and not listed:  # Only a folder can be listed, so this may be a file.
            listed = self._list(commit, path.rpartition("/")[0], deep=False)
        with suppress(OSError):
            (lists / fingerprint(path)).write(json.dumps(listed).encode())
        return listed

    def _list(self, commit: str, folder: str, *, deep: bool) -> Files:
        def ask() -> Files:
            entries = library().list_repo_tree(
                self.name, folder or None, recursive=deep, revision=commit, repo_type=self.kind
            )
            # A file has no time here. The start of its hash serves as well to tell that it has changed.
            return {e.path: FileInfo(e.size, int(e.blob_id[:7], 16)) for e in entries if hasattr(e, "blob_id")}

        try:
            return call(ask, self)
        except HubError as error:
            if error.code == "EntryNotFound":
                return {}
            raise

    def cached_files(self, commit: str) -> Files:
        """Those that were ever listed, and those that the client has fetched for another program."""
        files, lists = self.snapshot_folder(commit).files(deep=True), self.own_folder(commit) / "lists"
        for name in lists.files():
            with suppress(OSError, ValueError):
                files |= _parse_list((lists / name).read())
        return files


def _parse_list(data: bytes) -> Files:
    return {path: FileInfo(*info) for path, info in json.loads(data).items()}
