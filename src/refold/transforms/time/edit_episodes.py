"""What someone decided about single episodes, as `refold view` saves it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from pydantic import NonNegativeInt, field_validator

from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.schema import Schema
from refold.data.values import Frames
from refold.engines.tasks import episodes_fingerprint
from refold.errors import UsageError, suggest
from refold.transforms.base import Transform, transform
from refold.transforms.ops import Keep, Part
from refold.transforms.options import Options, option
from refold.transforms.per_episode import instruction_in, set_per_episode, success_in
from refold.transforms.time.filter import Positions
from refold.transforms.time.timeline import Cut
from refold.utils import limits

EDITS_VERSION = 1
DECISIONS = ("drop", "success", "first", "last", "instruction")
Decisions = dict[tuple[str, int], dict[str, Any]]
"""By split and position."""


class Edit(Options):
    split: str = "train"
    episodes: Positions
    drop: bool | None = None
    success: bool | None = None
    first: NonNegativeInt | None = None
    last: NonNegativeInt | None = None
    instruction: str | None = None

    def positions(self) -> Iterator[int]:
        for entry in self.episodes:
            first, _, last = f"{entry}..{entry}".partition("..") if isinstance(entry, int) else entry.partition("..")
            if not last or int(last) - int(first or 0) > limits.EPISODE_FRAMES:
                raise UsageError(f"give both ends of the episodes {entry}, as in 10..19.")
            yield from range(int(first or 0), int(last) + 1)


@transform("edit_episodes")
class EditEpisodes(Transform):
    """Drop, cut, mark or rename single episodes. `refold view` writes it. It has no inverse.

    An edit names its `split` and its `episodes`, and has any of `drop`, `success`, `instruction`, and the `first` and
    the `last` frame to keep. Put the step first, since it counts the source's frames. If the dataset has no
    `episode/success`, that is false for an episode without a mark, and so is `episode/success_mask`.

    Example:
        edit_episodes: {edits: [{episodes: [0], first: 1}, {episodes: [1], drop: true}]}
    """

    edits: tuple[Edit, ...] = option((), "Where two disagree, the later holds.")
    dataset: str | None = option(None, "A fingerprint of the episodes that were seen. Any others are refused.")
    version: int = option(EDITS_VERSION, "Of this step's format.")

    @field_validator("version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version > EDITS_VERSION:
            raise ValueError("these edits need a newer refold. Upgrade it")
        return version

    @cached_property
    def decisions(self) -> Decisions:
        decisions: Decisions = {}
        for edit in self.edits:
            stated = edit.model_dump(include=set(DECISIONS), exclude_none=True)
            for position in edit.positions():
                decisions.setdefault((edit.split, position), {}).update(stated)
        return decisions

    def bind(self, schema: Schema) -> Iterable[Part]:
        decided = {name for own in self.decisions.values() for name in own}
        if decided & {"first", "last"}:
            yield Cut(self._kept, check_dataset=self.check, fps=schema.fps)
        else:
            yield Keep(self._kept, check_dataset=self.check, cuts_frames=False)
        for name, find in (("success", success_in), ("instruction", instruction_in)):
            if name in decided:
                yield from set_per_episode(schema, find(schema), partial(self._decision, name), is_complete=False)

    def _decision(self, name: str, episode: Episode) -> Any:
        return self.decisions.get((episode.place["split"], episode.place["episode"]), {}).get(name)

    def _kept(self, episode: Episode) -> Frames | bool:
        drop, first, last = (self._decision(name, episode) for name in ("drop", "first", "last"))
        if drop or (first is None and last is None):
            return not drop
        first, last = first or 0, len(episode) - 1 if last is None else last
        if not first <= last < len(episode):
            raise UsageError(f"the frames {first} to {last} are not among its {len(episode)}. Correct the edit.")
        return np.arange(first, last + 1)

    def check(self, dataset: Dataset) -> None:
        if self.dataset not in (None, episodes_fingerprint(dataset.reader)):
            raise UsageError(
                f"the episodes of {dataset.reader.name} are not those that these edits were made for, so their numbers "
                "may mean others. Use that dataset, with the same --read options. If you are sure that the numbers "
                "still hold, remove the line `dataset:`."
            )
        sizes = Dataset(dataset.reader).splits
        for split, position in self.decisions:
            if split not in sizes:
                raise UsageError(f"no split {split!r}. {suggest(split, sizes)}")
            if position >= sizes[split]:
                raise UsageError(f"no episode {position} in {split!r}: positions go from 0 to {sizes[split] - 1}.")
