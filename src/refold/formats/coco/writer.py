"""Write one annotation file, with the pictures in `images/` beside it."""

from __future__ import annotations

import glob
import json
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from refold.data.column import Column
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.schema import Schema
from refold.engines.tasks import Task
from refold.errors import DataError, UsageError, located
from refold.formats.base import Finished, Output, ParallelMap, Sink, Writer, Written
from refold.formats.coco.annotations import instance_records
from refold.formats.coco.columns import StoredElement
from refold.formats.coco.reader import CocoReader
from refold.media.codecs import IMAGE_FORMATS, can_hold, encode_image, sniff_format

_SUFFIXES = {"jpeg": (".jpg", ".jpeg"), "png": (".png",)}


def _coco_fields(schema: Schema) -> dict[str, Field]:
    """The field for each key that COCO has: the one of that name, or else the only one that could."""

    def find(name: str, kinds: Sequence[str], rank: int, candidates: Sequence[Field]) -> dict[str, Field]:
        fitting = [f for f in candidates if f.kind in kinds and len(f.shape) == rank]
        named = [f for f in fitting if f.key == name]
        return {name: (named or fitting)[0]} if named or (len(fitting) == 1 and "array" not in kinds) else {}

    every = list(schema.values())
    fields = find("image", ["image"], 3, every)
    if not fields or fields["image"].dtype != "uint8" or not can_hold("png", fields["image"]):
        raise UsageError("COCO needs exactly one uint8 image, or one that is called 'image'. Select or rename it.")
    fields |= find("boxes", ["boxes"], 2, [f for f in every if f.camera == fields["image"].key])
    if "boxes" not in fields:
        fields |= find("file_name", ["text", "array"], 0, every)
        return fields | find("caption", ["text"], 0, [f for f in every if f.key != "file_name"])
    rows = [f for f in every if f.rows == fields["boxes"].key and f.is_numeric]
    fields |= find("labels", ["category", "array"], 1, rows) or find("labels", ["category"], 1, rows)
    fields |= find("crowd", ["array"], 1, rows) | find("instances", ["array"], 1, rows)
    fields |= find("keypoints", ["points"], 3, [f for f in rows if f.shape[-1] == 3])
    return fields | find("masks", ["mask"], 3, [f for f in rows if f.channels_first])


