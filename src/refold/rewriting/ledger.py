"""What is finished of a rewrite: the survey, and a marker for each task. A rerun does only the rest."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from refold.engines.tasks import Task
from refold.errors import MetadataError
from refold.formats.provenance import MARKERS_FOLDER, WORK_FOLDER
from refold.rewriting.job import Job
from refold.rewriting.spool import Spool
from refold.rewriting.survey import Survey
from refold.rewriting.task import Order, Outcome
from refold.storage import FileInfo
from refold.utils.fingerprint import fingerprint


class Ledger:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._markers = job.folder / MARKERS_FOLDER
        self._saved_surveys = job.folder / WORK_FOLDER / "surveys"
        self._can_recall = job.dataset.reader.is_stored
        self.surveys = Spool(len(job.tasks), lambda data: Survey(**data))
        self.outcomes = Spool(len(job.tasks), lambda data: Outcome(**data))
        self._arrangements: Spool[Any] = Spool(len(job.tasks), lambda data: data)

    def recall_surveys(self) -> None:
        """Those of an earlier run that still hold."""
        saved = self._saved_surveys.files()
        list(self._saved_surveys.each(self._recall_survey, (t for t in self._job.tasks if _file_of(t) in saved)))

    def _recall_survey(self, task: Task) -> None:
        with suppress(MetadataError, KeyError, TypeError):
            data = (self._saved_surveys / _file_of(task)).read_json()
            if data["stamp"] == self._survey_stamp(task) and self._can_recall:
                self.surveys.put(task.number, vars(Survey(**data["survey"])))

    def note_survey(self, task: Task, survey: Survey) -> None:
        saved = {"stamp": self._survey_stamp(task), "survey": vars(survey)}
        (self._saved_surveys / _file_of(task)).write(json.dumps(saved).encode())
        self.surveys.put(task.number, vars(survey))

    def _survey_stamp(self, task: Task) -> str:
        return fingerprint([self._job.stamp(task), self._job.skip_bad])

    def arrange(self) -> None:
        """Let the writer number the surveyed episodes. A task whose numbers have changed is redone."""
        for number, arrangement in enumerate(self._job.writer.arrange(self.surveys.view(lambda survey: survey.kept))):
            self._arrangements.put(number, arrangement)

    def _order(self, task: Task) -> Order:
        if not self._job.writer.NEEDS_SURVEY:
            return Order(task)
        return Order.after(task, self.surveys[task.number], self._arrangements[task.number])

    def _stamp(self, order: Order) -> str:
        return fingerprint([self._job.stamp(order.task), order[1:]])

    def recall_outcomes(self) -> None:
        """What the tasks of an earlier run left, where it still holds. Any other marker is withdrawn."""
        if markers := self._markers.files():
            files = self._job.folder.files(deep=True)
            marked = (task for task in self._job.tasks if _file_of(task) in markers)
            list(self._markers.each(lambda task: self._recall_outcome(task, files), marked))

    def _recall_outcome(self, task: Task, files: Mapping[str, FileInfo]) -> None:
        marker = self._markers / _file_of(task)
        with suppress(MetadataError, KeyError, TypeError):
            data = marker.read_json()
            outcome = Outcome(**data["outcome"])
            may_count = (self._job.skip_bad or not outcome.skipped) and self._can_recall
            if may_count and data["stamp"] == self._stamp(self._order(task)) and not outcome.changed_among(files):
                self.outcomes.put(task.number, data["outcome"])
                return
        marker.remove()

    def open_orders(self) -> Iterator[Order]:
        return (self._order(task) for task in self._job.tasks if not self.outcomes.has(task.number))

    def mark(self, order: Order, outcome: Outcome) -> None:
        marker = {"stamp": self._stamp(order), "outcome": vars(outcome)}
        (self._markers / _file_of(order.task)).write(json.dumps(marker).encode())
        self.outcomes.put(order.task.number, vars(outcome))


def _file_of(task: Task) -> str:
    return f"{task.number}.json"
