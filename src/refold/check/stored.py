"""Compare what a dataset says about itself with what it holds."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from refold.check import scales
from refold.check.block import BlockResult
from refold.check.findings import Finding
from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.field import dimension_name
from refold.data.roles import is_bookkeeping
from refold.data.values import Array
from refold.errors import DataError, RefoldError, RefoldWarning
from refold.statistics import Moments
from refold.transforms.vector.statistics_files import Entry, read_statistics

_STATISTICS_FILE = re.compile(
    r"(.*/)?(meta/(stats\.json|episodes_stats\.jsonl)|(dataset_statistics.*|norm_stats)\.json)"
)
_TOLERANCE = 0.02
"""A share of the dimension's range. For a mean or a deviation, it is a share of five deviations."""


def from_warning(warning: RefoldWarning, dataset: Dataset) -> Finding:
    """A reader warns where it can follow the files in spite of the metadata. Other readers may not."""
    code = "metadata-mismatch" if warning.cause == "mismatch" else "irregular-source"
    episode = warning.place.get("episode")
    if episode is None:
        return Finding(code, str(warning), field=warning.place.get("field"))
    # A reader of one of several folders does not know what its split is called in the whole.
    splits = [span.split for span in dataset.spans if span.start <= episode < span.stop]
    return Finding(code, str(warning), splits[0] if len(splits) == 1 else None, episode, can_filter=False)


def check_videos(source: Episode, result: BlockResult) -> None:
    """A video with too few frames cannot be read. One with too many can, but its rows may belong to others."""
    for key, column in source.columns.items():
        if (video := getattr(column, "video", None)) and source.schema.fps:
            with suppress(DataError):  # Reading its frames reports that.
                track, span = video.find()[0], video.span
                held = len(track) if span.stop is None else round((span.stop - span.start) * source.schema.fps)
                if held > video.length:
                    message = f"The video has {held:,} frames for the episode's {video.length:,} rows."
                    result.report("video-out-of-step", source.schema[key], message)


def statistics_files(dataset: Dataset) -> list[str]:
    return [name for name in dataset.reader.files if _STATISTICS_FILE.fullmatch(name)]


def stale_statistics(dataset: Dataset, measured: Mapping[str, Mapping[str, Moments]]) -> Iterator[Finding]:
    """`measured` is by split and key. A file may describe one split or all of them, so it need only fit one."""
    for name in statistics_files(dataset):
        try:
            entries = read_statistics(dataset.reader.locate(name), None)
        except RefoldError as error:
            yield Finding("stale-statistics", f"{name} cannot be compared with the data: {error.message}")
            continue
        yield from scales.of_cameras(name, dataset, entries)
        for key, entry in entries.items():
            parts = [own[key] for own in measured.values() if key in own]
            if not parts or is_bookkeeping(dataset.schema[key]):
                continue
            whole = functools.reduce(Moments.merge, parts)
            yield from scales.of_numbers(name, dataset.schema[key], entry, whole)
            differences = [_difference(entry, moments) for moments in (whole, *parts)]
            if differences[0] and all(differences):
                statistic, dim, stored, found = differences[0]
                field = dataset.schema[key]
                where = f" of dimension {dimension_name(field, dim)}" if field.shape else ""
                message = (
                    f"{name} gives the {statistic}{where} as {stored:.4g}, but the data's is {found:.4g}. "
                    "Let `normalize` fit its own statistics, and do not import these."
                )
                yield Finding("stale-statistics", message, field=key)


def _difference(entry: Entry, moments: Moments) -> tuple[str, int, float, float] | None:
    found: dict[str, Array] = {"mean": moments.mean, "std": moments.std, "min": moments.min, "max": moments.max}
    # Statistics are often summed in float32, whose error shows most in a small deviation.
    rounding = 1e-3 * np.abs(moments.mean) + 1e-6
    for statistic, values in found.items():
        try:
            stored = np.array(entry.get(statistic, ()), np.float64).ravel()
        except (TypeError, ValueError):
            continue
        if stored.shape == values.shape:
            scale = 5 * moments.std if statistic in ("mean", "std") else moments.max - moments.min
            off = ~(np.abs(stored - values) <= _TOLERANCE * scale + rounding) & (moments.n > 0)
            if off.any():
                dim = int(off.argmax())
                return statistic, dim, float(stored[dim]), float(values[dim])
    return None
