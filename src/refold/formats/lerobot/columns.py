"""An episode's rows and videos as lazy columns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refold.data.column import Column, Reading, StoredColumn
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.values import Array, Frames, Lazy, box
from refold.errors import DataError, located, warn
from refold.formats.lerobot.layout import NO_PICTURE
from refold.formats.lerobot.matching import Match, match
from refold.formats.lerobot.metadata import VideoSpan
from refold.formats.lerobot.rows import RowFile, Rows
from refold.media.codecs import EncodedImage, decode_image, sniff_picture
from refold.media.timing import NONE
from refold.media.video.decoding import Decoders
from refold.media.video.pixels import DepthCodes
from refold.media.video.track import RESTORE, Track
from refold.storage import Location

_FILES_TO_COMPARE = 4


class RowColumn(StoredColumn):
    def __init__(self, field: Field, rows: Frames, source: Rows, file: RowFile) -> None:
        super().__init__(field, rows)
        self._source = source
        self._file = file

    def read(self, frames: Frames, reading: Reading) -> Array:
        parts = []
        with located(file=self._file.location, field=self.field.key):
            for number, rows in self._file.parts(self.rows[frames]):
                values = self._source.block(self._file, number, self.field.key).values(self.field)
                parts.append(values[rows])
        if len({part.dtype for part in parts}) > 1:
            return box(element for part in parts for element in part)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def arrow(self, frames: Frames) -> list[Any]:
        """The frames as they are stored, in chunks."""
        chunks = []
        with located(file=self._file.location, field=self.field.key):
            for number, rows in self._file.parts(self.rows[frames]):
                column = self._source.block(self._file, number, self.field.key).arrow(self.field.key)
                chunks += (column[rows] if isinstance(rows, slice) else column.take(rows)).chunks
        return chunks


class DeferredColumn(Column):
    """That of an episode which is opened only once it is read."""

    def __init__(self, field: Field, episode: Callable[[], Episode]) -> None:
        self._key, self._episode = field.key, episode
        self.frame_bytes, self.is_constant = field.nominal_bytes, field.per_episode

    def read(self, frames: Frames, reading: Reading) -> Array:
        return reading.get(self._episode().columns[self._key], frames)


class ImageColumn(Column):
    """Pictures that are embedded in the rows, or that the rows name."""

    def __init__(self, stored: RowColumn, folder: Location) -> None:
        self._stored = stored
        self._folder = folder
        self.frame_bytes = stored.frame_bytes

    def read(self, frames: Frames, reading: Reading) -> Array:
        cells = (cell for chunk in self._stored.arrow(frames) for cell in chunk.to_pylist())
        return box(self._image(cell, frame) for cell, frame in zip(cells, frames.tolist(), strict=True))

    def _image(self, cell: Any, frame: int) -> EncodedImage | None:
        data = image_bytes(cell, self._folder)
        return EncodedImage(data, self._stored.field, frame) if data else None


def image_bytes(cell: Any, folder: Location) -> bytes | None:
    if not isinstance(cell, dict):
        return cell if isinstance(cell, bytes) else None
    if cell.get("path") == NO_PICTURE:
        return None
    if cell.get("bytes") is None and cell.get("path"):
        if (folder / cell["path"]).info() is None:
            raise DataError(f"its image {cell['path']!r} is missing. {RESTORE}")
        return bytes((folder / cell["path"]).read())
    data: bytes | None = cell.get("bytes")
    return data


class StillsColumn(Column):
    """A camera's frames that the recorder saved as pictures, and never came to encode."""

    def __init__(self, field: Field, files: Sequence[str], folder: Location) -> None:
        self._field, self._files, self._folder = field, files, folder
        self.frame_bytes = field.nominal_bytes

    def read(self, frames: Frames, reading: Reading) -> Array:
        return box(Still(self._field, self._folder / self._files[frame]) for frame in frames.tolist())


class Still(Lazy):
    def __init__(self, field: Field, file: Location) -> None:
        self._field, self._file = field, file

    @property
    def shape(self) -> tuple[int, ...]:
        return self._field.fixed_shape

    def compute(self) -> Array:
        data, field = bytes(self._file.read()), self._field
        with located(file=self._file, field=field.key):
            if field.dtype == "uint16" and (found := sniff_picture(data)) and found[0] == "float32":
                # lerobot takes floats for metres, and the camera's other episodes are video, read as millimetres.
                metres = np.nan_to_num(decode_image(data, field.replace(dtype="float32")))
                return np.asarray(np.rint(metres * 1000).clip(0, 65535), np.uint16)
            return decode_image(data, field)


