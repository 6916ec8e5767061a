"""Steps that change colours. They never touch depth or masks."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np

from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import UsageError
from refold.transforms.base import Transform, pick, transform
from refold.transforms.ops import Compute, Note, Part, Undo
from refold.transforms.options import Keys, option


@transform("flip_channels")
class FlipChannels(Transform):
    """Swap red and blue, which turns BGR into RGB. Alpha stays last.

    The inverse is exact. Flipping a field that an earlier rewrite flipped gives a warning.

    Example:
        flip_channels: {keys: [observation/image]}
    """

    keys: Keys | None = option(None, "Names or globs. By default, every image.")

    def bind(self, schema: Schema) -> Iterable[Part]:
        for field in pick(schema, self.keys, ["image"]):
            if field.channels not in (3, 4):
                raise UsageError(f"{field.key!r} is {field.describe()}, which has no colours. Leave it out of `keys`.")
            if field.channels_flipped:
                yield Note(f"the channels of {field.key!r} were flipped once already. This flips them back.")
            flipped = field.replace(channels_flipped=not field.channels_flipped)
            swap = partial(_swap_red_and_blue, field=field)
            yield Compute(flipped, [field], swap)
            yield Undo(Compute(field, [flipped], swap))


def _swap_red_and_blue(image: Array, field: Field) -> Array:
    # Two strided copies are several times faster than copying a view whose last axis runs backwards.
    swapped = image.copy()
    source, target = (np.moveaxis(array, 0 if field.channels_first else -1, 0) for array in (image, swapped))
    target[0], target[2] = source[2], source[0]
    return swapped
