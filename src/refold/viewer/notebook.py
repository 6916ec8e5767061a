"""A dataset and an episode as a notebook shows them. It takes the notebook's own colours and fonts."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from markupsafe import Markup

from refold.check.values import evenly_spaced
from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.field import Field, describe_shape
from refold.errors import RefoldError, printable
from refold.viewer.preview import cameras_in, data_url, element_at, preview

_MOST_FIELDS = 200
_MOST_CAMERAS = 12
_THUMBNAILS = 4
_CELL = Markup('<{0} style="text-align:left;vertical-align:middle;padding:3px 14px 3px 4px">{1}</{0}>')


def legible(text: str, most: int = 400) -> str:
    """Data as a page can hold it: cut short, and with control characters and stray bytes spelt out."""
    shown = printable(text[:most])
    return f"{shown[:most]}…" if max(len(text), len(shown)) > most else shown


def table(caption: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Every cell is escaped, unless it is `Markup`."""

    def line(tag: str, cells: Sequence[str]) -> Markup:
        texts = (cell if isinstance(cell, Markup) else legible(cell) for cell in cells)
        return Markup("<tr>{}</tr>").format(Markup().join(_CELL.format(tag, text) for text in texts))

    listed = list(islice(rows, _MOST_FIELDS + 1))
    if len(listed) > _MOST_FIELDS:
        listed[-1] = ["…"]
    body = Markup().join(line("td", row) for row in listed)
    whole = Markup("<div><p><b>{}</b></p><table><thead>{}</thead><tbody>{}</tbody></table></div>")
    return str(whole.format(legible(caption), line("th", heads), body))


def dataset_html(dataset: Dataset) -> str:
    splits = ", ".join(f"{name} {count:,}" for name, count in dataset.splits.items())
    caption = f"{dataset.reader.name} ({dataset.reader.format}): {len(dataset):,} episodes, in {splits}"
    frames = []
    try:
        for index in range(min(len(dataset), _THUMBNAILS)):
            if len(episode := dataset[index]):
                frames.append((episode, 0))
    except RefoldError as error:
        caption += f". {error}"
    return _fields_table(caption, "first frames", list(dataset.schema.values()), frames)


def episode_html(episode: Episode) -> str:
    place = episode.place
    name = f"Episode {place['episode']} of {place['split']}" if "episode" in place else "Episode"
    shown = [(episode, frame) for frame in evenly_spaced(len(episode), _THUMBNAILS).tolist()]
    return _fields_table(f"{name}: {len(episode):,} frames", "from its start", list(episode.schema.values()), shown)


def _fields_table(caption: str, head: str, fields: Sequence[Field], frames: Sequence[tuple[Episode, int]]) -> str:
    cameras = cameras_in(frames[0][0].schema)[:_MOST_CAMERAS] if frames else []

    def example(field: Field) -> str:
        try:
            if field in cameras:
                previews = filter(None, (preview(episode, field.key, frame, 112) for episode, frame in frames))
                tag = Markup('<img src="{}" alt="" style="display:inline;margin:1px 4px 1px 0;border-radius:3px">')
                return Markup().join(tag.format(data_url(image)) for image, _ in previews)
            if not frames or field.is_picture or field.dtype == "opaque":
                return ""
            value = element_at(frames[0][0], field.key, frames[0][1])
        except RefoldError as error:
            return str(error)
        if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
            return " ".join(np.array2string(np.asarray(value), 200, 3, True, threshold=8, edgeitems=2).split())
        return value if isinstance(value, str) else reprlib.repr(value)

    rows = ((f.key, f.kind, f.dtype, describe_shape(f.window + f.shape), f.role or "", example(f)) for f in fields)
    return table(caption, ("key", "kind", "dtype", "shape", "role", head), rows)
