"""Read a dataset once and gather the findings. A damaged episode does not stop the others."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

import numpy as np

from refold.check import recipes, stored
from refold.check.block import BlockResult, source_frames_of, with_source_frames
from refold.check.cameras import Decoding, check_cameras
from refold.check.cells import check_cells
from refold.check.checkpoint import compare_with_checkpoint
from refold.check.collector import Collector
from refold.check.duplicates import Duplicates
from refold.check.findings import Finding
from refold.check.monitors import RangeMonitor, count_words, monitors_of
from refold.check.motion import check_clock, check_motion
from refold.check.profiles import Extremes, Profile, constant_dimensions
from refold.check.quaternions import check_quaternions, undeclared_quaternions
from refold.check.values import is_low_dim, is_measurement, read_matrix, without_windows
from refold.data.dataset import Dataset, Progress
from refold.data.episode import Episode
from refold.data.splits import Span
from refold.errors import Cause, DataError, RefoldWarning, counted, listing, redirect_warnings
from refold.recipe.checkpoints import CHECKPOINT
from refold.recipe.plan import Plan
from refold.recipe.recipe import Recipe
from refold.recipe.round_trip import round_trips
from refold.recipe.scanning import Scanner
from refold.statistics import Moments
from refold.utils.threads import ThreadPool

_MOST_WORKERS = 8
_SINGLE_PICTURES_DECODED = 2000
_EXAMPLES = 64
_MEASURED: set[Cause] = {"out of step", "constant", "enlarged", "truncated", "clamped", "skipped"}
"""Warnings of what the check measures for itself."""


@contextmanager
def _collect_warnings() -> Iterator[list[RefoldWarning]]:
    collected: list[RefoldWarning] = []

    def collect(warning: Warning) -> None:
        if isinstance(warning, RefoldWarning) and warning.cause not in _MEASURED:
            collected.append(warning)

    with redirect_warnings(collect), np.errstate(all="ignore"):
        yield collected


class Watcher:
    """Follows a check as it goes."""

    def begin(self, check: Check) -> None:
        pass

    def before_block(self) -> None:
        """On the thread that is about to read it."""

    def after_block(self, result: BlockResult) -> None:
        """In the dataset's order."""


def check_source(
    open_dataset: Callable[[], Dataset],
    recipe: Recipe,
    full: bool,
    workers: int | None,
    progress: Progress | None,
    watcher: Watcher | None = None,
) -> Check | Finding:
    """A finding alone is the damage that keeps the dataset from opening."""
    with _collect_warnings() as of_opening:
        try:
            dataset = open_dataset()
        except DataError as error:
            return Finding.of_error(error, can_filter=False)
    return Check(dataset, recipe, full).run(workers, progress, of_opening, watcher)


