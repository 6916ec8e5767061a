"""Several datasets as one source for a rewrite."""

from __future__ import annotations

from collections.abc import Sequence

from refold.data.dataset import Dataset
from refold.errors import UsageError
from refold.formats.combining import concatenated
from refold.recipe.history import merged_history


def merge(parts: Sequence[Dataset]) -> Dataset:
    """One dataset of all their episodes, in order. Splits of the same name become one."""
    if not parts:
        raise UsageError("there is no source. Name one or more.")
    if len(parts) == 1:
        return parts[0]
    reader = concatenated(parts)
    return Dataset(reader, schema=reader.schema, history=merged_history(parts))
