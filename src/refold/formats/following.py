"""Where an output's frames, keys and pixels came from, so that what refers to them can follow.

Steps know nothing of this. The frames' numbers go through them as a hidden column, and the keys and the cameras'
maps are read off their operations.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from refold.data.column import ArrayColumn, Column, Reading
from refold.data.episode import Episode
from refold.data.field import SCRATCH_PREFIX, Field
from refold.data.values import Frames
from refold.errors import listing
from refold.formats.base import FORMATS, Output
from refold.media.warp import Warp
from refold.transforms.ops import Warping, computations

_FRAMES = f"{SCRATCH_PREFIX}source frames"
_TERMS = ("licen[cs]e*", "copying*", "notice*", "citation*", "authors*")
_STATISTICS = ("*stats*.json*", "*statistics*.json*")
_NUMBERING = re.compile(r"[_/](frame|task|episode)_(index|idx)$|_frame$")
_IDENTIFIER = re.compile(r"(\b|_)(id|seed)$", re.IGNORECASE)


class SourceFrames(NamedTuple):
    """What an output episode was made from."""

    episode: Episode
    kept: Frames
    """The position in `episode` of each output frame."""

    @property
    def is_in_order(self) -> bool:
        return bool((np.diff(self.kept) >= 0).all())

    def numbers(self) -> Frames:
        """The number by which the source knows each kept frame. Its reader may have left some out already."""
        field = self.episode.schema.get("frame_index")
        if field is not None and "int" in field.dtype and not field.shape:
            stored = self.episode.read([field.key], np.arange(len(self.episode)))[field.key]
            if stored.dtype != object and (stored[1:] > stored[:-1]).all():
                return stored[self.kept].astype(np.int64)
        return self.kept


def run_with_source_frames(run: Callable[[Episode], Episode | None], source: Episode) -> Episode | None:
    """`run(source)`, as an episode that `source_frames` can be asked about."""
    episode = run(source.with_columns({**source.columns, _FRAMES: ArrayColumn(np.arange(len(source)))}))
    if episode is None:
        return None
    columns = dict(episode.columns)
    kept = columns.pop(_FRAMES).read(np.arange(len(episode)), Reading())
    return dataclasses.replace(episode, columns=columns, native={**episode.native, _FRAMES: SourceFrames(source, kept)})


def source_frames(episode: Episode) -> SourceFrames:
    found: SourceFrames = episode.native[_FRAMES]
    return found


def successor(output: Output, key: str) -> str | None:
    """The output's key for a field of the source, unless it is gone. Of several copies it is the original."""
    if key in output.schema and key in output.inputs.get(key, [key]):
        return key
    made = (new for new, inputs in output.inputs.items() if new in output.schema and [*inputs] == [key])
    return next((new for new in made if output.schema[new].is_picture == output.source.schema[key].is_picture), None)


def pixel_map(column: Column) -> tuple[Warp | None, bool]:
    """The map that a camera has been through, if any, and whether nothing else has computed its pixels."""
    whole, is_all = None, True
    for op, inputs in computations(column):
        if isinstance(op, Warping):
            warp = Warp.from_array(np.asarray(inputs[1].read(np.zeros(1, np.int64), Reading())[0], np.float64))
            warp = warp.inverse if op.is_inverse else warp
            whole = warp.then(whole) if whole else warp
        else:
            is_all = False
    return whole, is_all


def is_statistics(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _STATISTICS)


def may_describe_data(name: str) -> bool:
    """Any file might, except the terms of use."""
    return not any(fnmatchcase(PurePosixPath(name).name.lower(), pattern) for pattern in _TERMS)


def copied_unread(output: Output, names: Collection[str]) -> Iterator[str]:
    """The warning for files, entries and fields that come along although refold does not know what they refer to."""
    if names and not output.is_copy:
        yield (
            f"{listing(names)}: copied unchanged. Any episode, frame, task or key that is named there is the "
            "source's, so check that it still holds."
        )


def unfollowed(output: Output, target: str, followed: Collection[str]) -> Iterator[str]:
    """Warnings of the fields that may have gone stale, and of the files that a conversion leaves behind."""
    unknown = [field for key, field in output.schema.items() if key not in followed and key not in output.computed]
    if output.cuts_frames and (counts := [field.key for field in unknown if _may_count_frames(field)]):
        yield f"{listing(counts)}: copied unchanged. Any frame number or time there still counts the source's frames."
    yield from copied_unread(output, [f.key for f in unknown if f.dtype == "opaque" or _is_numbering(f)])
    for reader in output.source.reader.sources:
        if reader.format in FORMATS and not target.startswith(reader.format):
            left = [name for name in FORMATS[reader.format]().side_files(reader) if may_describe_data(name)]
            if left:
                yield f"{listing(left)} of {reader.name}: left out, since a conversion carries over only the fields."


def _is_numbering(field: Field) -> bool:
    """Such as `goal_frame` or `coarse_task_index`."""
    return "int" in field.dtype and field.kind == "array" and bool(_NUMBERING.search(field.key))


def _may_count_frames(field: Field) -> bool:
    is_plain = field.kind == "array" and field.is_numeric and field.dtype != "bool" and not field.role
    is_plain &= "float" not in field.dtype or (len(field.shape) < 2 and not field.parts)  # Not poses or matrices.
    return field.per_episode and (is_plain or field.encoding == "json") and not _IDENTIFIER.search(field.key)
