"""Open an RLDS folder, and turn its records into episodes."""

from __future__ import annotations

import bisect
import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from typing import Any
from weakref import WeakValueDictionary

from refold.data.dataset import Reader, Shard
from refold.data.episode import Episode
from refold.data.kinds import attach_cameras, attach_rows
from refold.data.schema import Schema
from refold.data.splits import Span
from refold.errors import DataError, MetadataError, located, require
from refold.formats.metadata import reading
from refold.formats.rlds.array_record import ArrayRecordShard
from refold.formats.rlds.convert import RldsConventions
from refold.formats.rlds.decode import RecordColumn
from refold.formats.rlds.example import Feature, parse_example
from refold.formats.rlds.folders import FEATURES_FILE, INFO_FILE, find_version_folder
from refold.formats.rlds.index import Scanned, ShardIndex, cached_index
from refold.formats.rlds.info import CARRIED_OVER, shards_of
from refold.formats.rlds.layout import Leaf, leaves_of
from refold.formats.rlds.seeking import Seeker
from refold.formats.rlds.tfrecord import RESTORE, TFRecordShard
from refold.formats.rlds.tree import camel_case, normalise
from refold.media.codecs import sniff_format
from refold.storage import Location, Ranges
from refold.utils.threads import ThreadPool

_CONTAINERS: Mapping[str, type[TFRecordShard | ArrayRecordShard]] = {
    "tfrecord": TFRecordShard,
    "array_record": ArrayRecordShard,
}
_EPISODES_TO_SNIFF = 4
_REMEMBERED_PATHS = 4096


