"""The output folder, from claiming it to committing it. It is consistent wherever the process dies.

While a rewrite runs, `.refold/` holds a lock, the claim that says whose files these are, and one marker for
each finished task. The format's manifest is written last, so a partial output never opens as a dataset.
"""

from __future__ import annotations

import glob
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Any

from refold.data.errors import MetadataError, UsageError, listing, warn
from refold.data.fingerprint import fingerprint
from refold.data.storage import Location, final_name
from refold.formats.base import Finished, Task
from refold.formats.provenance import PROVENANCE_FILE, WORK_FOLDER, Provenance
from refold.rewriting.job import Job, Outcome
from refold.rewriting.survey import Survey
from refold.rewriting.tasks import source_fingerprint

_CLAIM_FILE = "claim.json"
_DESKTOP_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


class Destination:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._folder = job.folder
        self._work = job.folder / WORK_FOLDER
        self._claim_file = self._work / _CLAIM_FILE
        self._markers = self._work / "tasks"
        self._survey_file = self._work / "survey.json"
        self._arrangement: Sequence[Any] = ()
        self._owner = fingerprint([job.identity, *(str(s.folder.resolve()) for s in job.dataset.reader.sources)])
        self._job_id = fingerprint([job.identity, job.code, source_fingerprint(job.dataset)])

    @contextmanager
    def claim(self, overwrite: bool, prepare: Callable[[], None] | None = None) -> Iterator[Provenance | None]:
        """Hold the folder. Yields the record of this very job if it has finished before.

        Otherwise `prepare` is called first. If it raises, whatever the folder held is still there.
        """
        existed = self._folder.exists()
        look_at(self._folder)  # Before the lock is made, so that a stranger's folder is not touched at all.
        with (self._work / "lock").lock() as locked:
            if not locked:
                raise UsageError(f"another refold is writing to {self._folder}. Wait for it, or stop it.")
            claimed = False
            try:
                finished = self._take_over(overwrite, prepare or (lambda: None))
                claimed = finished is None
                yield finished
            except BaseException:
                if claimed and not self._markers.files():
                    self.abandon()
                raise
            finally:
                if not self._claim_file.exists():
                    (self._work / "lock").remove()
                    (self._work if existed else self._folder).prune()

    def _take_over(self, overwrite: bool, prepare: Callable[[], None]) -> Provenance | None:
        claim, record = look_at(self._folder)
        finished = record is not None and (self._folder / record.manifest).exists()
        # The user's own code may have changed where no hash looks, so for that --overwrite starts afresh.
        if claim and claim["owner"] == self._owner and not finished and not (overwrite and self._job.code):
            prepare()
            return None
        if record and not overwrite:
            objection = self._objection_to(record)
            if objection is None:
                self._tidy()
                return record
            raise UsageError(f"the destination {self._folder} {objection}. Pass --overwrite, or choose another.")
        if claim and not overwrite:
            raise UsageError(
                f"the destination {self._folder} holds the unfinished output of another job. "
                "Run that job's command to finish it, pass --overwrite, or choose another folder."
            )
        if record and finished:
            self._refuse_added_files(record)
        prepare()
        if record:
            self._clear(record.manifest, record.patterns)
        elif claim:
            self._clear(claim.get("manifest", self._job.writer.manifest), claim.get("patterns", self._job.patterns))
        if kept := list(self._data_files()):
            warn(f"{listing(kept, 4)} in {self._folder} did not come from refold, and stays.")
        self._write_claim(self._owner, self._job.writer.manifest, self._job.patterns)
        return None

    def _refuse_added_files(self, record: Provenance) -> None:
        files = self._folder.files(deep=True)
        alike = sorted((n for n in self._data_files() if _matches(n, record.patterns)), key=lambda n: files[n].modified)
        if added := alike[record.file_count or len(alike) :]:
            raise UsageError(
                f"the destination {self._folder} has more files than refold wrote, and --overwrite could not tell "
                f"them apart. Move yours out. The newest are: {listing(added, 4)}."
            )

    def _objection_to(self, record: Provenance) -> str | None:
        if record.job != self._job_id or not self._job.dataset.reader.files:  # Data in memory has no fingerprint.
            return "holds the output of another job"
        if record.summary["skipped"] and not self._job.skip_bad:
            return "holds an output that was made with --skip-bad, and lacks some episodes"
        written = (self._folder / PROVENANCE_FILE).info()
        if written and any(info.modified > written.modified for info in self._job.dataset.reader.files.values()):
            return "holds an output that is older than its source"
        size = sum(size for name, size in self._data_files().items() if _matches(name, record.patterns))
        return None if size == record.summary["bytes_after"] else "holds an output whose files have changed since"

    def _write_claim(self, owner: str | None, manifest: str, patterns: Sequence[str]) -> None:
        self._claim_file.write_json({"owner": owner, "manifest": manifest, "patterns": list(patterns)})

    def _data_files(self) -> dict[str, int]:
        return {
            name: info.size
            for name, info in self._folder.files(deep=True).items()
            if not name.startswith(f"{WORK_FOLDER}/") and name not in _DESKTOP_LITTER and not _is_record(name)
        }

    def _clear(self, manifest: str, patterns: Sequence[str]) -> None:
        # The manifest goes first, which also makes room on a full disk for the ownerless claim.
        (self._folder / manifest).remove()
        if not self._claim_file.exists():
            self._write_claim(None, manifest, patterns)
        self._remove_markers()
        ours = [name for name in self._folder.files(deep=True) if _matches(name, patterns)]
        # Among the JSON files are the manifests of any datasets inside.
        self._remove(sorted(ours, key=lambda name: not name.endswith(".json")))
        self._remove(name for name in self._folder.files() if _is_record(name))

    def _remove(self, names: Iterable[str]) -> None:
        folders = set()
        for name in list(names):
            (self._folder / name).remove()
            folders.update(name.split("/")[:-1][:1])
        for name in folders:
            (self._folder / name).prune()

    def _remove_markers(self) -> None:
        for name in self._markers.files():
            (self._markers / name).remove()

    def _tidy(self) -> None:
        self._remove_markers()
        for name in self._work.files(deep=True):
            if name not in ("lock", self._claim_file.name):
                (self._work / name).remove()
        self._claim_file.remove()

    def abandon(self) -> None:
        """Remove all that this job wrote, where none of it is worth resuming."""
        self._clear(self._job.writer.manifest, self._job.patterns)
        self._tidy()

    def earlier_surveys(self) -> dict[int, Survey]:
        """Those of an earlier run that still hold, by task."""
        try:
            saved = self._survey_file.read_json()
            stamps = {task.number: self._survey_stamp(task) for task in self._job.tasks}
            return {number: Survey(**saved[stamp]) for number, stamp in stamps.items() if stamp in saved}
        except (MetadataError, TypeError):
            return {}

    def _survey_stamp(self, task: Task) -> str:
        return fingerprint([self._job.stamp(task), self._job.skip_bad])

    def arrange(self, surveys: Sequence[Survey]) -> None:
        """Keep the surveys, and let the writer number their episodes. A task whose numbers changed is redone."""
        saved = {self._survey_stamp(task): vars(survey) for task, survey in zip(self._job.tasks, surveys, strict=True)}
        self._survey_file.write(json.dumps(saved).encode())
        arranged = self._job.writer.arrange([survey.kept for survey in surveys])
        self._arrangement = [[own, s.kept, s.skipped] for own, s in zip(arranged, surveys, strict=True)]

    def _stamp(self, task: Task) -> str:
        stamp = self._job.stamp(task)
        return fingerprint([stamp, self._arrangement[task.number]]) if self._arrangement else stamp

    def _marker(self, task: Task) -> Location:
        return self._markers / f"{task.number}.json"

    def finished_outcome(self, task: Task) -> Outcome | None:
        """What an earlier run of this task left, if it still holds. Otherwise its marker is withdrawn."""
        marker = self._marker(task)
        if not marker.exists():
            return None
        try:
            data = marker.read_json()
            outcome = Outcome(**data["outcome"])
            sizes = {name: info.size for name in outcome.files if (info := (self._folder / name).info())}
            allowed = (self._job.skip_bad or not outcome.skipped) and self._job.dataset.reader.files
            if data["stamp"] == self._stamp(task) and sizes == outcome.files and allowed:
                return outcome
        except (MetadataError, KeyError, TypeError):
            pass
        marker.remove()
        return None

    def mark(self, task: Task, outcome: Outcome) -> None:
        self._marker(task).write(json.dumps({"stamp": self._stamp(task), "outcome": vars(outcome)}).encode())

    def commit(self, finished: Finished, history: list[dict[str, Any]], summary: dict[str, Any]) -> Provenance:
        writer, wanted = self._job.writer, set(finished.files)
        ours = {name: size for name, size in self._data_files().items() if _matches(name, self._job.patterns)}
        self._remove(name for name in ours if name not in wanted)
        self._remove(name for name in self._folder.files(deep=True) if _is_record(name) and name != final_name(name))
        manifest = finished.manifest
        size = len(manifest) if isinstance(manifest, bytes) else manifest.parent.files()[manifest.name].size
        size += sum(size for name, size in ours.items() if name in wanted)
        record = Provenance(
            job=self._job_id,
            history=history,
            output=writer.recorded_schema().to_dict(),
            summary={**summary, "bytes_after": size},
            manifest=writer.manifest,
            file_count=len(wanted & ours.keys()) + 1,
            patterns=list(self._job.patterns),
            remembered=dict(writer.remembered),
        )
        for folder, own_manifest in finished.parts.items():
            inside = f"{glob.escape(folder)}/"
            patterns = [pattern.removeprefix(inside) for pattern in record.patterns if pattern.startswith(inside)]
            own = {"job": fingerprint([record.job, folder]), "manifest": own_manifest, "patterns": patterns}
            (self._folder / folder / PROVENANCE_FILE).write_json({**record.model_dump(), **own})
        (self._folder / PROVENANCE_FILE).write_json(record.model_dump())
        (self._folder / writer.manifest).write(manifest)
        self._tidy()
        return record


def look_at(folder: Location) -> tuple[dict[str, Any] | None, Provenance | None]:
    """The claim and the record that a destination holds. One with neither must be empty."""
    if folder.exists() and not folder.is_folder():
        raise UsageError(f"the destination {folder} is a file. Name a folder.")
    # Listed first: a run that starts meanwhile writes its claim before anything else.
    names = [*folder.files(), *folder.folders()]
    claim, record = None, None
    if (file := folder / WORK_FOLDER / _CLAIM_FILE).exists():
        try:
            claim = file.read_json()
        except MetadataError:  # As after a power cut. The folder is ours, but of which job is lost.
            claim = {"owner": None}
    with suppress(MetadataError):
        record = Provenance.read(folder)
    others = [name for name in names if name not in (WORK_FOLDER, *_DESKTOP_LITTER)]
    if others and claim is None and record is None:
        raise UsageError(
            f"the destination {folder} holds files that refold did not write ({listing(others, 4)}). "
            "Choose a new or empty folder. --overwrite replaces only an earlier refold output."
        )
    return claim, record


def _is_record(name: str) -> bool:
    return final_name(name).rpartition("/")[2] == PROVENANCE_FILE


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(final_name(name), pattern) for pattern in patterns)
