"""Work out which files hold each episode, and which episodes make each split."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, pairwise

from refold.data.dataset import Shard
from refold.errors import warn
from refold.formats.lerobot import layout
from refold.formats.lerobot.metadata import EpisodeEntry, Json, is_v3
from refold.formats.lerobot.rows import Rows, data_files
from refold.storage import FileInfo

_SHARD_BYTES = 96 << 20


def _template(info: Json, key: str | None) -> str:
    usual = (layout.V3_DATA, layout.V3_VIDEO) if is_v3(info) else (layout.V2_DATA, layout.V2_VIDEO)
    return str(info.get("video_path") or usual[1] if key else info.get("data_path") or usual[0])


def data_pattern(info: Json) -> re.Pattern[str]:
    return layout.pattern_of(_template(info, None))


def numbered_path(info: Json, key: str | None, chunk: int, file: int, episode: int = 0) -> str:
    """For v3.0."""
    numbers = {"chunk_index": chunk, "episode_chunk": chunk, "file_index": file, "episode_file": file}
    return layout.fill(_template(info, key), **numbers, episode_index=episode, video_key=key or "")


def _stated_paths(info: Json, entries: Sequence[EpisodeEntry], key: str | None) -> list[str | None]:
    """What the template gives. None where the table of episodes lacks the numbers for it."""
    template = _template(info, key)
    if not is_v3(info):
        fill, size = partial(layout.fill, template, video_key=key or ""), layout.chunk_size(info)
        return [fill(episode_chunk=entry.number // size, episode_index=entry.number) for entry in entries]
    chunk, file = (f"videos/{key}/{unit}_index" if key else f"data/{unit}_index" for unit in ("chunk", "file"))
    is_own = "episode_index" in template
    numbers = [(entry.line.get(chunk), entry.line.get(file), entry.number * is_own) for entry in entries]
    # pandas turns a column of numbers with gaps into floats with NaN.
    complete = (own for own in set(numbers) if all(number is not None and number == number for number in own))
    paths = {own: numbered_path(info, key, *map(int, own)) for own in complete}  # type: ignore[arg-type]
    return list(map(paths.get, numbers))


def _namesakes(names: Sequence[str]) -> dict[str, str]:
    """In v2 a file's own name tells its episode, whichever chunk it lies in."""
    by_name: dict[str, list[str]] = {}
    for name in names:
        by_name.setdefault(name.rpartition("/")[2], []).append(name)
    return {last: paths[0] for last, paths in by_name.items() if len(paths) == 1}


def paths_of(
    info: Json, entries: Sequence[EpisodeEntry], key: str | None, files: Mapping[str, FileInfo], own: Sequence[str]
) -> list[str | None]:
    paths = _stated_paths(info, entries, key)
    namesakes = {} if is_v3(info) else _namesakes(own)
    found = [path if path in files or not path else namesakes.get(path.rpartition("/")[2], path) for path in paths]
    if found != paths:
        warn(f"some files of {key or 'the rows'} are not where info.json says. They are found by their names.")
    return found


def locate_rows(info: Json, entries: Sequence[EpisodeEntry], files: Mapping[str, FileInfo], rows: Rows) -> None:
    paths = paths_of(info, entries, None, files, data_files(files))
    holders = {}
    if None in paths:
        warn("the table of episodes does not say which files hold them. The files are searched.")
        holders = rows.holders()
    for entry, path in zip(entries, paths, strict=True):
        entry.data = path or holders.get(entry.number, f"the data file of episode {entry.number}")


def splits_of(info: Json, entries: Sequence[EpisodeEntry]) -> dict[str, Sequence[EpisodeEntry]]:
    """lerobot never reads `splits`, so they are often stale. They count if they hold each episode once."""
    declared = info.get("splits") or {"train": f"0:{len(entries)}"}
    try:
        ranges = {str(name): range(*map(int, text.split(":"))) for name, text in declared.items()}
    except (AttributeError, TypeError, ValueError):
        ranges = {}
    ordered = sorted((span for span in ranges.values() if span), key=lambda span: span.start)
    end = ordered[-1].stop if ordered else 0
    are_consecutive = all(before.stop == after.start for before, after in pairwise([range(0), *ordered]))
    if ranges and are_consecutive and end <= len(entries) and not any(entry.is_listed for entry in entries[end:]):
        splits = {name: list(entries[span.start : span.stop]) for name, span in ranges.items()}
        splits["train" if "train" in splits else next(iter(splits))] += entries[end:]  # Recovered, so in no split yet.
        return {name: own for name, own in splits.items() if own or not entries}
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
    return [entry.data, *(span.file.name for span in entry.videos.values()), *chain(*entry.stills.values())]
