"""One recording as the columns of an episode."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, PositiveFloat

from refold.clock import Align
from refold.data.column import ArrayColumn, Column, Reading
from refold.data.field import EPISODE_PREFIX, Field, order_of, shape_fits
from refold.data.roles import INSTRUCTION_NAMES
from refold.data.values import Array, Frames, box
from refold.errors import DataError, listing, located, suggest, warn
from refold.formats.bags.container import Channel
from refold.formats.bags.finding import Bag
from refold.formats.bags.frames import FrameTree, holds_transforms, relative_pose
from refold.formats.bags.messages import POSE_NAMES, decode
from refold.formats.bags.pictures import picture_of
from refold.formats.bags.recording import Recording, Stored, plain_topic
from refold.formats.bags.streams import PARTS, Collector, Later, Stream, collector_for
from refold.formats.bags.timeline import Timeline
from refold.formats.bags.video import TopicVideo
from refold.formats.recorded.base import RecordingOptions, Texts
from refold.formats.recorded.files import FILE_KEY
from refold.media.video.column import VideoColumn
from refold.media.video.decoding import Decoders
from refold.storage import Location

TIMING_KEY = "episode/timing"
_MESSAGE_BYTES = 256


def _pairs_of_frames(pairs: tuple[str, ...]) -> tuple[str, ...]:
    if not all(pair.count(":") == 1 for pair in pairs):
        raise ValueError("write each as BASE:FRAME, such as base_link:tool0")
    return pairs


class BagOptions(RecordingOptions):
    topics: Texts = ()
    transforms: Annotated[Texts, AfterValidator(_pairs_of_frames)] = ()
    clock: Literal["header", "log"] = "header"
    align: Align = "hold"
    max_gap: PositiveFloat = 10


class AlignedBag:
    """Numbers and texts are held, one for each frame. Of pictures, only where they lie."""

    def __init__(self, folder: Location, bag: Bag, options: BagOptions) -> None:
        self._options, first = options, folder / bag.parts[0]
        self.file = first if len(bag.parts) == 1 else first.parent
        with located(file=self.file):
            recording = Recording(folder, bag)
            collectors, tree = self._collect(recording)
            self.types = recording.types
            self._require_topics(collectors)
            streams = [s for collector in collectors.values() for s in collector.streams() if not options.skips(s.key)]
            chains = {pair: tree.chain(*(name.strip("/") for name in pair.split(":"))) for pair in options.transforms}
            edges = dict.fromkeys(edge for chain in chains.values() for side in chain for edge in side)
            if not streams and not edges:
                raise DataError("the chosen topics hold no value. Choose others.")
            self._timeline = Timeline([*streams, *edges], options.fps or 1, options.clock, options.max_gap, self.file)
            self.length, self.report = len(self._timeline.ticks), self._timeline.report
            self.fields: dict[str, Field] = {}
            self._values: dict[str, Any] = {}
            for key in dict.fromkeys(stream.key for stream in streams):
                with located(field=key):
                    self._add([stream for stream in streams if stream.key == key])
            for pair, chain in chains.items():
                key = "tf/" + "/".join(name.strip("/") for name in pair.split(":"))
                self.fields[key] = Field(key, dtype="float64", shape=(7,), names=POSE_NAMES, parts=PARTS[POSE_NAMES])
                to_base, to_frame = ([self._aligned(edge) for edge in side] for side in chain)
                self._values[key] = relative_pose(to_base, to_frame, self.length)
            self._add_episode_values(bag, recording, collectors)
        del self._timeline

    def _collect(self, recording: Recording) -> tuple[dict[str, Collector], FrameTree]:
        chosen, tree = {plain_topic(topic): None for topic in self._options.topics}, FrameTree()
        collectors: dict[str, Collector] = {}

        def is_wanted(channel: Channel) -> bool:
            return plain_topic(channel.topic) in chosen or (
                bool(self._options.transforms) and holds_transforms(channel.type)
            )

        for log, data, stored in recording.messages(is_wanted):
            topic, key = stored.channel.topic, plain_topic(stored.channel.topic)
            with located(file=stored.container.origin, field=key):
                message = decode(stored.channel, data)
                if holds_transforms(stored.channel.type):
                    tree.add(topic, log, message)
                    continue
                if key not in collectors:
                    collectors[key] = collector_for(topic, stored.channel.type, message)
                collectors[key].add(log, message, stored)
        return {key: collectors[key] for key in chosen if key in collectors}, tree

    def _require_topics(self, collectors: Mapping[str, Collector]) -> None:
        types = {plain_topic(topic): name for topic, name in self.types.items()}
        for topic in (topic for topic in self._options.topics if plain_topic(topic) not in collectors):
            if plain_topic(topic) not in types:
                raise DataError(f"it has no topic {topic}. {suggest(topic, self.types)}")
            if not holds_transforms(types[plain_topic(topic)]):
                raise DataError(f"its topic {topic} has no messages. Leave that out.")
            if not self._options.transforms:
                raise DataError(
                    f"{topic} holds a tree of frames. Name two of them with `--read transforms=BASE:FRAME`."
                )

    def _add(self, streams: Sequence[Stream]) -> None:
        stream = streams[0]
        if stream.picture:
            picked = self._timeline.pick(stream, self._options.align)
            self.fields[stream.key] = stream.picture
            self._values[stream.key] = (stream.track, picked) if stream.track else box(stream.values)[picked]
            return
        if len(streams) > 1 and not all(own.is_subset for own in streams):
            raise DataError("only some of its messages name their joints, so they cannot be matched. Leave it out.")
        values = (
            np.concatenate([self._aligned(own) for own in streams], axis=1)
            if stream.is_subset
            else self._aligned(stream)
        )
        self._values[stream.key] = values
        if isinstance(stream.values[0], str):
            self.fields[stream.key] = Field(stream.key, "text", "string", role=stream.role)
            return
        shapes = {value.shape for value in stream.values} if values.dtype.hasobject else {values.shape[1:]}
        shape = [sides[0] if len(set(sides)) == 1 else None for sides in zip(*shapes, strict=True)]
        dtype = np.result_type(*{value.dtype for value in stream.values}).name
        names = tuple(name for own in streams for name in own.names or ()) or None
        parts = PARTS.get(names or (), ())
        self.fields[stream.key] = Field(
            stream.key, dtype=dtype, shape=shape, names=names, parts=parts, role=stream.role
        )

    def _aligned(self, stream: Stream) -> Array:
        """Boxed unless all its values are arrays of one shape."""
        values, align = stream.values, self._options.align
        if len({-1 if isinstance(value, str) else len(value.shape) for value in values}) > 1:
            raise DataError(
                f"its messages hold values of different sorts. Leave it out with `--read skip={stream.key}`."
            )
        if not all(isinstance(value, np.ndarray) and value.shape == values[0].shape for value in values):
            return box(values)[self._timeline.pick(stream, align)]
        stacked = np.array(values, np.result_type(*{value.dtype for value in values}).name)
        if align == "linear" and stacked.dtype.kind == "f":
            return self._timeline.place(stream).interpolate(stacked, PARTS.get(stream.names or (), ()))
        return stacked[self._timeline.pick(stream, align)]

    def _add_episode_values(self, bag: Bag, recording: Recording, collectors: Mapping[str, Collector]) -> None:
        metadata = recording.metadata
        tasks = (text for own in metadata.values() for name, text in own.items() if name.lower() in INSTRUCTION_NAMES)
        texts = {
            FILE_KEY: bag.name,
            TIMING_KEY: json.dumps(self.report),
            f"{EPISODE_PREFIX}metadata": json.dumps(metadata, ensure_ascii=False) if metadata else "",
            f"{EPISODE_PREFIX}task": next(tasks, ""),
            **{f"{EPISODE_PREFIX}{key}/frame_id": ", ".join(filter(None, c.frames)) for key, c in collectors.items()},
        }
        for key in (key for key, text in texts.items() if text and not self._options.skips(key)):
            self.fields[key], self._values[key] = Field(key, "text", "string"), box([texts[key]])
        key = f"{EPISODE_PREFIX}start_time_ns"
        self.fields[key], self._values[key] = Field(key, dtype="int64"), np.array([self._timeline.start])

    @property
    def held_bytes(self) -> int:
        arrays = (own[1] if isinstance(own, tuple) else own for own in self._values.values())
        return sum(own.size * _MESSAGE_BYTES if own.dtype.hasobject or own.ndim == 1 else own.nbytes for own in arrays)

    def columns(
        self, fields: Mapping[str, Field], place: Mapping[str, Any], decoders: Decoders
    ) -> Iterator[tuple[str, Column]]:
        """As the dataset's first recording has them."""
        if extra := [key for key in self.fields if key not in fields]:
            raise DataError(
                f"it has {listing(extra)}, which the first recording lacks. Pass `--read skip={extra[0]}`.",
                cause="mismatch",
            )
        for key, field in fields.items():
            with located(field=key):
                yield key, self._column(field, place, decoders)

    def _column(self, field: Field, place: Mapping[str, Any], decoders: Decoders) -> Column:
        own, values = self.fields.get(field.key), self._values.get(field.key)
        if field.per_episode:
            if values is None and field.role == "instruction":
                warn(f"{self.file} has no task, as the first recording has, so its instruction is empty.")
            return ArrayColumn(box([""]) if values is None else values, is_constant=True)
        if own is None or values is None:
            raise DataError(
                f"the first recording has it, and this has not. Pass `--read skip={field.key}`.", cause="mismatch"
            )
        order = order_of(own.names, field.names)
        is_alike = shape_fits(own.shape, field.shape) and own.encoding == field.encoding
        if (
            not is_alike
            or not (order or own.names == field.names)
            or not (own.dtype == field.dtype or _widens(own, field))
        ):
            here, first = (
                listing(f.names, 64) if f.names else f"{f.describe()} {f.encoding or ''}".strip() for f in (own, field)
            )
            raise DataError(
                f"it is {here}, and in the first recording {first}. Read such recordings apart.", cause="mismatch"
            )
        if isinstance(values, tuple):
            return VideoColumn(TopicVideo(field, values[0], values[1], {**place, "field": field.key}, decoders))
        if not field.is_numeric:
            return ArrayColumn(values)
        if values.dtype.hasobject or field.is_ragged:
            return _Messages(values if values.dtype.hasobject else box(values), field)
        return ArrayColumn((values[:, order] if order else values).astype(field.dtype, copy=False))


def _widens(own: Field, field: Field) -> bool:
    return own.is_numeric and field.is_numeric and not field.is_picture and np.can_cast(own.dtype, field.dtype)


class _Messages(Column):
    def __init__(self, cells: Array, field: Field) -> None:
        self._cells, self._field, self.frame_bytes = cells, field, field.nominal_bytes

    def read(self, frames: Frames, reading: Reading) -> Array:
        made: dict[int, Any] = {}  # A slow camera's picture serves several frames.
        for frame, cell in zip(frames.tolist(), self._cells[frames], strict=True):
            if id(cell) not in made:
                with located(field=self._field.key, frame=frame):
                    made[id(cell)] = self._element(cell, frame)
        return box(made[id(cell)] for cell in self._cells[frames])

    def _element(self, cell: Any, frame: int) -> Any:
        if isinstance(cell, Stored):
            return picture_of(cell.decode(), self._field, frame)
        return np.array(cell.load() if isinstance(cell, Later) else cell, self._field.dtype)
