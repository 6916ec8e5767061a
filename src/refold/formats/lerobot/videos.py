"""Work out where each episode's frames lie: in which video and when, or in `images/`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise

from refold.errors import DataError, listing, warn
from refold.formats.lerobot import layout
from refold.formats.lerobot.locating import numbered_path, paths_of
from refold.formats.lerobot.metadata import EpisodeEntry, Json, VideoFile, VideoSpan, is_v3
from refold.media.video.track import Track
from refold.storage import FileInfo

_STILL = re.compile(r"images/(.+)/episode[-_](\d+)/frame[-_](\d+)\.(?:png|jpe?g|tiff?)")
_TEMPORARY = re.compile(r"tmp[^/]*/(.+)_(\d+)\.mp4")

Stills = dict[tuple[str, int], dict[int, str]]
"""By camera and episode, the file of each frame that waits to be encoded."""
Place = tuple[str, float | None, float | None]
"""A video, and when an episode starts and stops in it, as far as that is stated."""


def find_stills(files: Mapping[str, FileInfo]) -> Stills:
    stills: Stills = {}
    for found in filter(None, map(_STILL.fullmatch, files)):
        stills.setdefault((found[1], int(found[2])), {})[int(found[3])] = found[0]
    return stills


class VideoLocator:
    """For one camera."""

    def __init__(self, info: Json, files: Mapping[str, FileInfo], key: str, open_track: Callable[[str], Track]) -> None:
        self._info, self._files, self._key, self._open_track = info, files, key, open_track
        self._fps = info["fps"]

    def locate(self, entries: Sequence[EpisodeEntry], stills: Stills) -> bool:
        """Gives each entry its `videos` or `stills`. False if the camera has no files at all."""
        key, files = self._key, self._files
        own = [name for name in files if name.endswith(".mp4") and key in name.split("/")[:-1]]
        paths = paths_of(self._info, entries, key, files, own)
        waiting = any(camera == key for camera, _ in stills)
        if not own and not waiting and not any(path in files for path in paths):
            return False
        data = sorted({entry.data for entry in entries}) if not any(paths) else []
        if data and len(own) in (1, len(data)) and not waiting and all(entry.is_listed for entry in entries):
            partners = dict(zip(data, own * len(data), strict=False))
            paths = [partners[entry.data] for entry in entries]
        ends = f"videos/{key}/from_timestamp", f"videos/{key}/to_timestamp"
        places: dict[int, Place] = {
            entry.number: (path, entry.line.get(ends[0]), entry.line.get(ends[1]))
            for entry, path in zip(entries, paths, strict=True)
            if path
        }
        if is_v3(self._info):
            self._fix_file_numbers(entries, places)
            self._place_the_rest(entries, places)
        self._use_what_the_recorder_left(entries, places, stills)
        self._settle([entry for entry in entries if key not in entry.stills], places)
        return True

    def _track(self, name: str) -> Track | None:
        with suppress(DataError):
            return self._open_track(name)
        return None

    def _fix_file_numbers(self, entries: Sequence[EpisodeEntry], places: dict[int, Place]) -> None:
        """Episodes follow each other. Where they seem not to, counting must confirm each start to overrule a number."""
        claims = [(path, start) for path, start, _ in places.values() if start is not None]
        if len(claims) < len(entries) or all(a < b for a, b in pairwise(claims)):
            return
        counted = dict(self._count_off(entries, 0, 0, 0))
        wrong = [number for number, place in counted.items() if place[0] != places[number][0]]
        if wrong and len(counted) == len(entries) and all(self._agree(places[n], own) for n, own in counted.items()):
            warn(
                f"the table of episodes names the wrong video of {self._key!r} for episode {listing(wrong, 3)}. "
                "The right one is found by counting frames.",
                cause="mismatch",
                field=self._key,
            )
            places.update(counted)

    def _agree(self, stated: Place, counted: Place) -> bool:
        return bool(abs((stated[1] or 0) - (counted[1] or 0)) < 0.5 / self._fps)

    def _place_the_rest(self, entries: Sequence[EpisodeEntry], places: dict[int, Place]) -> None:
        """An episode that the table does not place starts where the one before it stops."""
        stated = set(places)
        for position, entry in enumerate(entries):
            if entry.number in stated or (entry.number and entry.number - 1 not in stated):
                continue
            file = frame = 0
            if entry.number:
                line = entries[position - 1].line
                chunk, number, start = (
                    line.get(f"videos/{self._key}/{name}") for name in ("chunk_index", "file_index", "from_timestamp")
                )
                if chunk is None or number is None or start is None:
                    continue
                file = int(chunk) * layout.chunk_size(self._info) + int(number)
                frame = round(start * self._fps) + entries[position - 1].length
            for number, place in self._count_off(entries, position, file, frame):
                if number in stated:
                    break
                places[number] = place

    def _count_off(
        self, entries: Sequence[EpisodeEntry], position: int, file: int, frame: int
    ) -> Iterator[tuple[int, Place]]:
        """Deal out the videos' frames to consecutive episodes, for as long as each file comes out even."""
        number = entries[position].number
        while position < len(entries):
            path = numbered_path(self._info, self._key, *divmod(file, layout.chunk_size(self._info)))
            if not (track := self._track(path)):
                return
            if abs(int(track.times[-1] - track.times[0]) * self._fps / track.ticks_per_second - len(track) + 1) > 0.5:
                return  # The camera has a rate of its own, or gaps.
            first, bounds = position, [frame]
            while position < len(entries) and entries[position].number == number:
                if bounds[-1] + entries[position].length > len(track):
                    break
                bounds.append(bounds[-1] + entries[position].length)
                position, number = position + 1, number + 1
            if spare := len(track) - bounds[-1]:
                # They may be of episodes whose rows are lost. Those would be counted, and start at key frames.
                lost = layout.stated_total(self._info, "frames") - sum(entry.length for entry in entries)
                if not 0 < spare <= lost or not track.samples.is_key[track.sample_of[bounds]].all():
                    return
            ends = (track.samples.offsets + track.samples.sizes)[track.sample_of]
            for entry, (start, stop) in zip(entries[first:position], pairwise(bounds), strict=True):
                if ends[start:stop].max(initial=0) <= self._files[path].size:
                    yield entry.number, (path, start / self._fps, stop / self._fps)
            if spare:
                return
            file, frame = file + 1, 0

    def _use_what_the_recorder_left(
        self, entries: Sequence[EpisodeEntry], places: dict[int, Place], stills: Stills
    ) -> None:
        """lerobot keeps an episode as pictures, then as a video in a temporary folder, and then adds it to a file."""
        temporary = {int(m[2]): m[0] for m in map(_TEMPORARY.fullmatch, self._files) if m and m[1] == self._key}
        for entry in entries:
            path = places[entry.number][0] if entry.number in places else ""
            may_be_unfinished = not entry.is_listed or (entry is entries[-1] and (self._key, entry.number) in stills)
            if path in self._files and (not may_be_unfinished or self._track(path)):
                continue
            frames = stills.get((self._key, entry.number), {})
            if entry.length and sorted(frames) == list(range(entry.length)):
                entry.stills[self._key] = [frames[frame] for frame in range(entry.length)]
            elif entry.number in temporary and len(self._track(temporary[entry.number]) or ()) == entry.length:
                places[entry.number] = temporary[entry.number], None, None
            elif not entry.is_listed:
                places.pop(entry.number, None)
            elif not path:
                places[entry.number] = f"the video of {self._key} for episode {entry.number}", None, None
        if waiting := [entry.number for entry in entries if self._key in entry.stills]:
            warn(
                f"{self._key!r} has no finished video for episode {listing(waiting, 3)}, so it is read from images/.",
                field=self._key,
            )

    def _settle(self, entries: Sequence[EpisodeEntry], places: Mapping[int, Place]) -> None:
        sharers: dict[str, list[EpisodeEntry]] = {}
        for entry in entries:
            if entry.number in places:
                sharers.setdefault(places[entry.number][0], []).append(entry)
        slack = 0.5 / self._fps
        by_rows: dict[int, list[str]] = {}
        for path, sharing in sharers.items():
            spans, rows, is_by_rows = [], 0, True
            for entry in sharing:
                _, start, stop = places[entry.number]
                start = rows / self._fps if start is None else float(start)
                end = start + entry.length / self._fps
                if stop is None or not stop > start:
                    stop = end if len(sharing) > 1 else None
                round(start + (stop or 0))  # Refuses what is not finite.
                spans.append((start, min(end, stop or end), stop, entry.number))
                is_by_rows &= abs(start - rows / self._fps) < slack
                rows += entry.length
            ordered = sorted(spans, key=lambda span: span[0])
            overlapping = {span[3] for a, b in pairwise(ordered) if b[0] < a[1] - slack for span in (a, b)}
            others = by_rows if len(sharers) > 1 else {}
            file = VideoFile(path, rows, ordered[0][0], ordered[-1][2] or ordered[-1][1], is_by_rows, others)
            by_rows.setdefault(rows, []).append(path)
            for entry, (start, _, stop, _) in zip(sharing, spans, strict=True):
                entry.videos[self._key] = VideoSpan(file, start, stop, entry.number in overlapping)