@dataclass(eq=False)
class EpisodeVideo:
    """One camera of one episode. Nothing is read until `track` or `frames` is asked for."""

    field: Field
    span: VideoSpan
    length: int
    place: Mapping[str, Any]
    open_track: Callable[[str], Track]
    read_timestamps: Callable[[], Array]
    read_stats: Callable[[], Any]
    """What the dataset says of these pixels, if anything."""
    decoders: Decoders
    codes: DepthCodes | None
    fps: float
    missing_frames: str | None
    """The reader's option."""

    # Not `cached_property`, which up to Python 3.11 holds one lock for all instances.
    _found: tuple[Track, Frames, int] | None = None

    def find(self) -> tuple[Track, Frames, int]:
        """The track, its frame for each row, and the last sample that those need."""
        if self._found is None:
            with located(**self.place):
                track = self.open_track(self.span.file.name)
                if track.size != self.field.size:
                    sizes = ("x".join(map(str, size or ())) for size in (track.size, self.field.size))
                    message = "the video is {}, and the camera's first is {}. Replace it.".format(*sizes)
                    raise DataError(message, cause="mismatch")
                self._refuse_anothers(track)
                frames = self._accept(match(track, self.span, self.length, self.fps, self.read_timestamps), len(track))
            self._found = track, frames, int(track.sample_of[frames[frames != NONE]].max(initial=0))
        return self._found

    def _refuse_anothers(self, track: Track) -> None:
        """Frames enough for another video's rows may be chance, but not if that video is alike, or fits our rows."""
        file = self.span.file
        fitting = file.others.get(len(track), ()) if len(track) != file.rows else ()
        # Among many videos that are a frame too long or too short, some would fit each other's rows.
        is_telling = abs(len(track) - file.rows) > 1 or len(fitting) == len(file.others.get(file.rows, ())) == 1
        for name in fitting[:_FILES_TO_COMPARE]:
            try:
                other = self.open_track(name)
            except DataError:
                continue
            is_copy = name != file.name and np.array_equal(other.samples.sizes, track.samples.sizes)
            if is_copy or (is_telling and len(other) == file.rows):
                raise DataError(
                    f"the video has {len(track)} frames for {file.rows} rows, and seems to be "
                    f"{'a copy of' if is_copy else 'swapped with'} {name}. Put the right file in its place.",
                    cause="out of step",
                )

    def _accept(self, found: Match, in_file: int) -> Frames:
        file, episode = self.place["file"], self.place["episode"]
        missing = np.flatnonzero(found.frames == NONE)
        if missing.size:
            can_hold, can_drop = NONE not in found.held, missing.size < self.length
            if self.missing_frames == "hold" and can_hold:
                said = f"{file} has no frame for {missing.size} of the {self.length} rows of episode {episode}"
                warn(f"{said}. The last frame is held.", cause="out of step")
                return found.held
            if self.missing_frames == "drop" and can_drop:
                return found.frames  # The reader drops those rows.
            options = ["`--read missing_frames=drop` to drop the rows that have none"] * can_drop
            options += ["`--read missing_frames=hold` to hold the last frame"] * can_hold
            raise DataError(
                f"the video has {found.available} frames for the episode's {self.length} rows, "
                f"and none for row {missing[0]}. " + (f"Pass {', or '.join(options)}." if options else RESTORE),
                cause="out of step",
            )
        if found.available != self.length:
            warn(
                f"{file} has {'more' if found.available > self.length else 'fewer'} frames than rows: "
                f"{found.available} for the {self.length} of episode {episode}. "
                "Each row takes the nearest by its time stamp, and any others are left out.",
                cause="out of step",
            )
        elif in_file > self.span.file.rows:
            warn(f"{file} has {in_file} frames for {self.span.file.rows} rows. Those of no episode are left out.")
        elif in_file < self.span.file.rows:
            warn(f"{file} has only {in_file} frames for {self.span.file.rows} rows. They are found by their times.")
        return found.frames
