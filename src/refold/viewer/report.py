"""The report: a snapshot of the viewer's page in one file, with as many episodes as there is room for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from refold.check.block import BlockResult
from refold.check.check import Check, Watcher
from refold.check.findings import Finding
from refold.check.values import evenly_spaced
from refold.data.values import Frames
from refold.errors import counted, redirect_warnings
from refold.storage import Location, PathLike, as_location
from refold.storage.access import plain_url
from refold.viewer.episodes import ShownEpisode
from refold.viewer.listing import Listing, describe_finding
from refold.viewer.overview import overview_html
from refold.viewer.page import about, as_json, page_html
from refold.viewer.preview import as_url
from refold.viewer.session import thumbnail_of

_MOST_BYTES = 9_500_000
_MOST_EPISODES, _SOUND_EPISODES = 40, 3
_MOST_LISTED = 10_000
_MOST_STOPS = 60
_EPISODE_BYTES, _LEAST_EPISODE_BYTES = 1_300_000, 150_000
_SIDE, _LEAST_SIDE, _QUALITY = 320, 80, 72


class Report(Watcher):
    """Give it to a check, and then write it."""

    def __init__(self) -> None:
        self._listing: Listing | None = None

    def begin(self, check: Check) -> None:
        self._check, self._listing = check, Listing(check.dataset)

    def after_block(self, result: BlockResult) -> None:
        assert self._listing
        # So that memory does not grow with the dataset. Any episode with a finding is still listed.
        if len(self._listing.rows) < _MOST_LISTED or (result.findings and len(self._listing.rows) < 2 * _MOST_LISTED):
            self._listing.add(result, self._check.preparation.schema)

    def write(self, result: Check | Finding, source: str, file: PathLike | Location) -> None:
        """`result` is the check once it has run, or the damage that kept the dataset from opening."""
        with redirect_warnings(), np.errstate(all="ignore"):  # The findings hold them.
            if isinstance(result, Check):
                page = self._page(result)
            else:  # The page gets passed around, so it has no key from the address.
                snapshot = {
                    "findings": [describe_finding(result, None)],
                    "findingCount": 1,
                    "episodes": {},
                    "rows": [],
                    "flags": [],
                }
                page = page_html(about(None, plain_url(source)) | {"snapshot": snapshot})
        as_location(file).write(page.encode())

    def _page(self, check: Check) -> str:
        listing, dataset = self._listing or Listing(check.dataset), check.dataset
        for finding in check.findings:
            listing.mark(finding)
        snapshot: dict[str, Any] = {"episodes": {}, "rows": listing.rows, "flags": listing.flags[: 4 * _MOST_LISTED]}
        snapshot |= listing.describe_all(check.findings) | {"extent": check.extent}
        data, overview = about(dataset, dataset.reader.name) | {"snapshot": snapshot}, overview_html(check)
        while (room := _MOST_BYTES - len(page_html(data, overview).encode())) < _MOST_BYTES // 4 and snapshot["rows"]:
            snapshot["rows"] = snapshot["rows"][: len(snapshot["rows"]) // 2]
        chosen = list(dict.fromkeys(_worth_showing(check, listing)))[:_MOST_EPISODES]
        for number, position in enumerate(chosen):
            budget = min(_EPISODE_BYTES, max(_LEAST_EPISODE_BYTES, room // (len(chosen) - number)))
            episode = _embedded(check, listing, position, budget)
            if (size := len(as_json(episode))) < room:
                snapshot["episodes"][position], room = episode, room - size - 20
        without = [position for position in listing.marks if position not in snapshot["episodes"]]
        snapshot["leftOut"] = (
            f"This report holds {len(snapshot['episodes']):,} of {counted(len(dataset), check.noun)}"
            + (f", and leaves out {len(without):,} that have findings" if without else "")
            + ". Long ones have only some of their frames. `refold view` shows them all."
        )
        return page_html(data, overview)


def _worth_showing(check: Check, listing: Listing) -> Iterator[int]:
    """The episodes that the findings name, the gravest first, then the others that have any, and some sound ones."""
    named = (listing.position(finding.split, finding.episode) for finding in check.findings)
    yield from (position for position in named if position is not None)
    yield from sorted(listing.marks, key=lambda position: all(m.severity != "error" for m in listing.marks[position]))
    sound = (check.examples[number] for number in evenly_spaced(len(check.examples), _SOUND_EPISODES))
    yield from (position for span in sound if (position := listing.position(span.split, span.start)) is not None)


def _embedded(check: Check, listing: Listing, position: int, budget: int) -> dict[str, Any]:
    shown, marks = ShownEpisode(check.dataset, *listing.place(position), check.plan), list(listing.marks_of(position))
    length, cameras = len(shown.episode), range(len(shown.cameras))
    marked = [mark["frame"] for mark in marks if mark["frame"] is not None and mark["frame"] < length]

    def pictures(frame: int) -> list[str]:
        found = (shown.picture(camera, frame, side, _QUALITY) for camera in cameras)
        return [as_url(own) if isinstance(own, bytes) else own for own in found]

    stops, side = None, _SIDE
    if cameras:
        while (first := len(as_json(pictures(length // 2)))) > budget // 4 and side > _LEAST_SIDE:
            side //= 2
        stops = _with(marked, length, min(_MOST_STOPS, budget * 2 // 3 // first - len(marked)))
    episode = shown.describe()
    if (size := len(as_json(episode))) > budget // 3 and length > 1:
        episode = shown.describe(
            _with([*marked, *(() if stops is None else stops)], length, length * (budget // 3) // size)
        )
    thumbnail = thumbnail_of(check.dataset, *listing.place(position))
    frames = None if stops is None else {frame: pictures(frame) for frame in stops.tolist()}
    return episode | {"marks": marks, "pictures": frames, "thumbnail": thumbnail and as_url(thumbnail)}


def _with(frames: Sequence[int], length: int, count: int) -> Frames:
    return np.unique(np.array([*frames, *evenly_spaced(length, max(2, count))], np.int64))
