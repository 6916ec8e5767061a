"""The output folder, from claiming it to committing it. It is consistent wherever the process dies.

While a rewrite runs, `.refold/` holds a lock, the claim that says whose files these are, and the ledger of
finished tasks. The format's manifest is written last, so a partial output never opens as a dataset.
"""

from __future__ import annotations

import errno
import glob
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Any

from refold.data.history import Rewrite
from refold.engines.tasks import source_fingerprint
from refold.errors import MetadataError, RefoldError, UsageError, listing, warn
from refold.formats.base import Finished
from refold.formats.provenance import CLAIM_FILE, MARKERS_FOLDER, PROVENANCE_FILE, WORK_FOLDER, Provenance
from refold.rewriting.job import Job
from refold.rewriting.task import Outcome
from refold.storage import FileInfo, Location, Lock, final_name
from refold.utils.fingerprint import fingerprint

_LOCK_FILE = f"{WORK_FOLDER}/lock"
_DESKTOP_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


class Destination:
    _lock: Lock
    _is_committing = False

    def __init__(self, job: Job) -> None:
        self._job = job
        self._folder = job.folder
        self._work = job.folder / WORK_FOLDER
        self._claim_file = job.folder / CLAIM_FILE
        self._markers = job.folder / MARKERS_FOLDER
        self._owner = fingerprint([job.identity, *(str(s.folder.resolve()) for s in job.dataset.reader.sources)])
        self._source = source_fingerprint(job.dataset)

    def _job_id(self, identity: str) -> str:
        return fingerprint([identity, self._job.own_code, self._source])

    @contextmanager
    def claim(self, overwrite: bool, prepare: Callable[[], None]) -> Iterator[Provenance | None]:
        """Hold the folder. Yields the record of this very job if it has finished before.

        Otherwise `prepare` is called first. If it raises, whatever the folder held is still there.
        """
        existed = self._folder.exists()
        claim_and_record(self._folder)  # Before the lock is made, so that a stranger's folder is not touched at all.
        with ExitStack() as held:
            pruning = held.enter_context(ExitStack())  # It comes after the lock has gone.
            self._lock = held.enter_context((self._folder / _LOCK_FILE).lock())
            self.check_lock()
            pruning.callback((self._work if existed else self._folder).prune)
            try:
                finished = self._take_over(overwrite, prepare)
            except RefoldError:
                if self._lock.is_held() and not self._claim_file.exists():  # A refusal leaves no survey behind.
                    self._tidy()
                raise
            try:
                yield finished
            except BaseException as error:
                # A bucket that has failed would only be waited for again.
                is_out_of_reach = isinstance(error, OSError) and self._folder.is_remote
                may_remove = not finished and not self._is_committing and not is_out_of_reach
                if may_remove and self._lock.is_held() and not self._markers.files():
                    self.abandon()
                raise

    def check_lock(self) -> None:
        if not self._lock.is_held():
            raise UsageError(f"another refold is writing to {self._folder}. Wait for it, or stop it.")

    def _take_over(self, overwrite: bool, prepare: Callable[[], None]) -> Provenance | None:
        claim, record = claim_and_record(self._folder)
        finished = record is not None and (self._folder / record.manifest).exists()
        # The user's own code may have changed where no hash looks, so for that --overwrite starts afresh.
        if claim and claim["owner"] == self._owner and not finished and not (overwrite and self._job.own_code):
            prepare()
            self.check_lock()
            self._claim_file.write_json({**claim, "run": self._job.run})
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
        self.check_lock()
        if claim:  # Any workers that its run has left behind must stop writing before their files are removed.
            with suppress(OSError):  # On a full disk, removing them is what makes room.
                self._claim_file.write_json({**claim, "run": None})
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
        alike = sorted((n for n in _data_among(files) if _matches(n, record.patterns)), key=lambda n: files[n].modified)
        if added := alike[record.file_count or len(alike) :]:
            raise UsageError(
                f"the destination {self._folder} has more files than refold wrote, and --overwrite could not tell "
                f"them apart. Move yours out. The newest are: {listing(added, 4)}."
            )

    def _objection_to(self, record: Provenance) -> str | None:
        identity = self._job.identity_in(Rewrite.from_dict(record.history[-1])) if record.history else ""
        if record.job != self._job_id(identity) or not self._job.dataset.reader.is_stored:
            return "holds the output of another job"
        if record.metadata not in (None, self._job.metadata):
            return "holds an output that is older than its source's metadata"
        if record.summary["skipped"] and not self._job.skip_bad:
            return "holds an output that was made with --skip-bad, and lacks some episodes"
        written = (self._folder / PROVENANCE_FILE).info()
        # A bucket tells the time in whole seconds.
        if written and any(
            info.modified > written.modified + self._folder.is_remote
            for info in self._job.dataset.reader.files.values()
        ):
            return "holds an output that is older than its source"
        size = sum(size for name, size in self._data_files().items() if _matches(name, record.patterns))
        return None if size == record.summary["bytes_after"] else "holds an output whose files have changed since"

    def _write_claim(self, owner: str | None, manifest: str, patterns: Sequence[str]) -> None:
        self._claim_file.write_json(
            {"owner": owner, "run": self._job.run, "manifest": manifest, "patterns": list(patterns)}
        )

    def _data_files(self) -> dict[str, int]:
        return _data_among(self._folder.files(deep=True))

    def _clear(self, manifest: str, patterns: Sequence[str]) -> None:
        # The manifest goes first, which also makes room on a full disk for the ownerless claim.
        (self._folder / manifest).remove()
        if not self._claim_file.exists():
            self._write_claim(None, manifest, patterns)
        self._markers.remove_all(self._markers.files())
        ours = [name for name in self._folder.files(deep=True) if _matches(name, patterns)]
        # Among the JSON files are the manifests of any datasets inside.
        self._remove([name for name in ours if name.endswith(".json")])
        self._remove([name for name in ours if not name.endswith(".json")])
        self._remove([name for name in self._folder.files() if _is_record(name)])
        tops = [pattern.partition("/")[0] for pattern in patterns if "/" in pattern]
        for name in self._folder.folders():  # A write that failed has left only its folder.
            if _matches(name, tops):
                (self._folder / name).prune()

    def _remove(self, names: Sequence[str]) -> None:
        self._folder.remove_all(names)
        for top in {name.partition("/")[0] for name in names if "/" in name}:
            (self._folder / top).prune()

    def _tidy(self) -> None:
        self._markers.remove_all(self._markers.files())
        left = (f"{WORK_FOLDER}/{name}" for name in self._work.files(deep=True))
        self._folder.remove_all(name for name in left if name not in (_LOCK_FILE, CLAIM_FILE))
        self._claim_file.remove()

    def abandon(self) -> None:
        """Remove all that this job wrote, where none of it is worth resuming."""
        self._clear(self._job.writer.manifest, self._job.patterns)
        self._tidy()

    def commit(
        self, finished: Finished, outcomes: Iterable[Outcome], history: list[dict[str, Any]], summary: dict[str, Any]
    ) -> Provenance:
        writer, wanted, files = self._job.writer, set(finished.files), self._folder.files(deep=True)
        if changed := [name for outcome in outcomes for name in outcome.changed_among(files)]:
            message = f"{listing(changed, 4)} changed after it was written. Run the same command again to fix that"
            raise OSError(errno.EIO, message, str(self._folder))
        self.check_lock()
        self._is_committing = True
        patterns, manifest = self._job.patterns, finished.manifest
        ours = {name: size for name, size in _data_among(files).items() if _matches(name, patterns)}
        self._remove([name for name in ours if name not in wanted])
        self._remove([name for name in files if _is_record(name) and name != final_name(name)])
        size = len(manifest) if isinstance(manifest, bytes) else files[str(manifest.below(self._folder))].size
        size += sum(size for name, size in ours.items() if name in wanted)
        record = Provenance(
            job=self._job_id(self._job.identity),
            metadata=self._job.metadata,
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
        if isinstance(manifest, bytes):
            (self._folder / writer.manifest).write(manifest)
        else:
            manifest.copy_to(self._folder / writer.manifest)
        self._tidy()
        return record


def claim_and_record(folder: Location) -> tuple[dict[str, Any] | None, Provenance | None]:
    """Those that a destination holds. One with neither is refused unless it is empty."""
    if folder.exists() and not folder.is_folder():
        raise UsageError(f"the destination {folder} is a file. Name a folder.")
    if any(found := _read_claim_and_record(folder)):
        return found
    others = [name for name in (*folder.files(), *folder.folders()) if name not in (WORK_FOLDER, *_DESKTOP_LITTER)]
    # Asked again, since a run that has started meanwhile wrote its claim before anything else.
    if others and not any(found := _read_claim_and_record(folder)):
        raise UsageError(
            f"the destination {folder} holds files that refold did not write ({listing(others, 4)}). "
            "Choose a new or empty folder. --overwrite replaces only an earlier refold output."
        )
    return found


def _read_claim_and_record(folder: Location) -> tuple[dict[str, Any] | None, Provenance | None]:
    claim, record = None, None
    if (folder / CLAIM_FILE).exists():
        try:
            claim = (folder / CLAIM_FILE).read_json()
        except MetadataError:  # As after a power cut. The folder is ours, but of which job is lost.
            claim = {"owner": None}
    with suppress(MetadataError):
        record = Provenance.read(folder)
    return claim, record


def _data_among(files: Mapping[str, FileInfo]) -> dict[str, int]:
    return {
        name: info.size
        for name, info in files.items()
        if not name.startswith(f"{WORK_FOLDER}/") and name not in _DESKTOP_LITTER and not _is_record(name)
    }


def _is_record(name: str) -> bool:
    return final_name(name).rpartition("/")[2] == PROVENANCE_FILE


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(final_name(name), pattern) for pattern in patterns)
