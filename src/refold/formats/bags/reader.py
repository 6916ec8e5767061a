"""A folder of recordings as a dataset. The first that can be read sets the fields."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any, TypeVar

from refold.data.episode import Episode
from refold.data.field import Field, last_name
from refold.data.schema import Schema
from refold.errors import ChoiceNeeded, counted, listing, located, printable, warn
from refold.formats.bags.episode import AlignedBag, BagOptions
from refold.formats.bags.finding import bags_among
from refold.formats.bags.frames import holds_transforms
from refold.formats.bags.recording import Recording, Topic, plain_topic
from refold.formats.bags.streams import is_camera_info, worth_choosing
from refold.formats.recorded.base import RecordingReader, first_readable
from refold.formats.recorded.files import FILE_KEY, as_shards
from refold.media.video.decoding import Decoders
from refold.storage import Location
from refold.transforms.options import parse_options
from refold.utils.lru import SizedCache

T = TypeVar("T")
_HELD_BYTES = 128 << 20
_TRIED_FIRST = 16
_USUAL_RATE = 30
_INFO = re.compile(r"(.*?)[/_]?(camera_)?(info|calibration)")


class BagReader(RecordingReader):
    format = "bag"

    def __init__(self, location: Location, options: Mapping[str, Any]) -> None:
        super().__init__(location, options)
        self._options = parse_options(BagOptions, options)
        self._bags = bags_among(self.folder, self.files)
        self.use_files(name for bag in self._bags for name in (*bag.parts, *bag.others))
        each = ([*bag.parts, *filter(self.files.__contains__, bag.others)] for bag in self._bags)
        self.shards = {"train": as_shards(each, self.files)}
        self._aligned: SizedCache[AlignedBag] = SizedCache(_HELD_BYTES, lambda bag: bag.held_bytes)
        self._decoders = Decoders()
        if not self._options.fps or not (self._options.topics or self._options.transforms):
            raise self._choice(*self._first(lambda index: Recording(self.folder, self._bags[index]).topics()))
        index, first = self._first(self._bag)
        self._timing = self._bags[index].name, first.report
        self.schema = Schema(_with_cameras(first.fields, first.types), self._options.fps)
        if not self.schema.with_role("instruction"):
            texts = Schema(field for field in self.schema.values() if field.per_episode and not field.is_numeric)
            self.schema = self.schema.with_fields(texts.with_guessed_roles().values())
        chosen, has_tree = set(map(plain_topic, self._options.topics)), bool(self._options.transforms)
        others = [
            t
            for t, name in first.types.items()
            if plain_topic(t) not in chosen and not (has_tree and holds_transforms(name))
        ]
        if others:
            self.leave_out(f"the topics that were not chosen, {listing(sorted(others), 100)}")

    def _first(self, read: Callable[[int], T]) -> tuple[int, T]:
        return first_readable(range(min(len(self._bags), _TRIED_FIRST)), read)

    def _choice(self, index: int, topics: Mapping[str, Topic]) -> ChoiceNeeded:
        filled = {topic: own for topic, own in topics.items() if own.messages and not holds_transforms(own.type)}
        steady = {topic: own for topic, own in filled.items() if own.rate or is_camera_info(own.type)} or filled
        usual = [
            topic
            for topic, is_usual in zip(steady, worth_choosing([t.type for t in steady.values()]), strict=True)
            if is_usual
        ]
        chosen = list(self._options.topics) or usual or list(steady)
        rates = [rate for topic in chosen if topic in topics and (rate := topics[topic].rate)]
        of_cameras = [
            topics[t].rate or 0
            for t in chosen
            if t in topics and last_name(topics[t].type).endswith(("Image", "Video"))
        ]
        fps = self._options.fps or max(1, round(min(filter(None, of_cameras), default=min([*rates, _USUAL_RATE]))))
        words = [
            "refold",
            "inspect",
            str(self.location),
            "--read",
            f"topics={','.join(chosen)}",
            "--read",
            f"fps={fps:g}",
        ]
        rows = [("TOPIC", "TYPE", "MESSAGES", "RATE")]
        rows += [
            (printable(t), printable(own.type), f"{own.messages:,}", f"{own.rate:.1f} Hz" if own.rate else "")
            for t, own in topics.items()
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        choice = ChoiceNeeded(
            "\n".join(
                [
                    f"{self.name} holds {counted(len(self._bags), 'recording')}, and needs its topics and a frame rate "
                    f"chosen. {self._bags[index].name} has:",
                    *lines,
                    "Start from this command. `refold run`, `check`, `view` and `link` take the same options.",
                    f"  {shlex.join(words)}",
                ]
            )
        )
        listed = {topic: own._asdict() for topic, own in topics.items()}
        choice.facts = {
            "name": self.name,
            "format": self.format,
            "episodes": len(self._bags),
            "topics": listed,
            "command": shlex.join(words),
        }
        return choice

    def _bag(self, index: int) -> AlignedBag:
        return self._aligned.get(
            (os.getpid(), index), partial(AlignedBag, self.folder, self._bags[index], self._options)
        )

    @property
    def details(self) -> Mapping[str, Sequence[Sequence[str]]]:
        name, report = self._timing
        columns = {
            "rate": "{:.1f} Hz",
            "median_age_ms": "{:.1f} ms",
            "most_age_ms": "{:.1f} ms",
            "longest_gap_ms": "{:.1f} ms",
        }
        rows = [(topic, *(form.format(own[key]) for key, form in columns.items())) for topic, own in report.items()]
        return {f"Streams of {name}": [("TOPIC", "RATE", "USUAL STALENESS", "AT MOST", "LONGEST GAP"), *rows]}

    def episode(self, split: str, index: int) -> Episode:
        with located(split=split, episode=index):
            bag = self._bag(index)
        place = {"file": bag.file, "split": split, "episode": index}
        with located(**place):
            return Episode(self.schema, dict(bag.columns(self.schema, place, self._decoders)), bag.length, place)

    def episode_values(self, split: str, index: int, keys: Sequence[str]) -> list[Any]:
        return [self._bags[index].name] if list(keys) == [FILE_KEY] else super().episode_values(split, index, keys)

    def close(self) -> None:
        self._decoders.close()


def _with_cameras(fields: Mapping[str, Field], types: Mapping[str, str]) -> Iterator[Field]:
    """Tie camera info to the picture beside it, and depth to a colour camera whose grid it has."""
    infos = [plain_topic(topic) for topic, name in types.items() if is_camera_info(name)]
    pictures = [field for field in fields.values() if field.is_picture]

    def nearest(key: str, candidates: Sequence[Field]) -> list[Field]:
        shared = [len(set(PurePosixPath(key).parents) & set(PurePosixPath(field.key).parents)) for field in candidates]
        return [field for field, count in zip(candidates, shared, strict=True) if count == max(shared)]

    for key, field in fields.items():
        topic, _, name = key.rpartition("/")
        if topic in infos and name.lower() in ("k", "p"):
            if camera := _camera_of(topic, [own.key for own in pictures]):
                field = field.replace(kind="intrinsics", camera=camera)
            else:
                warn(
                    f"no one chosen picture lies beside /{topic}, so its matrices stay as they are when one is resized."
                )
        elif field.kind == "depth" and ("align" in key or "registered" in key):
            colours = nearest(key, [own for own in pictures if own.kind == "image" and own.size == field.size])
            field = field.replace(camera=colours[0].key if len(colours) == 1 else None)
        yield field


def _camera_of(info: str, pictures: Sequence[str]) -> str | None:
    """`cam/camera_info` is of `cam/image_raw`, and `left_info` of `left`."""
    stem = named[1] if (named := _INFO.fullmatch(info)) else info.rpartition("/")[0]
    below = [key for key in pictures if not stem or re.match(rf"{re.escape(stem)}(/|_image|$)", key)]
    depths = [re.sub(r"/compressed\w*$", "", key).count("/") for key in below]
    nearest = [key for key, depth in zip(below, depths, strict=True) if depth == min(depths)]
    return nearest[0] if len(nearest) == 1 else None
