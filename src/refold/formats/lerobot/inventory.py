"""Set what the list of episodes claims against the files, so that each file and row is read or named as left out.

A sound dataset costs its listing, and the footers of a few data files. Others are opened only for a reason.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from refold.data.dataset import LeftOut
from refold.errors import Cause, DataError, MetadataError, listing, warn
from refold.formats.lerobot import layout, locating, metadata, videos
from refold.formats.lerobot.metadata import EpisodeEntry, Json
from refold.formats.lerobot.rows import RowFile, Rows, data_files
from refold.media.video.track import Track
from refold.storage import FileInfo, Location

_FEW_EPISODES = 64
_OF_EPISODES = re.compile(r"(data|videos|images)/.*|tmp[^/]*/.*\.mp4")


class Inventory(NamedTuple):
    files: Mapping[str, FileInfo]
    entries: list[EpisodeEntry]
    cameras: list[str]
    """Those of info.json's videos that have any frames."""
    probed: list[str]
    """The data files whose columns make the schema."""
    searched: set[str]
    """The data files whose rows are all accounted for."""
    left_out: list[LeftOut]

    def leave_out(self, what: str, episodes: int = 0, frames: int = 0, cause: Cause | None = "mismatch") -> None:
        self.left_out.append(LeftOut(what, episodes, frames))
        warn(f"left out: {what}", cause=cause)


def take_inventory(
    folder: Location,
    files: Mapping[str, FileInfo],
    info: Json,
    rows: Rows,
    open_track: Callable[[str], Track],
    unlisted: str | None,
) -> Inventory:
    """`unlisted` is the reader's option."""
    return _Search(folder, Inventory(files, [], [], [], set(), []), info, rows).run(open_track, unlisted)


