"""A COCO annotation file: one episode for each caption, or for each image with its instances."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from refold.data.dataset import Reader
from refold.data.episode import Episode
from refold.data.field import Field, Size
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import DataError, MetadataError, UsageError, listing, located, warn
from refold.formats.coco.columns import StoredElement, image_field, load_picture, shards_of
from refold.formats.coco.finding import annotation_files, find_images
from refold.formats.coco.masks import read_masks
from refold.storage import Location
from refold.utils import limits

Record = Mapping[str, Any]
_HIGHEST_NAMED_CATEGORY = 100_000


class CocoReader(Reader):
    format = "coco"

    def __init__(self, location: Location, images: Location | None = None) -> None:
        self.location = location
        file, *others = annotation_files(location)
        if others:
            raise UsageError(f"{location} holds {listing(f.name for f in (file, *others))}. Point to one of them.")
        data = file.read_json(limit=limits.RECORD_BYTES)
        if not isinstance(data, dict) or not isinstance(data.get("images"), list):
            raise UsageError(f"{file} is not a COCO annotation file: it has no list of 'images'.")
        self.name = file.name.rpartition(".")[0]
        with located(file=file):
            try:
                self._index(data)
            except (KeyError, TypeError, AttributeError) as error:
                cause = f"a record lacks {error}" if isinstance(error, KeyError) else error
                raise MetadataError(f"this is not COCO's layout ({cause}). Fix the file.") from None
        names = [_file_name(image) for image, _ in self._episodes]
        self.folder, self._prefix = (images, "") if images else find_images(file, names)
        shared = list(filter(None, [file.resolve().below(self.folder.resolve())]))
        if self.folder.is_remote:  # A listing tells of a thousand images in one request.
            (self.folder / self._prefix).files(deep=True)
        wanted = dict.fromkeys([*shared, *(self._prefix + name for name in names)])
        self.files = {name: info for name in wanted if (info := (self.folder / name).info())}
        split = re.search(r"(?<![a-z])(train|val|test)", self.name.lower())
        self.shards = {split[1] if split else "train": shards_of([self._prefix + name for name in names], shared)}
        rest = {key: value for key, value in data.items() if key not in ("images", "annotations")}
        self.native = {"coco": {"file": file.name, "rest": rest}}

    def _index(self, data: Record) -> None:
        self.images: Sequence[Record] = data["images"]
        self.annotations: Sequence[Record] = data.get("annotations") or []
        by_id: dict[Any, tuple[Record, list[Record]]] = {image["id"]: (image, []) for image in self.images}
        if len(by_id) < len(self.images):
            raise MetadataError("two images have the same id, so their annotations cannot be told apart. Fix it.")
        for annotation in self.annotations:
            if annotation["image_id"] not in by_id:
                raise MetadataError(
                    f"annotation {annotation.get('id')} is of image {annotation['image_id']!r}, which is not "
                    "listed. Add the image, or remove the annotation."
                )
            if "segments_info" in annotation:
                raise MetadataError("these are panoptic annotations. refold reads captions and instances.")
            by_id[annotation["image_id"]][1].append(annotation)
        fields = [image_field(map(_file_name, self.images))]
        if self.annotations and all("caption" in annotation for annotation in self.annotations):
            self._episodes = [(by_id[caption["image_id"]][0], [caption]) for caption in self.annotations]
            fields.append(Field("caption", "text", "string"))
        else:
            self._episodes = list(by_id.values())
            fields += _instance_fields(self.annotations, data.get("categories") or [])
        self.schema = Schema(fields)

    def episode(self, split: str, index: int) -> Episode:
        image, annotations = self._episodes[index]
        file = self.folder / (self._prefix + _file_name(image))
        stated = (int(image["height"]), int(image["width"])) if image.get("height") and image.get("width") else None
        picture = partial(load_picture, file, self.schema["image"], stated)
        makers: Mapping[str, Callable[[], Any]] = {
            "image": picture,
            "caption": lambda: str(annotations[0]["caption"] or ""),
            "boxes": lambda: boxes_of(annotations).astype(np.float32),
            "labels": lambda: np.array([a["category_id"] for a in annotations], np.int64),
            "crowd": lambda: np.array([bool(a.get("iscrowd")) for a in annotations], bool),
            "instances": lambda: np.arange(len(annotations)),
            "masks": lambda: read_masks([a.get("segmentation") for a in annotations], stated or _size(picture())),
            "keypoints": lambda: _keypoints(annotations, self.schema["keypoints"].shape[1] or 0),
        }
        columns = {key: StoredElement(field, makers[key]) for key, field in self.schema.items()}
        place = {"file": file, "split": split, "episode": index}
        return Episode(self.schema, columns, 1, place, {"coco": {"image": image, "annotations": annotations}})


def _file_name(image: Record) -> str:
    return str(image["file_name"]).replace("\\", "/").removeprefix("./")


def _size(picture: Any) -> Size:
    return picture.shape[0], picture.shape[1]


def _instance_fields(annotations: Sequence[Record], categories: Sequence[Record]) -> Iterator[Field]:
    if not annotations and not categories:
        return
    names = {category["id"]: str(category.get("name", "")) for category in categories}
    can_name = names and all(isinstance(i, int) and 0 <= i <= _HIGHEST_NAMED_CATEGORY for i in names)
    by_id = tuple(names.get(i, "") for i in range(max(names) + 1)) if can_name else None
    yield Field("boxes", "boxes", shape=(None, 4), camera="image")
    yield Field("labels", "category", "int64", (None,), rows="boxes", names=by_id)
    yield Field("crowd", dtype="bool", shape=(None,), rows="boxes")
    yield Field("instances", dtype="int64", shape=(None,), rows="boxes")
    if any(annotation.get("segmentation") for annotation in annotations):
        shape = (None, None, None)
        yield Field("masks", "mask", "uint8", shape, "zlib", camera="image", rows="boxes", channels_first=True)
    skeletons = {tuple(category["keypoints"]) for category in categories if category.get("keypoints")}
    count = max((len(annotation.get("keypoints") or ()) // 3 for annotation in annotations), default=0)
    if count:
        # Each place must mean the same for every instance, or a flip could not swap left and right.
        if len(skeletons) > 1:
            warn("the categories have different key points, so a flip will not swap their left and right.")
        named = next(iter(skeletons)) if len(skeletons) == 1 else ()
        joints = named if len(named) == count else tuple(map(str, range(count)))
        yield Field("keypoints", "points", shape=(None, count, 3), camera="image", rows="boxes", names=joints)


def boxes_of(annotations: Sequence[Record]) -> Array:
    for annotation in (annotation for annotation in annotations if np.shape(annotation.get("bbox") or ()) != (4,)):
        raise DataError(f"annotation {annotation.get('id')} needs a `bbox` of [x, y, width, height]. Fix it.")
    boxes = np.array([annotation["bbox"] for annotation in annotations], np.float64).reshape(len(annotations), 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def _keypoints(annotations: Sequence[Record], count: int) -> Array:
    points = np.zeros((len(annotations), count, 3), np.float32)
    for row, annotation in zip(points, annotations, strict=True):
        given = np.reshape(annotation.get("keypoints") or (), (-1, 3))
        row[: len(given)] = given
    return points
