"""Write rows into Parquet files, a row group for each episode, or several where embedded pictures would fill memory."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array, Frames, resolve
from refold.errors import DataError, located, warn
from refold.formats.base import ParallelMap
from refold.formats.lerobot import arrow, stats
from refold.formats.lerobot.columns import RowColumn
from refold.formats.lerobot.convert import is_only_copied, is_picture
from refold.formats.lerobot.layout import NO_PICTURE, TASK
from refold.media.codecs import EncodedImage, encode_image
from refold.media.video import is_video
from refold.storage import Location

_LARGE_BYTES = 8 << 10
_CHUNK_BYTES = 4 << 20  # A row group ends only between rounds of chunks, and is read as a whole.
_CHUNKS_AT_ONCE = 8
_GROUP_BYTES = 16 << 20


def column_fields(schema: Schema) -> list[Field]:
    return [field for key, field in schema.items() if key != TASK and not field.per_episode and not is_video(field)]


def has_statistics(field: Field) -> bool:
    return field.is_numeric and not is_picture(field) and not is_only_copied(field)


class RowWriter:
    def __init__(self, folder: Location, schema: Schema, parallel_map: ParallelMap, stack: ExitStack) -> None:
        self._folder, self._parallel_map = folder, parallel_map
        self._fields = column_fields(schema)
        self._large = [
            f for f in self._fields if is_picture(f) or (has_statistics(f) and f.nominal_bytes > _LARGE_BYTES)
        ]
        self._small = [field for field in self._fields if field not in self._large]
        self._types = {f.key: _declaration(f) for f in self._fields if not is_only_copied(f)}
        self._open = stack.enter_context(ExitStack())
        self._name: str | None = None
        self._writer: Any = None
        self._schema: Any = None
        self.files: list[str] = []

    def turn_to(self, name: str | None) -> None:
        if name != self._name:
            self._open.close()
            self._name, self._writer = name, None
            self.files += [name] if name else []

    def add(self, episode: Episode, name: str) -> tuple[dict[str, Array], dict[str, list[Array]]]:
        """Returns the statistics of each field of numbers, and a sample of the pixels of each picture."""
        self.turn_to(name)
        frames = np.arange(len(episode))
        values = episode.read((field.key for field in self._small if not is_only_copied(field)), frames)
        small = {field.key: self._small_column(episode, field, values.get(field.key)) for field in self._small}
        summaries = stats.summarise([field for field in self._small if has_statistics(field)], values)
        if not self._large:
            self._write(small)
            return summaries, {}
        samples = self._add_in_groups(episode, small)
        for field in filter(has_statistics, self._large):
            summaries.update(stats.summarise([field], {field.key: np.stack(samples.pop(field.key))}))
        return summaries, samples

    def _small_column(self, episode: Episode, field: Field, values: Array | None) -> Any:
        if values is not None:
            return self._column(values, field)
        column = episode.columns[field.key]
        assert isinstance(column, RowColumn)
        return pa.chunked_array(column.arrow(np.arange(len(episode))))

    def _column(self, values: Array, field: Field) -> Any:
        kind = self._types[field.key].type
        with located(field=field.key):
            if is_picture(field):
                return pa.array([_embedded(picture, field) for picture in values], kind)
            if (array := arrow.stacked(values, field)) is not None:
                return arrow.numbers_to_arrow(array, kind)
            if field.shape:  # Parquet cannot store a null in place of a list of fixed size.
                raise DataError("some frames have no value, and LeRobot needs one. Drop the field or the episode.")
            return arrow.list_to_arrow((arrow.plain(value, field) for value in values), kind)

    def _add_in_groups(self, episode: Episode, small: dict[str, Any]) -> dict[str, list[Array]]:
        keys = [field.key for field in self._large]
        samples: dict[str, list[Array]] = {key: [] for key in keys}
        chunks, pending, start = episode.chunks(keys, _CHUNK_BYTES), [], 0
        convert = partial(self._large_columns, episode, set(stats.sampled_frames(len(episode)).tolist()))
        for first in range(0, len(chunks), _CHUNKS_AT_ONCE):
            batch = chunks[first : first + _CHUNKS_AT_ONCE]
            for columns, sample in self._parallel_map(convert, batch):
                pending.append(columns)
                for key in keys:
                    samples[key] += sample[key]
            stop = int(batch[-1][-1]) + 1
            size = sum(column.get_total_buffer_size() for columns in pending for column in columns.values())
            if stop == len(episode) or size > _GROUP_BYTES:
                large = {key: pa.chunked_array([columns[key] for columns in pending]) for key in keys}
                self._write({**{key: column[start:stop] for key, column in small.items()}, **large})
                pending, start = [], stop
        return samples

    def _large_columns(
        self, episode: Episode, sampled: set[int], frames: Frames
    ) -> tuple[dict[str, Any], dict[str, list[Array]]]:
        values = episode.read((field.key for field in self._large), frames)
        columns = {field.key: self._column(values[field.key], field) for field in self._large}
        samples = {}
        for field in self._large:
            chosen = (
                v for t, v in zip(frames.tolist(), values[field.key], strict=True) if t in sampled and v is not None
            )
            thin = stats.sampled_pixels if is_picture(field) else np.array
            samples[field.key] = [thin(resolve(value)) for value in chosen]
        return columns, samples

    def _write(self, columns: dict[str, Any]) -> None:
        if self._schema is None:
            declared = [self._types.get(f.key) or pa.field(f.key, columns[f.key].type) for f in self._fields]
            self._schema = pa.schema(declared, {"huggingface": json.dumps({"info": {"features": _hub(self._fields)}})})
        if self._writer is None:
            repeating = [f.key for f in self._fields if f.dtype == "string"]
            repeating += [f"{f.key}.bytes" for f in self._large if f.key.startswith("episode.")]
            file = self._open.enter_context((self._folder / str(self._name)).create())
            options = {"use_dictionary": repeating or False, "write_statistics": ["episode_index", "index"]}
            self._writer = self._open.enter_context(pq.ParquetWriter(file, self._schema, **options))
        table = pa.Table.from_arrays([columns[field.key] for field in self._fields], schema=self._schema)
        self._writer.write_table(table, row_group_size=len(table))


def _declaration(field: Field) -> Any:
    return pa.field(field.key, arrow.IMAGE) if is_picture(field) else arrow.column_declaration(field)


def _hub(fields: Sequence[Field]) -> dict[str, Any]:
    declared = (field for field in fields if not is_only_copied(field))
    return {field.key: {"_type": "Image"} if is_picture(field) else arrow.hub_feature(field) for field in declared}


def _embedded(picture: Any, field: Field) -> dict[str, Any]:
    if picture is None:
        warn(f"some frames have no picture in {field.key!r}, and lerobot needs one. It will find a black one there.")
        return {**_embedded(np.zeros(field.fixed_shape, field.dtype), field), "path": NO_PICTURE}
    if field.encoding != "tiff":
        return {"bytes": bytes(encode_image(picture, field)), "path": None}
    if isinstance(picture, EncodedImage) and picture.field.encoding == "tiff":
        return {"bytes": bytes(picture.data), "path": None}
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(np.atleast_3d(resolve(picture))[..., 0]).save(file, "TIFF")
    return {"bytes": file.getvalue(), "path": None}
