"""Pin an address on the Hub to one commit. For a dataset that is the one that lerobot would read, unless told."""

from __future__ import annotations

from typing import Literal

from refold.errors import DataError, UsageError, warn
from refold.storage.hub.address import Address
from refold.storage.hub.client import HubError, library
from refold.storage.hub.location import OnHub
from refold.storage.hub.repository import Repository
from refold.storage.hub.snapshot import Snapshot
from refold.storage.location import Location

_MAIN = "main"
# Each release of lerobot reads the tag or branch that is named after its format. The newest comes first.
_LEROBOT_TAGS = ("v3.0", "v2.1", "v2.0")
_LEROBOT_INFO = "meta/info.json"


def locate(text: str, kind: Literal["dataset", "model"]) -> Location:
    address = Address.parse(text)
    if address.kind != kind:
        example = Address(kind, "OWNER/NAME")
        raise UsageError(f"{text} names a {address.kind}. Write a {kind} like {example} or .../NAME@REVISION.")
    repository = Repository.at(address)
    try:
        snapshot = _from_hub(repository, address)
    except HubError as error:
        if error.code == "RevisionNotFound":
            raise UsageError(f"{address} has no such revision. Check it, or leave it out.") from None
        cached = _from_cache(repository, address)
        if cached is None:
            raise _refusal(error, address) from None
        snapshot = cached
        if not library().constants.HF_HUB_OFFLINE:
            warn(f"the Hub did not give {address}, so commit {snapshot.commit[:8]} is read from the cache.")
    return OnHub(snapshot, address.path)


def _from_hub(repository: Repository, address: Address) -> Snapshot:
    revision = address.revision or _MAIN
    tags = set() if address.revision or address.kind != "dataset" else repository.revisions()
    commit = repository.commit_of(revision)
    if tag := next((tag for tag in _LEROBOT_TAGS if tag in tags), None):
        tagged = repository.commit_of(tag)
        if tagged == commit:
            repository.remember(tag, commit)
        elif _info_file(address) in repository.files(tagged, address.path):  # Other datasets have such tags too.
            revision, commit = tag, tagged
            warn(
                f"{address} is read at its tag {tag}, as lerobot reads it. Its branch main is at another commit: "
                f"for that, write {address._replace(revision=_MAIN)}"
            )
    files = repository.files(commit, address.path)
    repository.remember(revision, commit)
    return Snapshot(repository, commit, files)


def _from_cache(repository: Repository, address: Address) -> Snapshot | None:
    for revision in [address.revision] if address.revision else [*_LEROBOT_TAGS, _MAIN]:
        if commit := repository.cached_commit_of(revision):
            snapshot = Snapshot(repository, commit, repository.cached_files(commit))
            is_wanted = revision in (address.revision, _MAIN) or _info_file(address) in snapshot.files
            if is_wanted and snapshot.files and OnHub(snapshot, address.path).exists():
                return snapshot
    return None


def _info_file(address: Address) -> str:
    return f"{address.path}/{_LEROBOT_INFO}".lstrip("/")


def _refusal(error: HubError, address: Address) -> Exception:
    if error.status in (401, 403, 404):
        return UsageError(
            f"the Hub has no {address.kind} {address.repository!r} that you may read. "
            "Check the name, and for a private or gated one set HF_TOKEN."
        )
    return DataError(f"{error.strerror}.", file=address)
