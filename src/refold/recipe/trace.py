"""What one `apply` hands back, so that `invert` can undo it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from refold.data.schema import Schema
from refold.data.values import Array
from refold.errors import UsageError


@dataclass(frozen=True, eq=False)
class Trace:
    """What `apply` remembers of an observation, so that `invert` can undo the recipe.

    It is plain data. `trace[i]` is the trace of one sample of a batch.
    """

    fingerprint: str
    """That of the recipe that made it."""
    source: str | None
    """The source of a mixture that `apply` was asked for, if any."""
    schema: Schema
    """The observation's, which decides the plan."""
    arrays: Mapping[str, Array]
    """What the steps remembered, with the samples on the first axis."""
    batch_size: int | None
    """None after `apply`."""

    def __getitem__(self, sample: int) -> Trace:
        if self.batch_size is None:
            raise UsageError("this is the trace of one frame. Only that of a batch has samples.")
        index = range(self.batch_size)[sample]
        arrays = {name: array[index : index + 1] for name, array in self.arrays.items()}
        return Trace(self.fingerprint, self.source, self.schema, arrays, None)