class _Search:
    def __init__(self, folder: Location, found: Inventory, info: Json, rows: Rows) -> None:
        self._folder, self._found, self._info, self._rows = folder, found, info, rows
        self._named: set[str] = set()
        """Files that are accounted for, though no episode is read from them."""
        self._has_lost_files = False

    def run(self, open_track: Callable[[str], Track], unlisted: str | None) -> Inventory:
        found, info = self._found, self._info
        listed, problems = metadata.read_episodes(self._folder, found.files, metadata.is_v3(info))
        self._has_lost_files = bool(problems)
        with metadata.reading(self._folder / layout.INFO_FILE):
            locating.locate_rows(info, listed, found.files, self._rows)
            for entry in listed:
                if entry.data not in found.files:
                    _ = self._folder / entry.data  # Refuses a path that leads outside.
            more = self._choose(listed, self._search_rows(listed, bool(problems)), bool(problems), unlisted)
        entries = sorted([*listed, *more], key=lambda entry: entry.number) if more else listed
        stills = videos.find_stills(found.files)
        with metadata.reading(self._folder / (listed[0].stats_file if listed and metadata.is_v3(info) else "meta")):
            for key in (key for key, feature in info["features"].items() if feature["dtype"] == "video"):
                if videos.VideoLocator(info, found.files, key, open_track).locate(entries, stills):
                    found.cameras.append(key)
        found.entries.extend(entry for entry in entries if entry.is_listed or self._is_whole(entry))
        for problem in problems:
            warn(f"{problem}, so episodes are looked for in the data files.", cause="mismatch")
        if rescued := [entry.number for entry in found.entries if not entry.is_listed]:
            warn(
                f"recovered from the files, though not in the list of episodes: episode {listing(rescued, 5)}. "
                "A copy by `refold run` has a whole list. To read only what is listed, pass `--read unlisted=skip`.",
                cause="mismatch",
            )
        self._name_the_rest(stills)
        if not found.entries and (problems or found.left_out):
            said = " ".join([*(f"{problem}." for problem in problems), *(each.what for each in found.left_out)])
            raise MetadataError(f"no whole episode can be recovered. {said}", file=self._folder)
        if rescued:
            found.probed.append(found.entries[-1].data)
        return found

    def _open(self, name: str) -> RowFile | None:
        with suppress(DataError):  # If it has listed episodes, whoever reads them will be told.
            return self._rows.file(name)
        return None

    def _search_rows(self, listed: list[EpisodeEntry], is_list_damaged: bool) -> list[EpisodeEntry]:
        """The episodes that the data files have, and the list has not."""
        found, is_v3 = self._found, metadata.is_v3(self._info)
        claimed: dict[str, int] = {}
        for entry in listed:
            claimed[entry.data] = claimed.get(entry.data, 0) + entry.length
        used = [name for name in claimed if name in found.files]
        is_cheap = len(listed) <= _FEW_EPISODES and not self._folder.is_remote
        found.probed.extend(used if is_cheap else dict.fromkeys(used[:1] + used[-1:]))
        # In v3.0, rows may lie between those of listed episodes. That leaves a gap in the numbers, or wrong totals.
        has_gaps = bool(listed) and listed[-1].number != len(listed) - 1
        total = layout.stated_total(self._info, "frames")
        is_in_doubt = is_list_damaged or has_gaps or total > sum(claimed.values())
        pattern = locating.data_pattern(self._info)
        unused = [name for name in data_files(found.files) if name not in claimed and pattern.fullmatch(name)]
        names = [*(used if is_v3 and is_in_doubt else found.probed), *unused]
        known, more = {entry.number: entry for entry in listed}, []
        for name, file in zip(names, self._folder.each(self._open, names), strict=True):
            if file is None or file.is_recovered:
                self._has_lost_files = True
                if file is None and name not in claimed:
                    self._named.add(name)
                    found.leave_out(f"{name}, which is cut short or corrupt. No whole episode can be read from it.")
            if file is None or file.length == claimed.get(name) or (name in claimed and not is_v3):
                continue
            found.searched.add(name)
            for number, span in self._episodes_in(file, pattern):
                is_whole = number != file.cut_episode or len(span or ()) == total - sum(
                    e.length for e in known.values()
                )
                if (its := known.get(number)) is None and span and is_whole:
                    line = {"episode_index": number, "length": len(span)}
                    known[number] = EpisodeEntry(number, len(span), line, "", name, is_listed=False)
                    more.append(known[number])
                    self._named.add(name)
                elif its is None:
                    self._named.add(name)
                    what = f"episode {number} in {name}, whose rows are {'cut short' if span else 'scattered'}."
                    found.leave_out(what, 1, len(span or ()))
                elif is_v3 and its.data != name and not self._is_where_it_says(its):
                    warn(f"episode {number} is in {name}, not in {its.data} as the table says.", cause="mismatch")
                    its.data = name
                elif its.data != name and name in claimed:
                    found.leave_out(f"further rows of episode {number} in {name}.", 0, len(span or ()))
        return sorted(more, key=lambda entry: entry.number)

    def _episodes_in(self, file: RowFile, pattern: re.Pattern[str]) -> Iterator[tuple[int, range | None]]:
        if metadata.is_v3(self._info):
            with suppress(DataError):
                yield from file.episodes.items()
        elif (named := pattern.fullmatch(file.name)) and "episode_index" in pattern.groupindex and file.length:
            yield int(named["episode_index"]), range(file.length)

    def _is_where_it_says(self, entry: EpisodeEntry) -> bool:
        with suppress(DataError):
            return entry.number in self._rows.file(entry.data).episodes
        return False

    def _choose(
        self, listed: list[EpisodeEntry], more: list[EpisodeEntry], is_list_damaged: bool, unlisted: str | None
    ) -> list[EpisodeEntry]:
        """Those that a recorder failed to list. Others were taken off the list by someone, who may have meant it."""
        last = listed[-1].number if listed else -1
        counted = max(layout.stated_total(self._info, "episodes"), last + 1)
        # info.json counts an episode once it is saved, so only one can be ahead of it.
        end = counted + (not more or more[-1].number == counted)
        if unlisted:
            chosen = more if unlisted == "read" else []
        else:
            chosen = [entry for entry in more if is_list_damaged or not listed or last < entry.number < end]
        numbers = {entry.number for entry in chosen}
        if rest := [entry for entry in more if entry.number not in numbers]:
            self._found.leave_out(
                f"episode {listing((entry.number for entry in rest), 5)} in "
                f"{listing({entry.data: None for entry in rest}, 3)}, which the list of episodes omits. "
                "To read all that is there, pass `--read unlisted=read`.",
                len(rest),
                sum(entry.length for entry in rest),
            )
        return chosen

    def _is_whole(self, entry: EpisodeEntry) -> bool:
        if lacking := [key for key in self._found.cameras if key not in entry.videos and key not in entry.stills]:
            what = f"episode {entry.number} in {entry.data}, whose frames of {listing(lacking)} cannot be found."
            self._found.leave_out(what, 1, entry.length)
        return not lacking

    def _name_the_rest(self, stills: videos.Stills) -> None:
        found = self._found
        used = self._named.union(name for entry in found.entries for name in locating.files_of(entry))
        numbers = {entry.number for entry in found.entries}
        embedded = [key for key, feature in self._info["features"].items() if feature["dtype"] == "image"]
        used.update(
            name for (key, n), own in stills.items() if key in embedded and n in numbers for name in own.values()
        )
        waiting = {name: name.rpartition("/")[0] + "/" for own in stills.values() for name in own.values()}
        rest = {
            waiting.get(name, name): None
            for name in found.files
            if name not in used and _OF_EPISODES.fullmatch(name)
            # Rows may name pictures of their own, anywhere.
            if not embedded or name in waiting or name.endswith((".parquet", ".mp4"))
        }
        # lerobot loads every Parquet file under data/, listed or not.
        if data := [name for name in rest if name.endswith(".parquet")]:
            found.leave_out(f"{listing(data, 5)}, which belongs to no episode, and misleads lerobot.")
        if others := [name for name in rest if not name.endswith(".parquet")]:
            found.leave_out(f"{listing(others, 5)}, which no episode that is read uses.", cause=None)
        episodes = len(found.entries) + sum(each.episodes for each in found.left_out)
        frames = sum(entry.length for entry in found.entries) + sum(each.frames for each in found.left_out)
        episodes, frames = (
            layout.stated_total(self._info, n) - seen for n, seen in (("episodes", episodes), ("frames", frames))
        )
        if self._has_lost_files and episodes > 0:
            what = f"{episodes} more episodes that info.json counts, whose rows are in no file that can be read."
            found.leave_out(what, episodes, max(0, frames))
