"""The fields of an output as LeRobot holds them: under the names that trainers expect, and stored as what."""

from __future__ import annotations

import json
from functools import partial

import numpy as np

from refold.data.column import ArrayColumn, Column
from refold.data.derived import Derived
from refold.data.episode import Episode
from refold.data.field import CONVERTED, Field
from refold.data.values import Array, box
from refold.errors import UsageError, listing
from refold.formats.base import Output
from refold.formats.conversion import Conversion
from refold.formats.lerobot.features import EMBEDDED_FORMATS, details_of, notes_of
from refold.formats.lerobot.layout import BOOKKEEPING, TASK
from refold.media.codecs import can_hold
from refold.media.video import DEFAULT_CODEC, VIDEO_CODECS, is_colour, is_distance, is_video

_HIGHEST_RANK = 5
_BYTE_INSTRUCTION = "observation/instruction"


def to_lerobot(output: Output, is_v3: bool) -> Conversion:
    conversion = Conversion(output, "lerobot")
    instruction = next(iter(output.schema.with_role("instruction")), None)
    for field in output.schema.values():
        origin = conversion.origin(field)
        key = origin.key if origin else field.key
        if key is None or (key in BOOKKEEPING and (origin or not conversion.is_foreign)):
            continue
        if field is instruction and not field.per_episode:
            conversion.keep(field, field.replace(key=TASK))
        elif reason := _objection(field, conversion, is_v3):
            conversion.lose(field, reason)
        else:
            stored = _stored(field, conversion, is_v3)
            conversion.keep(field, stored.replace(key=key if origin else _name(stored, conversion)))
    if not conversion.keys:
        raise UsageError("no field is left that LeRobot could hold. Keep one.")
    if TASK not in conversion:
        conversion.add(
            Field(TASK, "text", "string", role="instruction"), partial(_task, *_stand_in(instruction, conversion))
        )
    for key, dtype in BOOKKEEPING.items():
        # They are worked out as the episode is written.
        stated = {} if conversion.is_foreign else getattr(output.source.schema.get(key), "native", {})
        conversion.add(Field(key, dtype=dtype, native=stated), lambda episode: ArrayColumn(np.arange(len(episode))))
    _announce(conversion)
    return conversion


def is_picture(field: Field) -> bool:
    """For a field that has been converted: whether it is stored as video or as images."""
    return is_video(field) or field.encoding in EMBEDDED_FORMATS


def is_only_copied(field: Field) -> bool:
    """Whether it is a column that refold could not declare, and carries from one LeRobot dataset to the next."""
    return not field.per_episode and (
        field.dtype == "opaque" or field.is_ragged or (not field.is_numeric and bool(field.shape))
    )


def _objection(field: Field, conversion: Conversion, is_v3: bool) -> str | None:
    if notes_of(field).get("feature", {}).get("dtype") == "language" and not is_v3:
        return "language annotations came with v3.0"
    if (
        is_only_copied(field)
        and not conversion.is_foreign
        and not field.is_picture
        and _is_untouched(field, conversion)
    ):
        return None
    if field.dtype == "opaque":
        return "refold can copy it within its own format only"
    if field.per_episode and not field.is_picture:
        return None
    if field.is_ragged:
        return "its size varies (`resize` would give it one)" if field.is_picture else "its shape varies"
    if field.dtype == "string" and field.shape not in ((), (1,)):
        return "LeRobot has one text for each frame and field"
    if len(field.shape) > _HIGHEST_RANK or 0 in field.shape:
        return f"LeRobot's arrays have up to {_HIGHEST_RANK} axes, none of them empty"
    return None


def _is_untouched(field: Field, conversion: Conversion) -> bool:
    return field.key not in conversion.output.computed


def _stored(field: Field, conversion: Conversion, is_v3: bool) -> Field:
    encoding = _video_codec(field, conversion) or _image_format(field)
    if not is_v3 and is_distance(field) and encoding not in (None, *EMBEDDED_FORMATS):
        if field.encoding_chosen:
            raise UsageError(f"depth video came with v3.0. Leave {field.key!r} out of `encode`, or use --to lerobot.")
        conversion.notes.append(f"v2.1 has no depth video, so {field.key!r} becomes images of the same values.")
        encoding = "png"
    if encoding != field.encoding:
        field = field.replace(encoding=encoding, quality=None, keyframe_interval=None)
    if is_distance(field) and is_video(field) and not field.unit:
        raise UsageError(
            f"depth video needs the unit of {field.key!r}. Add `fields: {{{field.key}: {{unit: mm}}}}`, or m."
        )
    if is_picture(field):
        return field.replace(shape=(*field.shape, 1)[:3])
    return field.replace(shape=()) if field.shape == (1,) and not field.per_episode else field


