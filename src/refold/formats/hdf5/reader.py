"""HDF5 files as a dataset. Every array and attribute becomes a field, and a known layout adds what they mean."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import PositiveInt

from refold.data.column import Column
from refold.data.episode import Episode
from refold.data.field import EPISODE_PREFIX, Field, mask_key
from refold.data.splits import Span
from refold.errors import DataError, MetadataError, UsageError, listing, located, warn
from refold.formats.hdf5.layouts import Layout, layout_of, likely_pattern, parsed
from refold.formats.hdf5.survey import FINAL, Contents, Source, array_of, count_frames, survey, with_meanings
from refold.formats.hdf5.tree import Tree, reading
from refold.formats.recorded.arrays import StoredArray, StoredRows, Value
from refold.formats.recorded.base import RecordingOptions, RecordingReader, first_readable, none_readable
from refold.formats.recorded.files import FILE_KEY, GROUP_KEY, HDF5_SUFFIXES, as_shards
from refold.storage import Location
from refold.transforms.options import parse_options
from refold.utils.lru import SizedCache

_OPEN_FILES = 32
_SHARED_BYTES = 1 << 16
_SPLITS = ("train", "valid", "val", "test")
_HAS = f"{EPISODE_PREFIX}has/"
_INSTRUCTION = "language_instruction"


class Hdf5Options(RecordingOptions):
    episodes: str | None = None
    swapped_jpeg: bool | None = None
    survey: PositiveInt | Literal["all"] = 32


class _Place(NamedTuple):
    file: str
    group: str | None
    """None for a file that does not open, which counts as one bad episode."""


class _File(NamedTuple):
    tree: Tree
    sidecar: Any
    masks: Mapping[str, frozenset[str]]
    shared: Mapping[str, StoredArray]
    """What lies outside the episodes' groups."""


