"""Write RLDS as TFRecord shards, one for each task."""

from __future__ import annotations

import glob
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

from refold.data.episode import Episode
from refold.data.schema import Schema
from refold.data.values import Frames
from refold.engines.tasks import Task
from refold.errors import UsageError, listing, located
from refold.formats.base import Finished, Output, ParallelMap, Sink, Writer, Written
from refold.formats.rlds.convert import to_rlds
from refold.formats.rlds.declare import build_tree
from refold.formats.rlds.decode import RecordColumn
from refold.formats.rlds.encode import Pieces, encode_frames, join
from refold.formats.rlds.example import Feature, serialize_example
from refold.formats.rlds.folders import FEATURES_FILE, INFO_FILE, VERSION
from refold.formats.rlds.info import shard_names, split_entry
from refold.formats.rlds.layout import Leaf, leaves_of
from refold.formats.rlds.side_files import choose_side_files
from refold.formats.rlds.tfrecord import write_record


class RldsWriter(Writer):
    manifest = INFO_FILE

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._conversion = conversion = to_rlds(output)
        self._schema = schema = conversion.schema()
        self.losses, self.stored, self.remembered = conversion.losses, conversion.stored(), conversion.remembered
        source = output.source.native.get("rlds", {})
        self._info = dict(source.get("info") or _new_info(output))
        if "features" in source and set(schema) != {leaf.key for leaf in leaves_of(source["features"])}:
            self._info.pop("supervisedKeys", None)
        self._tree = build_tree(schema, source.get("features"))
        self.leaves = leaves_of(self._tree)
        if renamed := set(schema) - {leaf.key for leaf in self.leaves}:
            raise UsageError(f"RLDS would not give {listing(sorted(renamed))} back under that name. Rename it.")
        if all(field.per_episode for field in schema.values()):
            raise UsageError("RLDS needs at least one field with a value per frame. Keep one.")
        self._shard_names = shard_names(self._info["name"], [task.span.split for task in output.tasks])
        self._labels = {
            leaf.labels_file: "".join(f"{name}\n" for name in names).encode(errors="surrogateescape")
            for leaf in self.leaves
            if "classLabel" in leaf.node and (names := schema[leaf.key].names)
        }
        self._side_files, notes = choose_side_files(output)
        self.notes = [*conversion.notes, *notes]
        names = (INFO_FILE, FEATURES_FILE, *self._labels, *self._side_files)
        self.patterns = [f"{glob.escape(self._info['name'])}-*.tfrecord-*", *map(glob.escape, names)]

    def recorded_schema(self) -> Schema:
        return self._conversion.recorded()

    def converted(self, episode: Episode) -> Episode:
        return episode.with_columns(self._conversion.columns(episode), self._schema)

    @contextmanager
    def open(self, task: Task, parallel_map: ParallelMap, arrangement: Any) -> Iterator[Sink]:
        name = self._shard_names[task.number]
        with (self.output.folder / name).create() as file:
            yield _Shard(self, name, file, parallel_map)

    def finish(self, written: Sequence[Written]) -> Finished:
        folder = self.output.folder
        lengths: dict[str, list[int]] = {}
        sizes = Counter[str]()
        for task, shard in zip(self.output.tasks, written, strict=True):
            lengths.setdefault(task.span.split, []).append(shard.facts["episodes"])
            sizes[task.span.split] += shard.facts["bytes"]
        # TFDS cannot read a split without episodes, and old TFDS then cannot read `all` either.
        filled = [split for split, own in lengths.items() if any(own)]
        splits = [split_entry(split, lengths[split], sizes[split]) for split in filled]
        for name, content in self._labels.items():
            (folder / name).write(content)
        for name in self._side_files:
            self.output.source.reader.sources[0].locate(name).copy_to(folder / name)
        (folder / FEATURES_FILE).write_json(self._tree)
        info = {**self._info, "fileFormat": "tfrecord", "splits": splits}
        shard_files = [self._shard_names[task.number] for task in self.output.tasks if task.span.split in filled]
        manifest = json.dumps(info, indent=2, sort_keys=True).encode() + b"\n"
        return Finished(manifest, [FEATURES_FILE, *self._labels, *self._side_files, *shard_files])


def _new_info(output: Output) -> dict[str, Any]:
    """A name that TFDS accepts. In `NAME/X.Y.Z` it is the folder's, so that `tfds.builder` finds it."""
    folder = output.folder.resolve()
    versioned = VERSION.fullmatch(folder.name)
    name = re.sub(r"[^a-z0-9]+", "_", (folder.parent.name if versioned else output.source.reader.name).lower())
    name = name.strip("_") if name[:1].isalpha() else f"dataset_{name.strip('_')}"
    return {"name": name, "version": folder.name if versioned else "1.0.0"}


class _Shard(Sink):
    def __init__(self, writer: RldsWriter, name: str, file: BinaryIO, parallel_map: ParallelMap) -> None:
        self._writer, self._name, self._file, self._parallel_map = writer, name, file, parallel_map
        self._facts = {"episodes": 0, "bytes": 0}

    def add(self, episode: Episode) -> None:
        # Keys that features.json does not declare come along untouched.
        features: dict[str, Feature] = dict(episode.native.get("rlds", {}))
        for leaf, lists in self._encode(self._writer.converted(episode)):
            features.update((leaf.record_key + suffix, feature) for suffix, feature in lists.items())
        self._facts["bytes"] += write_record(self._file, serialize_example(features))
        self._facts["episodes"] += 1

    def close(self) -> Written:
        return Written([self._name], self._facts)

    def _encode(self, episode: Episode) -> Iterator[tuple[Leaf, Mapping[str, Feature]]]:
        changed = []
        for leaf in self._writer.leaves:
            column, field = episode.columns[leaf.key], episode.schema[leaf.key]
            # A format that the user chose is checked image by image, since the schema may misstate it.
            if isinstance(column, RecordColumn) and column.storage == leaf.storage and not field.encoding_chosen:
                yield leaf, column.features
            elif leaf.in_steps:
                changed.append(leaf)
            elif (value := episode.read_once(leaf.key))[0] is not None or not leaf.is_optional:
                with located(field=leaf.key):
                    yield leaf, join([encode_frames(value, field, leaf)], leaf)
        for group in episode.groups(leaf.key for leaf in changed):
            leaves = [leaf for leaf in changed if leaf.key in group]
            chunks = self._parallel_map(partial(_encode_chunk, episode, leaves), episode.chunks(group))
            for position, leaf in enumerate(leaves):
                yield leaf, join((chunk[position] for chunk in chunks), leaf)


def _encode_chunk(episode: Episode, leaves: Sequence[Leaf], frames: Frames) -> list[Pieces]:
    values = episode.read((leaf.key for leaf in leaves), frames)
    encoded = []
    for leaf in leaves:
        with located(field=leaf.key):
            encoded.append(encode_frames(values.pop(leaf.key), episode.schema[leaf.key], leaf))
    return encoded
