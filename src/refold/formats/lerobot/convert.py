"""The fields of an output as LeRobot holds them: under the names that trainers expect, and stored as what."""

from __future__ import annotations

import json

import numpy as np

from refold.data.column import ArrayColumn
from refold.data.conventions import Conventions
from refold.data.field import CONVERTED, Field
from refold.data.values import box
from refold.errors import UsageError, listing
from refold.formats.base import Output
from refold.formats.conversion import Conversion
from refold.formats.lerobot.features import EMBEDDED_FORMATS, details_of, notes_of
from refold.formats.lerobot.layout import BOOKKEEPING, TASK
from refold.formats.naming import Naming
from refold.media.codecs import can_hold
from refold.media.video import DEFAULT_CODEC, VIDEO_CODECS, is_colour, is_distance, is_video

_HIGHEST_RANK = 5
_NAMING = Naming("observation.images.{}", "observation.state", "observation.state.{}", "action", "action.{}")


class LeRobotConventions(Conventions):
    done_key = "next.done"

    def path(self, field: Field) -> str | None:
        if field.key == TASK:
            return None  # It is the instruction, under whatever name a format has for that.
        if field.per_episode or field.key.startswith(("episode.", "steps.")):
            return field.key
        name = field.key.replace("observation.images.", "observation.", 1)
        return name.replace(".", "/") if all(name.split(".")) else name

    def is_numbered_text(self, field: Field) -> bool:
        return bool(notes_of(field).get("is_annotation") and field.names)


def to_lerobot(output: Output, is_v3: bool, copies: bool = True) -> Conversion:
    """Without `copies` no file is written, so what can only be copied from one to the next is lost."""
    conversion = Conversion(output, "lerobot", _NAMING)
    texts = (field for field in output.schema.values() if field.dtype == "string" and not field.shape)
    was_task = (field for field in texts if (origin := conversion.origin(field)) and origin.key == TASK)
    instruction = next(was_task, conversion.instruction())
    for field in output.schema.values():
        origin = conversion.origin(field)
        key = origin.key if origin else field.key
        if key is None or (key in BOOKKEEPING and (origin or not conversion.is_foreign)):
            continue
        if field is instruction and not field.per_episode and (key == TASK or conversion.is_only_instruction(field)):
            conversion.keep(field, field.replace(key=TASK, role="instruction"))
        elif not copies and (
            is_only_copied(field) or (field.per_episode and (field.is_picture or field.dtype == "opaque"))
        ):
            conversion.lose(field, "only a rewrite can carry it")
        elif reason := _why_not_storable(field, conversion, is_v3):
            conversion.lose(field, reason)
        else:
            stored = _stored(field, conversion, is_v3)
            stored = stored.replace(role=None) if field is instruction and not field.per_episode else stored
            conversion.keep(field, stored.replace(key=key if origin else _name(stored, conversion)))
    if not conversion.keys:
        raise UsageError("no field is left that LeRobot could hold. Keep one.")
    if TASK not in conversion:
        task = conversion.instruction_column()
        if task is None:
            conversion.notes.append(
                "there is no instruction, so every task is empty. Set one with -t 'set_task: {text: ...}'."
            )
        empty = ArrayColumn(box([""]), is_constant=True)
        conversion.add(Field(TASK, "text", "string", role="instruction"), task or (lambda episode: empty))
    has_time = bool(conversion.schema().with_role("time"))
    for key, dtype in BOOKKEEPING.items():
        # They are worked out as the episode is written.
        stated = {} if conversion.is_foreign else getattr(output.source.schema.get(key), "native", {})
        added = Field(key, dtype=dtype, native=stated, role="time" if key == "timestamp" and not has_time else None)
        conversion.add(added, lambda episode: ArrayColumn(np.arange(len(episode))))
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


def _why_not_storable(field: Field, conversion: Conversion, is_v3: bool) -> str | None:
    if notes_of(field).get("feature", {}).get("dtype") == "language" and not is_v3:
        return "language annotations came with v3.0"
    if (
        is_only_copied(field)
        and not conversion.is_foreign
        and not field.is_picture
        and _is_untouched(field, conversion)
    ):
        return None
    if field.dtype == "opaque" and not (field.per_episode and is_v3 and not conversion.is_foreign):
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
    was = notes_of(field).get("feature", {}).get("dtype", "image")
    # lerobot would load an image with its axes in another order, and scaled.
    stays_array = was not in ("image", "video") and field.is_numeric and not field.encoding_chosen
    encoding = None if stays_array else _video_codec(field, conversion) or _image_format(field)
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
    if key in conversion.usual_keys or (field.per_episode and not field.is_picture):
        return conversion.usual_keys.get(key, key)
    if conversion.is_foreign:
        key = conversion.paths[key] or key
        is_named = not conversion.paths[field.key] or ("/" not in key and key.startswith("observation."))
    else:
        is_named = "/" not in key
    if is_picture(field) and not field.per_episode and not is_named:
        name = "image" if key == "observation" else key.removeprefix("observation/").removeprefix("images/")
        key = f"observation.images.{name}"
    if key in BOOKKEEPING or key == TASK:
        conversion.notes.append(f"LeRobot has its own {key!r}, so the source's becomes 'source.{key}'.")
        return f"source.{key}"
    return key.replace("/", ".")


def _loses_rotation(key: str, stored: Field, conversion: Conversion) -> bool:
    return bool(notes_of(stored).get("is_rotated")) and (key in conversion.output.computed or not is_video(stored))


def _announce(conversion: Conversion) -> None:
    before, after = conversion.output.schema, conversion.schema()
    if as_video := [old for old, new in conversion.keys.items() if is_video(after[new]) and not is_video(before[old])]:
        conversion.notes.append(
            f"{listing(as_video)} will be stored as video, which is lossy. --images embeds the source's bytes instead."
        )
    if rotated := [old for old, new in conversion.keys.items() if _loses_rotation(old, after[new], conversion)]:
        conversion.notes.append(
            f"the video of {listing(rotated)} tells players to turn it. The output has the pixels as they are stored."
        )
    actions = (field for field in before.with_role("action") if field.key in conversion.keys)
    parts = [field for field in actions if len(field.shape) <= 1 and conversion.is_foreign]
    is_dict = len(parts) > 1 or any("/" in field.key for field in parts)
    if is_dict and "action" not in after and CONVERTED not in parts[0].native:
        keys = ", ".join(
            key if key.replace("/", "_").isidentifier() else json.dumps(key) for key in (f.key for f in parts)
        )
        conversion.notes.append(
            "the action is a dict. Its parts are kept, but trainers expect one 'action'. To make it, choose and "
            f"order the parts in: -t 'concat: {{keys: [{keys}], into: action}}'"
        )
