"""What a rewrite did."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from refold.data.field import Field
from refold.formats.base import Writer
from refold.media.video import is_video
from refold.recipe.plan import Lineage, Plan


@dataclass(frozen=True)
class Summary:
    """What `refold.rewrite` returns."""

    kept: int
    dropped: int
    """Episodes that a step left out."""
    skipped: Sequence[str]
    """The error of each episode that `skip_bad` left out."""
    frames: int
    bytes_before: int
    bytes_after: int
    changes: Mapping[str, str]
    """For each field that was changed, added or removed: how."""
    left_for_loader: Sequence[str]
    """The steps that are random, or need a window or a batch, and those after them."""
    reused: int = 0
    """Source episodes that an earlier run of the same job had dealt with."""
    frames_dropped: int | None = None
    """Frames that steps left out, with their episodes or without. None for an output that did not record it."""
    frames_skipped: int = 0
    """Those of the skipped episodes, as far as they or the metadata tell."""
    left_out: Sequence[str] = ()
    """What the source holds or claims, and its reader gave in no episode."""
    episodes_left_out: int = 0
    frames_left_out: int = 0

    @property
    def episodes_in(self) -> int:
        """All of the source's: kept, dropped, skipped or left out."""
        return self.kept + self.dropped + len(self.skipped) + self.episodes_left_out

    @property
    def frames_in(self) -> int | None:
        """All of the source's: written, dropped, skipped or left out."""
        if self.frames_dropped is None:
            return None
        return self.frames + self.frames_dropped + self.frames_skipped + self.frames_left_out


def describe_changes(plan: Plan, writer: Writer) -> Iterator[tuple[str, str]]:
    before, after, stored = plan.input, plan.schema, writer.stored
    renamed = set()
    for key, planned in after.items():
        field = stored.get(key, planned)
        lineage = plan.lineage.get(key, Lineage(frozenset([key]), None, ""))
        if key not in plan.lineage and (field.key, field.encoding) == (key, planned.encoding):
            continue
        origin = next(iter(lineage.inputs)) if len(lineage.inputs) == 1 else None
        origin = key if key in lineage.inputs else None if origin in after else origin
        if origin is None:
            yield field.key, f"added: {describe_stored(field)}"
            continue
        was, now = describe_stored(before[origin]), describe_stored(field)
        remarks = [f"renamed from {origin}"] * (origin != field.key)
        if was != now:
            remarks.append(f"{was} -> {now}")
        elif lineage.computed_by:
            remarks.append(f"changed by {lineage.computed_by}")
        renamed.add(origin)
        if remarks:
            yield field.key, ", ".join(remarks)
    # A writer adds its format's own fields again, such as LeRobot's indices.
    present = {*after, *renamed, *writer.RECOMPUTED_KEYS, *writer.recorded_schema()}
    yield from ((key, "removed") for key in before if key not in present)


def describe_stored(field: Field) -> str:
    quality = "" if field.quality is None else f" {'crf' if is_video(field) else 'q'}{field.quality}"
    return f"{field.describe()} {field.encoding or ''}".rstrip() + quality
