"""Undo a stored rewrite. The inverse is itself a plan, and runs as any rewrite does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from refold.data.dataset import Dataset
from refold.data.history import Rewrite
from refold.errors import UsageError, located
from refold.formats.base import FORMATS, Format
from refold.formats.provenance import PROVENANCE_FILE, TRACE_FILE
from refold.recipe.history import History
from refold.rewriting.job import Job
from refold.rewriting.planning import refuse_overlap
from refold.rewriting.traces import StoredTraces
from refold.storage import Location


class Inversion(NamedTuple):
    job: Job
    undone: Sequence[tuple[str, str]]
    """Each step, and how closely one of its fields came back."""
    stayed: Sequence[tuple[str, str]]


def plan_inversion(dataset: Dataset, dest: Location, to: str | None, skip_bad: bool) -> Inversion:
    """Undo the latest rewrite that changed anything and has not been undone."""
    refuse_overlap(dataset, dest)
    history, folder = History.of(dataset), dataset.reader.folder
    traces = StoredTraces(folder, dataset.splits).column if (folder / TRACE_FILE).exists() else None
    with located(file=folder / PROVENANCE_FILE if dataset.history else None):
        number, inverse = history.plan_inverse(dataset.schema, traces)
    if not inverse.undone:
        reasons = "; ".join(f"{label}: {what}" for label, what in inverse.stayed)
        raise UsageError(f"nothing of this rewrite can be undone. {reasons}".rstrip())
    stage = history.stages[number]
    # The steps know their fields by the first format's keys, so that is the format to go back to.
    usual = stage.rewrite.source["format"] if history.is_converted_since(number) else dataset.reader.written_as
    by_meaning = usual not in FORMATS or FORMATS[usual].writer is Format.writer  # It cannot be written.
    to = to or (dataset.reader.written_as if by_meaning else usual)
    job = Job(dataset, dest, inverse.plan, to, Rewrite(undid=stage.position), skip_bad=skip_bad, by_meaning=by_meaning)
    return Inversion(job, inverse.undone, inverse.stayed)
