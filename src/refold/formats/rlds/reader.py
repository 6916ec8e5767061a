"""Open an RLDS folder, and turn its records into episodes."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import accumulate, islice

from refold.data.dataset import Reader
from refold.data.episode import Episode
from refold.data.errors import DataError, MetadataError, RefoldError, located, require
from refold.data.kinds import attach_cameras, attach_rows
from refold.data.schema import Schema
from refold.data.storage import Location
from refold.formats.rlds.array_record import ArrayRecordShard
from refold.formats.rlds.decode import RecordColumn
from refold.formats.rlds.example import Feature, parse_example
from refold.formats.rlds.folders import FEATURES_FILE, INFO_FILE, find_version_folder
from refold.formats.rlds.info import carried_over, shards_of
from refold.formats.rlds.layout import Leaf, leaves_of
from refold.formats.rlds.tfrecord import RESTORE, TFRecordShard
from refold.formats.rlds.tree import camel_case, normalise
from refold.media.codecs import sniff_format

_CONTAINERS: Mapping[str, type[TFRecordShard | ArrayRecordShard]] = {
    "tfrecord": TFRecordShard,
    "array_record": ArrayRecordShard,
}
_EPISODES_TO_SNIFF = 4


class RldsReader(Reader):
    format = "rlds"

    def __init__(self, location: Location) -> None:
        self.location = location
        self.folder = folder = find_version_folder(location)
        with _reading(folder / INFO_FILE):
            info = camel_case((folder / INFO_FILE).read_json())
            self.name = str(info["name"])
            self.shards = shards_of(info)
            paths = [folder / shard.files[0] for shards in self.shards.values() for shard in shards]
            container = info.get("fileFormat") or "tfrecord"
            if container not in _CONTAINERS:
                raise MetadataError(f"its shards are {container!r}. Build it as tfrecord or array_record.")
        if container == "array_record":
            require("array_record.python.array_record_module", "array-record")
        inline = "features" in info and not (folder / FEATURES_FILE).exists()
        with _reading(folder / (INFO_FILE if inline else FEATURES_FILE)):
            tree = normalise(info["features"] if inline else (folder / FEATURES_FILE).read_json())
            self.leaves = leaves_of(tree)
            self.schema = Schema(leaf.field() for leaf in self.leaves)
        self.native = {"rlds": {"info": carried_over(info), "features": tree}}
        self.files = folder.files(deep=any(path.parent != folder for path in paths))
        self._container = _CONTAINERS[container]
        self._ends = {split: list(accumulate(s.episodes for s in shards)) for split, shards in self.shards.items()}
        self._opened: dict[str, TFRecordShard | ArrayRecordShard] = {}
        found = self._sniff_image_formats()
        fields = (leaf.field(found.get(leaf.key), self._class_names(leaf)) for leaf in self.leaves)
        self.schema = attach_rows(attach_cameras(Schema(fields)))

    def episode(self, split: str, index: int) -> Episode:
        number = bisect.bisect_right(self._ends[split], index)
        count, (name,) = self.shards[split][number]
        place = {"file": self.folder / name, "split": split, "episode": index}
        with located(**place):
            if name not in self.files:
                raise DataError(f"the shard is missing. {RESTORE}")
            if name not in self._opened:
                self._opened[name] = self._container(self.folder / name, self.files[name].size, count)
            features = parse_example(self._opened[name].read(index - self._ends[split][number] + count))
            # Opaque leaves come last, and take whatever is left below their path.
            leaves = sorted(self.leaves, key=lambda leaf: leaf.storage.form == "opaque")
            columns = {leaf.key: RecordColumn(leaf, self.schema[leaf.key], _claim(features, leaf)) for leaf in leaves}
            return Episode(self.schema, columns, _length(columns), place, {"rlds": features})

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
            raise DataError(f"it has {count} frames where other fields have {length}. Mend the episode.", field=key)
    return length


@contextmanager
def _reading(file: Location) -> Iterator[None]:
    """JSON of the wrong structure shows up as Python's own errors, wherever it is first touched."""
    with located(file=file):
        try:
            yield
        except RefoldError:
            raise
        except (KeyError, TypeError, AttributeError, ValueError, IndexError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise MetadataError(f"this is not what TFDS writes ({cause}). Restore the file.") from None