def _video_codec(field: Field, conversion: Conversion) -> str | None:
    as_images = conversion.output.options.get("images")
    if field.encoding_chosen and field.encoding in VIDEO_CODECS:
        if as_images:
            raise UsageError(f"--images writes no video, but `encode` asks for it for {field.key!r}. Keep one of them.")
        if not is_colour(field) and not is_distance(field):
            raise UsageError(f"video cannot hold {field.key!r} once it is {field.describe()}. Remove the `encode`.")
        return field.encoding
    if as_images or field.encoding_chosen or field.per_episode:
        return None
    if is_video(field) and _is_untouched(field, conversion):
        return field.encoding
    was = notes_of(field).get("feature", {})
    if field.kind != "image" or not is_colour(field) or was.get("dtype", "video") != "video":
        return None
    codecs = (field.encoding, details_of(was).get("video.codec"))
    return next((codec for codec in codecs if codec in VIDEO_CODECS), DEFAULT_CODEC)


def _image_format(field: Field) -> str | None:
    """Only what Pillow, and so lerobot, reads back exactly."""
    if field.encoding == "json":
        return field.encoding
    was_picture = is_picture(field) and len(field.shape) <= 3
    if not (was_picture or field.kind in ("image", "depth")) or len(field.shape) < 2 or field.channels_first:
        return None
    if field.dtype == "uint8" and can_hold("png", field):
        return "jpeg" if field.encoding == "jpeg" else "png"
    if field.channels != 1 or not (was_picture or field.kind == "depth"):
        return None
    if field.dtype == "uint16":
        return "tiff" if field.encoding == "tiff" else "png"
    return "tiff" if field.dtype == "float32" or (field.dtype, field.encoding) == ("int32", "tiff") else None


def _name(field: Field, conversion: Conversion) -> str:
    key = field.key
    if field.per_episode and not field.is_picture:
        return key
    is_named = "/" not in key and (not conversion.is_foreign or key.startswith("observation."))
    if is_picture(field) and not field.per_episode and not is_named:
        name = "image" if key == "observation" else key.removeprefix("observation/").removeprefix("images/")
        key = f"observation.images.{name}"
    if key in BOOKKEEPING or key == TASK:
        conversion.notes.append(f"LeRobot has its own {key!r}, so the source's becomes 'source.{key}'.")
        return f"source.{key}"
    return key.replace("/", ".")


def _stand_in(instruction: Field | None, conversion: Conversion) -> tuple[Field | None, bool]:
    """What gives the task where no field can become it, and whether that holds bytes."""
    codes = conversion.output.schema.get(_BYTE_INSTRUCTION)
    if instruction is None and codes is not None and "int" in codes.dtype and len(codes.shape) == 1:
        return codes, True
    if instruction is None:
        conversion.notes.append(
            "there is no instruction, so every task is empty. Set one with -t 'set_task: {text: ...}'."
        )
    return instruction, False


def _task(source: Field | None, holds_bytes: bool, episode: Episode) -> Column:
    if source is None:
        return ArrayColumn(box([""]), is_constant=True)
    return Derived(episode.columns[source.key], _spelt_out) if holds_bytes else episode.columns[source.key]


def _spelt_out(rows: Array) -> Array:
    """Language Table's instructions are UTF-8, padded with zeros."""
    return box(np.asarray(row, np.uint8).tobytes().rstrip(b"\0").decode(errors="replace") for row in rows)


def _announce(conversion: Conversion) -> None:
    before, after = conversion.output.schema, conversion.schema()
    if filmed := [old for old, new in conversion.keys.items() if is_video(after[new]) and not is_video(before[old])]:
        conversion.notes.append(
            f"{listing(filmed)} will be stored as video, which is lossy. --images embeds the source's bytes instead."
        )
    parts = [field for key, field in before.items() if key.startswith("action/") and key in conversion.keys]
    parts = [field for field in parts if field.is_numeric and len(field.shape) <= 1]
    if parts and "action" not in after and CONVERTED not in parts[0].native:
        keys = ", ".join(
            key if key.replace("/", "_").isidentifier() else json.dumps(key) for key in (f.key for f in parts)
        )
        conversion.notes.append(
            "the action is a dict. Its parts are kept, but trainers expect one 'action'. To make it, choose and "
            f"order the parts in: -t 'concat: {{keys: [{keys}], into: action}}'"
        )
