"""A dataset's schema, from info.json and the first rows and frames."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from refold.data.field import Field
from refold.data.schema import Schema
from refold.errors import DataError, MetadataError, listing, located, warn
from refold.formats.lerobot import bookkeeping, features, layout
from refold.formats.lerobot.columns import image_bytes
from refold.formats.lerobot.inventory import Inventory
from refold.formats.lerobot.metadata import Json
from refold.formats.lerobot.rows import Rows
from refold.formats.provenance import Provenance
from refold.media.video.track import RESTORE, Track
from refold.storage import Location

_FILES_TO_PROBE = 8


class Description(NamedTuple):
    schema: Schema
    of_episodes: Mapping[str, Field]
    """By their names in the list of episodes."""
    columns: set[str]
    """Those that the data files are known to have."""
    later_columns: Mapping[str, Any]
    """The Arrow type of each that the first file lacks."""


def describe(
    folder: Location, name: str, info: Json, inventory: Inventory, rows: Rows, open_track: Callable[[str], Track]
) -> Description:
    provenance, entries = Provenance.read(folder), inventory.entries
    describer = features.Describer(Schema.from_dict(provenance.output) if provenance else Schema())
    first, later = _first_rows(folder, inventory, rows)
    fields = []
    for key in {**info["features"], **first}:
        feature = info["features"].get(key)
        with located(field=key):
            if key in inventory.cameras:
                if features.is_depth(feature) and all(key in entry.stills for entry in entries):
                    # As pictures, depth keeps every bit.
                    fields.append(describer.image(key, feature, bytes((folder / entries[0].stills[key][0]).read())))
                else:
                    fields.append(describer.video(key, feature, _first_track(inventory, key, open_track)))
            elif feature and feature["dtype"] == "video":
                message = f"{name} declares the camera {key!r}, which has no files. It is left out."
                warn(message, cause="mismatch", field=key)
            elif key not in first:
                describer.corrections.append(f"there is no column {key!r}")
            elif feature and feature["dtype"] == "image":
                images = (image_bytes(cell, folder) for cell in first[key].to_pylist())
                fields.append(describer.image(key, feature, next(filter(None, images), None)))
            elif not key.startswith(layout.PANDAS_INDEX):
                fields.append(describer.column(key, feature, first[key]))
    if "task_index" in first and layout.TASK not in first:
        if any(field.key == "task_index" and (field.shape or not field.is_numeric) for field in fields):
            raise MetadataError("its column 'task_index' is not one number for each row. Fix the files.", file=folder)
        fields.append(Field(layout.TASK, "text", "string", role="instruction"))
    of_episodes = describer.of_episodes(entries)
    for unit, found in (("episodes", len(entries)), ("frames", sum(entry.length for entry in entries))):
        if info.get(f"total_{unit}", found) != found:
            describer.corrections.append(f"there are {found} {unit}, not {info[f'total_{unit}']}")
            describer.is_miscounted = True
    if describer.corrections:
        warn(
            f"info.json of {name} is wrong, so its files are followed: {listing(describer.corrections, 6)}.",
            cause="mismatch" if describer.is_miscounted else None,
        )
    for fault in bookkeeping.faults_of_rate(first.get("timestamp"), info["fps"]):
        warn(f"in {name}, {fault}.")
    schema = Schema([*fields, *of_episodes.values()], info["fps"])
    return Description(schema, of_episodes, {*first}, {key: first[key].type for key in later})


def _first_track(inventory: Inventory, key: str, open_track: Callable[[str], Track]) -> Track | None:
    names = {entry.videos[key].file.name: None for entry in inventory.entries if key in entry.videos}
    for name in islice((name for name in names if name in inventory.files), _FILES_TO_PROBE):
        with suppress(DataError):  # Whoever reads its episodes will be told.
            return open_track(name)
    return None


def _first_rows(folder: Location, inventory: Inventory, rows: Rows) -> tuple[dict[str, Any], list[str]]:
    """The first few values of each column, and the columns that the first file lacks."""
    names = {entry.data: None for entry in inventory.entries if entry.data in inventory.files}
    problem = DataError("no data file holds any rows. Restore data/.", file=folder)
    for name in islice(names, _FILES_TO_PROBE):
        try:
            if (file := rows.file(name)).length:
                first = file.first_values()
                break
        except DataError as error:  # Unless all are so, whoever reads its episodes will be told.
            problem = error
    else:
        raise MetadataError(problem.message.replace(RESTORE, "Restore it."), cause=problem.cause, **problem.place)
    later = []
    for name in inventory.probed:
        with suppress(DataError):
            if (file := rows.file(name)).length and not file.columns <= first.keys():
                for key, values in file.first_values().items():
                    if key not in first and not key.startswith(layout.PANDAS_INDEX):
                        warn(
                            f"{name} has the column {key!r}, which earlier files lack. It is None in those.", field=key
                        )
                        first[key] = values
                        later.append(key)
    return first, later
