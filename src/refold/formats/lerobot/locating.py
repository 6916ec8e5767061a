"""Work out which files hold each episode, and which episodes make each split."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

from refold.data.dataset import Shard
from refold.errors import MetadataError, warn
from refold.formats.lerobot import layout
from refold.formats.lerobot.metadata import EpisodeEntry, Json, VideoSpan, is_v3
from refold.formats.lerobot.rows import Rows
from refold.storage import FileInfo

_SHARD_BYTES = 96 << 20


def data_files(files: Mapping[str, FileInfo]) -> list[str]:
    return [name for name in files if name.startswith("data/") and name.endswith(".parquet")]


def _path(info: Json, entry: EpisodeEntry, key: str | None) -> str | None:
    """What the template gives. None where the table of episodes lacks the numbers for it."""
    if not is_v3(info):
        template = info.get("video_path") or layout.V2_VIDEO if key else info.get("data_path") or layout.V2_DATA
        chunk = entry.number // int(info.get("chunks_size") or layout.CHUNK)
        return layout.fill(template, episode_chunk=chunk, episode_index=entry.number, video_key=key or "")
    template = info.get("video_path") or layout.V3_VIDEO if key else info.get("data_path") or layout.V3_DATA
    prefix, numbers = f"videos/{key}" if key else "data", {}
    for unit in ("chunk", "file"):
        if (number := entry.line.get(f"{prefix}/{unit}_index")) is None:
            return None
        numbers[f"{unit}_index"] = numbers[f"episode_{unit}"] = int(number)
    return layout.fill(template, **numbers, episode_index=entry.number, video_key=key or "")


def _namesakes(names: Sequence[str]) -> dict[str, str]:
    """In v2 a file's own name tells its episode, whichever chunk it lies in."""
    by_name: dict[str, list[str]] = {}
    for name in names:
        by_name.setdefault(name.rpartition("/")[2], []).append(name)
    return {last: paths[0] for last, paths in by_name.items() if len(paths) == 1}


def _paths(
    info: Json, entries: Sequence[EpisodeEntry], key: str | None, files: Mapping[str, FileInfo], own: Sequence[str]
) -> list[str | None]:
    paths = [_path(info, entry, key) for entry in entries]
    namesakes = {} if is_v3(info) else _namesakes(own)
    found = [path if path in files or not path else namesakes.get(path.rpartition("/")[2], path) for path in paths]
    if found != paths:
        warn(f"some files of {key or 'the rows'} are not where info.json says. They are found by their names.")
    return found


def locate_rows(info: Json, entries: Sequence[EpisodeEntry], files: Mapping[str, FileInfo], rows: Rows) -> None:
    paths = _paths(info, entries, None, files, data_files(files))
    holders = {}
    if None in paths:
        warn("the table of episodes does not say which files hold them. The files are searched.")
        holders = {number: name for name in data_files(files) for number in rows.file(name).episodes}
    for entry, path in zip(entries, paths, strict=True):
        entry.data = path or holders.get(entry.number, "")
        if not entry.data:
            raise MetadataError(f"no data file holds episode {entry.number}. Copy or download the dataset again.")


def locate_videos(info: Json, entries: Sequence[EpisodeEntry], files: Mapping[str, FileInfo], key: str) -> bool:
    """False if the camera has no files at all."""
    own = [name for name in files if key in name.split("/")[:-1] and name.endswith(".mp4")]
    paths = _paths(info, entries, key, files, own)
    if not own and not any(path in files for path in paths):
        return False
    if None in paths:
        data = sorted({entry.data for entry in entries})
        if len(own) not in (1, len(data)):
            raise MetadataError(f"the table of episodes does not say which video of {key!r} holds each. Restore it.")
        partners = dict(zip(data, own * len(data), strict=False))
        paths = [partners[entry.data] for entry in entries]
    sharers: dict[str, list[EpisodeEntry]] = {}
    for entry, path in zip(entries, paths, strict=True):
        sharers.setdefault(str(path), []).append(entry)
    for path, sharing in sharers.items():
        times, before = [], 0
        for entry in sharing:
            start, stop = (entry.line.get(f"videos/{key}/{end}_timestamp") for end in ("from", "to"))
            start = before / info["fps"] if start is None else float(start)
            if stop is None or not stop > start:
                stop = start + entry.length / info["fps"] if len(sharing) > 1 else None
            times.append((start, stop))
            before += entry.length
        first = min(start for start, _ in times)
        slack = 0.5 / info["fps"]
        in_order = sorted(times, key=lambda span: span[0])
        overlapping = {span for pair in pairwise(in_order) if pair[1][0] < (pair[0][1] or 0) - slack for span in pair}
        for entry, (start, stop) in zip(sharing, times, strict=True):
            round(start + (stop or 0))  # Refuses what is not finite.
            entry.videos[key] = VideoSpan(path, start, stop, before, first, (start, stop) in overlapping)
    return True


def splits_of(info: Json, entries: Sequence[EpisodeEntry]) -> dict[str, Sequence[EpisodeEntry]]:
    """lerobot never reads `splits`, so they are often stale. They count if they hold each episode once."""
    declared = info.get("splits") or {"train": f"0:{len(entries)}"}
    try:
        ranges = {str(name): range(*map(int, text.split(":"))) for name, text in declared.items()}
    except (AttributeError, TypeError, ValueError):
        ranges = {}
    ordered = sorted((span for span in ranges.values() if span), key=lambda span: span.start)
    ends = [range(0), *ordered, range(len(entries), len(entries))]
    if ranges and all(before.stop == after.start for before, after in pairwise(ends)):
        return {name: entries[span.start : span.stop] for name, span in ranges.items() if span or not entries}
    name = next(iter(ranges)) if len(ranges) == 1 else "train"
    warn(f"info.json has the splits {declared}, which do not fit its {len(entries)} episodes. All are {name!r}.")
    return {name: entries}


def shards_of(splits: Mapping[str, Sequence[EpisodeEntry]], files: Mapping[str, FileInfo]) -> dict[str, list[Shard]]:
    """Runs of episodes of a handy size, however many files they take."""
    frames_in: dict[str, int] = {}
    for entry in (entry for entries in splits.values() for entry in entries):
        for name in files_of(entry):
            frames_in[name] = frames_in.get(name, 0) + entry.length
    shards: dict[str, list[Shard]] = {}
    for split, entries in splits.items():
        runs: list[list[EpisodeEntry]] = []
        filled = float("inf")
        for entry in entries:
            size = sum(files[n].size * entry.length / max(1, frames_in[n]) for n in files_of(entry) if n in files)
            if filled + size > _SHARD_BYTES:
                runs.append([])
                filled = 0
            runs[-1].append(entry)
            filled += size
        shards[split] = [Shard(len(run), tuple({n: 0 for entry in run for n in files_of(entry)})) for run in runs]
    return shards


def files_of(entry: EpisodeEntry) -> list[str]:
    return [entry.data, *(span.file for span in entry.videos.values())]
