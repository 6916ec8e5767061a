"""`refold.json`: what a rewrite applied, kept beside the data and never inside the format's own files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from refold.data.field import Field
from refold.data.schema import Schema
from refold.errors import MetadataError
from refold.storage import Location

PROVENANCE_FILE = "refold.json"
PROVENANCE_VERSION = 1
TRACE_FILE = "refold.trace.json"
WORK_FOLDER = ".refold"
CLAIM_FILE = f"{WORK_FOLDER}/claim.json"
MARKERS_FOLDER = f"{WORK_FOLDER}/tasks"


class Provenance(BaseModel):
    model_config = ConfigDict(defer_build=True)

    version: int = PROVENANCE_VERSION
    job: str
    """A fingerprint of the source, the recipe and the options."""
    metadata: str | None = None
    """A fingerprint of the source's metadata files."""
    history: list[dict[str, Any]]
    """A `Rewrite` for each, oldest first."""
    output: dict[str, Any]
    """The schema that was written."""
    summary: dict[str, Any]
    manifest: str
    patterns: list[str]
    file_count: int | None = None
    """How many files match them, `refold.json` aside."""
    remembered: dict[str, dict[str, Any]] = {}
    """After a conversion: what the first format said about the dataset. The fields' notes are in `output`."""

    @classmethod
    def read(cls, folder: Location) -> Provenance | None:
        file = folder / PROVENANCE_FILE
        if not file.exists():
            return None
        data = file.read_json()
        if isinstance(data, Mapping) and isinstance(data.get("version"), int) and data["version"] > PROVENANCE_VERSION:
            raise MetadataError(f"it has version {data['version']}, which needs a newer refold. Upgrade it.", file=file)
        try:
            provenance = cls.model_validate(data)
            Schema.from_dict(provenance.output)
        except (ValidationError, KeyError, TypeError, AttributeError):
            raise MetadataError(
                "it is damaged, or was not written by refold. Restore or remove it.", file=file
            ) from None
        return provenance

    def with_meanings(self, stored: Schema) -> Schema:
        """The schema as the format gives it, with what the rewrite knew about each field."""
        written, stored = Schema.from_dict(self.output), stored.with_guessed_roles()
        meant = []
        for key, field in stored.items():
            known = written.get(key)
            if known and _is_stored_as(known, field):
                own: dict[str, Any] = {link: None for link in ("camera", "rows") if getattr(known, link) not in stored}
                own |= {"names": field.names or known.names, "native": {**known.native, **field.native}}
                own |= {} if "role" in self.output["fields"][key] else {"role": field.role, "parts": field.parts}
                meant.append(field.replace(known.meaning, known.batching, **own))
        return Schema(stored.with_fields(meant).values(), stored.fps or written.fps)


def _is_stored_as(written: Field, stored: Field) -> bool:
    """A format may give a picture of one plane an axis for its channel."""
    has_channel_added = written.is_picture and len(written.shape) == 2 and stored.shape[2:] == (1,)
    return written.is_numeric == stored.is_numeric and (len(written.shape) == len(stored.shape) or has_channel_added)