class RldsReader(Reader):
    format = "rlds"
    conventions = RldsConventions()

    def __init__(self, location: Location) -> None:
        self.location = location
        self.folder = folder = find_version_folder(location)
        with reading(folder / INFO_FILE, "TFDS"):
            info = camel_case((folder / INFO_FILE).read_json())
            self.name = str(info["name"])
            self.shards = shards_of(info)
            names = [name for shards in self.shards.values() for _, (name,) in shards]
            self.files = folder.files(deep=any("/" in name for name in names))
            self._path = functools.lru_cache(_REMEMBERED_PATHS)(folder.__truediv__)
            for name in names:
                if name not in self.files:
                    self._path(name)  # Refuses a path that leads outside.
            container = info.get("fileFormat") or "tfrecord"
            if container not in _CONTAINERS:
                raise MetadataError(f"its shards are {container!r}. Build it as tfrecord or array_record.")
        if container == "array_record":
            require("array_record.python.array_record_module", "array-record")
        inline = "features" in info and not (folder / FEATURES_FILE).exists()
        with reading(folder / (INFO_FILE if inline else FEATURES_FILE), "TFDS"):
            tree = normalise(info["features"] if inline else (folder / FEATURES_FILE).read_json())
            self.leaves = leaves_of(tree)
            self.schema = Schema(leaf.field() for leaf in self.leaves)
        carried_over = {key: info[key] for key in CARRIED_OVER if key in info}
        self.native = {"rlds": {"info": carried_over, "features": tree}}
        self._container = _CONTAINERS[container]
        self._ends = {split: list(accumulate(s.episodes for s in shards)) for split, shards in self.shards.items()}
        self._opened: dict[str, TFRecordShard | ArrayRecordShard] = {}
        self._indexed: dict[str, TFRecordShard | ArrayRecordShard] = {}
        found = self._sniff_image_formats()
        fields = (leaf.field(found.get(leaf.key), self._class_names(leaf)) for leaf in self.leaves)
        schema = attach_rows(attach_cameras(Schema(fields)))
        # Here a `task` beside an instruction is rather the name of a family of tasks.
        self.schema = schema.with_fields(schema.without(["task"]).with_guessed_roles().with_role("instruction"))
        self.can_seek = container == "tfrecord"
        self._seeker = Seeker(self.leaves, self.schema)
        self._indexes: dict[str, ShardIndex] = {}
        self._open_files: WeakValueDictionary[str, Ranges] = WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return RldsReader, (self.folder,), {"name": self.name, "location": self.location, "_opened": self._indexed}

    def index_files(self, files: Collection[str]) -> None:
        counts = {name: count for shards in self.shards.values() for count, (name,) in shards if name in self.files}
        self._indexed |= {name: self._open(name, counts[name]) for name in files if name in counts}
        list(self.folder.each(lambda shard: shard.index_files(), self._indexed.values()))

    def _open(self, name: str, count: int) -> TFRecordShard | ArrayRecordShard:
        if name not in self._opened:
            self._opened.setdefault(name, self._container(self._path(name), self.files[name].size, count))
        return self._opened[name]

    def _find(self, split: str, index: int) -> tuple[Shard, int, dict[str, Any]]:
        """The shard of an episode, its position in there, and its place for messages."""
        number = bisect.bisect_right(self._ends[split], index)
        shard = self.shards[split][number]
        place = {"file": self._path(shard.files[0]), "split": split, "episode": index}
        return shard, index - self._ends[split][number] + shard.episodes, place

    def _read(self, split: str, index: int) -> tuple[Episode, Scanned]:
        (count, (name,)), position, place = self._find(split, index)
        with located(**place):
            if name not in self.files:
                raise DataError(f"the shard is missing. {RESTORE}")
            record = self._open(name, count).read(position)
            features = parse_example(record)
            # Opaque leaves come last, and take whatever is left below their path.
            leaves = sorted(self.leaves, key=lambda leaf: leaf.storage.form == "opaque")
            columns = {leaf.key: RecordColumn(leaf, self.schema[leaf.key], _claim(features, leaf)) for leaf in leaves}
            episode = Episode(self.schema, columns, _length(columns), place, {"rlds": features})
        return episode, (self._opened[name].payload_offset(position), record, columns, len(episode))

    def episode(self, split: str, index: int) -> Episode:
        return self._read(split, index)[0]

    def _index(self, shard: Shard, split: str, first: int) -> ShardIndex:
        (name,) = shard.files
        if name not in self._indexes:
            self._indexes[name] = cached_index(
                self._path(name),
                self.files[name],
                self.leaves,
                shard.episodes,
                lambda n: self._read(split, first + n)[1],
            )
        return self._indexes[name]

    def lengths(self, span: Span) -> Sequence[int]:
        ends, shards = self._ends[span.split], self.shards[span.split]
        starts = [(shard, end - shard.episodes) for shard, end in zip(shards, ends, strict=True) if shard.episodes]
        touched = [
            (shard, start) for shard, start in starts if start < span.stop and start + shard.episodes > span.start
        ]
        with ThreadPool(self.useful_threads) as pool:
            indexes = list(pool.map(lambda each: self._index(each[0], span.split, each[1]), touched))
        lengths = [length for index in indexes for length in index.lengths.tolist()]
        return lengths[span.start - touched[0][1] : span.stop - touched[0][1]] if touched else []

    def seek(self, split: str, index: int) -> Episode:
        shard, position, place = self._find(split, index)
        lengths, lists, offsets, is_seekable = self._index(shard, split, index - position)
        if not is_seekable[position]:
            return self.episode(split, index)
        file = self._open_files.get(shard.files[0])
        if file is None:
            file = place["file"].ranges()
            # These reads verify no checksum, so the file must be the one that the index verified.
            if file.info != self.files[shard.files[0]]:
                raise MetadataError("the shard has changed since the dataset was opened. Open it again.", **place)
            self._open_files[shard.files[0]] = file
        return Episode(self.schema, self._seeker.columns(file, lists[position], offsets), int(lengths[position]), place)

    def _class_names(self, leaf: Leaf) -> tuple[str, ...] | None:
        if "classLabel" not in leaf.node or leaf.labels_file not in self.files:
            return None
        text = (self.folder / leaf.labels_file).read().decode("utf-8-sig", "surrogateescape")
        return tuple(line.strip() for line in text.split("\n") if line.strip())

    def _sniff_image_formats(self) -> dict[str, str | None]:
        """Look at the first images of the fields that declare no format. Many such fields hold JPEG."""
        open_keys = [leaf.key for leaf in self.leaves if leaf.storage.form == "image" and not leaf.storage.image_format]
        found: dict[str, str | None] = {}
        positions = ((split, i) for split, ends in self._ends.items() for i in range(ends[-1] if ends else 0))
        for position in islice(positions, _EPISODES_TO_SNIFF):
            if len(found) == len(open_keys):
                break
            with suppress(DataError):  # Whoever reads this episode will be told.
                columns = self.episode(*position).columns
                for key in open_keys:
                    column = columns[key]
                    assert isinstance(column, RecordColumn)
                    if image_format := next(filter(None, map(sniff_format, column.blobs)), None):
                        found.setdefault(key, image_format)
        return found


def _claim(features: dict[str, Feature], leaf: Leaf) -> dict[str, Feature]:
    """Take a leaf's lists out of the record's."""
    base = leaf.record_key
    if leaf.storage.form == "opaque":
        suffixes = [key[len(base) :] for key in features if key == base or key.startswith(f"{base}/")]
    else:
        suffixes = [suffix for suffix in leaf.storage.suffixes if base + suffix in features]
    return {suffix: features.pop(base + suffix) for suffix in suffixes}


def _length(columns: Mapping[str, RecordColumn]) -> int:
    counts = {}
    for key, column in columns.items():
        with located(field=key):
            if (count := column.count()) is not None:
                counts[key] = count
    length = Counter(counts.values()).most_common(1)[0][0] if counts else 0
    for key, count in counts.items():
        if count != length:
            raise DataError(
                f"it has {count} frames where other fields have {length}. Fix the episode.",
                cause="mismatch",
                field=key,
            )
    return length
