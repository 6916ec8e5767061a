"""One pass over a dataset, which damage in an episode does not stop."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

import numpy as np

from refold.check import inverses, stored
from refold.check.cameras import Effort, look_at_cameras
from refold.check.cells import look_at_cells
from refold.check.collector import Collector
from refold.check.duplicates import Duplicates
from refold.check.findings import Finding
from refold.check.fixes import fits_recipe
from refold.check.motion import look_at_clock, look_at_motion
from refold.check.pieces import Piece, origins_of, with_origins
from refold.check.profiles import Extremes, Profile, constant_dimensions
from refold.check.roles import is_clock, is_measurement, is_narrow
from refold.check.step_limits import Meter, RangeMeter, count_words, meters_of
from refold.check.values import read_lanes
from refold.data.dataset import Dataset, Progress
from refold.data.episode import Episode
from refold.data.splits import Span
from refold.errors import Cause, DataError, RefoldWarning, redirect_warnings
from refold.recipe.plan import Plan
from refold.recipe.recipe import Recipe
from refold.recipe.round_trip import RoundTrip, round_trips
from refold.recipe.scanning import Scanner
from refold.statistics import Moments
from refold.utils.threads import ThreadPool

_MOST_WORKERS = 8
_SINGLE_PICTURES_DECODED = 2000
_EXAMPLES = 64
_MEASURED: set[Cause] = {"out of step", "constant", "enlarged", "truncated", "skipped"}
"""Warnings of what the check measures for itself."""


@contextmanager
def _collect_warnings() -> Iterator[list[RefoldWarning]]:
    collected: list[RefoldWarning] = []

    def collect(warning: Warning) -> None:
        if isinstance(warning, RefoldWarning) and warning.cause not in _MEASURED:
            collected.append(warning)

    with redirect_warnings(collect), np.errstate(all="ignore"):
        yield collected


def check_source(
    open_dataset: Callable[[], Dataset], recipe: Recipe, full: bool, workers: int | None, progress: Progress | None
) -> Check | Finding:
    """A finding alone is the damage that keeps the dataset from opening."""
    with _collect_warnings() as of_opening:
        try:
            dataset = open_dataset()
        except DataError as error:
            return Finding.of_error(error, can_filter=False)
    return Check(dataset, recipe, full).run(workers, progress, of_opening)


class Check:
    """Findings are about the data as `fields` and `prepare` leave it, so a repair makes its finding go away."""

    def __init__(self, dataset: Dataset, recipe: Recipe | None = None, full: bool = False) -> None:
        self.dataset, self.full = dataset, full
        self.is_table = dataset.reader.has_rows
        self.noun = "row" if self.is_table else "episode"
        self.findings: list[Finding] = []
        self.frames = self.pictures = self.decoded = self.episodes = 0
        """As `prepare` leaves them."""
        self.profiles: dict[str, Profile] = {}
        self.words: dict[str, dict[str, int]] = {}
        self.trips: list[RoundTrip] = []
        self.examples: list[Span] = []
        """Sound episodes that the recipe keeps, from all over the dataset."""
        self._example_stride, self._sound = 1, 0
        self._collector = Collector(len(dataset), self.noun)
        self._duplicates = Duplicates(self.noun)
        self._extremes: dict[str, Extremes] = {}
        self._moments: dict[str, dict[str, Moments]] = {}
        is_whole = len(dataset) == len(Dataset(dataset.reader))
        self._compares_statistics = is_whole and bool(stored.statistics_files(dataset))
        self._recipe = recipe or Recipe()
        self.plan = Plan(dataset.schema)
        self.meters: list[Meter] = []

    @property
    def repairs(self) -> Plan:
        """The steps of `fields` and `prepare`."""
        return Plan(self.plan.input, [step for step in self.plan.steps if step.section != "transforms"])

    @property
    def extent(self) -> str:
        """How much was looked at, in words."""
        extent = f"{len(self.dataset):,} {self.noun}{'' if len(self.dataset) == 1 else 's'}"
        if self.decoded < self.pictures:
            return f"{extent}, with {self.decoded:,} of {self.pictures:,} pictures decoded (--full decodes all)"
        return extent

    def run(
        self, workers: int | None = None, progress: Progress | None = None, of_opening: Sequence[RefoldWarning] = ()
    ) -> Check:
        with _collect_warnings() as of_recipe:
            self._bind()
        with _collect_warnings() as of_source:
            self._read_all(workers or min(self.dataset.reader.useful_threads, _MOST_WORKERS), progress)
        with _collect_warnings():
            found = [*self._pooled_findings(), *self._recipe_findings()]
        found += [stored.from_warning(warning, self.dataset) for warning in (*of_opening, *of_source)]
        told = set(map(str, of_source))
        found += [Finding("recipe-warning", text) for text in map(str, of_recipe) if text not in told]
        for finding in found:
            self._collector.add(finding)
        self.findings = [self._without_harmful_fix(finding) for finding in self._collector.findings()]
        return self

    def _without_harmful_fix(self, finding: Finding) -> Finding:
        if finding.fix is None or not self._recipe.steps:
            return finding
        with _collect_warnings():
            fit = self._recipe.fits.get(self.dataset.reader.name) or next(iter(self._recipe.fits.values()), None)
            fits = fits_recipe(finding.fix, self._recipe, fit, self.dataset.schema)
        return finding if fits else dataclasses.replace(finding, fix=None)

    def _bind(self) -> None:
        recipe = self._recipe
        try:
            recipe = recipe.fit(self.dataset, skip_bad=True) if recipe.needs_fitting else recipe
        except DataError as error:
            self._collector.add(Finding("recipe-fails", f"It cannot be fitted, so only the data is checked: {error}"))
            repairs = Recipe(recipe.fields, recipe.prepare)
            recipe = Recipe(recipe.fields) if repairs.needs_fitting else repairs
        source = self.dataset.reader.name
        self.plan = recipe.plan(self.dataset.schema, source if source in recipe.fits else None)
        self.plan.check(self.dataset)
        self._recipe, self.meters = recipe, meters_of(recipe, self.plan)

    def _read_all(self, workers: int, progress: Progress | None) -> None:
        blocks = (block for span in self.dataset.spans for block in self.dataset.blocks(span, self.plan.takes_rows))
        done = 0
        with ThreadPool(workers) as pool:
            while batch := list(islice(blocks, workers * (1 if self.is_table else 8))):
                for piece in (piece for pieces in pool.map(self._look_at, batch) for piece in pieces):
                    self._add(piece)
                    done += piece.span.episodes
                    if progress:
                        progress(done, len(self.dataset))

    def _look_at(self, block: Span) -> list[Piece]:
        return [piece for _, piece in block.bisect(self._look_once, lambda piece: piece.failed)]

    def _look_once(self, span: Span) -> Piece:
        piece, source = Piece(span, self.is_table, self.dataset.reader.folder), None
        with piece.guard(can_filter=False):
            source = with_origins(self.dataset.block(span))
        if source is not None:
            with piece.guard(), np.errstate(all="ignore"):
                self._look_into(source, piece)
        return piece

    def _look_into(self, source: Episode, piece: Piece) -> None:
        repairs = self.repairs
        episode = repairs.run(source)
        for field in filter(is_narrow, source.schema.values()):
            if (self._compares_statistics or is_clock(field)) and len(source) and not field.per_episode:
                with suppress(DataError):  # It is told below, unless `prepare` leaves it out.
                    piece.stored_numbers[field.key] = read_lanes(source, field)
        if episode is None:
            return
        if not len(episode):
            if not self.is_table:
                piece.found("empty-episode", None, "It has no frames.")
            return
        if not self.is_table:
            piece.origins = np.arange(len(source))
            look_at_clock(source.schema, piece.stored_numbers, piece)
            stored.look_at_videos(source.with_columns({k: c for k, c in source.columns.items() if k in episode}), piece)
        piece.origins = origins_of(episode)
        look_at_cells(episode, piece)
        look_at_cameras(episode, piece, self._effort(piece))
        if not self.is_table:
            look_at_motion(episode.schema, piece)
            piece.digests = np.frombuffer(piece.content.digest(), np.uint64)
        if not any(finding.severity == "error" for finding in piece.findings) or (self.is_table and not piece.failed):
            self._run_recipe(source, piece)

    def _effort(self, piece: Piece) -> Effort:
        # Where an episode is one picture, a sample of its frames would be all of them.
        stride = math.ceil(len(self.dataset) / _SINGLE_PICTURES_DECODED) if len(piece.origins) == 1 else 1
        return "all" if self.full else "headers" if piece.span.start % stride else "sample"

    def _run_recipe(self, source: Episode, piece: Piece) -> None:
        stages = [source]
        for step in self.plan.steps:
            if (output := step.run(stages[-1])) is None or not len(output):
                return
            stages.append(output)
        output = stages[-1]
        readings = [meter.measure(stages[meter.number], stages[meter.number + 1], piece) for meter in self.meters]
        computed = [key for key, lineage in self.plan.lineage.items() if lineage.computed_by]
        for keys in output.groups(computed):
            if self.full or not any(self.plan.schema[key].is_picture for key in keys):
                for frames in output.chunks(keys):
                    output.read(keys, frames)  # For the errors that it may raise.
        piece.readings, piece.is_kept = readings, True

    def _add(self, piece: Piece) -> None:
        for finding in piece.findings:
            self._collector.add(finding)
        self._compares_statistics &= not piece.failed
        self.episodes += len(piece.origins) if self.is_table else bool(len(piece.origins))
        self.frames += len(piece.origins)
        self.pictures, self.decoded = self.pictures + piece.pictures, self.decoded + piece.decoded
        schema = self.repairs.schema
        for key, lanes in piece.numbers.items():
            if is_measurement(schema[key]):
                if key not in self.profiles:
                    self.profiles[key] = Profile(schema[key], lanes.shape[1])
                    self._extremes[key] = Extremes([*self.dataset.splits])
                self.profiles[key].add(lanes)
                self._extremes[key].add(lanes, piece)
        if self._compares_statistics:
            known = self._moments.setdefault(piece.span.split, {})
            for key, lanes in piece.stored_numbers.items():
                moments = Moments.of(lanes)
                known[key] = known[key].merge(moments) if key in known else moments
        for key, texts in piece.words.items():
            count_words(self.words.setdefault(key, {}), texts)
        for meter, reading in zip(self.meters, piece.readings, strict=False):
            meter.add(reading)
        if not piece.failed:
            self._duplicates.add(piece)
        if piece.is_kept:
            self._add_example(piece.span)

    def _add_example(self, span: Span) -> None:
        """Take every n-th, and double n whenever there are too many."""
        if self._sound % self._example_stride == 0:
            self.examples.append(span)
        self._sound += 1
        if len(self.examples) > _EXAMPLES:
            self.examples, self._example_stride = self.examples[::2], 2 * self._example_stride

    def _pooled_findings(self) -> Iterator[Finding]:
        scaled = {m.field.key: m for m in reversed(self.meters) if isinstance(m, RangeMeter)}
        steps = (step for step in self.plan.steps if step.section == "transforms")
        changed = {key for step in steps for key in step.before if step.after.get(key) is not step.before[key]}
        for key, profile in self.profiles.items():
            meter = scaled.get(key)
            same_lanes = meter and meter.field.shape == profile.field.shape
            left_alone = np.isnan(meter.ends[0]) if meter and same_lanes else False
            for finding in constant_dimensions(profile, left_alone):
                # A further step could not be added after those that already change the field.
                yield dataclasses.replace(finding, fix=None) if key in changed else finding
            yield from self._extremes[key].outliers(profile, self.episodes)
        yield from self._duplicates.findings()
        if self._compares_statistics:
            yield from stored.stale_statistics(self.dataset, self._moments)

    def _recipe_findings(self) -> Iterator[Finding]:
        if self.plan.steps and not self._sound and not self._collector.has_damage:
            yield Finding("recipe-warning", f"The recipe keeps no {self.noun}. Check its filters.")
        for meter in self.meters:
            yield from (dataclasses.replace(finding, is_total=True) for finding in meter.findings())
        with suppress(DataError):  # The pass has told of it.
            self.trips = round_trips(self.plan, Scanner(self.dataset, skip_bad=True))
        yield from inverses.round_trip_errors(self.trips)
        yield from inverses.without_inverse(self.plan)