class Check:
    """Findings are about the data as `fields` and `prepare` leave it, so a fix makes its finding go away."""

    def __init__(self, dataset: Dataset, recipe: Recipe | None = None, full: bool = False) -> None:
        self.dataset, self.full = dataset, full
        self.is_table = dataset.reader.has_rows
        self.noun = "row" if self.is_table else "episode"
        self.findings: list[Finding] = []
        self.frames = self.pictures = self.decoded = self.episodes = 0
        """As `prepare` leaves them."""
        self.counts = {name: {"episodes": 0, "frames": 0} for name in ("read", "bad")}
        """What became of the source's episodes and frames."""
        left_out = dataset.reader.left_out
        self.counts["left_out"] = {
            "episodes": sum(e.episodes for e in left_out),
            "frames": sum(e.frames for e in left_out),
        }
        self.profiles: dict[str, Profile] = {}
        self.words: dict[str, dict[str, int]] = {}
        self.examples: list[Span] = []
        """Sound episodes that the recipe keeps, from all over the dataset."""
        self._duplicates = Duplicates(self.noun)
        self._extremes: dict[str, Extremes] = defaultdict(lambda: Extremes([*dataset.splits]))
        self._moments: dict[str, dict[str, Moments]] = {}
        is_whole = len(dataset) == len(Dataset(dataset.reader))
        self._compares_statistics = is_whole and bool(stored.statistics_files(dataset))
        self._recipe = recipe or Recipe()
        self.checkpoint: Recipe | None = None
        self._of_binding: tuple[list[Finding], list[RefoldWarning]] | None = None
        if CHECKPOINT in self._recipe.fits:  # Its steps may not even bind, which is for the comparison to tell.
            self.checkpoint, self._recipe = self._recipe, Recipe(self._recipe.fields, self._recipe.prepare)

    @property
    def extent(self) -> str:
        """How much was checked, in words."""
        extent = counted(len(self.dataset), self.noun)
        if self.decoded < self.pictures:
            return f"{extent}, with {self.decoded:,} of {self.pictures:,} pictures decoded (--full decodes all)"
        return extent

    def bind(self) -> tuple[list[Finding], list[RefoldWarning]]:
        """Fit the recipe if need be, and set `plan`. `run` does that too."""
        if self._of_binding is None:
            with _collect_warnings() as of_recipe:
                self._of_binding = self._bind(), of_recipe
        return self._of_binding

    def run(
        self,
        workers: int | None = None,
        progress: Progress | None = None,
        of_opening: Sequence[RefoldWarning] = (),
        watcher: Watcher | None = None,
    ) -> Check:
        failures, of_recipe = self.bind()
        self._watcher = watcher or Watcher()
        self._watcher.begin(self)
        actions = [field.key for field in self.preparation.schema.with_role("action")]
        self._collector = Collector(len(self.dataset), self.noun, actions)
        for finding in failures:
            self._collector.add(finding)
        with _collect_warnings() as of_source:
            self._read_all(workers or min(self.dataset.reader.useful_threads, _MOST_WORKERS), progress)
        with _collect_warnings():
            found = [*self._pooled_findings(), *self._recipe_findings()]
            if self.checkpoint:
                found += compare_with_checkpoint(self.dataset, self.preparation, self.checkpoint)
        found += [stored.from_warning(warning, self.dataset) for warning in (*of_opening, *of_source)]
        told = set(map(str, of_source))
        found += [Finding("recipe-warning", text) for text in map(str, of_recipe) if text not in told]
        for finding in found:
            self._collector.add(finding)
        self.findings = self.findings_so_far()
        return self

    def findings_so_far(self) -> list[Finding]:
        return [self._with_warning(self._without_harmful_fix(finding)) for finding in self._collector.findings()]

    def _with_warning(self, finding: Finding) -> Finding:
        sizes = self.dataset.splits
        emptied = [repr(split) for split, episodes in finding.episodes.items() if len(episodes) >= sizes[split]]
        if emptied and finding.fix and finding.fix.line.startswith("filter:"):
            told = f"{finding.message} The fix would leave the split {listing(emptied)} empty."
            return dataclasses.replace(finding, message=told)
        return finding

    def _without_harmful_fix(self, finding: Finding) -> Finding:
        if finding.fix is None or not self._recipe.steps:
            return finding
        with _collect_warnings():
            fit = self._recipe.fits.get(self.dataset.reader.name) or next(iter(self._recipe.fits.values()), None)
            fits = recipes.still_plans(finding.fix, self._recipe, fit, self.dataset.schema)
        return finding if fits else dataclasses.replace(finding, fix=None)

    def _bind(self) -> list[Finding]:
        recipe, failures = self._recipe, []
        try:
            recipe = recipe.fit(self.dataset, skip_bad=True) if recipe.needs_fitting else recipe
        except DataError as error:
            failures.append(Finding("recipe-fails", f"It cannot be fitted, so only the data is checked: {error}"))
            preparation = Recipe(recipe.fields, recipe.prepare)
            recipe = Recipe(recipe.fields) if preparation.needs_fitting else preparation
        source = self.dataset.reader.name
        if self.dataset.history and recipe.steps:  # Like the loader, it skips the steps that are already applied.
            self.plan = recipe.for_training(self.dataset)[1][source][1]
            self.plan.warn()
        else:
            self.plan = recipe.plan(self.dataset.schema, source if source in recipe.fits else None)
        self.plan.check(self.dataset)
        self._recipe, self.monitors = recipe, monitors_of(self.plan)
        self.preparation = Plan(self.plan.input, [step for step in self.plan.steps if step.section != "transforms"])
        """The steps of `fields` and `prepare`."""
        self._declared = Plan(self.plan.input, [step for step in self.plan.steps if step.section == "fields"]).schema
        return failures

    def _read_all(self, workers: int, progress: Progress | None) -> None:
        blocks = (block for span in self.dataset.spans for block in self.dataset.blocks(span, self.plan.takes_rows))
        self._done = 0
        with ThreadPool(workers) as pool:
            while batch := list(islice(blocks, workers * (1 if self.is_table else 8))):
                for result in (result for results in pool.map(self._check_with_bisection, batch) for result in results):
                    self._add(result)
                    self._watcher.after_block(result)
                    if progress:
                        progress(self._done, len(self.dataset))

    def _check_with_bisection(self, block: Span) -> list[BlockResult]:
        self._watcher.before_block()
        return [result for _, result in block.bisect(self._check_block, lambda result: result.failed)]

    def _check_block(self, span: Span) -> BlockResult:
        result, source = BlockResult(span, self.is_table, self.dataset.reader.folder), None
        with result.catch_damage(can_filter=False):
            source = with_source_frames(self.dataset.block(span))
        result.frames_in = self.dataset.reader.stated_length(span.split, span.start) if source is None else len(source)
        if source is not None:
            with result.catch_damage(), np.errstate(all="ignore"):
                self._check_episode(source, result)
        return result

    def _check_episode(self, source: Episode, result: BlockResult) -> None:
        episode, clocks = self.preparation.run(source), [field.key for field in self._declared.with_role("time")]
        for field in filter(is_low_dim, source.schema.values()):
            if (self._compares_statistics or field.key in clocks) and len(source) and not field.per_episode:
                with suppress(DataError):  # It is told below, unless `prepare` leaves it out.
                    result.stored_numbers[field.key] = read_matrix(source, field)
        if episode is None:
            return
        if not len(episode):
            if not self.is_table:
                result.report("empty-episode", None, "It has no frames.")
            return
        if not self.is_table:
            result.source_frames = np.arange(len(source))
            check_clock(self._declared, result.stored_numbers, result)
            stored.check_videos(source.with_columns({k: c for k, c in source.columns.items() if k in episode}), result)
        result.source_frames, episode = source_frames_of(episode), without_windows(episode)
        check_cells(episode, result)
        check_quaternions(episode.schema, result)
        check_cameras(episode, result, self._decoding(result))
        if not self.is_table:
            check_motion(episode.schema, result)
            result.digests = np.frombuffer(result.content.digest(), np.uint64)
        if not any(finding.severity == "error" for finding in result.findings) or (self.is_table and not result.failed):
            self._run_recipe(source, result)

    def _decoding(self, result: BlockResult) -> Decoding:
        # Where an episode is one picture, a sample of its frames would be all of them.
        stride = math.ceil(len(self.dataset) / _SINGLE_PICTURES_DECODED) if len(result.source_frames) == 1 else 1
        return "all" if self.full else "headers" if result.span.start % stride else "sample"

    def _run_recipe(self, source: Episode, result: BlockResult) -> None:
        stages = [source]
        for step in self.plan.steps:
            if (output := step.run(stages[-1])) is None or not len(output):
                return
            stages.append(output)
        output = stages[-1]
        measurements = [
            monitor.measure(stages[monitor.number], stages[monitor.number + 1], result) for monitor in self.monitors
        ]
        computed = [key for key, lineage in self.plan.lineage.items() if lineage.computed_by]
        for keys in output.groups(computed):
            if self.full or not any(self.plan.schema[key].is_picture for key in keys):
                for frames in output.chunks(keys):
                    output.read(keys, frames)  # For the errors that it may raise.
        result.measurements, result.is_kept = measurements, True

    def _add(self, result: BlockResult) -> None:
        for finding in result.findings:
            self._collector.add(finding)
        self._compares_statistics &= not result.failed
        counts = self.counts["bad" if result.failed else "read"]
        counts["episodes"] += result.span.episodes
        counts["frames"] += result.frames_in
        self.episodes += len(result.source_frames) if self.is_table else bool(len(result.source_frames))
        self.frames += len(result.source_frames)
        self.pictures, self.decoded = self.pictures + result.pictures, self.decoded + result.decoded
        schema = self.preparation.schema
        for key, matrix in result.numbers.items():
            if is_measurement(schema[key]):
                if key not in self.profiles:
                    self.profiles[key] = Profile(schema[key], matrix.shape[1])
                self.profiles[key].add(matrix)
                self._extremes[key].add(matrix, result)
        if self._compares_statistics:
            known = self._moments.setdefault(result.span.split, {})
            for key, matrix in result.stored_numbers.items():
                moments = Moments.of(matrix)
                known[key] = known[key].merge(moments) if key in known else moments
        for key, texts in result.words.items():
            count_words(self.words.setdefault(key, {}), texts)
        for monitor, measurement in zip(self.monitors, result.measurements, strict=False):
            monitor.add(measurement)
        if not result.failed:
            self._duplicates.add(result)
        # The allowance grows as the check goes on, which spreads the examples over the dataset.
        if result.is_kept and len(self.examples) < 8 + _EXAMPLES * self._done / len(self.dataset):
            self.examples.append(result.span)
        self._done += result.span.episodes

    def _pooled_findings(self) -> Iterator[Finding]:
        scaled = {m.field.key: m for m in reversed(self.monitors) if isinstance(m, RangeMonitor)}
        steps = (step for step in self.plan.steps if step.section == "transforms")
        changed = {key for step in steps for key in step.before if step.after.get(key) is not step.before[key]}
        for key, profile in self.profiles.items():
            monitor = scaled.get(key)
            same_shape = monitor and monitor.field.shape == profile.field.shape
            left_alone = np.isnan(monitor.ends[0]) if monitor and same_shape else False
            for finding in constant_dimensions(profile, left_alone):
                # A further step could not be added after those that already change the field.
                yield dataclasses.replace(finding, fix=None) if key in changed else finding
            yield from self._extremes[key].outliers(profile, self.episodes)
        yield from self._duplicates.findings()
        yield from undeclared_quaternions(self.preparation.schema)
        yield from stored.stale_statistics(self.dataset, self._moments if self._compares_statistics else {})

    def _recipe_findings(self) -> Iterator[Finding]:
        if self.plan.steps and not self.examples and not self._collector.has_damage:
            yield Finding("recipe-warning", f"The recipe keeps no {self.noun}. Check its filters.")
        for monitor in self.monitors:
            yield from (dataclasses.replace(finding, is_total=True) for finding in monitor.findings())
        with suppress(DataError):  # It is among the findings already.
            yield from recipes.round_trip_errors(round_trips(self.plan, Scanner(self.dataset, skip_bad=True)))
        yield from recipes.without_inverse(self.plan)