class Hdf5Reader(RecordingReader):
    format = "hdf5"

    def __init__(self, location: Location, options: Mapping[str, Any]) -> None:
        super().__init__(location, options)
        self._options = parse_options(Hdf5Options, options)
        self._open_files: SizedCache[_File] = SizedCache(_OPEN_FILES, lambda _: 1)
        self._lengths: dict[_Place, int] = {}
        self._unread: dict[str, None] = {}
        self._whole: set[str] = set()
        self._names = [name for name in self.files if name.lower().endswith(HDF5_SUFFIXES) or not location.is_folder()]
        _, self._layout = first_readable(self._names, self._layout_of)
        self._places = self._find_episodes()
        self._describe([place for own in self._places.values() for place in own])
        linked = (name for file in self._names[:1] for name in self._linked(file))
        self.use_files([*(name for file in self._names for name in self._files_of(file)), *linked])
        self.shards = {
            split: as_shards(([n for n in self._files_of(place.file) if n in self.files] for place in own), self.files)
            for split, own in self._places.items()
        }
        if self._unread:
            self.leave_out(f"{listing(self._unread)}, which no field can hold")

    def _linked(self, name: str) -> set[str]:
        with suppress(DataError):
            return self._file(name).tree.linked
        return set()

    def _files_of(self, name: str) -> list[str]:
        sidecar = self._layout.sidecar and self._layout.sidecar(name)
        return [name, sidecar] if sidecar and not sidecar.startswith("..") else [name]

    def _read_json(self, name: str) -> Any:
        file = None if name.startswith("..") else self.folder / name
        try:
            return file.read_json() if file and file.exists() else None
        except MetadataError as error:  # It spoils only the episodes of one file.
            raise DataError(error.message, **error.place) from None

    def _layout_of(self, name: str) -> Layout:
        with reading(self.folder / name):
            tree = Tree(self.folder, name)
            layout = layout_of(tree, self._read_json, name)
            if layout is None and self._options.episodes is None and (pattern := likely_pattern(tree)):
                raise UsageError(
                    "its layout is not known. If each of its numbered groups is an episode, pass "
                    f"`--read {shlex.quote(f'episodes={pattern}')}`. "
                    "If the whole file is one, pass `--read episodes=/`."
                )
            return layout or Layout()

    @cached_property
    def _pattern(self) -> str:
        return (self._options.episodes or self._layout.episodes).strip("/")

    def _find_episodes(self) -> dict[str, list[_Place]]:
        if not self._pattern:
            return {"train": [_Place(name, "") for name in self._names]}
        places: dict[str, list[_Place]] = {}
        for name in self._names:
            try:
                with reading(self.folder / name):
                    file = self._file(name)
                    groups = file.tree.groups(self._pattern)
            except DataError:
                places.setdefault("train", []).append(_Place(name, None))
                continue
            if not groups and len(self._names) == 1:
                raise UsageError(
                    f"no group matches {self._pattern!r}. At its top it has {listing(file.tree.root) or 'nothing'}. "
                    "Correct `--read episodes=GLOB`.",
                    file=self.folder / name,
                )
            if not groups:
                self.leave_out(f"{name}, in which no group matches {self._pattern!r}")
            for split, group in zip(_splits_of(groups, file.masks, name), groups, strict=True):
                places.setdefault(split, []).append(_Place(name, group))
        if not places:
            raise UsageError(f"no group in any file matches {self._pattern!r}. Correct `--read episodes=GLOB`.")
        return dict(sorted(places.items(), key=lambda each: each[0] != "train"))

    def _file(self, name: str) -> _File:
        return self._open_files.get((os.getpid(), name), partial(self._open, name))

    def _open(self, name: str) -> _File:
        tree = Tree(self.folder, name)
        self._require_same_layout(layout_of(tree, self._read_json, name) if self._layout.name else None)
        sidecar = self._read_json(self._layout.sidecar(name)) if self._layout.sidecar else None
        masks, shared = {}, {}
        episodes = set(tree.groups(self._pattern))
        outside = tree.contents("", lambda path: path in episodes or self._options.skips(path)) if self._pattern else ()
        for path, array, is_array in outside:
            if array and is_array and path.startswith("mask/") and len(array.shape) == 1:
                demos = (demo.decode(errors="replace") if isinstance(demo, bytes) else demo for demo in array.whole())
                masks[path.removeprefix("mask/")] = frozenset(map(str, demos))
            elif array and (not is_array or array.row_bytes * max((1, *array.shape[:1])) <= _SHARED_BYTES):
                shared[path] = array
            else:
                self._unread[f"/{path}"] = None
        return _File(tree, sidecar, masks, shared)

    def _require_same_layout(self, own: Layout | None) -> None:
        first = self._layout
        if own and own.rotations != first.rotations:
            raise DataError("its rotations are in another form than the first file's. Read such files apart.")
        if own and own.fps != first.fps and not self._options.fps:
            raise DataError(f"its frame rate is {own.fps}, and the first file's {first.fps}. Read such files apart.")

    def _contents(self, place: _Place) -> Contents:
        with reading(self.folder / place.file):
            file, group = self._file(place.file), place.group
            if group is None:
                file.tree.groups(self._pattern)
                raise DataError("it has changed since the dataset was opened. Open it again.")
            arrays, values = dict[str, StoredArray](), dict[str, StoredArray]()
            for path, array, is_array in file.tree.contents(group, self._options.skips):
                if array is None:
                    self._unread[path] = None
                else:
                    (arrays if is_array else values)[path] = array
            described = self._layout.described(file.sidecar, group) if self._layout.described and file.sidecar else {}
            values = {name: Value(value) for name, value in described.items()} | values
            values |= {f"file/{path}" if path in values else path: array for path, array in file.shared.items()}
            name = group.rpartition("/")[2]
            values |= {f"mask/{mask}": Value(name in demos) for mask, demos in file.masks.items()}
            own = {"file": place.file, **({"group": group} if self._pattern else {})}
            if self._layout.instruction:
                texts = {
                    name: parsed(v.whole().item())
                    for name, v in values.items()
                    if v.dtype.kind in "SUO" and not v.shape
                }
                own |= {_INSTRUCTION: text} if (text := self._layout.instruction(texts)) else {}
            values = {f"attributes/{name}" if name in own else name: array for name, array in values.items()}
            values |= {name: Value(str(text)) for name, text in own.items()}
            return Contents(arrays, values, count_frames({p: a for p, a in arrays.items() if p not in self._whole}))

    def _describe(self, places: Sequence[_Place]) -> None:
        count = len(places) if self._options.survey == "all" else min(len(places), self._options.survey)
        sampled = np.unique(np.linspace(0, len(places) - 1, count).astype(int)).tolist()
        seen, errors = list[Contents](), list[DataError]()
        for number in dict.fromkeys([*sampled, *range(len(places))]):
            if seen and number not in sampled:
                break
            try:
                with located(file=self.folder / places[number].file):
                    _try_first_rows(contents := self._contents(places[number]))
                seen.append(contents)
            except DataError as error:
                errors.append(error)
        if not seen:
            raise none_readable(errors)
        fields, self._sources = survey(seen, self._layout)
        self._known = {(source.path, source.axes) for source in self._sources.values()}
        self._whole = {own.path for own in self._sources.values() if own.form == "whole" and own.path not in fields}
        is_swapped = self._layout.swaps_jpegs if self._options.swapped_jpeg is None else self._options.swapped_jpeg
        colour = (key for key, field in fields.items() if field.encoding == "jpeg" and field.channels == 3)
        self._swapped = list(colour) if is_swapped else []
        fields |= {key: fields[key].replace(encoding=None) for key in self._swapped}
        self.schema = with_meanings(fields, self._layout, self._options.fps or self._layout.fps)
        self._mark_optional(seen)
        for note in self._notes():
            warn(f"{self.name}: {note}")

    def _mark_optional(self, seen: Sequence[Contents]) -> None:
        """What only some episodes have is blank in the others, and a mask says so. Not what a policy learns from."""
        self._optional: dict[str, str | None] = {}
        for key, source in self._sources.items():
            field = self.schema[key]
            is_needed = not field.per_episode and (field.is_picture or field.role in ("action", "state"))
            if not is_needed and not all(array_of(contents, source) for contents in seen):
                mask = mask_key(key) if field.per_episode else _HAS + key
                self._optional[key] = mask if field.is_numeric else None
        self.schema = self.schema.with_fields(Field(mask, dtype="bool") for mask in self._optional.values() if mask)

    def _notes(self) -> Iterator[str]:
        layout = self._layout
        if partial_keys := [key for key in self._optional if not self.schema[key].per_episode]:
            yield (
                f"only some episodes have {listing(partial_keys)}. In the others they are zeros or empty, and "
                f"{_HAS}KEY is false. To leave one out, pass `--read skip={partial_keys[0]}`."
            )
        if uneven := [key.removeprefix(FINAL) for key in self._optional if key.startswith(FINAL)]:
            yield f"in only some episodes, {listing(uneven)} has a row more than the action. It is kept as {FINAL}KEY."
        if self._swapped and self._options.swapped_jpeg is None:
            yield (
                f"{layout.name}'s recorder stores JPEGs with red and blue swapped, so {listing(self._swapped)} are "
                "read as true RGB. If their colours then look wrong, pass `--read swapped_jpeg=false`."
            )
        if layout.is_upside_down and any(field.kind == "image" for field in self.schema.values()):
            yield (
                f"{layout.name} stores its pictures upside down. To set them upright, add "
                "-t 'flip: {axis: vertical}'. For OpenVLA's LIBERO checkpoints, which also saw them mirrored, "
                "add -t 'rotate: {degrees: 180}'."
            )
        if layout.sidecar and layout.instruction and not self.schema.with_role("instruction"):
            yield f"{layout.name} keeps its instructions beside `data`. To read them, open the folder that holds both."
        if layout.roles.get("action") == [] and not self.schema.with_role("action"):
            yield f"{layout.name} records no action. To take the next state for it, add -t action_from_state."

    @property
    def details(self) -> Mapping[str, Sequence[Sequence[str]]]:
        return {"Layout": [[self._layout.name]]} if self._layout.name else {}

    def episode(self, split: str, index: int) -> Episode:
        place = self._places[split][index]
        with located(file=self.folder / place.file, split=split, episode=index):
            known = len(self._unread)
            contents = self._contents(place)
            if unread := list(self._unread)[known:]:
                warn(f"{self.folder / place.file}: no field can hold {listing(unread)}, which is left out.")
            found = [
                *((p, len(array.shape)) for p, array in contents.arrays.items()),
                *((n, None) for n in contents.values),
            ]
            if extra := [path for path, axes in found if (path, axes) not in self._known]:
                raise DataError(
                    f"it has {listing(extra)}, which the episodes that were looked at lack. Pass `--read survey=all` "
                    f"to look at every one, or `--read skip={extra[0]}`.",
                    cause="mismatch",
                )
            self._lengths[place] = contents.length
        return self._episode(split, index, lambda source: array_of(contents, source))

    def seek(self, split: str, index: int) -> Episode:
        """Only the arrays that are read are opened."""
        place = self._places[split][index]
        if place not in self._lengths:
            return self.episode(split, index)

        def find(source: Source) -> StoredArray | None:
            if source.form != "frames":
                return array_of(self._contents(place), source)
            with reading(self.folder / place.file):
                array = self._file(place.file).tree.array(f"{place.group}/{source.path}")
            return array if array and len(array.shape) == source.axes else None

        return self._episode(split, index, find)

    def _episode(self, split: str, index: int, find: Any) -> Episode:
        own = self._places[split][index]
        length, place = self._lengths[own], {"file": self.folder / own.file, "split": split, "episode": index}

        def open_array(key: str) -> StoredArray:
            source, field = self._sources[key], self.schema[key]
            if (array := find(source)) is None and key in self._optional:
                shape = [*[length] * (not field.per_episode), *(side or 0 for side in field.shape)]
                return Value(np.broadcast_to(np.zeros((), field.dtype if field.is_numeric else str), shape))
            if array is None:
                remedy = f"Leave out such episodes, or pass `--read skip={source.path}`, or try `--read survey=all`."
                raise DataError(f"it is missing, and other episodes have it. {remedy}", cause="mismatch")
            if source.form == "frames" and not 0 <= (rows := array.shape[0]) - length <= (FINAL + key in self.schema):
                raise DataError(f"it has {rows} rows, where the episode needs {length}. Restore it.", cause="mismatch")
            assert isinstance(array, StoredArray)
            return array

        def rows(key: str, open_array: Any) -> Column:
            return StoredRows(open_array, self.schema[key], 0, key in self._swapped, place)

        columns = {key: rows(key, partial(open_array, key)) for key in self._sources}
        for key, mask in self._optional.items():
            if mask:
                columns[mask] = rows(mask, lambda key=key: Value(find(self._sources[key]) is not None))
        return Episode(self.schema, columns, length, place)

    def lengths(self, span: Span) -> Sequence[int]:
        return [len(self.seek(span.split, index)) for index in range(span.start, span.stop)]

    def episode_values(self, split: str, index: int, keys: Sequence[str]) -> list[Any]:
        place = self._places[split][index]
        names = {FILE_KEY: place.file, GROUP_KEY: place.group or ""}
        return [names[key] for key in keys] if names.keys() >= set(keys) else super().episode_values(split, index, keys)

    def close(self) -> None:
        self._open_files.clear()


def _try_first_rows(contents: Contents) -> None:
    """The survey reads these, and an episode where they are damaged must not keep the others from opening."""
    for array in contents.arrays.values():
        if array.shape[:1] > (0,) and (
            array.dtype.kind in "SOV" or (array.dtype == np.uint8 and len(array.shape) == 2)
        ):
            array.read(0, 1)


def _splits_of(groups: Sequence[str], masks: Mapping[str, frozenset[str]], file: str) -> list[str]:
    """robomimic's masks are any subsets. Those with a split's name are splits, unless they overlap."""
    named = {name: demos for name, demos in masks.items() if name in _SPLITS and demos}
    each = [[name for name, demos in named.items() if group.rpartition("/")[2] in demos] for group in groups]
    if "train" not in named or max(map(len, each), default=0) > 1:
        if "train" in named:
            warn(
                f"{file}: the masks {listing(named)} overlap, so all is 'train'. `filter` by {EPISODE_PREFIX}mask/NAME."
            )
        return ["train"] * len(groups)
    return [own[0] if own else "other" for own in each]
