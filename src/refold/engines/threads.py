"""The local engine: threads, since the codecs release the GIL."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from refold.engines.base import Engine, R, T, W, Worker
from refold.utils.threads import ThreadPool, keep_freed_memory, usable_cores


class Threads(Engine):
    def __init__(self, workers: int | None, tasks_at_once: int | None = None) -> None:
        super().__init__(workers)
        self._tasks_at_once = tasks_at_once

    def run(
        self,
        work: W,
        do: Callable[[W, T, Worker], R],
        tasks: Iterable[T],
        on_result: Callable[[T, R], None],
        on_episodes: Callable[[int], None] = lambda count: None,
    ) -> None:
        # With a bucket, half of the threads compute while the others wait for it.
        workers = _Workers(self.workers or usable_cores() * (2 if work.is_remote else 1), on_episodes)
        workers.run(lambda task: on_result(task, do(work, task, workers)), tasks, self._tasks_at_once)


class _Stopped(Exception):
    """Unwinds a task once another has failed."""


class _Workers(Worker):
    """Workers take whole tasks. One that finds none left helps the others with their frames."""

    def __init__(self, workers: int, on_episodes: Callable[[int], None]) -> None:
        self._on_episodes = on_episodes
        keep_freed_memory()
        self._workers = workers
        self._pool = ThreadPool(workers)
        self._lock = threading.Lock()
        self._idle = 0
        self._stopping = threading.Event()

    def run(self, function: Callable[[T], None], tasks: Iterable[T], at_once: int | None) -> None:
        """Raise the first task's error, once every worker has stopped. `at_once` caps the tasks under way."""
        pending = iter(enumerate(tasks))
        errors: dict[int, BaseException] = {}

        def work() -> None:
            while not self._stopping.is_set():
                with self._lock:
                    position, task = next(pending, (-1, None))
                    if task is None:
                        self._idle += 1
                        return
                try:
                    function(task)
                except _Stopped:
                    return
                except BaseException as error:
                    errors[position] = error
                    self._stopping.set()

        runners = min(self._workers, at_once or self._workers)
        self._idle = self._workers - runners
        with self._pool:
            try:
                for worker in [self._pool.submit(work) for _ in range(runners)]:
                    worker.result()
            finally:
                self._stopping.set()
        if errors:
            raise errors[min(errors)]

    def count_episodes(self, count: int) -> None:
        with self._lock:
            self._on_episodes(count)

    def check(self) -> None:
        if self._stopping.is_set():
            raise _Stopped

    def parallel_map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        results: list[Any] = [None] * len(items)
        pending = iter(range(len(items)))
        errors: dict[int, BaseException] = {}
        helpers: list[Future[None]] = []

        def do_next() -> bool:
            with self._lock:
                position = None if errors else next(pending, None)
            if position is not None:
                try:
                    self.check()
                    results[position] = function(items[position])
                except BaseException as error:
                    errors[position] = error
            return position is not None

        def assist() -> None:
            while do_next():
                pass
            with self._lock:
                self._idle += 1

        more = True
        while more:
            with self._lock:
                free = 0 if self._stopping.is_set() else min(self._idle, len(items) - 1 - len(helpers))
                self._idle -= max(0, free)
            helpers += [self._pool.submit(assist) for _ in range(free)]
            more = do_next()
        for helper in helpers:
            helper.result()
        if errors:
            # Items start in order, so this is the error that a single worker would have met.
            raise errors[min(errors)]
        return results
