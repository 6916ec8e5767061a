"""One rewrite, checked and ready to run."""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

from refold._version import __version__
from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.history import Rewrite
from refold.data.schema import Schema
from refold.engines.tasks import Task, plan_tasks
from refold.errors import UsageError, suggest, warn
from refold.formats.base import FORMATS, Format, Output, Writer
from refold.formats.following import run_with_source_frames, unfollowed
from refold.formats.provenance import CLAIM_FILE, TRACE_FILE
from refold.formats.subtask_ranges import SubtaskRanges
from refold.recipe.history import AppliedStep, History
from refold.recipe.plan import Plan
from refold.storage import FileInfo, Location
from refold.transforms.ops import Keep, Move
from refold.utils.fingerprint import fingerprint
from refold.utils.limits import METADATA_BYTES

_METADATA_SUFFIXES = (".json", ".jsonl", ".parquet", ".txt")


@dataclass(frozen=True, eq=False)
class Job:
    """Make one with `plan_job`."""

    dataset: Dataset
    folder: Location
    plan: Plan
    """The steps that are applied."""
    format: str
    record: Rewrite
    """This rewrite's entry in the history, less what describes the source."""
    own_code: str = ""
    """A fingerprint of the source code of the user's own steps and formats, which are named but not held."""
    options: Mapping[str, Any] = field(default_factory=dict)
    skip_bad: bool = False
    left_for_loader: tuple[str, ...] = ()
    by_meaning: bool = False
    run: str | None = field(default_factory=partial(secrets.token_hex, 8))
    """It writes only while the destination's claim names this run. None for a trial, which claims nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what it has worked out. The plan goes as its steps' data, and the dataset as where it lies."""
        given = (getattr(self, each.name) for each in fields(self))
        return _received, (FORMATS[self.format], *given)

    @property
    def is_remote(self) -> bool:
        return self.folder.is_remote or self.dataset.reader.is_remote

    @property
    def patterns(self) -> list[str]:
        """Globs that cover every file that it may write, `refold.json` aside."""
        return [*self.writer.patterns, TRACE_FILE]

    @cached_property
    def tasks(self) -> list[Task]:
        return plan_tasks(self.dataset)

    @cached_property
    def writer(self) -> Writer:
        writer_class = FORMATS[self.format]().writer()
        for name in self.options:
            if name not in writer_class.OPTIONS:
                raise UsageError(
                    f"the format {self.format} has no option {name!r}. {suggest(name, writer_class.OPTIONS)}"
                )
        reader = self.dataset.reader
        whole = Dataset(reader).spans == self.dataset.spans and len(reader.sources) == 1
        is_copy = whole and all(step.section == "fields" for step in self.plan.steps)
        computed = {key for key, lineage in self.plan.lineage.items() if lineage.computed_by}
        computed.update(self._subtask_ranges.times if self._cuts_frames else ())
        folder = self.folder.guarded(self.check_claim) if self.run else self.folder
        output = Output(self.dataset, self.schema, folder, self.tasks, self.options, is_copy, computed, self.by_meaning)
        return writer_class(replace(output, inputs=self._inputs, cuts_frames=self._cuts_frames))

    @cached_property
    def _inputs(self) -> dict[str, frozenset[str]]:
        return {key: lineage.inputs for key, lineage in self.plan.lineage.items()}

    @property
    def _cuts_frames(self) -> bool:
        return any(isinstance(op, Keep) and op.cuts_frames for step in self.plan.steps for op in step.ops)

    @cached_property
    def _subtask_ranges(self) -> SubtaskRanges:
        return SubtaskRanges(self.dataset.schema, self.plan.schema, self._inputs)

    def output_of(self, source: Episode) -> Episode | None:
        """The episode that the writer is given, unless a step drops it."""
        ranges = self._subtask_ranges
        is_followed = ranges.keys or self.writer.needs_source_frames
        episode = run_with_source_frames(self.plan.run, source) if is_followed else self.plan.run(source)
        if episode is None:
            return None
        episode = episode.with_columns(episode.columns, self.schema)
        return ranges.follow(episode) if ranges.keys else episode

    def check_claim(self) -> None:
        """Keeps a process that was stalled or cut off from writing into the output of the run that took over."""
        try:
            run = json.loads((self.folder / CLAIM_FILE).read()).get("run")
        except FileNotFoundError:
            raise UsageError(
                f"this run's claim is not in {self.folder}. If another refold has taken over, leave it to that. "
                "On a cluster, choose a bucket, or a folder that all nodes share."
            ) from None
        if run != self.run:
            raise UsageError(f"another refold is writing to {self.folder}. Wait for it, or stop it.")

    @cached_property
    def conflicts(self) -> dict[str, str]:
        """The output fields that merged sources cannot share, each with the reason."""
        found, optional = {}, FORMATS[self.format]().writer().OPTIONAL_KEYS
        for key, output in self.plan.schema.items():
            for source in sorted(self.plan.lineage[key].inputs) if key in self.plan.lineage else [key]:
                conflict = None if source in optional else self.dataset.reader.conflicts.get(source)
                if conflict and (not conflict.is_of_size or (output.is_picture and output.is_ragged)):
                    name = key if key == source else f"{key}, from {source}"
                    found[key] = f"{name}: {conflict.reason}"
        return found

    @cached_property
    def schema(self) -> Schema:
        """What the writer is given."""
        schema = Move(drop=list(self.conflicts)).reshape(self.plan.schema) if self.conflicts else self.plan.schema
        return self._subtask_ranges.with_fractions(schema) if self._cuts_frames else schema

    @cached_property
    def takes_rows(self) -> bool:
        """Whether a table's rows go through many at a time."""
        return self.writer.TAKES_ROWS and self.plan.takes_rows and not self.plan.stored_trace_keys

    def announce(self, allow_loss: bool, about_storage: bool = True) -> None:
        """Say what the user should know before any work starts, and stop if data would be lost unasked."""
        redone = (
            FORMATS[self.format]().writer().RECOMPUTED_KEYS
            if self.format.startswith(self.dataset.reader.format)
            else ()
        )
        differences = [text for key, text in self.conflicts.items() if key not in redone]
        what = "the sources differ in these fields"
        if len({source.format.partition("-")[0] for source in self.dataset.reader.sources}) > 1:
            what = f"each format has its own keys, so convert the sources to one format first. As they are, {what}"
        _refuse_or_warn(what, differences, allow_loss)
        self.admit_losses(self.writer.losses, allow_loss)
        self.plan.warn(about_storage=about_storage)
        followed = [*self.writer.followed, *self._subtask_ranges.keys]
        for note in (*self.writer.notes, *unfollowed(self.writer.output, self.format, followed)):
            warn(note)
        if not self.skip_bad:
            self.dataset.check_files()

    def admit_losses(self, losses: Sequence[str], allow_loss: bool) -> None:
        _refuse_or_warn(f"{self.format} cannot hold all of this dataset", losses, allow_loss)

    @cached_property
    def identity(self) -> str:
        """What is asked for, whatever the content of the source's data files."""
        asked = [
            self.record.to_dict(),
            self.format,
            dict(self.options),
            self.dataset.spans,
            self.dataset.schema.portable().to_dict(usual_roles=False),  # Readers' notes may change with any release.
        ]
        read = [reader.options for reader in self.dataset.reader.sources]
        return fingerprint([*asked, repr([sorted(own.items()) for own in read])] if any(read) else asked)

    def identity_in(self, entry: Rewrite) -> str:
        """What `identity` was to the refold that wrote this entry, if the entry asks for the same as this job.

        The first release hashed schemas that have since gained roles and notes, so its own are taken from the entry.
        """
        if not entry.is_from_first_release:
            return self.identity
        recorded = entry.source["schema"]
        if _request(entry, Schema.from_dict(recorded)) != _request(self.record, self.dataset.schema):
            return self.identity
        ran = History([entry.to_dict()]).steps if entry.applied else ()
        if not all(map(AppliedStep.is_same_as, ran, self.plan.listed)):
            return self.identity  # A step does something else today.
        asked = replace(entry, source={}, renamed={}).to_dict()
        return fingerprint([asked, self.format, dict(self.options), self.dataset.spans, recorded])

    @cached_property
    def metadata(self) -> str:
        """A fingerprint of what the source says about its episodes, such as their tasks. Any task may depend on it."""
        reader = self.dataset.reader
        names = [name for name in self._other_files if name.lower().endswith(_METADATA_SUFFIXES)]
        names = [name for name in names if reader.files[name].size <= METADATA_BYTES]
        hashes = reader.folder.each(lambda name: hashlib.sha256(reader.locate(name).read()).hexdigest(), names)
        return fingerprint([list(hashes), self.dataset.history])

    @cached_property
    def _other_files(self) -> dict[str, FileInfo]:
        reader = self.dataset.reader
        sharded = {name for shards in reader.shards.values() for shard in shards for name in shard.files}
        return {name: info for name, info in sorted(reader.files.items()) if name not in sharded}

    @cached_property
    def _shared_inputs(self) -> str:
        return fingerprint([self.identity, self.metadata, self._other_files, self.own_code, __version__])

    def stamp(self, task: Task) -> str:
        """Everything that a task's bytes depend on. Its marker counts only while this is the same."""
        inputs = [self.dataset.reader.files.get(name) for name in task.files]
        return fingerprint([self._shared_inputs, task, len(self.tasks), inputs])


def _request(rewrite: Rewrite, source: Schema) -> str:
    """A fingerprint of what was asked and read, without the parts that releases describe differently."""
    states = [fit["states"] for fit in rewrite.recipe.get("fitted", {}).values()]
    arrays = {key: (field.dtype, field.shape) for key, field in source.items()}
    return fingerprint([{**rewrite.recipe, "fitted": states}, rewrite.applied, rewrite.undid, arrays, source.fps])


def _received(format: type[Format], *given: Any) -> Job:
    job = Job(*given)
    FORMATS.add(job.format, format)
    return job


def _refuse_or_warn(heading: str, losses: Sequence[str], allow_loss: bool) -> None:
    if losses and not allow_loss:
        items = "".join(f"\n  - {loss}" for loss in losses)
        raise UsageError(f"{heading}:{items}\nDrop these, or pass --allow-loss.")
    for loss in losses:
        warn(f"lost: {loss}")
