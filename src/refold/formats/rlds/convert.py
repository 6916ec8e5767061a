"""The fields of an output as RLDS holds them, under the names that Open X uses."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np

from refold.data.column import ArrayColumn, Column, Derived, each_array
from refold.data.conventions import Conventions, MakeColumn
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array, box
from refold.errors import UsageError
from refold.formats.base import Output
from refold.formats.conversion import Conversion, Origin
from refold.formats.naming import Naming
from refold.media.codecs import IMAGE_FORMATS, can_hold
from refold.media.video import VIDEO_CODECS, is_video

_NAMING = Naming("observation/{}", "observation/state", "observation/{}", "action", "action/{}")
_INSTRUCTION = "language_instruction"


class RldsConventions(Conventions):
    def path(self, field: Field) -> str:
        return field.key

    def encoded_instruction(self, schema: Schema) -> MakeColumn | None:
        """Language Table stores it as UTF-8 codes, padded with zeros."""
        codes = schema.get("observation/instruction")
        if codes is None or "int" not in codes.dtype or len(codes.shape) != 1:
            return None
        return lambda episode: Derived(episode.columns[codes.key], _decoded)

    def undeclared(self, episode: Episode) -> Iterable[str]:
        return (f"{key}, which features.json does not declare" for key in episode.native.get("rlds", {}))


def _decoded(rows: Array) -> Array:
    return box(np.asarray(row, np.uint8).tobytes().rstrip(b"\0").decode(errors="replace") for row in rows)


def to_rlds(output: Output) -> Conversion:
    conversion = Conversion(output, "rlds", _NAMING)
    names = {key: path or conversion.usual_keys.get(key, key) for key, path in conversion.paths.items()}
    texts = (field for field in output.schema.with_role("instruction") if not field.is_numeric)
    instruction = next((field for field in texts if not conversion.paths[field.key]), None)
    if instruction and not instruction.per_episode and _INSTRUCTION not in output.schema:
        names[instruction.key] = _INSTRUCTION
    for field in output.schema.values():
        origin = conversion.origin(field)
        if origin and origin.key is None:
            continue
        if field.dtype == "opaque" and "rlds" not in field.native:
            conversion.lose(field, "RLDS has no feature for its structure")
        elif origin:
            conversion.keep(field, *_restored(field, origin))
        elif conversion.conventions.is_numbered_text(field):
            text = field.replace(key=names[field.key], kind="text", dtype="string", names=None)
            conversion.keep(field, text, partial(_class_names, field))
        elif field.key in conversion.usual_keys and field.is_picture and field.encoding is None:
            encoding = "png" if len(field.shape) == 3 and can_hold("png", field) else "zlib"
            conversion.keep(field, field.replace(key=names[field.key], encoding=encoding))
        else:
            conversion.keep(field, _storable(field).replace(key=names[field.key]))
    if instruction and instruction.per_episode and _INSTRUCTION not in conversion:
        conversion.add(instruction.replace(key=_INSTRUCTION), lambda episode: episode.columns[instruction.key])
    if conversion.is_foreign and not conversion.is_return and conversion.conventions.needs_flags:
        _add_flags(conversion)
    as_jpeg = (key for key, stored in conversion.stored().items() if stored.encoding == "jpeg")
    if recoded := [key for key in as_jpeg if is_video(output.schema[key])]:
        conversion.notes.append(f"the video of {', '.join(recoded)} becomes JPEG at quality 95, which is lossy.")
    return conversion


def _storable(field: Field) -> Field:
    if field.encoding_chosen and field.encoding in VIDEO_CODECS:
        raise UsageError(f"RLDS holds no video, as `encode` asks for {field.key!r}. Choose jpeg, or --to lerobot.")
    if not is_video(field) and field.encoding != "tiff":
        return field
    formats = ("jpeg", "png") if field.kind == "image" and is_video(field) else ("png",)
    return field.replace(encoding=next((name for name in formats if can_hold(name, field)), "zlib"), quality=None)


def _restored(field: Field, origin: Origin) -> tuple[Field, MakeColumn | None]:
    """The field as RLDS had it. Another format may have dropped or added an axis of one."""
    restored = _storable(field).replace(key=origin.key)
    was = field.native.get("rlds", {}).get("encoding")
    is_embedded = field.encoding in IMAGE_FORMATS and was in IMAGE_FORMATS
    if not field.encoding_chosen and not is_embedded and (was not in IMAGE_FORMATS or can_hold(was, field)):
        restored = restored.replace(encoding=was)
    if origin.shape == (1,) and not field.shape:
        add_axis = _in_lists if field.dtype == "string" else _with_axis
        return restored.replace(shape=(1,)), lambda episode: add_axis(episode.columns[field.key])
    if len(origin.shape) == 2 and field.shape[2:] == (1,):
        flat = restored.replace(shape=field.shape[:2])
        return flat, lambda episode: each_array(episode.columns[field.key], lambda values: values[..., 0])
    return restored, None


def _with_axis(column: Column) -> Column:
    return each_array(column, lambda values: np.asarray(values)[..., None])


def _in_lists(column: Column) -> Column:
    return Derived(column, lambda values: box([value] for value in values))


def _class_names(field: Field, episode: Episode) -> Column:
    return Derived(episode.columns[field.key], lambda values: box(field.class_names(values)))


def _add_flags(conversion: Conversion) -> None:
    def at(position: int) -> MakeColumn:
        return lambda episode: ArrayColumn(np.arange(len(episode)) == position % max(1, len(episode)))

    flags = {"is_first": at(0), "is_last": at(-1)}
    if done_key := conversion.conventions.done_key:
        done = conversion.output.schema.get(done_key)
        is_known = done is not None and (done.dtype, done.shape) == ("bool", ())
        flags["is_terminal"] = (lambda episode: episode.columns[done_key]) if is_known else at(-1)
    for key, column in flags.items():
        if key not in conversion:
            conversion.add(Field(key, dtype="bool"), column)
