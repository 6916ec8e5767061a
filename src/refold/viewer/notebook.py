"""A dataset and an episode as a notebook shows them. It takes the notebook's own colours and fonts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

from refold.check.values import evenly_spaced
from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.field import Field, describe_shape
from refold.errors import RefoldError
from refold.viewer.preview import cameras_in, data_url, element_at, preview, value_text
from refold.viewer.templates import render

_MOST_ROWS = 200
_MOST_CAMERAS = 12
_THUMBNAILS = 4


def table(caption: str, heads: Sequence[str], rows: Iterator[Sequence[str | list[str]]]) -> str:
    """A cell is a text, or the URLs of pictures."""
    shown = list(islice(rows, _MOST_ROWS))
    return render("table.html", caption=caption, heads=heads, rows=shown, has_more=next(rows, None))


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

    def example(field: Field) -> str | list[str]:
        try:
            if field in cameras:
                previews = filter(None, (preview(episode, field.key, frame, 112) for episode, frame in frames))
                return [data_url(image) for image, _ in previews]
            if not frames or field.is_picture or field.dtype == "opaque":
                return ""
            value = element_at(frames[0][0], field.key, frames[0][1])
        except RefoldError as error:
            return str(error)
        return value_text(value, field)

    rows = ((f.key, f.kind, f.dtype, describe_shape(f.window + f.shape), f.role or "", example(f)) for f in fields)
    return table(caption, ("key", "kind", "dtype", "shape", "role", head), rows)
