"""`hf://[datasets/]OWNER/NAME[@REVISION][/PATH]`, read as the Hub's own tools read it."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from refold.errors import UsageError

PREFIX = "hf://"
# Any other revision ends at the first slash, so a slash in a branch's name is written %2F.
_SPECIAL_REVISION = r"refs/pr/\d+|refs/convert/[\w.-]+"
_ADDRESS = re.compile(
    r"hf://(?:(?P<kind>dataset|model|space)s/)?(?P<repository>[^/@]+/[^/@]+)"
    rf"(?:@(?P<revision>{_SPECIAL_REVISION}|[^/]+))?(?P<path>/.*)?"
)


class Address(NamedTuple):
    kind: str
    """The client's `repo_type`. An address that names none is a model's."""
    repository: str
    revision: str | None = None
    path: str = ""

    @classmethod
    def parse(cls, text: str) -> Address:
        if text.startswith(f"{PREFIX}buckets/"):
            raise UsageError(
                f"{text} is a storage bucket of the Hub, and refold reads only its repositories. "
                f"Copy it to a folder first: hf buckets sync {text} FOLDER"
            )
        found = _ADDRESS.fullmatch(text)
        parts = [part for part in ((found and found["path"]) or "").split("/") if part not in ("", ".")]
        if not found or found["repository"].startswith(("datasets/", "models/", "spaces/")) or ".." in parts:
            raise UsageError(f"cannot read {text!r}. Write it like hf://datasets/OWNER/NAME or .../NAME@REVISION.")
        revision = found["revision"] and unquote(found["revision"])
        if revision and ".." in revision:  # Git forbids it, and a revision names a file in the cache.
            raise UsageError(f"{text} has no such revision. Check it, or leave it out.")
        return cls(found["kind"] or "model", found["repository"], revision, "/".join(parts))

    def __str__(self) -> str:
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        is_special = re.fullmatch(_SPECIAL_REVISION, self.revision or "")
        revision = self.revision and "@" + (self.revision if is_special else quote(self.revision, safe=""))
        return f"{PREFIX}{kind}{self.repository}{revision or ''}/{self.path}".rstrip("/")
