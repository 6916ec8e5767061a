"""The fields of an output as RLDS holds them. Those of a LeRobot dataset get the names that Open X uses."""

from __future__ import annotations

from functools import partial

import numpy as np

from refold.data.column import ArrayColumn, Column
from refold.data.derived import Derived, each_array
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array, box
from refold.errors import UsageError
from refold.formats.base import Output
from refold.formats.conversion import Conversion, MakeColumn, Origin
from refold.media.codecs import IMAGE_FORMATS, can_hold
from refold.media.video import VIDEO_CODECS, is_video

_DONE = "next.done"


def to_rlds(output: Output) -> Conversion:
    conversion = Conversion(output, "rlds")
    from_lerobot = output.source.reader.format == "lerobot"
    for field in output.schema.values():
        origin = conversion.origin(field)
        if origin and origin.key is None:
            continue
        if field.dtype == "opaque" and "rlds" not in field.native:
            conversion.lose(field, "RLDS has no feature for its structure")
        elif origin:
            conversion.keep(field, *_restored(field, origin))
        elif from_lerobot and field.native.get("lerobot", {}).get("is_annotation") and field.names:
            text = field.replace(key=_name(field, output.schema), kind="text", dtype="string", names=None)
            conversion.keep(field, text, partial(_class_names, field))
        else:
            conversion.keep(
                field, _storable(field).replace(key=_name(field, output.schema) if from_lerobot else field.key)
            )
    if from_lerobot and not conversion.is_return:
        _add_flags(conversion)
    if recoded := [key for key in conversion.keys if _becomes_jpeg(output.schema[key], conversion)]:
        conversion.notes.append(f"the video of {', '.join(recoded)} becomes JPEG at quality 95, which is lossy.")
    return conversion


def _name(field: Field, schema: Schema) -> str:
    if field.key == "task" and "language_instruction" not in schema:
        return "language_instruction"
    if field.per_episode or field.key.startswith(("episode.", "steps.")):
        return field.key
    name = field.key.replace("observation.images.", "observation.", 1)
    return name.replace(".", "/") if all(name.split(".")) else name


def _becomes_jpeg(field: Field, conversion: Conversion) -> bool:
    return is_video(field) and conversion.schema()[conversion.keys[field.key]].encoding == "jpeg"


def _storable(field: Field) -> Field:
    if field.encoding_chosen and field.encoding in VIDEO_CODECS:
        raise UsageError(f"RLDS holds no video, as `encode` asks for {field.key!r}. Choose jpeg, or --to lerobot.")
    if not is_video(field) and field.encoding != "tiff":
        return field
    formats = ("jpeg", "png") if field.kind == "image" and is_video(field) else ("png",)
    return field.replace(encoding=next((name for name in formats if can_hold(name, field)), "zlib"), quality=None)


def _restored(field: Field, origin: Origin) -> tuple[Field, MakeColumn | None]:
    """The field as RLDS had it. LeRobot has no scalars but (1,), and no depth but (H, W, 1)."""
    restored = _storable(field).replace(key=origin.key)
    was = field.native.get("rlds", {}).get("encoding")
    is_embedded = field.encoding in IMAGE_FORMATS and was in IMAGE_FORMATS
    if not field.encoding_chosen and not is_embedded and (was not in IMAGE_FORMATS or can_hold(was, field)):
        restored = restored.replace(encoding=was)
    if origin.shape == (1,) and not field.shape:
        reshape = partial(Derived, function=_in_lists) if field.dtype == "string" else _with_axis
        return restored.replace(shape=(1,)), lambda episode: reshape(episode.columns[field.key])
    if len(origin.shape) == 2 and field.shape[2:] == (1,):
        flat = restored.replace(shape=field.shape[:2])
        return flat, lambda episode: each_array(episode.columns[field.key], lambda values: values[..., 0])
    return restored, None


def _with_axis(column: Column) -> Column:
    return each_array(column, lambda values: np.asarray(values)[..., None])


def _in_lists(values: Array) -> Array:
    return box([value] for value in values)


def _class_names(field: Field, episode: Episode) -> Column:
    return Derived(episode.columns[field.key], lambda values: box(field.class_names(values)))


def _add_flags(conversion: Conversion) -> None:
    def at(position: int) -> MakeColumn:
        return lambda episode: ArrayColumn(np.arange(len(episode)) == position % max(1, len(episode)))

    done = conversion.output.schema.get(_DONE)
    is_known = done is not None and (done.dtype, done.shape) == ("bool", ())
    # Without `next.done`, a demonstration ends where its task does.
    terminal = (lambda episode: episode.columns[_DONE]) if is_known else at(-1)
    for key, column in (("is_first", at(0)), ("is_last", at(-1)), ("is_terminal", terminal)):
        if key not in conversion:
            conversion.add(Field(key, dtype="bool"), column)
