"""Where a COCO dataset keeps its annotations and its images."""

from __future__ import annotations

from collections.abc import Sequence

from refold.errors import DataError
from refold.formats.provenance import PROVENANCE_FILE, WORK_FOLDER
from refold.media.photographs import SUFFIXES
from refold.storage import Location

_PEEK_BYTES = 1 << 16


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not any(part.startswith(".") for part in name.split("/"))


def annotation_files(location: Location) -> list[Location]:
    if not location.is_folder():
        return [location] if location.name.lower().endswith(".json") else []
    found = []
    for folder in (location, location / "annotations"):
        for name, info in folder.files().items():
            if name.lower().endswith(".json") and name != PROVENANCE_FILE:
                ends = [(folder / name).read(start, _PEEK_BYTES) for start in (0, max(0, info.size - _PEEK_BYTES))]
                found += [folder / name] if any(b'"file_name"' in end or b'"image_id"' in end for end in ends) else []
    return found


def holds_images(location: Location) -> bool:
    """Directly, or in one folder for each class."""
    if not location.is_folder() or (location / WORK_FOLDER).exists():
        return False
    folders = [location, *(location / name for name in location.folders() if not name.startswith("."))]
    return not any((folder / WORK_FOLDER).exists() for folder in folders) and any(
        is_image_name(name) for folder in folders for name in folder.files()
    )


def find_images(annotations: Location, names: Sequence[str]) -> tuple[Location, str]:
    """The dataset's folder, and the prefix below it of the images' file names."""
    beside = annotations.resolve().parent if annotations.parent.name in ("", "..") else annotations.parent
    subset = annotations.name.rpartition(".")[0].rpartition("_")[2]  # As in instances_val2017.json.
    prefixes = [f"{subset}/", f"images/{subset}/"] * (subset.strip(".") != "") + ["images/", "", "data/"]
    places = [(folder, prefix) for folder in (beside, beside.parent) for prefix in prefixes]
    places = places if beside.name.lower().startswith("annotation") else places[: len(prefixes)]
    for folder, prefix in places:
        if not names or any((folder / (prefix + name)).exists() for name in names[:: max(1, len(names) // 50)]):
            return folder, prefix
    raise DataError(
        f"its images, such as {names[0]}, are neither in images/ beside it nor in ../{subset}/. "
        "Move them there, or name their folder with --read images=FOLDER.",
        file=annotations,
    )
