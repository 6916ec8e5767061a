"""Estimate a rewrite's size and time by doing a little of it in a temporary folder."""

from __future__ import annotations

import bisect
import dataclasses
import random
import tempfile
import time
from itertools import accumulate, islice
from typing import NamedTuple

from refold.data.splits import Span
from refold.engines.base import Worker
from refold.rewriting.job import Job
from refold.rewriting.task import Order, survey_task, write_task
from refold.storage import as_location
from refold.utils.threads import usable_cores

_MOST_EPISODES = 40
_FEWEST_EPISODES = 4
_BUDGET_SECONDS = 2


class Estimate(NamedTuple):
    sampled: int
    kept: int
    bytes_before: int
    bytes_after: int
    seconds: float
    workers: int


def estimate(job: Job, workers: int | None) -> Estimate:
    total, workers = len(job.dataset), workers or usable_cores()
    spans = [task.span for task in job.tasks]
    starts = [0, *accumulate(span.episodes for span in spans)]
    sampled, kept, written, seconds = 0, 0, 0, []
    with tempfile.TemporaryDirectory(prefix="refold-") as scratch:
        trial = dataclasses.replace(job, folder=as_location(scratch), run=None)
        for position in random.Random(0).sample(range(total), min(total, _MOST_EPISODES)):
            number = bisect.bisect_right(starts, position) - 1
            index = spans[number].start + position - starts[number]
            blocks = job.dataset.blocks(spans[number], job.takes_rows)
            count = next(block.episodes for block in blocks)
            index = min(index, spans[number].stop - count)
            task = job.tasks[number]._replace(span=Span(spans[number].split, index, index + count))
            sampled += count
            began = time.perf_counter()
            order = Order(task)
            if trial.writer.NEEDS_SURVEY:
                survey = survey_task(trial, task, Worker())
                arranged = trial.writer.arrange([survey.kept if other.number == number else [] for other in job.tasks])
                order = Order.after(task, survey, next(islice(arranged, number, None)))
            outcome = write_task(trial, order, Worker())
            seconds.append(time.perf_counter() - began)
            kept, written = kept + outcome.kept, written + sum(outcome.files.values())
            if sampled >= total or (len(seconds) >= _FEWEST_EPISODES and sum(seconds) > _BUDGET_SECONDS):
                break
    scale = total / max(1, sampled)
    warm = seconds[1:] or seconds or [0]  # The first also pays for loading the codecs.
    duration = sum(warm) / len(warm) * len(seconds) * scale / min(workers, usable_cores())
    before = sum(task.size for task in job.tasks)
    return Estimate(sampled, round(kept * scale), before, round(written * scale), duration, workers)
