"""Choose how pictures are stored."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from refold.data.field import PICTURE_KINDS, Field
from refold.data.schema import Schema
from refold.errors import UsageError
from refold.media.codecs import can_hold
from refold.media.video import CRF_RANGES, VIDEO_CODECS, is_colour, is_distance
from refold.transforms.base import Transform, pick, transform
from refold.transforms.ops import Move, Note, Part
from refold.transforms.options import Keys, option

_SPELLINGS = {"jpg": "jpeg", "libsvtav1": "av1", "h.264": "h264", "avc": "h264", "h265": "hevc", "h.265": "hevc"}


def _usual_spelling(name: Any) -> Any:
    return _SPELLINGS.get(name.lower(), name.lower()) if isinstance(name, str) else name


@transform("encode")
class Encode(Transform):
    """Store pictures in another format. It changes nothing until the dataset is written.

    An unchanged picture that is in this format already keeps its bytes, unless a further option is given. Video is
    for LeRobot, and its defaults are lerobot's. Depth as `hevc` is rounded to lerobot's 12-bit codes.

    Example:
        encode: {format: jpeg, quality: 90}
    """

    keys: Keys | None = option(None, "Names or globs. By default every image, and no depth or mask.")
    format: Annotated[Literal["jpeg", "png", "av1", "h264", "hevc"], BeforeValidator(_usual_spelling)] = option(
        "jpeg", "The format."
    )
    quality: int | None = option(
        None, "1 to 100, the best. For JPEG it is 95 by default. For video it sets `crf`.", ge=1, le=100
    )
    crf: int | None = option(None, "For video, the codec's rate factor: lower is better. By default 30.", ge=0, le=63)
    keyframe_interval: int | None = option(
        None, "For video, the frames from one key frame to the next: fewer are faster to seek in. By default 2.", ge=1
    )

    @model_validator(mode="after")
    def _quality_applies(self) -> Encode:
        if self.format == "png" and self.quality is not None:
            raise ValueError("PNG is lossless and has no `quality`. Remove the option")
        if self.format not in VIDEO_CODECS and {self.crf, self.keyframe_interval} != {None}:
            raise ValueError("`crf` and `keyframe_interval` are for video. Choose `format: av1`, `h264` or `hevc`")
        if self.crf is not None and self.quality is not None:
            raise ValueError("give `quality` or `crf`, not both")
        if self.crf is not None and self.crf not in CRF_RANGES[self.format]:
            raise ValueError(f"`crf` goes from {CRF_RANGES[self.format][0]} to {CRF_RANGES[self.format][-1]} here")
        return self

    def _stored_quality(self) -> int | None:
        if self.format not in VIDEO_CODECS or self.quality is None:
            return self.quality or self.crf
        factors = CRF_RANGES[self.format]
        return factors[round((100 - self.quality) / 99 * (len(factors) - 1))]

    def _check_video(self, field: Field) -> Iterable[Part]:
        if field.per_episode or not (is_colour(field) or (is_distance(field) and self.format == "hevc")):
            raise UsageError(
                f"{self.format} video cannot hold {field.key!r}, which is {field.describe()}. It takes frames of RGB "
                "uint8, and `hevc` also depth of uint16 or float32. Leave it out of `keys`."
            )
        if field.kind != "image":
            yield Note(f"video changes the values of {field.key!r}, a {field.kind}. PNG would not.", True)

    def bind(self, schema: Schema) -> Iterable[Part]:
        fields = pick(schema, self.keys, PICTURE_KINDS if self.keys else ["image"])
        if self.format in VIDEO_CODECS and not self.keys:
            fields = [field for field in fields if not field.per_episode] or fields
        for field in fields:
            if self.format in VIDEO_CODECS:
                yield from self._check_video(field)
            elif not can_hold(self.format, field):
                remedy = "Use `format: png` for it" if can_hold("png", field) else "Cast it to uint8 or uint16"
                raise UsageError(
                    f"{self.format.upper()} cannot hold {field.key!r}, which is {field.describe()}. "
                    f"{remedy}, or leave it out of `keys`."
                )
            if self.format == "jpeg" and field.kind != "image":
                yield Note(f"JPEG changes the values of {field.key!r}, a {field.kind}. PNG would not.", True)
        stored = {
            "encoding": self.format,
            "quality": self._stored_quality(),
            "keyframe_interval": self.keyframe_interval,
        }
        yield Move([(field.key, field.replace(**stored, encoding_chosen=True)) for field in fields])
