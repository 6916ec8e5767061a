"""Choose how pictures are stored."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from refold.data.errors import UsageError
from refold.data.field import PICTURE_KINDS
from refold.data.schema import Schema
from refold.media.codecs import can_hold
from refold.transforms.base import Transform, pick, transform
from refold.transforms.ops import Move, Note, Part
from refold.transforms.options import Keys, option


def _usual_spelling(name: Any) -> Any:
    return {"jpg": "jpeg"}.get(name.lower(), name.lower()) if isinstance(name, str) else name


@transform("encode")
class Encode(Transform):
    """Store pictures in another format. It changes nothing until the dataset is written.

    An unchanged image that is in this format already keeps its bytes, unless `quality` is given.

    Example:
        encode: {format: jpeg, quality: 90}
    """

    keys: Keys | None = option(None, "Names or globs. By default every image, and no depth or mask.")
    format: Annotated[Literal["jpeg", "png"], BeforeValidator(_usual_spelling)] = option("jpeg", "The format.")
    quality: int | None = option(None, "For JPEG, 1 to 100. Changed images get 95 by default.", ge=1, le=100)

    @model_validator(mode="after")
    def _quality_applies(self) -> Encode:
        if self.format == "png" and self.quality is not None:
            raise ValueError("PNG is lossless and has no `quality`. Remove the option")
        return self

    def bind(self, schema: Schema) -> Iterable[Part]:
        fields = pick(schema, self.keys, PICTURE_KINDS if self.keys else ["image"])
        for field in fields:
            if not can_hold(self.format, field):
                remedy = "Use `format: png` for it" if can_hold("png", field) else "Cast it to uint8 or uint16"
                raise UsageError(
                    f"{self.format.upper()} cannot hold {field.key!r}, which is {field.describe()}. "
                    f"{remedy}, or leave it out of `keys`."
                )
            if self.format == "jpeg" and field.kind != "image":
                yield Note(f"JPEG changes the values of {field.key!r}, a {field.kind}. PNG would not.", True)
        yield Move([(f.key, f.replace(encoding=self.format, quality=self.quality)) for f in fields])
