"""`hf://datasets/OWNER/NAME[@REVISION][/FOLDER]`, fetched by the Hub's own client into its cache."""

from __future__ import annotations

import glob
import re
from urllib.parse import unquote

from refold.errors import DataError, UsageError, require
from refold.storage import Location, as_location

PREFIX = "hf://"
_ADDRESS = re.compile(r"hf://datasets/(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<folder>.*?))?/*")


def fetch(address: str) -> tuple[Location, str]:
    """The local folder, and the dataset's name. Files that are in the cache already are not fetched again."""
    parts = _ADDRESS.fullmatch(address)
    if not parts:
        raise UsageError(f"cannot read {address!r}. Write it like hf://datasets/OWNER/NAME or .../NAME@REVISION.")
    hub, errors = require("huggingface_hub", "lerobot"), require("huggingface_hub.errors", "lerobot")
    folder = parts["folder"] or ""
    try:
        snapshot = hub.snapshot_download(
            parts["repository"],
            repo_type="dataset",
            revision=parts["revision"] and unquote(parts["revision"]),
            allow_patterns=[f"{glob.escape(folder)}/*", glob.escape(folder)] if folder else None,
        )
    except errors.RevisionNotFoundError:
        raise UsageError(f"{address} has no such revision. Check it, or leave it out.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UsageError(
            f"the Hub has no dataset {parts['repository']!r} that you may read. "
            "Check the name, and for a private or gated one set HF_TOKEN."
        ) from None
    except Exception as error:  # The client's errors depend on which HTTP library its release uses.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise DataError(f"{address} cannot be fetched ({cause}). Check the connection and run it again.") from None
    return as_location(snapshot) / folder, folder.rpartition("/")[2] or parts["repository"].partition("/")[2]