class CocoWriter(Writer):
    def __init__(self, output: Output) -> None:
        super().__init__(output)
        reader = output.source.reader
        if len(reader.sources) > 1:
            raise UsageError(
                "sources cannot be merged into COCO, since their names and ids may collide. Use --to rlds."
            )
        self._source = reader if isinstance(reader, CocoReader) else None
        self.fields = _coco_fields(output.schema)
        self.manifest = reader.native.get("coco", {}).get("file", "annotations.json")
        self.patterns = [glob.escape(self.manifest), "images/*"]
        held = {field.key for field in self.fields.values()}
        self.losses = [f"the field {key!r}" for key in output.schema if key not in held]
        if reader.format not in ("coco", "images"):
            self.losses.append("which frames make an episode, and their splits: each frame becomes one image")
        if self._source and "caption" in reader.schema:
            bare = len(self._source.images) - len({caption["image_id"] for caption in self._source.annotations})
            self.notes = [f"{bare} images have no caption, so are no episodes, and are left out."] * bool(bare)
        self._stems = Counter(name.rpartition("/")[2].rpartition(".")[0] for name in reader.files)
        self._pictures: dict[str, dict[str, Any]] = {}
        self._locks = [threading.Lock() for _ in range(64)]

    @contextmanager
    def open(self, task: Task, parallel_map: ParallelMap, arrangement: Any) -> Iterator[Sink]:
        yield _Pictures(self)

    def store_picture(self, name: str, element: Any) -> dict[str, Any]:
        """Once, however many captions it has. Returns its name and size."""
        with self._locks[hash(name) % len(self._locks)]:
            if name not in self._pictures:
                field = self.fields["image"]
                data = encode_image(
                    element, field if field.encoding in IMAGE_FORMATS else field.replace(encoding="png")
                )
                stored_name = self._with_suffix(name, _SUFFIXES.get(sniff_format(data) or "", ("",)))
                (self.output.folder / "images" / stored_name).write(bytes(data))
                self._pictures[name] = {"file_name": stored_name, "height": element.shape[0], "width": element.shape[1]}
            return self._pictures[name]

    def _with_suffix(self, name: str, suffixes: tuple[str, ...]) -> str:
        if name.lower().endswith(suffixes):
            return name
        stem = name.rpartition(".")[0]
        # Keeping the old suffix tells a.png from a.jpg.
        return (stem if self._stems[stem.rpartition("/")[2]] == 1 else name) + suffixes[0]

    def finish(self, written: Sequence[Written]) -> Finished:
        images: dict[str, dict[str, Any]] = {}
        annotations: list[dict[str, Any]] = []
        for image, records in (entry for task in written for entry in task.facts):
            image = images.setdefault(image["file_name"], {"id": len(images) + 1, **image})
            annotations += [{**record, "image_id": image["id"]} for record in records]
        listed = list(images.values())
        if self._source and all("id" in record for record in annotations):
            listed, annotations = (
                _in_order(listed, self._source.images),
                _in_order(annotations, self._source.annotations),
            )
        else:
            annotations = [{**record, "id": number} for number, record in enumerate(annotations, 1)]
        rest = dict(self.output.source.reader.native.get("coco", {}).get("rest", {}))
        if "boxes" not in self.fields and "boxes" in self.output.source.schema:
            rest.pop("categories", None)
        elif "boxes" in self.fields and "categories" not in rest:
            rest["categories"] = self._categories({record["category_id"] for record in annotations})
        manifest = json.dumps({**rest, "images": listed, "annotations": annotations}, separators=(",", ":"))
        return Finished(manifest.encode(), [name for task in written for name in task.files])

    def _categories(self, used: set[int]) -> list[dict[str, Any]]:
        names = dict(enumerate(self.fields["labels"].names or ())) if "labels" in self.fields else {}
        joints = self.fields["keypoints"].names if "keypoints" in self.fields else None
        ids = sorted(used | {number for number, name in names.items() if name})
        return [{"id": i, "name": names.get(i) or str(i), **({"keypoints": joints} if joints else {})} for i in ids]


def _in_order(records: list[dict[str, Any]], source: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    positions = {record.get("id"): position for position, record in enumerate(source)}
    return sorted(records, key=lambda record: positions.get(record["id"], 0))


class _Pictures(Sink):
    def __init__(self, writer: CocoWriter) -> None:
        self._writer = writer
        self._entries: list[tuple[dict[str, Any], list[dict[str, Any]]]] = []

    def add(self, episode: Episode) -> None:
        fields = self._writer.fields
        if "caption" in fields and _depends_on(episode.columns[fields["image"].key], "caption"):
            raise UsageError("the image now depends on its caption, but COCO keeps one for all. Use --to rlds.")
        self._entries += [self._entry(episode, t) for t in range(len(episode))]

    def _entry(self, episode: Episode, t: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        fields, native = self._writer.fields, episode.native.get("coco", {})
        read = episode.read((field.key for field in fields.values()), np.array([t]))
        values = {key: read[field.key][0] for key, field in fields.items()}
        if values["image"] is None:
            raise DataError("the image is empty, and COCO needs one. Filter the episode out.", frame=t)
        originals = native.get("annotations", [])
        if "boxes" in fields:
            changed = [key for key, field in fields.items() if not _is_as_read(episode.columns[field.key], key)]
            records = instance_records(values, changed, originals)
        else:
            captions = [values["caption"]] if "caption" in fields else []
            kept = [original for original in originals if "caption" in original] or [{}]
            records = [{**kept[0], "caption": caption} for caption in captions]
        image = native.get("image") or {"file_name": "{split}_{episode:06}_{:06}".format(t, **episode.place)}
        with located(field=fields["image"].key):
            name = str(values.get("file_name") or image["file_name"]).replace("\\", "/").removeprefix("./")
            return {**image, **self._writer.store_picture(name, values["image"])}, records

    def close(self) -> Written:
        return Written(list({f"images/{image['file_name']}": None for image, _ in self._entries}), self._entries)


def _is_as_read(column: Column, key: str) -> bool:
    return isinstance(column, StoredElement) and column.key == key


def _depends_on(column: Column, key: str) -> bool:
    return _is_as_read(column, key) or any(_depends_on(source, key) for source in column.inputs)
