"""`refold.link.json`: where a link's frames come from, and what they go through."""

from __future__ import annotations

import shlex
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from refold.data.dataset import Dataset
from refold.data.history import LINK_FILE
from refold.errors import DataError, MetadataError, UsageError
from refold.formats import opening
from refold.recipe.recipe import Recipe
from refold.rewriting.planning import at_rate, fingerprint_own_code
from refold.storage import Location, as_location
from refold.utils.fingerprint import fingerprint

LINK_VERSION = 1


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)

    version: int = LINK_VERSION
    source: str
    options: dict[str, Any] = {}
    """For `refold.open`."""
    fps: float | None = None
    cache: bool = False
    stamp: str = ""
    """Changes with the source's files, and with the code of the user's own steps and formats."""
    arguments: list[str] = []
    """Those of `refold link` after the two folders. They are only ever shown."""
    history: list[dict[str, Any]] = []
    """As in `refold.json`. The last entry holds the link's own recipe, with its fitted state."""

    @classmethod
    def read(cls, folder: Location) -> Record:
        data = (file := folder / LINK_FILE).read_json()
        if isinstance(data, dict) and isinstance(data.get("version"), int) and data["version"] > LINK_VERSION:
            raise MetadataError(f"it has version {data['version']}, which needs a newer refold. Upgrade it.", file=file)
        try:
            record = cls.model_validate(data)
            record.history[-1]["recipe"]
        except (ValidationError, LookupError):
            raise MetadataError("it is damaged. Make the link again with `refold link`.", file=file) from None
        return record

    def open_source(self) -> Dataset:
        return at_rate(opening.open_at_rate(self.fps, self.source, **self.options), self.fps)

    def open_unchanged(self, folder: Location) -> tuple[Dataset, Recipe]:
        """The source and the recipe, if both are what they were when the link was made."""
        if not self.source.startswith("hf://"):
            anonymous = bool(self.options.get("anonymous"))
            if not as_location(self.source, anonymous=anonymous).exists():
                raise self.stale(folder, "has moved, or is gone", "SOURCE")
        try:
            recipe, dataset = Recipe.from_dict(self.history[-1]["recipe"]), self.open_source()
        except UsageError as error:
            if "--plugin" not in error.message:
                raise
            remedy = "A link imports no code itself, so for the trainer set REFOLD_PLUGINS=MODULE."
            raise UsageError(f"{error} {remedy}", file=folder) from None
        except DataError as error:
            raise self.stale(folder, f"no longer opens ({error})") from None
        if stamp_of(dataset, recipe) != self.stamp:
            raise self.stale(folder, "or the code of a plugin has changed since the link was made")
        return dataset, recipe

    def stale(self, folder: Location, what: str, source: str | None = None) -> MetadataError:
        command = shlex.join(["refold", "link", source or self.source, str(folder), *self.arguments])
        return MetadataError(f"its source {self.source} {what}. Link it again: {command}", file=folder)


def stamp_of(dataset: Dataset, recipe: Recipe) -> str:
    reader = dataset.reader
    # A note that is added beside the data, or an index that a file manager leaves, changes no frame.
    files = {name: info for name, info in reader.files.items() if not name.endswith(".md") and "/." not in f"/{name}"}
    return fingerprint([files, dataset.history, fingerprint_own_code(recipe, [reader.format])])
